"""All that we know of django-q2: our schedules, our task, and our broker.

This leans on internals, which tests/engine/test_cluster.py pins and pyproject.toml bounds:

- `dequeue()` is called in a loop by one supervised process, which never looks at a signal.
- A task is a signed dict. One with no ack id is not acknowledged, and `save=False` stores no result.
- Its scheduler runs every 30 s in another process, and enqueues through the broker inside a transaction.
"""

import time
import uuid
from typing import Any

from django.db import transaction
from django.utils import timezone
from django_q.brokers.orm import ORM
from django_q.conf import Conf
from django_q.models import OrmQ, Schedule
from django_q.signing import SignedPackage
from django_q.tasks import async_task

from outbox.engine import db, jobs, log
from outbox.engine.heartbeats import Heartbeat
from outbox.engine.jobs import Counts, Job
from outbox.engine.listener import Listener, notify
from outbox.engine.passes import run_pass

TASK = "outbox.engine.cluster.run_job"
BROKER = "outbox.engine.cluster.Broker"
# Seconds before a job is handed out again: at the least, and if the last pass never started.
HAND_OUT_GAP = 0.1
HAND_OUT_LOST = 10.0


def run_job(name: str) -> Counts | None:
    """The one django-q2 task."""
    job = jobs.registry.get(name)
    if job is None:
        return None
    counts = run_pass(job, _Wake(name))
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
    """Queue a pass on a stock broker, unless one is queued or running; that one looks again as it ends."""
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
            # Made first and changed after, because a new cron schedule would put its first run off.
            schedule = ours.filter(name=job.name).first() or ours.create(func=TASK, name=job.name)
            if schedule.cron != job.cron() or schedule.next_run is None:
                schedule.next_run = timezone.now()
            # The next run of a cron schedule is reckoned from now, so missed ticks are not made up.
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

    Our passes are never stored in the queue, so they go ahead of the host's tasks that are still in it.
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
            # Like our schedules, our passes belong to the default cluster.
            return super().dequeue()
        if self._listener is None:
            self._listener = Listener()
            self._handed_out: dict[str, tuple[float, Any]] = {}
            self._look_at = self._poll_at = self._tick_at = 0.0
        try:
            tasks = self._passes() + self._host_tasks()
            if not tasks and not self._tick() and self._listener.wait(Conf.POLL):
                self._look_at = 0.0
        except db.UNAVAILABLE as error:
            # An exception would put the pusher to sleep for ten seconds.
            log.warning("database.unavailable", error=str(error))
            db.reconnect()
            time.sleep(1)
            return []
        return tasks

    def _passes(self) -> list[tuple[None, str]]:
        if time.monotonic() < self._look_at:
            return []
        self._look_at = time.monotonic() + HAND_OUT_GAP
        heartbeats = Heartbeat.objects.of_every_job()
        # Work that can wait for a tick leaves one worker free for ticks.
        spare = max(Conf.WORKERS - 1, 1) - sum(heartbeat.is_in_flight for heartbeat in heartbeats)
        passes = []
        for heartbeat in sorted(heartbeats, key=lambda heartbeat: self._handed_out.get(heartbeat.job, (0.0,))[0]):
            job = jobs.registry[heartbeat.job]
            if self._may_hand_out(heartbeat) and (heartbeat.requested or (spare > 0 and _is_due(job))):
                self._handed_out[job.name] = (time.monotonic(), heartbeat.started_at)
                passes.append((None, _package(job)))
                spare -= 1
        return passes

    def _may_hand_out(self, heartbeat: Heartbeat) -> bool:
        if heartbeat.job not in self._handed_out:
            return heartbeat.is_free
        at, started_before = self._handed_out[heartbeat.job]
        gap = HAND_OUT_LOST if heartbeat.started_at == started_before else HAND_OUT_GAP
        return heartbeat.is_free and time.monotonic() - at >= gap

    def _host_tasks(self) -> list[Any]:
        if time.monotonic() < self._poll_at:
            return []
        # The stock method sleeps when it finds nothing, deaf to commits.
        if self.get_connection().filter(key=self.list_key, lock__lt=timezone.now()).exists():
            self._tick()
            return list(super().dequeue() or [])
        self._poll_at = time.monotonic() + Conf.POLL / 2
        return []

    def _tick(self) -> bool:
        """Request a pass for each of our schedules that is due.

        Not through django-q2's scheduler: one broken schedule of the host's stops all of that.
        """
        if not Conf.SCHEDULER or time.monotonic() < self._tick_at:
            return False
        ours = Schedule.objects.filter(func=TASK, cluster__isnull=True, next_run__isnull=False).exclude(repeats=0)
        ticked, pause = False, 1.0
        for schedule in ours:
            ahead = (schedule.next_run - timezone.now()).total_seconds()
            if ahead > 0:
                pause = min(pause, ahead)
                continue
            with db.write_transaction():
                unmoved = ours.filter(pk=schedule.pk, next_run=schedule.next_run)
                if unmoved.update(next_run=schedule.calculate_next_run()):
                    Heartbeat.objects.update_or_create(job=schedule.name, defaults={"requested": True})
                    ticked, self._look_at = True, 0.0
        self._tick_at = time.monotonic() + pause
        return ticked


def _is_due(job: Job) -> bool:
    try:
        return job.is_due()
    except db.UNAVAILABLE:
        raise
    except Exception:
        # The pass will meet the same fault, report it, and rest.
        return True


def _package(job: Job) -> str:
    task = {"id": uuid.uuid4().hex, "name": job.name, "func": TASK, "args": (job.name,), "kwargs": {}}
    return str(SignedPackage.dumps(task | _task_options(job) | {"started": timezone.now()}))
