"""All that we know of django-q2: our schedules, our task, and our broker.

This depends on its internals, which tests/engine/test_cluster.py pins and pyproject.toml bounds:

- `dequeue()` is called in a loop by one supervised process, which never looks at a signal.
- A task is a signed dict. One with no ack id is not acknowledged, and `save=False` stores no result.
- Its scheduler runs every 30 s in another process, and enqueues through the broker inside a transaction.
"""

import time
import uuid
from typing import Any

from django.db import transaction
from django.db.models import Min
from django_q.brokers.orm import ORM
from django_q.conf import Conf
from django_q.models import OrmQ, Schedule
from django_q.signing import SignedPackage
from django_q.tasks import async_task

from outbox.core import clock, db, jobs, log, sql
from outbox.core.jobs import Counts, Job
from outbox.engine.listener import Listener, notify
from outbox.engine.runs import run_once
from outbox.engine.scheduler import HAND_OUT_GAP, Scheduler
from outbox.models.heartbeat import Heartbeat

TASK = "outbox.engine.cluster.run_job"
BROKER = "outbox.engine.cluster.Broker"
# Seconds between asking the jobs for work, while notifications work and none has arrived.
ASK_ANYWAY = 1.0
# The most seconds before a change to a schedule is noticed.
LONGEST_SLEEP = 3.0


def run_job(name: str) -> Counts | None:
    """The one django-q2 task."""
    job = jobs.registry.get(name)
    if job is None:
        return None
    counts = run_once(job, _Wake(name))
    if counts is not None and Conf.BROKER_CLASS != BROKER and job.is_due():
        _enqueue(job)
    return counts


def wake(name: str) -> None:
    """Have the job run once the open transaction commits."""
    waiting = transaction.get_connection().run_on_commit
    if not any(isinstance(entry[1], _Wake) and entry[1].name == name for entry in waiting):
        transaction.on_commit(_Wake(name))


class _Wake:
    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self) -> None:
        # The caller's work is committed and a tick will find it, so nothing here may fail the caller.
        try:
            if Conf.BROKER_CLASS == BROKER:
                notify()
            else:
                _enqueue(jobs.registry[self.name])
        except Exception:
            log.exception("job.wake_failed", job=self.name)


def _enqueue(job: Job) -> None:
    """Queue a run on a stock broker, unless one is queued or in progress. That one checks for work as it ends."""
    idle = Heartbeat.objects.filter(job=job.name, requested=False).not_in_flight()
    if Conf.SYNC or not idle.exists():
        return
    # Outside a transaction, the ORM broker would close the caller's connection.
    with db.write_transaction():
        if idle.update(requested=True):
            async_task(TASK, job.name, q_options=_task_options(job))


def _task_options(job: Job) -> dict[str, Any]:
    return {"save": False, "cached": False, "ack_failure": True, "timeout": job.timeout or -1}


def sync_schedules() -> None:
    """Keep one Schedule and one Heartbeat for each registered job, and no others."""
    with db.write_transaction():
        ours = Schedule.objects.filter(func=TASK)
        kept = []
        for job in jobs.registry.values():
            # It is created first and changed afterwards, because a new cron schedule would delay its first run.
            schedule = ours.filter(name=job.name).first() or ours.create(func=TASK, name=job.name)
            if schedule.cron != job.cron() or schedule.next_run is None:
                schedule.next_run = clock.now()
            # The next run of a cron schedule is counted from now, so missed ticks are skipped.
            schedule.schedule_type = Schedule.CRON
            schedule.cron = job.cron()
            schedule.repeats = -1
            schedule.args = repr((job.name,))
            schedule.kwargs = repr({"q_options": _task_options(job)})
            schedule.save()
            kept.append(schedule.pk)
            Heartbeat.objects.get_or_create(job=job.name)
        ours.exclude(pk__in=kept).delete()
        Heartbeat.objects.exclude(job__in=jobs.registry).delete()


class Broker(ORM):  # type: ignore[misc]
    """The ORM broker, which also ticks by the second and wakes on commit.

    Our runs are never stored in the queue, so they go ahead of the host's tasks that are still in it.
    """

    _listener: Listener | None = None

    def get_connection(self, list_key: str | None = None) -> Any:
        if self._listener is None:
            return super().get_connection(list_key)
        # The stock method closes the connection each time, which the pusher cannot afford.
        return OrmQ.objects.using(Conf.ORM)

    def enqueue(self, task: str) -> Any:
        # Only the scheduler's ticks are ours, and it enqueues inside a transaction.
        if db.in_transaction():
            package = SignedPackage.loads(task)
            if package["func"] == TASK:
                return Heartbeat.objects.filter(job=package["args"][0]).update(requested=True)
        return super().enqueue(task)

    def dequeue(self) -> Any:
        if self.list_key != Conf.PREFIX:
            # Like our schedules, our runs belong to the default cluster.
            return super().dequeue()
        if self._listener is None:
            self._listener = Listener()
            self._scheduler = Scheduler(Conf.WORKERS)
            self._look_at = self._ask_at = self._poll_at = self._tick_at = 0.0
        try:
            tasks = self._runs(self._listener) + self._host_tasks()
            if tasks or self._tick():
                # Notifications are not read while there is work, so ask the jobs again.
                self._ask_at = 0.0
            elif self._listener.wait(Conf.POLL):
                self._look_at = self._ask_at = 0.0
                if not self._listener.is_proven:
                    # It has just connected.
                    notify()
        except db.UNAVAILABLE as error:
            # An exception would put the pusher to sleep for ten seconds.
            log.warning("database.unavailable", error=str(error))
            db.reconnect()
            time.sleep(1)
            return []
        return tasks

    def _runs(self, listener: Listener) -> list[tuple[None, str]]:
        now = time.monotonic()
        if now < self._look_at:
            return []
        self._look_at = now + HAND_OUT_GAP
        if now >= self._ask_at or not listener.is_proven:
            self._scheduler.forget()
            self._ask_at = now + ASK_ANYWAY
        return [(None, _package(job)) for job in self._scheduler.hand_out()]

    def _host_tasks(self) -> list[Any]:
        if time.monotonic() < self._poll_at:
            return []
        # The stock method sleeps when it finds nothing, and would miss a commit meanwhile.
        if self._has_tasks():
            self._tick()
            return list(super().dequeue() or [])
        self._poll_at = time.monotonic() + Conf.POLL / 2
        return []

    def _has_tasks(self) -> bool:
        free = f'SELECT 1 FROM {OrmQ._meta.db_table} WHERE "key" = %s AND "lock" < %s LIMIT 1'
        return bool(sql.run(free, [self.list_key, clock.now()]))

    def _tick(self) -> bool:
        """Request a run for each of our schedules that is due.

        This does not rely on django-q2's scheduler, which one broken schedule of the host's can stop.
        """
        if not Conf.SCHEDULER or time.monotonic() < self._tick_at:
            return False
        ours = Schedule.objects.filter(func=TASK, cluster__isnull=True, next_run__isnull=False).exclude(repeats=0)
        ticked = False
        if (first := ours.aggregate(at=Min("next_run"))["at"]) and first <= clock.now():
            with db.write_transaction():
                # Locked ones are another cluster's, or django-q2's scheduler's, which locks in an order of its own.
                for schedule in ours.filter(next_run__lte=clock.now()).select_for_update(skip_locked=True):
                    Schedule.objects.filter(pk=schedule.pk).update(next_run=schedule.calculate_next_run())
                    if not Heartbeat.objects.filter(job=schedule.name).update(requested=True):
                        Heartbeat.objects.get_or_create(job=schedule.name, defaults={"requested": True})
                    ticked, self._look_at = True, 0.0
        ahead = (first - clock.now()).total_seconds() if first else LONGEST_SLEEP
        self._tick_at = time.monotonic() + min(max(ahead, 0 if ticked else HAND_OUT_GAP), LONGEST_SLEEP)
        return ticked


def _package(job: Job) -> str:
    task = {"id": uuid.uuid4().hex, "name": job.name, "func": TASK, "args": (job.name,), "kwargs": {}}
    return str(SignedPackage.dumps(task | _task_options(job) | {"started": clock.now()}))
