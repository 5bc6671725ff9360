"""Changing very many rows without keeping workers waiting."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from django.db import connection
from django.db.models import Model

from outbox.engine import sql
from outbox.engine.db import in_transaction
from outbox.models import AuditEntry
from outbox.text import storable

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


def audit(changed: Iterable[tuple[Model, Mapping[str, str]]], action: str, *, actor: object, reason: str) -> None:
    """Add an audit entry for each row of one model, with its detail. Several times quicker than `bulk_create`."""
    alike = defaultdict(list)
    for row, detail in changed:
        alike[json.dumps(detail)].append(row)
    for text, rows in alike.items():
        first = AuditEntry.of(rows[0], action, actor=actor, reason=reason)
        shared = {
            name: getattr(first, name) for name in ("at", "subject_type", "actor", "actor_id", "action", "reason")
        }
        subjects = [{"subject_id": row.pk, "subject_label": storable(str(row), 255)} for row in rows]
        sql.insert(AuditEntry, shared | {"detail": text}, subjects)
