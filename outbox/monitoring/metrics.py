"""Prometheus metrics. Every figure is read from the database, so any process gives the same answer."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

from django.db.models import Count, Q
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from outbox.core import clock
from outbox.models import Alert, Heartbeat, Remote
from outbox.models.tally import BOUNDS, BUCKETS, OUTCOMES
from outbox.monitoring import failing, naming, panels, status, tallies

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def text() -> bytes:
    registry = CollectorRegistry()
    registry.register(_Database())
    return generate_latest(registry)


class _Database(Collector):
    def collect(self) -> Iterator[Metric]:
        remotes = naming.named()
        groups = _groups(remotes)
        names = {remote.pk: remote.name for remote in remotes} | {pk: naming.GROUPS[pk] for pk in groups}
        yield from _running()
        yield from _remotes(remotes, groups)
        yield from _work(remotes, names)
        yield from _attempts(remotes, names)


def _groups(remotes: list[Remote]) -> dict[int, list[int]]:
    """For each group that has remotes: how many of them are down, and how many are active."""
    rows = naming.with_group(Remote.objects.exclude(source=Remote.Source.DELETED), "pk", [each.pk for each in remotes])
    counted = rows.values_list("group").annotate(Count("down_since"), active=Count("pk", filter=Q(mode="active")))
    return {pk: counts for pk, *counts in counted if pk in naming.GROUPS}


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"waybill_{name}", meaning, labels=labels)


def _running() -> Iterator[Metric]:
    heartbeats = Heartbeat.of_every_job()
    healthy = _gauge("healthy", "1 while every job has a fresh heartbeat.")
    healthy.add_metric([], status.is_healthy(heartbeats))
    alerts = _gauge("open_alerts", "Alerts that have started and not cleared.")
    alerts.add_metric([], Alert.objects.open().count())
    # The label is `name`, because Prometheus reserves `job`.
    stale = _gauge("job_stale", "1 if the job's heartbeat is stale or missing.", "name")
    failing = _gauge("job_failing", "1 if the job's last run raised.", "name")
    beat = _gauge("job_heartbeat_timestamp_seconds", "When a worker last ran the job.", "name")
    for heartbeat in heartbeats:
        stale.add_metric([heartbeat.job], heartbeat.is_stale)
        failing.add_metric([heartbeat.job], bool(heartbeat.last_error))
        if heartbeat.beat_at:
            beat.add_metric([heartbeat.job], heartbeat.beat_at.timestamp())
    yield from (healthy, alerts, stale, failing, beat)


def _remotes(remotes: list[Remote], groups: Mapping[int, list[int]]) -> Iterator[Metric]:
    down = _gauge("remote_down", "1 while any of the remote's breakers is open. For a group, how many.", "remote")
    active = _gauge("remote_active", "1 unless the remote is paused or off. For a group, how many.", "remote")
    fails = _gauge("remote_failing", "1 while the remote is up but mostly fails. For a group, how many.", "remote")
    failures = set(failing.among(naming.own()))
    for remote in remotes:
        fails.add_metric([remote.name], remote.pk in failures)
        down.add_metric([remote.name], remote.is_down)
        active.add_metric([remote.name], remote.mode == Remote.Mode.ACTIVE)
    for pk, (down_count, active_count) in groups.items():
        down.add_metric([naming.GROUPS[pk]], down_count)
        active.add_metric([naming.GROUPS[pk]], active_count)
    if naming.OTHERS in groups:
        fails.add_metric([naming.GROUPS[naming.OTHERS]], len(failures - {remote.pk for remote in remotes}))
    yield from (down, fails, active)


def _work(remotes: list[Remote], names: Mapping[int, str]) -> Iterator[Metric]:
    by = ("kind", "remote")
    waiting = _gauge("waiting", "Owed rows that will move by themselves, and are not in flight.", *by)
    in_flight = _gauge("in_flight", "Rows that a worker has leased.", *by)
    oldest = _gauge("oldest_owed_age_seconds", "The age of the oldest owed row; 0 if there is none.", *by)
    success = _gauge("last_success_timestamp_seconds", "When such work last succeeded.", *by)
    troubles = _gauge("needing_attention", "Rows that need a person.", *by, "trouble")
    figures = _gauge("rows", "Other rows that an app counts.", *by, "figure")
    for kind, found in status.by_kind(named=remotes).items():
        panel = panels.registry[kind]
        # Export zeros too, because an alerting rule cannot compare a missing series.
        for pk in dict.fromkeys([*(names if panel.remote else [None]), *found]):
            work, labels = (
                found.get(pk, status.WorkStatus()),
                [kind, (names.get(pk) or naming.GROUPS[pk]) if pk else ""],
            )
            if panel.owed:
                waiting.add_metric(labels, work.waiting)
                in_flight.add_metric(labels, work.in_flight)
                age = (clock.now() - work.oldest_at).total_seconds() if work.oldest_at else 0
                oldest.add_metric(labels, max(age, 0))
            if work.last_success_at:
                success.add_metric(labels, work.last_success_at.timestamp())
            for trouble in panel.troubles:
                troubles.add_metric([*labels, trouble.name], work.troubles[trouble.name])
            for figure in panel.figures:
                figures.add_metric([*labels, figure.name], work.figures[figure.name])
    yield from (waiting, in_flight, oldest, success, troubles, figures)


def _attempts(remotes: list[Remote], names: Mapping[int, str]) -> Iterator[Metric]:
    kinds = {subject: panel.name for panel in panels.registry.values() for subject in panel.subject_types()}
    sums: dict[tuple[str, int], Counter[str]] = {
        (panel.name, pk): Counter() for panel in panels.registry.values() if panel.owed for pk in names
    }
    for (subject_type, pk), counts in tallies.totals([remote.pk for remote in remotes]).items():
        sums.setdefault((kinds.get(subject_type, subject_type), pk), Counter()).update(counts)
    attempts = CounterMetricFamily("waybill_attempts", "Attempts, by outcome.", labels=["kind", "remote", "outcome"])
    durations = HistogramMetricFamily(
        "waybill_request_duration_seconds", "How long the requests of attempts took.", labels=["kind", "remote"]
    )
    bounds = [*(str(bound / 1000) for bound in BOUNDS), "+Inf"]
    for (kind, pk), counts in sums.items():
        labels = [kind, names.get(pk) or naming.GROUPS[pk]]
        for outcome in OUTCOMES:
            attempts.add_metric([*labels, outcome], counts[outcome])
        if counts:
            buckets = list(zip(bounds, accumulate(counts[bucket] for bucket in BUCKETS), strict=True))
            durations.add_metric(labels, buckets, counts["total_ms"] / 1000)
    yield from (attempts, durations)
