"""Starting and clearing alerts. Each step is a conditional write, so several watchers can run at once."""

from datetime import datetime, timedelta
from typing import Any

from django.conf import settings

from outbox.core import clock
from outbox.core.budget import Budget
from outbox.core.db import write_transaction
from outbox.core.english import in_english
from outbox.core.jobs import Counts
from outbox.core.text import storable
from outbox.models import Alert, Heartbeat
from outbox.monitoring.alerts import findings, notifications
from outbox.monitoring.alerts.findings import Finding
from outbox.options import options

WATCH = "outbox.watch"
# Each earlier alert with the same key in this period doubles the quiet time needed to clear, up to an hour.
FLAPPING = timedelta(hours=6)
LONGEST_QUIET = 3600


def watch(budget: Budget) -> Counts:
    """The job that checks for alerts. It returns no counts, because it performs no owed work."""
    heartbeats = Heartbeat.of_every_job()
    # In the foreground, as under `outbox drain`, jobs write no heartbeats, so do not check them.
    in_a_worker = any(each.job == WATCH and each.is_in_flight for each in heartbeats)
    _check(heartbeats if in_a_worker else None)
    return {}


def watch_from_outside() -> None:
    """Check for alerts from outside the cluster. If the workers are down, also deliver the alerts."""
    heartbeats = Heartbeat.of_every_job()
    _check(heartbeats)
    if any(heartbeat.is_stale for heartbeat in heartbeats):
        notifications.deliver()


def _check(heartbeats: list[Heartbeat] | None) -> None:
    with in_english():
        found = [*findings.of_jobs(heartbeats or []), *findings.of_remotes(), *findings.of_work()]
    by_key, now = {finding.key: finding for finding in found}, clock.now()
    alerts = Alert.objects.filter(cleared_at=None).order_by("pk")
    known = set(alerts.values_list("key", flat=True))
    fresh = [Alert(key=each.key, witness=each.witness, seen_at=now) for each in found if each.key not in known]
    Alert.objects.bulk_create(fresh, ignore_conflicts=True)
    for alert in alerts:
        if heartbeats is not None or not alert.key.startswith((findings.WORKERS, findings.FAILING)):
            (_update_open if alert.started_at else _update_pending)(alert, by_key.get(alert.key), now)
    notifications.mail()


def _update_pending(alert: Alert, finding: Finding | None, now: datetime) -> None:
    unstarted = Alert.objects.filter(pk=alert.pk, started_at=None)
    if finding is None:
        unstarted.delete()
    elif finding.is_due or (finding.witness == alert.witness and _seconds(alert.seen_at, now) >= finding.delay):
        texts = {"title": storable(finding.title, 255), "detail": storable(finding.detail, 2000), "path": finding.path}
        _announce(alert, unstarted, started_at=now, witness=finding.witness, **texts)
    elif finding.witness != alert.witness:
        unstarted.update(witness=finding.witness, seen_at=now)


def _update_open(alert: Alert, finding: Finding | None, now: datetime) -> None:
    uncleared = Alert.objects.filter(pk=alert.pk, cleared_at=None)
    lasts = finding is not None and (finding.is_due or finding.witness == alert.witness)
    changes: dict[str, Any] = {"quiet_since": None if lasts else alert.quiet_since or now}
    if not lasts and _seconds(changes["quiet_since"], now) >= _quiet_needed(alert, now):
        _announce(alert, uncleared.filter(quiet_since=alert.quiet_since), cleared_at=now, **changes)
        return
    if finding:
        changes |= {"witness": finding.witness, "title": storable(finding.title, 255)}
    if any(getattr(alert, name) != value for name, value in changes.items()):
        uncleared.update(**changes)


def _seconds(start: datetime, end: datetime) -> float:
    return (end - start).total_seconds()


def _quiet_needed(alert: Alert, now: datetime) -> float:
    earlier = Alert.objects.filter(key=alert.key, cleared_at__gt=now - FLAPPING).count()
    delay = options().alert_delay
    return float(min(delay * 2 ** min(earlier, 12), max(delay, LONGEST_QUIET)))


def _announce(alert: Alert, unchanged: Any, **changes: Any) -> None:
    changes["mail_owed"] = bool(settings.ADMINS)
    with write_transaction():
        if unchanged.update(**changes):
            vars(alert).update(changes)
            notifications.notify(alert)
