"""The main process of `qcluster`, in place of django-q2's sentinel.

django-q2's processes share queues, and one that is killed can keep a queue's lock for ever. Here the supervisor
has a connection to each child, and replaces any child that dies or hangs. It uses no database, so that it never
waits for one and has nothing that a fork could share.

Our jobs and the host's tasks have separate workers. Both sorts are started when they are first needed.
"""

import math
import os
import signal
import time
import uuid
from collections import deque
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from django.conf import settings
from django_q.cluster import set_cpu_affinity
from django_q.conf import Conf, prometheus_multiprocess, psutil

from outbox.core import db, jobs, log
from outbox.engine import processes

PUSHER = "outbox.engine.cluster.pusher.push"
JOB_WORKER = "outbox.engine.cluster.workers.run_jobs"
TASK_WORKER = "outbox.engine.cluster.workers.run_tasks"

# Seconds without a sign of life after which one of our own processes is killed.
SILENCE = 20.0
# Seconds past a task's timeout after which its worker is killed. django-q2's own alarm cannot end every task.
OVERTIME = 15.0
# The most seconds for which a worker that is saving a result, and calling its hook, keeps the others waiting.
LONGEST_SAVE = 30.0
# Most runs take milliseconds, so one waits this many seconds for a worker before another is started.
WAIT_FOR_WORKER = 0.15
# The age in seconds from which a job worker exits if another is idle too. Counting from its last run would keep them
# all, because many jobs tick in the same second.
RETIRE_AFTER = 40.0
# The most workers for one job: one that runs it, one that finishes its last requests, and one in case either hangs.
WORKERS_PER_JOB = 3
# The least seconds between two starts of the pusher, which may be failing at once.
RESTART_GAP = 3.0


def serve(name: str | None, *, once: bool) -> None:
    # As django-q2's command does: fail now if tasks cannot be signed, and pass the name on.
    settings.SECRET_KEY  # noqa: B018
    if name:
        os.environ["Q_CLUSTER_NAME"] = name
    Supervisor().run(once=once)


class _Child:
    """Its times are on the supervisor's own clock."""

    def __init__(self, role: str, now: float, *arguments: Any) -> None:
        self.role = role
        daemon = role != TASK_WORKER or Conf.DAEMONIZE_WORKERS
        self.process, self.connection = processes.start(role, *arguments, daemon=daemon)
        # A spawned child must load Django before it can give a sign of life.
        self.started_at, self.heard_at = now, now + SILENCE
        # The name of the job that it is running.
        self.job = ""
        self.idle_since: float | None = None
        self.deadline: float | None = None
        # A task that it was sent while it was idle, and has not started.
        self.task: Any = None
        self.saves_until = 0.0

    def send(self, message: Any) -> None:
        self.idle_since = None
        try:
            self.connection.send(message)
        except OSError:
            self.process.kill()


class Supervisor:
    def __init__(self) -> None:
        self.id = uuid.uuid4()
        self.children: list[_Child] = []
        self.stopping = False
        # Seconds of running. A pause of the whole machine does not count, or every child would seem to hang.
        self.now = 0.0
        # What waits for a worker: jobs, with the time since when, and the host's tasks.
        self.runs: dict[str, float] = {}
        self.tasks: deque[Any] = deque()
        # The task workers that wait to save a result.
        self.finished: list[_Child] = []
        # Whether the pusher is looking for a task, and which task workers it knows to be busy.
        self.wants_task = False
        self.told_busy: list[int] = []
        self.pusher_at = self.grow_at = 0.0

    def run(self, *, once: bool = False) -> None:
        before = {number: signal.signal(number, self.on_signal) for number in processes.STOP_SIGNALS}
        try:
            while not self.stopping:
                self.step()
                self.stopping |= once
            for child in self.children:
                if child.role != TASK_WORKER:
                    child.process.terminate()
            while self.children or self.tasks:
                self.step()
        finally:
            for child in self.children:
                child.process.kill()
                child.process.join()
            for number, handler in before.items():
                signal.signal(number, handler)

    def on_signal(self, number: int, frame: object) -> None:
        self.stopping = True

    def step(self) -> None:
        started = time.monotonic()
        self.let_one_save()
        self.hand_out_tasks()
        if not self.stopping:
            self.hand_out_runs()
            self.keep_pusher()
        sources = [source for child in self.children for source in (child.connection, child.process.sentinel)]
        ready = wait(sources, WAIT_FOR_WORKER / 3 if self.runs else 0.5)
        self.now += min(time.monotonic() - started, 1.0)
        for child in list(self.children):
            if child.connection in ready:
                self.read(child)
            elif child.process.is_alive():
                self.check(child)
            # A last message that has arrived since the wait is read in the next step.
            elif not child.connection.poll():
                self.remove(child)

    def having(self, role: str) -> list[_Child]:
        return [child for child in self.children if child.role == role]

    def idle(self, role: str) -> _Child | None:
        """The oldest idle worker, so that younger ones can retire."""
        return next((child for child in self.having(role) if child.idle_since is not None), None)

    def start(self, role: str, *arguments: Any) -> _Child:
        self.children.append(child := _Child(role, self.now, *arguments))
        if role == TASK_WORKER and psutil and Conf.CPU_AFFINITY:
            set_cpu_affinity(Conf.CPU_AFFINITY, [each.process.pid for each in self.having(role)])
        return child

    def keep_pusher(self) -> None:
        if not self.having(PUSHER) and self.now >= self.pusher_at:
            self.start(PUSHER, self.id)
            self.pusher_at, self.wants_task, self.told_busy = self.now + RESTART_GAP, False, []
        busy = [child.process.pid for child in self.having(TASK_WORKER) if child.idle_since is None]
        # A task is taken from the broker only when it can start, so none waits here while another cluster is idle.
        wants_task = not (self.wants_task or self.tasks) and len(busy) < Conf.WORKERS
        for pusher in self.having(PUSHER) if wants_task or busy != self.told_busy else ():
            pusher.send((wants_task, busy))
            self.wants_task, self.told_busy = self.wants_task or wants_task, busy

    def let_one_save(self) -> None:
        """django-q2 saves results one at a time. Otherwise those of `async_iter` would overwrite each other."""
        if self.finished and all(child.saves_until <= self.now for child in self.children):
            child = self.finished.pop(0)
            child.send("SAVE")
            child.saves_until = self.now + LONGEST_SAVE
            child.deadline = self.now + (Conf.TIMEOUT or math.inf) + db.PATIENCE

    def hand_out_tasks(self) -> None:
        while self.tasks:
            if child := self.idle(TASK_WORKER):
                child.task = self.tasks.popleft()
                child.send(child.task)
            elif len(self.having(TASK_WORKER)) < Conf.WORKERS:
                self.start(TASK_WORKER, self.tasks.popleft())
            else:
                return

    def hand_out_runs(self) -> None:
        for name, since in list(self.runs.items()):
            if child := self.idle(JOB_WORKER):
                child.send(name)
            elif self.needs_worker(name, since):
                child, self.grow_at = self.start(JOB_WORKER, name), self.now + WAIT_FOR_WORKER
            else:
                continue
            child.job = name
            del self.runs[name]

    def needs_worker(self, name: str, since: float) -> bool:
        if jobs.registry[name].is_resident or self.now >= max(since + WAIT_FOR_WORKER, self.grow_at):
            return True
        return all(child.job and jobs.registry[child.job].is_resident for child in self.having(JOB_WORKER))

    def read(self, child: _Child) -> None:
        try:
            message = child.connection.recv()
        except (EOFError, OSError):
            # It is exiting, or has hung in the middle of a message.
            child.process.join(1)
            self.remove(child)
            return
        child.heard_at = self.now
        match message:
            case "run", name if sum(each.job == name for each in self.children) < WORKERS_PER_JOB:
                self.runs.setdefault(name, self.now)
            case ("pulse",) if child.role == PUSHER:
                # The pusher writes the cluster's heartbeat only while it hears from us.
                child.send((False, self.told_busy))
            case "tasks", tasks:
                self.tasks += tasks
                self.wants_task = False
            case "started", timeout:
                child.deadline = self.now + timeout + OVERTIME if timeout else math.inf
                child.task = None
            case ("finished",):
                child.deadline = None
                self.finished.append(child)
            case ("idle",):
                child.job, child.idle_since, child.deadline = "", self.now, None
                child.task, child.saves_until = None, 0.0

    def check(self, child: _Child) -> None:
        # A task of the host's may hold the interpreter's lock until its timeout.
        may_be_silent = child.role == TASK_WORKER and child.deadline is not None
        if child.deadline is not None and self.now > child.deadline:
            self.remove(child, "it ran past its timeout")
        elif self.now - child.heard_at > SILENCE and not may_be_silent:
            self.remove(child, "it hung")
        elif child.idle_since is not None:
            is_old = child.role == JOB_WORKER and self.now - child.started_at > RETIRE_AFTER
            if self.stopping or (is_old and self.idle(JOB_WORKER) is not child):
                child.send("STOP")
                child.deadline = self.now + OVERTIME

    def remove(self, child: _Child, cause: str = "") -> None:
        child.process.kill()
        child.process.join()
        if cause or child.process.exitcode:
            cause = cause or f"it exited with status {child.process.exitcode}"
            log.warning("process.lost", pid=child.process.pid, job=child.job, cause=cause)
        if child.role == PUSHER and child.process.exitcode < 0:
            self.pusher_at = self.now
        if prometheus_multiprocess and os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
            with suppress(OSError):
                prometheus_multiprocess.mark_process_dead(child.process.pid)
        if child.task:
            # The worker was already exiting, and some brokers keep no copy of a task.
            self.tasks.appendleft(child.task)
        if child in self.finished:
            self.finished.remove(child)
        self.children.remove(child)
        child.connection.close()
        child.process.close()
