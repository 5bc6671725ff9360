"""What the project's processes write down for the soak: what each is doing, and any exception."""

import logging
import os
import threading
import traceback
from pathlib import Path

from django.db import connection
from django_q import signals

from outbox.core import db
from outbox.engine import cluster
from outbox.engine.cluster import pusher

PUSHER, TASK = "the pusher", "a task of the host's"
# The text of an exception that the application's own code raises as a fault.
DELIBERATE = "On purpose"


def watch():
    pusher.push = push
    for signal in (signals.post_spawn, signals.post_execute_in_worker):
        signal.connect(note_idle)
    signals.pre_execute.connect(note_busy)
    signals.post_execute_in_worker.connect(note_failure)
    threading.excepthook = lambda ended: logging.error("A thread ended", exc_info=ended.exc_value)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(process)d %(message)s")
    logging.getLogger().addHandler(Exceptions(logging.ERROR))


def note(doing):
    folder = Path("workers", str(os.getpgrp()), str(os.getppid()))
    folder.mkdir(parents=True, exist_ok=True)
    # It is renamed into place, since an empty note means an idle worker.
    (draft := folder / f"draft {os.getpid()}").write_text(doing)
    draft.replace(folder / str(os.getpid()))


def note_idle(**kwargs):
    note("")


def note_busy(task, **kwargs):
    if task["func"] == cluster.TASK:
        note(task["args"][0])
        Path("last run").touch()
    else:
        note(TASK)


def push(*arguments, real=pusher.push):
    note(PUSHER)
    real(*arguments)


def is_absence(error):
    """Whether the database was away or busy. SQLite raises the same class for a mistaken query."""
    return isinstance(error, db.UNAVAILABLE) and (connection.vendor != "sqlite" or "locked" in str(error))


def write_down(line):
    with Path("exceptions").open("a") as file:
        print(line, file=file)


def note_failure(task, **kwargs):
    """django-q2 keeps only the text of what a task raises."""
    said = "" if task["success"] else str(task["result"]).rstrip()
    if said and not any(f"django.db.utils.{kind.__name__}" in said for kind in db.UNAVAILABLE):
        write_down(f"{task['name']} raised {said.splitlines()[-1]:.300}")


class Exceptions(logging.Handler):
    def emit(self, record):
        error = record.exc_info and record.exc_info[1]
        if error and not is_absence(error) and str(error) != DELIBERATE:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            write_down(f"{error!r:.300} in {Path(frame.filename).name}:{frame.lineno}")
