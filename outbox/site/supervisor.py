"""Running `qcluster` as a child, and restarting it when it dies or hangs."""

import contextlib
import os
import signal
import subprocess
from datetime import timedelta

from django.db.models import Max

from outbox.core import clock, db, log
from outbox.core.connections import meanwhile
from outbox.models import Heartbeat, Remote
from outbox.monitoring import status
from outbox.monitoring.alerts import watcher
from outbox.site import child

# This is three missed heartbeats. django-q2 cannot detect such a stall: when an idle worker is killed,
# the others wait for ever on its lock and still look alive.
STALL = timedelta(seconds=45)
# This keeps a cluster that cannot start from being restarted in a tight loop.
RESTART_GAP = timedelta(seconds=3)
STOP_MARGIN = 15.0
WATCH_EVERY = 10.0


def alert_if_dead() -> None:
    """Send the alert from this process, because a dead cluster cannot send it."""
    try:
        if not status.is_healthy():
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
        self._watched_since = clock.now()

    def check(self) -> None:
        if self.process.poll() is not None:
            if clock.now() - self._watched_since < RESTART_GAP:
                return
            log.warning("cluster.restarted", cause=f"it exited with status {self.process.returncode}")
        elif self._has_stalled():
            log.warning("cluster.restarted", cause="its heartbeat stopped")
        else:
            return
        self.kill()
        self.start()

    def _has_stalled(self) -> bool:
        try:
            newest = Heartbeat.objects.aggregate(at=Max("beat_at"))["at"]
            if clock.now() - max(newest or self._watched_since, self._watched_since) <= STALL:
                return False
            asked_at = clock.now()
            with db.write_transaction():
                if clock.now() - asked_at < timedelta(seconds=0.5):
                    return True
        except db.UNAVAILABLE:
            db.reconnect()
        # The database is down or locked, so workers cannot write either. A restart would lose their results.
        self._watched_since = clock.now()
        return False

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
