"""Finding the problems that exist now. Their texts are stored, so they are in English."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Count, Min, Model, Q, QuerySet
from django.utils.timesince import timesince

from outbox.core import clock, db, jobs
from outbox.core.english import gettext_noop
from outbox.core.leases import from_now
from outbox.models import Heartbeat, Message, Remote
from outbox.monitoring import failing, naming, panels
from outbox.monitoring.alerts.notifications import KEY_PREFIX
from outbox.monitoring.panels import Panel, Trouble, with_remote
from outbox.monitoring.problems import Survey
from outbox.options import options

WORKERS = "workers.stale"
FAILING = "job.failing."
# Seconds before stale workers raise an alert. A cluster that has just started has not run every job yet.
WORKERS_DELAY = 30
# Seconds before overdue work raises an alert, so that a backlog can drain after an outage or a retry.
BACKLOG_DELAY = 600
# The most remotes that have an alert of their own for one cause. The rest share one.
MAX_SEPARATE = 20
_OTHERS = naming.GROUPS[naming.OTHERS]


@dataclass(frozen=True, kw_only=True)
class Finding:
    key: str
    # The title contains no text from a user or a remote, so it is safe in a mail subject or a chat.
    title: str
    detail: str
    path: str
    # The alert starts when `since` is this many seconds old, or when `witness` has been the same for this long.
    delay: float = 0
    since: datetime | None = None
    witness: str = ""

    @property
    def is_due(self) -> bool:
        age = (clock.now() - self.since).total_seconds() if self.since else 0
        return not self.delay or age >= self.delay


def _list_of(model: type[Model]) -> str:
    return f"{model._meta.app_label}/{model._meta.model_name}/"


def of_jobs(heartbeats: list[Heartbeat]) -> Iterator[Finding]:
    if stale := [heartbeat for heartbeat in heartbeats if heartbeat.is_stale]:
        detail = gettext_noop("No worker has run {jobs} lately, so that work is not moving. Start or restart qcluster.")
        yield Finding(
            key=WORKERS,
            title=gettext_noop("Workers are not running"),
            detail=detail.format(jobs=", ".join(heartbeat.job for heartbeat in stale)),
            path=_list_of(Heartbeat),
            delay=WORKERS_DELAY,
            # The job that ticks fastest goes stale first.
            witness=str(min(stale, key=lambda heartbeat: jobs.registry[heartbeat.job].every).beat_at),
        )
    for heartbeat in heartbeats:
        if heartbeat.last_error:
            yield Finding(
                key=FAILING + heartbeat.job,
                title=gettext_noop("The job {job} is failing", job=heartbeat.job),
                detail=heartbeat.last_error,
                path=_list_of(Heartbeat),
                delay=options().alert_delay,
            )


def _down() -> QuerySet[Remote]:
    return Survey().in_state("down")


def of_remotes() -> list[Finding]:
    return [*_of_down(), *_of_failing()]


def _of_failing() -> Iterator[Finding]:
    """An alert for each of the oldest remotes that are failing, and one for all of the rest."""
    failures = failing.among(naming.own())
    first = Remote.objects.filter(pk__in=sorted(failures)[: MAX_SEPARATE + 1]).order_by("pk")
    for place, remote in enumerate(first):
        name, title = remote.name, gettext_noop("{remote} is failing", remote=remote.name)
        path, detail = f"{_list_of(Remote)}{remote.pk}/change/", failures[remote.pk].describe(remote)
        if place == MAX_SEPARATE:
            name, title = (
                _OTHERS,
                gettext_noop("Other remotes that are failing: {count}", count=f"{len(failures) - MAX_SEPARATE:,}"),
            )
            path, detail = f"{_list_of(Remote)}?health=failing", f"{remote}: {detail}"
        if name != options().alert_remote or _is_owed_more_than_alerts(remote):
            yield Finding(
                key=f"remote.failing.{name}", title=title, detail=detail, path=path, delay=options().alert_delay
            )


def _of_down() -> Iterator[Finding]:
    """An alert for each of the remotes that have been down longest, and one for all of the rest."""
    down = _down().order_by("down_since", "pk")
    for place, remote in enumerate(down[: MAX_SEPARATE + 1]):
        name, title = remote.name, gettext_noop("{remote} is down", remote=remote.name)
        path = f"{_list_of(Remote)}{remote.pk}/change/"
        if place == MAX_SEPARATE:
            name, title = (
                _OTHERS,
                gettext_noop("Other remotes that are down: {count}", count=f"{down.count() - MAX_SEPARATE:,}"),
            )
            path = f"{_list_of(Remote)}?health=down"
        if name != options().alert_remote or _is_owed_more_than_alerts(remote):
            detail = gettext_noop("Its work is kept, spends no attempts, and is sent when it is back.")
            error = remote.last_error if name == remote.name else f"{remote}: {remote.last_error}"
            yield Finding(
                key=f"remote.down.{name}",
                title=title,
                detail=f"{error.rstrip('.')}. {detail}",
                path=path,
                delay=options().alert_delay,
                since=remote.down_since,
            )


def _without_alerts(rows: QuerySet[Any]) -> QuerySet[Any]:
    """Exclude the messages that carry alerts, so that an undeliverable alert does not raise another."""
    return rows.exclude(key__startswith=KEY_PREFIX) if rows.model is Message else rows


def _is_owed_more_than_alerts(remote: Remote) -> bool:
    return any(
        with_remote(_without_alerts(panel.owed()), panel.remote).filter(remote_pk=remote.pk).exists()
        for panel in panels.registry.values()
        if panel.owed
    )


def of_work() -> list[Finding]:
    found: list[Finding] = []
    for panel in panels.registry.values():
        is_idle = False
        with _reporting_faults(found, f"{panel.name}.overdue", panel.title):
            # Building a query costs more than running it, so run only the simplest one on an idle system.
            # Use count(): for exists(), PostgreSQL expects an early match and scans the finished rows.
            if panel.owed and (owed := panel.owed()).count():
                found += _of_backlog(panel, owed)
            else:
                is_idle = True
        for trouble in panel.troubles:
            with _reporting_faults(found, f"{panel.name}.{trouble.name}", trouble.title):
                if not (is_idle and trouble.among_owed) and (rows := trouble.rows()).count():
                    found += _of_trouble(panel, trouble, _without_alerts(rows))
    return found


@contextmanager
def _reporting_faults(found: list[Finding], key: str, rows: object) -> Iterator[None]:
    """Report an exception under the trouble's key, so that its alert stays open and other checks still run."""
    try:
        yield
    except db.UNAVAILABLE:
        raise
    except Exception as error:
        title = gettext_noop("{work} cannot be counted", work=rows)
        found.append(Finding(key=key, title=title, detail=ascii(error), path=""))


def _of_backlog(panel: Panel, owed: QuerySet[Any]) -> Iterator[Finding]:
    """Find overdue work that has no error: it is paused, throttled, blocked, or arriving faster than it is sent."""
    ours = naming.without_customers(_without_alerts(owed).exclude(panel.stopped or Q()), panel.remote)
    oldest = with_remote(ours, panel.remote).values_list("remote_pk").annotate(oldest_since=Min(panel.since))
    overdue = oldest.filter(oldest_since__lte=from_now(-options().alert_age)).order_by("oldest_since", "remote_pk")
    down = Q(remote_pk__in=_down().values("pk")) if panel.remote else Q(pk__in=[])
    chosen = list(overdue.exclude(down)[: MAX_SEPARATE + 1])
    # The last stands for all of the rest.
    chosen[MAX_SEPARATE:] = [(None, since) for _pk, since in chosen[MAX_SEPARATE:]]
    for pk, since in [*chosen, *overdue.filter(down)[:MAX_SEPARATE]]:
        remote = Remote.objects.filter(pk=pk).first() if pk else None
        title = gettext_noop("{work} for {remote} are overdue") if remote else gettext_noop("{work} are overdue")
        detail = gettext_noop("The oldest has been owed for {age}. Each row says why it waits.")
        suffix = f".{remote.name}" if remote else ""
        # An outage has its own alert, so it neither starts nor clears this one.
        is_down = bool(remote and remote.is_down and remote.mode == Remote.Mode.ACTIVE)
        yield Finding(
            key=f"{panel.name}.overdue{suffix}",
            title=title.format(work=panel.title, remote=remote),
            detail=detail.format(age=timesince(since, clock.now())),
            path=f"{_list_of(panel.model)}?figure={panel.name}.owed{suffix}",
            delay=math.inf if is_down else BACKLOG_DELAY,
            witness="down" if is_down else "",
        )


def _of_trouble(panel: Panel, trouble: Trouble, rows: QuerySet[Any]) -> Iterator[Finding]:
    key = f"{panel.name}.{trouble.name}"
    by_remote = with_remote(rows, trouble.remote).values_list("remote_pk")
    groups = [each for each in by_remote.annotate(Count("pk"), Min(trouble.since), Min("pk")) if each[1]]
    if not groups:
        return
    remotes, counts, times, firsts = zip(*groups, strict=True)
    first = min(firsts)
    names = Remote.objects.filter(pk__in=remotes[:10]).values_list("name", flat=True)
    lines = (
        [gettext_noop("Remotes: {names}", names=", ".join(sorted(names)) + "…" * (len(groups) > 10))] if names else []
    )
    for row in rows.filter(pk=first):
        lines.append(gettext_noop("The first: {row}.", row=str(row)[:200]) + f" {trouble.why(row)[:500]}")
    yield Finding(
        key=key,
        title=gettext_noop("{work}: {count}", work=trouble.title, count=f"{sum(counts):,}"),
        detail="\n".join([*(" ".join(line.split()) for line in lines), str(trouble.advice)]),
        path=f"{_list_of(rows.model)}?figure={key}",
        delay=trouble.alert_after,
        since=min(filter(None, times), default=None),
        witness=str(first),
    )
