"""`qcluster`, as `up` runs it: it stops by itself if `up` is killed."""

import os
import signal
import threading

from django.core.management import execute_from_command_line


def stop_when_orphaned() -> None:
    # Standard input is a pipe from `up`, which writes nothing. It ends when `up` does.
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "outbox.site.settings")
    threading.Thread(target=stop_when_orphaned, daemon=True).start()
    execute_from_command_line(["waybill", "qcluster", "--skip-checks"])
