"""Running every job in this process, with no cluster."""

import time
from collections import Counter

from outbox.core import clock, jobs, log
from outbox.core.budget import Budget
from outbox.core.jobs import Counts, Job
from outbox.engine import clock_steps

PAUSE = 0.2


class _Slice(Budget):
    """A job's share of a longer budget. No other run takes over from it, so it ends only when nothing is in flight."""

    def __init__(self, seconds: float, whole: Budget) -> None:
        super().__init__(seconds)
        self._whole = whole

    @property
    def remaining(self) -> float:
        return min(super().remaining, self._whole.remaining)

    def hand_over(self) -> bool:
        return self._whole.spent


def owed() -> int:
    return sum(job.owed() for job in jobs.registry.values() if job.owed)


def run_all(budget: Budget) -> Counts:
    """Run each job, then go on while something that is owed falls due within the budget."""
    counts: Counter[str] = Counter()
    clock_steps.catch_up()
    for job in jobs.registry.values():
        counts.update(_run(job, budget))
    while not budget.spent and (waiting := [job for job in jobs.registry.values() if _falls_due(job, budget)]):
        time.sleep(min(PAUSE, budget.remaining))
        for job in filter(Job.is_due, waiting):
            counts.update(_run(job, budget))
    return counts


def _falls_due(job: Job, budget: Budget) -> bool:
    due_at = job.next_due() if job.next_due and job.owed and job.owed() else None
    return due_at is not None and (due_at - clock.now()).total_seconds() < budget.remaining


def _run(job: Job, budget: Budget) -> Counts:
    with log.correlated():
        try:
            return job.run(_Slice(job.budget, budget))
        except Exception:
            log.exception("job.failed", job=job.name)
            return {"errors": 1}
