"""Counts of attempts, written with the attempts, so that charts and metrics never read the log."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from django.db import models

from outbox.core import sql
from outbox.models.remote import Remote

OUTCOMES = ("done", "retry", "wait", "refused")
# In milliseconds. A request is counted under the first that it does not exceed, or under `slower`.
BOUNDS = (10, 50, 100, 250, 500, 1000, 2500, 10_000)
BUCKETS = (*(f"within_{bound}" for bound in BOUNDS), "slower")
COLUMNS = (*OUTCOMES, "total_ms", *BUCKETS)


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
    def add(cls, remote: Remote, attempts: Iterable[Mapping[str, Any]], at: datetime) -> None:
        kinds: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for attempt in attempts:
            counts = kinds[attempt["subject_type"]]
            counts[attempt["outcome"]] += 1
            if (milliseconds := attempt["duration_ms"]) is not None:
                counts["total_ms"] += milliseconds
                counts[BUCKETS[bisect_left(BOUNDS, milliseconds)]] += 1
        pk = None if remote.is_customers else remote.pk
        matches = f"remote_id = {pk:d}" if pk else "remote_id IS NULL"
        for subject_type, counts in kinds.items():
            key = {"minute": minute_of(at), "remote_id": pk, "subject_type": subject_type}
            done_at = at if "done" in counts else None
            additions = "".join(f'"{column}" = "{column}" + %s, ' for column in counts)
            found = sql.change(
                f"""UPDATE outbox_tally SET {additions}done_at = COALESCE(%s, done_at) WHERE id = (
                    SELECT id FROM outbox_tally WHERE minute = %s AND {matches} AND subject_type = %s
                    LIMIT 1{sql.locking(skip_locked=True)})""",
                [*counts.values(), done_at, key["minute"], subject_type],
            )
            if not found:
                sql.insert(cls, key | {"done_at": done_at}, [{column: counts[column] for column in COLUMNS}])
