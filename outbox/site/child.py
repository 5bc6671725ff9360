"""Child processes of `up`, which stop if it is killed. Run as a program, this module runs `qcluster`."""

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
    # The child gets our import path. -P leaves out the current folder, where a secrets.py would break it.
    search = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module],
        env={"DJANGO_SETTINGS_MODULE": SETTINGS, **environment, "PYTHONPATH": search},
        stdin=subprocess.PIPE,
        # Ctrl-C must reach `up` alone, which stops its children in order.
        start_new_session=True,
        **options,
    )


def stop_when_orphaned() -> None:
    def watch() -> None:
        # Standard input is a pipe from `up`, which never writes to it. The read returns when `up` exits.
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    stop_when_orphaned()
    execute_from_command_line(["waybill", "qcluster", "--skip-checks"])
