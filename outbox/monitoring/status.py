"""The current status: heartbeats, and the work owed to each remote by kind. It works without a cluster."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.db.models import Count, Min

from outbox.models import Alert, Heartbeat, Remote
from outbox.models.heartbeat import Cluster
from outbox.monitoring import naming, panels, tallies
from outbox.monitoring.panels import Panel
from outbox.monitoring.problems import Survey, state_of


@dataclass(kw_only=True)
class WorkStatus:
    """The counts for one kind of work and one remote, or the sum of several."""

    waiting: int = 0
    in_flight: int = 0
    # Counts of rows, by the name of a panel's trouble or figure.
    troubles: Counter[str] = field(default_factory=Counter)
    figures: Counter[str] = field(default_factory=Counter)
    oldest_at: datetime | None = None
    last_success_at: datetime | None = None

    @property
    def needing_attention(self) -> int:
        return self.troubles.total()

    def summary(self) -> dict[str, Any]:
        names = ("waiting", "in_flight", "needing_attention", "oldest_at", "last_success_at")
        return {name: getattr(self, name) for name in names}


# By the primary key of a remote or of one of `naming.GROUPS`, or None for work that names no remote.
StatusByRemote = dict[int | None, WorkStatus]


def combined(statuses: Iterable[WorkStatus]) -> WorkStatus:
    whole = WorkStatus()
    for part in statuses:
        whole.waiting += part.waiting
        whole.in_flight += part.in_flight
        whole.troubles += part.troubles
        whole.figures += part.figures
        whole.oldest_at = min(filter(None, (whole.oldest_at, part.oldest_at)), default=None)
        whole.last_success_at = max(filter(None, (whole.last_success_at, part.last_success_at)), default=None)
    return whole


def by_kind(kinds: Iterable[Panel] | None = None, named: Iterable[Remote] | None = None) -> dict[str, StatusByRemote]:
    """For each kind of work, the status of each named remote, and each group of others, that has had such work."""
    pks = [remote.pk for remote in (naming.named() if named is None else named)]
    tried, chosen = tallies.last_successes(pks), panels.registry.values() if kinds is None else kinds
    return {panel.name: _by_remote(panel, pks, tried) for panel in chosen}


def _by_remote(panel: Panel, named: Collection[int], tried: dict[tuple[str, int], datetime | None]) -> StatusByRemote:
    found: StatusByRemote = defaultdict(WorkStatus)
    if panel.owed:
        counted = (
            naming.with_group(panel.owed(), panel.remote, named)
            .values_list("group")
            .annotate(
                waiting_count=Count("pk", filter=panel.waiting()),
                in_flight_count=Count("pk", filter=panel.in_flight()),
                oldest_since=Min(panel.since),
            )
        )
        for pk, waiting, in_flight, oldest_at in counted:
            if oldest_at or waiting or in_flight:
                found[pk] = WorkStatus(waiting=waiting, in_flight=in_flight, oldest_at=oldest_at)
    for figure in (*panel.troubles, *panel.figures):
        rows = naming.with_group(figure.rows(), figure.remote, named)
        for pk, count in rows.values_list("group").annotate(Count("pk")):
            if count:
                (found[pk].troubles if figure in panel.troubles else found[pk].figures)[figure.name] = count
    subject_types = panel.subject_types()
    successes = [(pk, at) for (subject_type, pk), at in tried.items() if subject_type in subject_types]
    for pk, at in successes:
        key = pk if panel.remote else None
        found[key] = combined([found[key], WorkStatus(last_success_at=at)])
    return dict(found)


def is_healthy(heartbeats: Sequence[Heartbeat] = ()) -> bool:
    return not any(heartbeat.is_stale for heartbeat in heartbeats or Heartbeat.of_every_job())


def report() -> dict[str, Any]:
    remotes = naming.named()
    heartbeats, work = Heartbeat.of_every_job(), by_kind(named=remotes)
    survey = Survey()
    problems = [{"state": each.state, "text": each.text, "note": each.note} for each in survey.problems()]
    alerts = list(Alert.objects.open().order_by("pk").values("key", "title", "started_at"))
    kinds = [_kind(panels.registry[name], combined(found.values())) for name, found in work.items()]
    is_wrong = any(each.last_error for each in heartbeats) or any(each["needing_attention"] for each in kinds)
    is_paused = naming.own().filter(mode=Remote.Mode.PAUSED).exists()
    return {
        "healthy": is_healthy(heartbeats),
        "all_is_well": is_healthy(heartbeats) and not (problems or alerts or is_wrong or is_paused),
        "problems": problems,
        "jobs": [
            {"name": beat.job, "stale": beat.is_stale, "beat_at": beat.beat_at, "last_error": beat.last_error}
            for beat in heartbeats
        ],
        "clusters": [
            {"name": each.name, "host": each.host, "pid": each.pid, "stale": each.is_stale, "beat_at": each.beat_at}
            for each in Cluster.objects.order_by("host", "pid")
        ],
        "alerts": alerts,
        "work": kinds,
        "remotes": [
            _remote(remote, survey, {name: found[remote.pk] for name, found in work.items() if remote.pk in found})
            for remote in remotes
        ],
        "remotes_not_listed": naming.own().count() - len(remotes),
    }


def _kind(panel: Panel, found: WorkStatus) -> dict[str, Any]:
    return {
        "name": panel.name,
        **found.summary(),
        "troubles": {each.name: found.troubles[each.name] for each in panel.troubles},
        "figures": {each.name: found.figures[each.name] for each in panel.figures},
    }


def _remote(remote: Remote, survey: Survey, work: dict[str, WorkStatus]) -> dict[str, Any]:
    return {
        "name": remote.name,
        "mode": remote.mode,
        "state": state_of(remote, is_failing=remote.pk in survey.failures),
        "down_since": remote.down_since,
        "last_error": remote.last_error,
        **combined([*work.values(), WorkStatus(last_success_at=remote.last_success_at)]).summary(),
        "work": [_kind(panels.registry[name], found) for name, found in work.items()],
    }
