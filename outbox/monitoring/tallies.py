"""Reading and merging the counts of attempts."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from django.db.models import F, Max, Sum

from outbox.core import clock
from outbox.core.budget import Budget
from outbox.core.db import write_transaction
from outbox.models import Remote, Tally
from outbox.models.tally import BUCKETS, COLUMNS, minute_of
from outbox.monitoring import naming

HOUR = 60
DAY = 24 * HOUR
SUMS = ("delivered", "failed", "requests", "milliseconds")
_FAILED = F("retry") + F("wait") + F("refused")
_TIMED = sum(map(F, BUCKETS[1:]), F(BUCKETS[0]))


@dataclass(frozen=True, kw_only=True)
class Period:
    start: datetime
    end: datetime
    delivered: int = 0
    failed: int = 0
    # The attempts that made a request, and how long those took together.
    requests: int = 0
    milliseconds: int = 0

    @property
    def latency(self) -> float | None:
        return self.milliseconds / self.requests if self.requests else None


def _moment(minute: int) -> datetime:
    return datetime.fromtimestamp(minute * 60, UTC if settings.USE_TZ else None)


def series(*, minutes: int, count: int, remote: Remote | None = None) -> list[Period]:
    """The last `count` periods of so many minutes each, oldest first. The last has not ended."""
    last = minute_of(clock.now()) // minutes
    numbers = range(last - count + 1, last + 1)
    rows = Tally.objects.filter(minute__gte=numbers[0] * minutes, **({"remote": remote} if remote else {}))
    sums: Any = rows.values(number=F("minute") / minutes).annotate(
        delivered=Sum("done"), failed=Sum(_FAILED), requests=Sum(_TIMED), milliseconds=Sum("total_ms")
    )
    found = {row.pop("number"): row for row in sums}
    return [Period(start=_moment(n * minutes), end=_moment((n + 1) * minutes), **found.get(n, {})) for n in numbers]


def recent(subject_types: Collection[str], *, minutes: int, remotes: Any) -> dict[int, tuple[int, int]]:
    """Each remote's successes in the last minutes, and its failures that were to be tried again."""
    rows = Tally.objects.filter(minute__gte=minute_of(clock.now()) - minutes, subject_type__in=subject_types)
    sums = (
        rows.filter(remote__in=remotes).values_list("remote").annotate(Sum("done"), again=Sum(F("retry") + F("wait")))
    )
    return {pk: (done, again) for pk, done, again in sums}


def last_done(subject_types: Collection[str], remotes: Collection[int]) -> list[tuple[int, datetime]]:
    """The time of the last success, for each of these remotes that has had one."""
    rows = Tally.objects.filter(remote__in=list(remotes), subject_type__in=subject_types, done_at__isnull=False)
    return list(rows.values_list("remote").annotate(Max("done_at")))


def _grouped(named: Collection[int] | None) -> Any:
    pks = [remote.pk for remote in naming.named()] if named is None else named
    return naming.with_group(Tally.objects.all(), "remote", pks).values_list("subject_type", "group")


def totals(named: Collection[int] | None = None) -> dict[tuple[str, int], dict[str, int]]:
    """All-time totals by subject type and remote or group. It is one statement, so it never sees half of a merge."""
    rows = _grouped(named).annotate(*(Sum(column) for column in COLUMNS))
    return {(kind, remote): dict(zip(COLUMNS, sums, strict=True)) for kind, remote, *sums in rows}


def last_successes(named: Collection[int] | None = None) -> dict[tuple[str, int], datetime | None]:
    """The time of the last success, for each subject type and remote or group that has had an attempt."""
    return {(kind, remote): at for kind, remote, at in _grouped(named).annotate(Max("done_at"))}


def fold(budget: Budget) -> None:
    """Merge the rows of minutes that the charts no longer show separately. The totals do not change."""
    this_hour = minute_of(clock.now()) // HOUR * HOUR
    old = Tally.objects.filter(minute__lt=this_hour - HOUR)
    unmerged = (
        old.alias(past_hour=F("minute") % HOUR).exclude(minute=0).exclude(past_hour=0, minute__gt=this_hour - DAY)
    )
    for remote in list(unmerged.values_list("remote_id", flat=True).distinct()):
        if budget.spent:
            return
        with write_transaction():
            groups = defaultdict(list)
            for row in old.filter(remote=remote).select_for_update(skip_locked=True):
                groups[row.minute // HOUR * HOUR if row.minute > this_hour - DAY else 0, row.subject_type].append(row)
            for (minute, _), rows in groups.items():
                if len(rows) > 1 or rows[0].minute != minute:
                    _merge(rows, minute)


def _merge(rows: list[Tally], minute: int) -> None:
    sums = {column: sum(getattr(row, column) for row in rows) for column in COLUMNS}
    done_at = max((row.done_at for row in rows if row.done_at), default=None)
    Tally.objects.filter(pk=rows[0].pk).update(minute=minute, done_at=done_at, **sums)
    Tally.objects.filter(pk__in=[row.pk for row in rows[1:]]).delete()
