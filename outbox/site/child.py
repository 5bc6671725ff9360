"""The processes that `up` starts, which stop by themselves if it is killed. Run as a program, this is its cluster."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from django.core.management import execute_from_command_line

from outbox.site.cli import SETTINGS


def start(module: str, *, environment: Mapping[str, str], **options: Any) -> "subprocess.Popen[bytes]":
    # It imports what we do, and with -P nothing else: a secrets.py in the current folder would break it.
    search = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module],
        env={"DJANGO_SETTINGS_MODULE": SETTINGS, **environment, "PYTHONPATH": search},
        stdin=subprocess.PIPE,
        # A signal that reaches the whole group hangs django-q2.
        start_new_session=True,
        **options,
    )


def stop_when_orphaned() -> None:
    def watch() -> None:
        # Standard input is a pipe from `up`, which writes nothing. It ends when `up` does.
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    stop_when_orphaned()
    execute_from_command_line(["waybill", "qcluster", "--skip-checks"])
