"""What the project's processes write down for the soak: which worker is busy, and any exception."""

import logging
import os
import traceback
from pathlib import Path

from django_q import signals

from outbox.engine import db


def watch():
    for signal in (signals.post_spawn, signals.post_execute_in_worker):
        signal.connect(note_idle)
    signals.pre_execute.connect(note_busy)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(process)d %(message)s")
    logging.getLogger().addHandler(Exceptions(logging.ERROR))


def notes():
    folder = Path("workers", str(os.getpgrp()))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def note_idle(**kwargs):
    (notes() / str(os.getpid())).write_text("")


def note_busy(task, **kwargs):
    (notes() / str(os.getpid())).write_text(task["args"][0])
    (notes() / "pass").touch()


class Exceptions(logging.Handler):
    def emit(self, record):
        error = record.exc_info and record.exc_info[1]
        if error and not isinstance(error, db.UNAVAILABLE):
            frame = traceback.extract_tb(error.__traceback__)[-1]
            with Path("exceptions").open("a") as file:
                print(f"{error!r:.300} in {Path(frame.filename).name}:{frame.lineno}", file=file)
