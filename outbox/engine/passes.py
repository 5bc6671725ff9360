"""One pass of a job in a django-q2 worker, under the job's lease."""

import threading

from django.db.models import Q
from django.utils import timezone

from outbox.engine import log
from outbox.engine.budget import Budget
from outbox.engine.db import meanwhile, write_transaction
from outbox.engine.heartbeats import Heartbeat
from outbox.engine.jobs import Counts, Job
from outbox.engine.listener import notify
from outbox.engine.rows import from_now

# The lease is short and renewed, so a killed worker's job starts again within seconds.
LEASE = 3.0
RENEW_EVERY = 1.0
REST_AFTER_FAILURE = 5.0


class _ClusterBudget(Budget):
    """Lets the next pass start while this one waits for a slow remote.

    Only one pass of a job may be closing at a time. The next stays open until then, so the job
    always has a pass that serves healthy remotes, and never takes more than two workers.
    """

    linger = 1.0

    def __init__(self, job: Job, heartbeat: Heartbeat) -> None:
        super().__init__(job.budget)
        self._heartbeat = heartbeat
        self._row = Heartbeat.objects.filter(job=job.name)
        self._closing = False
        self._lock = threading.Lock()

    def hand_over(self) -> bool:
        with self._lock:
            now = timezone.now()
            mine = self._row.filter(lease=self._heartbeat.lease)
            vacant = Q(closing_until__isnull=True) | Q(closing_until__lte=now)
            self._closing = bool(mine.filter(vacant).update(lease=None, due_at=now, closing_until=from_now(LEASE)))
            if self._closing or not mine.exists():
                notify()
                return True
        self.extend(RENEW_EVERY)
        return False

    def beat(self) -> None:
        with self._lock:
            if self._closing:
                self._row.update(closing_until=from_now(LEASE), beat_at=timezone.now())
            elif not self._heartbeat.write_if_held(due_at=from_now(LEASE), beat_at=timezone.now()):
                self.end()

    def release(self, counts: Counts, error: str) -> None:
        report = {"beat_at": timezone.now(), "counts": dict(counts), "last_error": error}
        if self._closing:
            self._row.update(closing_until=None, **report)
        else:
            due_at = from_now(REST_AFTER_FAILURE if error else 0)
            self._heartbeat.write_if_held(lease=None, due_at=due_at, **report)


def run_pass(job: Job) -> Counts | None:
    """Run the job once and return its counts; None if it failed or another pass has it."""
    heartbeat = _claim(job)
    if heartbeat is None:
        return None
    budget = _ClusterBudget(job, heartbeat)
    counts: Counts | None = None
    # Stands if django-q2's timeout, a SystemExit, ends the pass.
    error = "The pass was cut off."
    with log.correlated():
        try:
            with meanwhile(budget.beat, every=RENEW_EVERY):
                counts = job.run(budget)
            error = ""
        except Exception as failure:
            log.exception("job.failed", job=job.name)
            error = ascii(failure)[:500]
        finally:
            budget.release(counts or {}, error)
    return counts


def _claim(job: Job) -> Heartbeat | None:
    with write_transaction():
        row = Heartbeat.objects.select_for_update().get_or_create(job=job.name)[0]
        if not row.is_free:
            # The request is answered either way, so that the next one is not taken for a repeat.
            Heartbeat.objects.write([(row, {"requested": False})])
            return None
        now = timezone.now()
        Heartbeat.objects.claim([row], seconds=LEASE, requested=False, started_at=now, beat_at=now)
        return row
