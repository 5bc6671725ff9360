"""Running `qcluster` as a child, and restarting it when it exits."""

import contextlib
import os
import signal
import subprocess
import time

from outbox.core import db, log
from outbox.core.connections import meanwhile
from outbox.engine import clock_steps
from outbox.models import Remote
from outbox.monitoring import status
from outbox.monitoring.alerts import watcher
from outbox.site import child

# This keeps a cluster that cannot start from being restarted in a tight loop.
RESTART_GAP = 3.0
STOP_MARGIN = 15.0
WATCH_EVERY = 10.0


def alert_if_dead() -> None:
    """Send the alert from this process, because a dead cluster cannot send it."""
    try:
        if not status.is_healthy():
            clock_steps.catch_up()
            watcher.watch_from_outside()
    except db.UNAVAILABLE:
        raise
    except Exception:
        log.exception("job.failed", job=watcher.WATCH)


class Supervisor:
    def __init__(self) -> None:
        self.start()
        self._watching = contextlib.ExitStack()
        # This runs on a thread, because a mail server may be slow.
        self._watching.enter_context(meanwhile(alert_if_dead, every=WATCH_EVERY))

    def start(self) -> None:
        self.process = child.start(child.__name__, environment=os.environ)
        self._started_at = time.monotonic()

    def check(self) -> None:
        if self.process.poll() is not None and time.monotonic() - self._started_at >= RESTART_GAP:
            log.warning("cluster.restarted", cause=f"it exited with status {self.process.returncode}")
            self.kill()
            self.start()

    def stop(self) -> None:
        """Stop the cluster, and wait as long as its requests in flight can take."""
        self.process.terminate()
        self._watching.close()
        timeouts = [0.0]
        with contextlib.suppress(*db.UNAVAILABLE):
            timeouts += [remote.config.timeout for remote in Remote.objects.all()]
        try:
            # A run may wait for the previous run's slowest request, and then for its own.
            self.process.wait(2 * max(timeouts) + STOP_MARGIN)
        except subprocess.TimeoutExpired:
            log.warning("cluster.killed", cause="it did not stop in time")
        self.kill()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
