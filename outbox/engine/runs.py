"""One run of a job in a django-q2 worker, under the job's lease."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from django.db.models import Q

from outbox.core import clock, db, log, sql
from outbox.core.budget import Budget
from outbox.core.connections import meanwhile
from outbox.core.english import gettext_noop
from outbox.core.jobs import Counts, Job
from outbox.core.leases import from_now
from outbox.models.heartbeat import Heartbeat

# The lease is short and renewed, so a killed worker's job starts again within seconds.
LEASE = 3.0
RENEW_EVERY = 1.0
WAIT_AFTER_FAILURE = 5.0
# The seconds that one run of a resident job lasts. Its worker starts the next at once.
RESIDENT_BUDGET = 60.0
# A run that has not looked at its spent budget for this many seconds may be hung, so its job is handed over for it.
OVERDUE = 30.0

_stopping = False


def stop() -> None:
    """Have every run in this process start nothing more, and record what is in flight. A signal handler may call it."""
    global _stopping
    _stopping = True


class _ClusterBudget(Budget):
    """Lets the next run start while this one waits for a slow remote.

    Only one run of a job may be finishing at a time. The next goes on starting work until then, so the job
    always has a run that serves healthy remotes, and never takes more than two workers.
    """

    linger = 1.0

    def __init__(self, job: Job, heartbeat: Heartbeat, call_successor: Callable[[], None], *, resident: bool) -> None:
        super().__init__(RESIDENT_BUDGET if resident else job.budget)
        if resident:
            self.linger = math.inf
        # A resident run prefers to end when nothing is in flight, since a handover leaves a short gap.
        self._stay_until = time.monotonic() + 2 * RESIDENT_BUDGET if resident else 0.0
        # It may not end for a long time, so it clears the error of the run before as soon as it is under way.
        self._cleared = {"last_error": ""} if resident else {}
        self._heartbeat = heartbeat
        self._row = Heartbeat.objects.filter(job=job.name)
        self._call_successor = call_successor
        self._closing = False
        self._lock = threading.Lock()

    @property
    def remaining(self) -> float:
        return 0.0 if _stopping else super().remaining

    def end(self) -> None:
        self._stay_until = 0.0
        super().end()

    def hand_over(self) -> bool:
        if _stopping:
            # Another cluster can take the job while this run waits for its last requests.
            with suppress(*db.UNAVAILABLE):
                self._close()
            return True
        try:
            if time.monotonic() >= self._stay_until and self._close():
                return True
        except db.UNAVAILABLE:
            db.reconnect()
        self.extend(RENEW_EVERY)
        return False

    def _close(self) -> bool:
        with self._lock:
            if self._closing:
                return True
            mine = self._row.filter(lease=self._heartbeat.lease)
            vacant = Q(closing_until__isnull=True) | Q(closing_until__lte=clock.now())
            self._closing = bool(mine.filter(vacant).update(lease=None, due_at=None, closing_until=from_now(LEASE)))
        if self._closing:
            self._call_successor()
        return self._closing or not mine.exists()

    def beat(self) -> None:
        if time.monotonic() > self._deadline + OVERDUE:
            self._close()
        with self._lock:
            if self._closing:
                self._row.update(closing_until=from_now(LEASE), beat_at=clock.now())
            elif not self._heartbeat.write_if_leased(due_at=from_now(LEASE), beat_at=clock.now(), **self._cleared):
                self.end()

    def release(self, counts: Counts, error: str) -> None:
        report = {"beat_at": clock.now(), "counts": dict(counts), "last_error": error}
        if self._closing:
            self._row.update(closing_until=None, **report)
        else:
            due_at = from_now(WAIT_AFTER_FAILURE) if error else None
            self._heartbeat.write_if_leased(lease=None, due_at=due_at, **report)


def run_once(job: Job, call_successor: Callable[[], None] = lambda: None, *, resident: bool = False) -> Counts | None:
    """Run the job once and return its counts; None if it failed or another run has the lease."""
    try:
        heartbeat = _claim(job)
    except db.UNAVAILABLE as failure:
        log.warning("database.unavailable", error=str(failure))
        return None
    if heartbeat is None:
        return None
    budget = _ClusterBudget(job, heartbeat, call_successor, resident=resident)
    counts: Counts | None = None
    # This stays if django-q2's timeout, which is a SystemExit, ends the run.
    error = gettext_noop("The run was cut off.")
    with log.correlated():
        try:
            with meanwhile(budget.beat, every=RENEW_EVERY):
                counts = job.run(budget)
            error = ""
        except Exception as failure:
            log.exception("job.failed", job=job.name)
            error = ascii(failure)[:500]
        finally:
            # If this fails, the lease runs out by itself.
            with suppress(*db.UNAVAILABLE):
                budget.release(counts or {}, error)
    return counts


def _claim(job: Job) -> Heartbeat | None:
    with db.write_transaction():
        found = sql.take(Heartbeat, "WHERE job = %s", [job.name], wait=True)
        row = found[0] if found else Heartbeat.objects.select_for_update().get_or_create(job=job.name)[0]
        if not row.is_free:
            # The flag is cleared either way, so that the next request is not mistaken for this one.
            Heartbeat.objects.write([(row, {"requested": False})])
            return None
        now = clock.now()
        Heartbeat.objects.claim([row], seconds=LEASE, requested=False, started_at=now, beat_at=now)
        return row
