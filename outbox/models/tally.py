"""Counts of attempts, written with the attempts, so that charts and metrics never read the log."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from typing import Any

from django.db import models

from outbox.core import sql
from outbox.models.remote import Remote

OUTCOMES = ("done", "retry", "wait", "refused")
# The histogram's bounds, in milliseconds. A request counts under the first that it does not exceed, or under `slower`.
BOUNDS = (10, 50, 100, 250, 500, 1000, 2500, 10_000)
BUCKETS = (*(f"within_{bound}" for bound in BOUNDS), "slower")
COLUMNS = (*OUTCOMES, "total_ms", *BUCKETS)
_ADD_TO_EXISTING = (
    "ON CONFLICT (id) DO UPDATE SET done_at = COALESCE(excluded.done_at, outbox_tally.done_at)"
    + "".join(f', "{column}" = outbox_tally."{column}" + excluded."{column}"' for column in COLUMNS)
)


def minute_of(moment: datetime) -> int:
    return int(moment.timestamp() // 60)


class Tally(models.Model):
    """Counts of the attempts on one model's rows, for one remote, in one minute.

    Retention merges old minutes into the first of their hour, and old hours into minute 0. Rows are not
    unique: a writer that finds its row locked adds another, so writers never wait for each other.
    """

    # Minutes since 1970.
    minute = models.IntegerField()
    # None for customers' endpoints, which share their rows because there may be thousands of them.
    remote = models.ForeignKey(Remote, models.PROTECT, null=True, related_name="+", db_index=False)
    subject_type = models.CharField(max_length=100)
    done_at = models.DateTimeField(null=True)

    done = models.BigIntegerField()
    retry = models.BigIntegerField()
    wait = models.BigIntegerField()
    refused = models.BigIntegerField()
    total_ms = models.BigIntegerField()
    within_10 = models.BigIntegerField()
    within_50 = models.BigIntegerField()
    within_100 = models.BigIntegerField()
    within_250 = models.BigIntegerField()
    within_500 = models.BigIntegerField()
    within_1000 = models.BigIntegerField()
    within_2500 = models.BigIntegerField()
    within_10000 = models.BigIntegerField()
    slower = models.BigIntegerField()

    class Meta:
        default_permissions = ()
        indexes = [models.Index(name="outbox_tally_minute", fields=["minute", "remote"])]

    def __str__(self) -> str:
        return f"{self.subject_type} in minute {self.minute}"

    @classmethod
    def add(cls, attempts: Iterable[Mapping[str, Any]], at: datetime, *, customers: Collection[int] = ()) -> None:
        """Count attempts, each given by the values of its columns."""
        kinds: defaultdict[str, defaultdict[int | None, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        for attempt in attempts:
            counts = kinds[attempt["subject_type"]][None if attempt["remote_id"] in customers else attempt["remote_id"]]
            counts[attempt["outcome"]] += 1
            if (milliseconds := attempt["duration_ms"]) is not None:
                counts["total_ms"] += milliseconds
                counts[BUCKETS[bisect_left(BOUNDS, milliseconds)]] += 1
        for subject_type, remotes in kinds.items():
            cls._add({"minute": minute_of(at), "subject_type": subject_type}, remotes, at)

    @classmethod
    def _add(cls, key: dict[str, object], remotes: Mapping[int | None, Counter[str]], at: datetime) -> None:
        unlocked = "(SELECT id FROM outbox_tally WHERE minute = %s AND subject_type = %s AND remote_id {} LIMIT 1{})"
        own, shared = (unlocked.format(each, sql.locking(skip_locked=True)) for each in ("= r.id", "IS NULL"))
        found = sql.run(f"SELECT NULL, {shared}", key.values()) if None in remotes else []
        if pks := remotes.keys() - {None}:
            found += sql.run(f"SELECT id, {own} FROM outbox_remote r WHERE id IN {sql.among(pks)[0]}", key.values())
        known, new = [], []
        for remote, pk in found:
            counts = remotes[remote]
            row = {"remote_id": remote, "done_at": at if counts["done"] else None}
            row |= {column: counts[column] for column in COLUMNS}
            if pk:
                known.append(row | {"id": pk})
            else:
                new.append(row)
        if new:
            sql.insert(cls, key, new)
        if known:
            sql.insert(cls, key, known, then=_ADD_TO_EXISTING)
