"""Changing very many rows in batches, so that workers do not wait for long."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from django.db import connection
from django.db.models import Model, QuerySet

from outbox.core.db import in_transaction

T = TypeVar("T")
Rows = TypeVar("Rows", bound=QuerySet[Any])

# The most rows that one transaction changes, which bounds how long a worker waits for it.
BATCH = 500


def chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """Split the items into chunks that are small enough for one statement."""
    return (items[start : start + BATCH] for start in range(0, len(items), BATCH))


def batches(keys: Sequence[T]) -> Iterator[Sequence[T]]:
    """Like `chunks`, for a caller that makes each a transaction of its own."""
    for number, some in enumerate(chunks(keys), start=1):
        began = time.monotonic()
        yield some
        if number * BATCH < len(keys):
            let_others_write(began)


def let_others_write(began: float) -> None:
    """SQLite's writers poll for the lock and do not queue, so they get it only if we pause after a transaction."""
    if connection.vendor == "sqlite" and not in_transaction():
        time.sleep(min((time.monotonic() - began) / 2, 0.1))


def keys_of(given: Model | QuerySet[Any]) -> Any:
    """The primary keys of a row or a queryset, as a value for `pk__in`."""
    return [given.pk] if isinstance(given, Model) else given.values("pk")


def filterable(every: Rows, given: Model | QuerySet[Any]) -> Rows:
    """The given rows, as a queryset that can be filtered further.

    A subquery is avoided where it can be, since PostgreSQL may run it again for each row while statistics are stale.
    """
    if isinstance(given, type(every)) and not (given.query.is_sliced or given.query.combinator):
        return given.using(every.db).order_by()
    return every.filter(pk__in=keys_of(given))


def by_remote(rows: QuerySet[Any]) -> Iterator[tuple[int, Sequence[int]]]:
    """Yield a remote's key and a batch of its rows' keys. The keys are read once, so no row is acted on twice."""
    keys = defaultdict(list)
    for pk, remote_pk in sorted(rows.values_list("pk", "remote_id")):
        keys[remote_pk].append(pk)
    return ((remote_pk, some) for remote_pk in sorted(keys) for some in batches(keys[remote_pk]))
