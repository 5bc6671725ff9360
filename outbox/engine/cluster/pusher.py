"""The process that finds work for the supervisor: our jobs on one thread, and the host's tasks on another."""

import os
import socket
import threading
import time
from contextlib import suppress
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from django.db import DEFAULT_DB_ALIAS, Error, connections
from django.utils import timezone
from django_q.brokers import get_broker
from django_q.conf import Conf, logger
from django_q.scheduler import scheduler as run_host_schedules
from django_q.status import Stat

from outbox.core import db, log
from outbox.engine import clock_steps, processes
from outbox.engine.cluster import tick
from outbox.engine.processes import Parent
from outbox.engine.scheduler import Scheduler
from outbox.models.heartbeat import Cluster

BEAT_EVERY = 5.0
# As in django-q2's sentinel.
HOST_SCHEDULES_EVERY = 30.0
# The most seconds for which a request to stop goes unnoticed.
_LONGEST_WAIT = 1.0
_AFTER_FAILURE = 5.0


def push(parent: Parent, cluster_id: UUID) -> None:
    processes.keep_connections(connections.settings[DEFAULT_DB_ALIAS])
    # The ORM broker sleeps this long on the thread that also runs the host's schedules and must show progress.
    Conf.POLL = min(Conf.POLL, _LONGEST_WAIT)
    tasks = threading.Thread(target=_HostTasks(parent, cluster_id).run, name="waybill-tasks", daemon=True)
    tasks.start()
    row = Cluster(id=cluster_id, name=Conf.CLUSTER_NAME, host=socket.gethostname(), pid=parent.pid)
    _schedule(parent, row)
    tasks.join()
    with suppress(Error):
        row.delete()


def _schedule(parent: Parent, row: Cluster) -> None:
    # Like our schedules, our runs belong to the default cluster.
    scheduler = Scheduler(tick) if Conf.CLUSTER_NAME == Conf.PREFIX else None
    beat_at = 0.0
    while not parent.stopping:
        parent.note_progress()
        try:
            if time.monotonic() >= beat_at:
                beat_at = time.monotonic() + BEAT_EVERY
                clock_steps.catch_up()
                if time.monotonic() - parent.heard_at < processes.STUCK_AFTER:
                    row.beat()
            if scheduler is None:
                time.sleep(_LONGEST_WAIT)
                continue
            for job in scheduler.hand_out():
                parent.send("run", job.name)
            scheduler.wait(_LONGEST_WAIT)
        except db.UNAVAILABLE as error:
            _wait_for_database(error)
        except Exception:
            # A migration may be missing. Exiting would stop the host's tasks and schedules too.
            logger.exception("Failed to schedule Waybill's jobs")
            connections.close_all()
            time.sleep(_AFTER_FAILURE)


def _wait_for_database(error: Exception) -> None:
    log.warning("database.unavailable", error=str(error))
    db.reconnect()
    time.sleep(1)


class _HostTasks:
    """django-q2's pusher, with its scheduler, and the statistics that `qinfo` and `qmonitor` show."""

    def __init__(self, parent: Parent, cluster_id: UUID) -> None:
        self.parent, self.cluster_id, self.started_at = parent, cluster_id, timezone.now()
        self.broker: Any = None
        self.wants_task = False
        self.busy: list[int] = []
        self.report_at = 0.0
        self.schedules_at = time.monotonic() + HOST_SCHEDULES_EVERY

    def run(self) -> None:
        while not self.parent.stopping:
            self.parent.note_progress()
            try:
                self.step()
            except db.UNAVAILABLE as error:
                _wait_for_database(error)
            except Exception:
                logger.exception("Failed to pull task from broker")
                self.broker = None
                connections.close_all()
                time.sleep(_AFTER_FAILURE)
        connections.close_all()

    def step(self) -> None:
        while message := self.parent.receive(0 if self.wants_task else _LONGEST_WAIT):
            wants_task, self.busy = message
            self.wants_task |= wants_task
        self.broker = self.broker or get_broker()
        if time.monotonic() >= self.report_at:
            self.report_at = time.monotonic() + 1
            self.report()
        if Conf.SCHEDULER and time.monotonic() >= self.schedules_at:
            self.schedules_at = time.monotonic() + HOST_SCHEDULES_EVERY
            if Conf.CLUSTER_NAME == Conf.PREFIX:
                # Ours go first, or django-q2 would queue them behind the host's tasks.
                tick()
            run_host_schedules(broker=self.broker)
        if self.wants_task and not self.parent.stopping and (tasks := self.broker.dequeue()):
            self.wants_task = False
            self.parent.send("tasks", [(ack_id, package) for ack_id, package in tasks])

    def report(self) -> None:
        empty, me = SimpleNamespace(qsize=int), SimpleNamespace(pid=os.getpid())
        sentinel = SimpleNamespace(
            pid=self.parent.pid,
            parent_pid=self.parent.pid,
            cluster_id=self.cluster_id,
            broker=self.broker,
            tob=self.started_at,
            reincarnations=0,
            status=lambda: Conf.WORKING if self.busy else Conf.IDLE,
            task_queue=empty,
            result_queue=empty,
            monitor=None,
            pusher=me,
            pool=[SimpleNamespace(pid=pid) for pid in self.busy],
        )
        Stat(sentinel).save()
