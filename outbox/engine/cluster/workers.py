"""A worker: django-q2's own loop, which is given its tasks by the supervisor and saves its own results."""

import uuid
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections
from django.utils import timezone
from django_q.brokers import get_broker
from django_q.conf import Conf, logger
from django_q.monitor import save_cached, save_task
from django_q.signals import post_execute
from django_q.signing import BadSignature, SignedPackage
from django_q.utils import get_func_repr
from django_q.worker import worker

from outbox.core import db, jobs
from outbox.engine import processes, runs
from outbox.engine.cluster import TASK, task_options
from outbox.engine.processes import Parent

Task = dict[str, Any]


def run_jobs(parent: Parent, name: str) -> None:
    processes.keep_connections(connections.settings[DEFAULT_DB_ALIAS])
    _Jobs(parent, name).serve()


def run_tasks(parent: Parent, first: tuple[Any, str]) -> None:
    _Tasks(parent, first).serve()


class _Source:
    """Stands in for the task queue, the result queue and the timer that django-q2's loop expects."""

    value = -1

    def __init__(self, parent: Parent, first: Any) -> None:
        self.parent, self.next = parent, first
        parent.on_stop = runs.stop
        if parent.stopping:
            runs.stop()

    def serve(self) -> None:
        worker(self, self, self, Conf.TIMEOUT)

    def get_lock(self) -> AbstractContextManager[None]:
        return nullcontext()

    def get(self) -> Task | str:
        while (message := self.receive()) != "STOP":
            if task := self.unpack(message):
                self.parent.send("started", max(task.get("timeout", Conf.TIMEOUT) or 0, 0))
                return task
        return "STOP"

    def receive(self) -> Any:
        message, self.next = self.next, None
        if message is None and not self.parent.stopping:
            self.parent.send("idle")
            while (message := self.parent.receive(1)) is None and not self.parent.stopping:
                pass
        return message or "STOP"

    def unpack(self, message: Any) -> Task | None:
        raise NotImplementedError

    def put(self, task: Task) -> None:
        post_execute.send(sender="django_q", task=task)
        if task["success"]:
            logger.info("Processed '%s' (%s)", get_func_repr(task["func"]), task["name"])
        else:
            logger.error("Failed '%s' (%s) - %s", get_func_repr(task["func"]), task["name"], task["result"])


class _Jobs(_Source):
    """Our runs are never stored in the broker, and neither are their results."""

    def unpack(self, name: str) -> Task | None:
        if self.parent.stopping:
            return None
        job = jobs.registry[name]
        call = {"func": TASK, "args": (name,), "kwargs": {"resident": job.is_resident}}
        return {"id": uuid.uuid4().hex, "name": name, "started": timezone.now(), **call, **task_options(job)}

    def put(self, task: Task) -> None:
        super().put(task)
        if not task["success"]:
            # The connection may be to a server that a failover has made read-only.
            connections.close_all()
        elif task["kwargs"]["resident"] and task["result"] is not None:
            # The next run starts at once. It ends here if another has taken the job over.
            self.next = task["name"]


class _Tasks(_Source):
    def __init__(self, parent: Parent, first: tuple[Any, str]) -> None:
        super().__init__(parent, first)
        # The ORM broker connects at once, and the task in hand must not be lost to a restart of the database.
        db.patiently(self.connect)

    def connect(self) -> None:
        self.broker = get_broker()

    def unpack(self, message: tuple[Any, str]) -> Task | None:
        ack_id, package = message
        try:
            task: Task = SignedPackage.loads(package)
        except (TypeError, BadSignature):
            logger.exception("Failed to unpack a task")
            self.broker.fail(ack_id)
            return None
        return task | {"cluster": Conf.CLUSTER_NAME, "ack_id": ack_id}

    def put(self, task: Task) -> None:
        """What django-q2's monitor process does with a result."""
        self.parent.send("finished")
        # The supervisor answers when no other worker is saving.
        self.parent.receive(None)
        (save_cached if task.get("cached") else save_task)(task, self.broker)
        if (ack_id := task.pop("ack_id", None)) and (task["success"] or task.get("ack_failure")):
            db.patiently(lambda: self.broker.acknowledge(ack_id))
        super().put(task)
