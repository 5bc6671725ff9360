"""Changing very many rows without keeping workers waiting."""

import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from django.db import connection

from outbox.engine.db import in_transaction

T = TypeVar("T")

# Rows in one transaction: a worker waits no longer than this takes.
BATCH = 500


def batches(keys: Sequence[T]) -> Iterator[Sequence[T]]:
    """The keys, a transaction's worth at a time."""
    for start in range(0, len(keys), BATCH):
        began = time.monotonic()
        yield keys[start : start + BATCH]
        if start + BATCH < len(keys) and connection.vendor == "sqlite" and not in_transaction():
            # SQLite's writers poll for the lock and do not queue, so they get it only if we stand back.
            time.sleep(min((time.monotonic() - began) / 2, 0.1))
