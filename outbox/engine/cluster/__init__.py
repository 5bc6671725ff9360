"""All that we know of django-q2 is in this package. Here are our schedules, our task and our broker.

The package depends on django-q2's internals, which tests/engine/test_cluster.py pins and pyproject.toml bounds.
"""

import time
from datetime import datetime, timedelta
from typing import Any

from croniter import croniter  # type: ignore[import-untyped, unused-ignore]
from django.db import transaction
from django.utils import timezone
from django_q.brokers.orm import ORM
from django_q.conf import Conf
from django_q.management.commands import qcluster
from django_q.models import OrmQ, Schedule
from django_q.utils import localtime

from outbox.core import clock, db, jobs, log, sql
from outbox.core.jobs import Counts, Job
from outbox.engine.listener import notify
from outbox.engine.runs import run_once
from outbox.models.heartbeat import Heartbeat

TASK = "outbox.engine.cluster.run_job"
BROKER = "outbox.engine.cluster.Broker"
# Seconds by which a schedule's next run may lie beyond its next cron time before the clock counts as set back.
_SLACK = timedelta(seconds=5)


def take_over_qcluster() -> None:
    """Have `qcluster` run our supervisor, whichever app comes first in INSTALLED_APPS."""

    def handle(command: Any, *args: Any, cluster_name: str | None, run_once: bool, **options: Any) -> None:
        from outbox.engine.cluster.supervisor import serve

        serve(cluster_name, once=run_once)

    qcluster.Command.handle = handle


def cluster_name() -> str:
    return str(Conf.CLUSTER_NAME)


def run_job(name: str, *, resident: bool = False) -> Counts | None:
    """The one django-q2 task."""
    job = jobs.registry.get(name)
    return run_once(job, _Wake(name), resident=resident) if job else None


def wake(name: str) -> None:
    """Once the open transaction commits, have every cluster look for work. The job's name is only for the log."""
    if not any(isinstance(entry[1], _Wake) for entry in transaction.get_connection().run_on_commit):
        transaction.on_commit(_Wake(name))


class _Wake:
    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self) -> None:
        # The caller's work is committed and a tick will find it, so nothing here may fail the caller.
        try:
            notify()
        except Exception:
            log.exception("job.wake_failed", job=self.name)


def task_options(job: Job) -> dict[str, Any]:
    return {"save": False, "cached": False, "ack_failure": True, "timeout": job.timeout or -1}


def sync_schedules() -> None:
    """Keep one Schedule and one Heartbeat for each registered job, and no others."""
    with db.write_transaction():
        ours = Schedule.objects.filter(func=TASK)
        kept = []
        for job in jobs.registry.values():
            # It is created first and changed afterwards, because a new cron schedule would delay its first run.
            schedule = ours.filter(name=job.name).first() or ours.create(func=TASK, name=job.name, next_run=None)
            if schedule.cron != job.cron() or schedule.next_run is None:
                schedule.next_run = clock.now()
            # The next run of a cron schedule is counted from now, so missed ticks are skipped.
            schedule.schedule_type = Schedule.CRON
            schedule.cron = job.cron()
            schedule.repeats = -1
            schedule.args = repr((job.name,))
            schedule.kwargs = repr({"q_options": task_options(job)})
            schedule.save()
            kept.append(schedule.pk)
            Heartbeat.objects.get_or_create(job=job.name)
        ours.exclude(pk__in=kept).delete()
        Heartbeat.objects.exclude(job__in=jobs.registry).delete()


def tick() -> datetime | None:
    """Request a run for each of our schedules that is due, and return when the next one is.

    django-q2's own scheduler runs only every 30 s, and one broken schedule of the host's can stop it.
    """
    if not Conf.SCHEDULER:
        return None
    ours = Schedule.objects.filter(func=TASK, cluster__isnull=True, next_run__isnull=False).exclude(repeats=0)
    now, found = clock.now(), list(ours.values_list("pk", "name", "cron", "next_run"))
    times = {pk: at for pk, _name, _cron, at in found}
    if due := [pk for pk, name, cron, at in found if _is_due(name, cron, at, now)]:
        with db.write_transaction():
            # Locked ones are another cluster's, or django-q2's scheduler's, which locks in an order of its own.
            locked = ours.filter(pk__in=due).select_for_update(skip_locked=True)
            for pk, name, cron, at in list(locked.values_list("pk", "name", "cron", "next_run")):
                if at == times[pk]:
                    times[pk] = _next_tick(cron, now)
                    Schedule.objects.filter(pk=pk).update(next_run=times[pk])
                    if not Heartbeat.objects.filter(job=name).update(requested=True):
                        Heartbeat.objects.get_or_create(job=name, defaults={"requested": True})
    return min(times.values(), default=None)


def _is_due(name: str, cron: str | None, at: datetime, now: datetime) -> bool:
    if name not in jobs.registry or not cron:
        return False
    if at - now > timedelta(seconds=jobs.registry[name].every) + _SLACK:
        return at > _next_tick(cron, now) + _SLACK
    return at <= now


def _next_tick(cron: str, now: datetime) -> datetime:
    at: datetime = croniter(cron, localtime(now)).get_next(datetime)
    return at


class Broker(ORM):  # type: ignore[misc]
    """The ORM broker, for the host's own tasks. It polls an empty queue at a fraction of the cost."""

    def dequeue(self) -> Any:
        free = f'SELECT 1 FROM {OrmQ._meta.db_table} WHERE "key" = %s AND "lock" < %s LIMIT 1'
        if sql.run(free, [self.list_key, timezone.now()]):
            return super().dequeue()
        time.sleep(Conf.POLL)
        return None
