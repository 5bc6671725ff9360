"""The registry of jobs. Each app registers its own when it loads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime

from outbox.core import clock
from outbox.core.budget import Budget

Counts = Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class Job:
    """A plain function with a time budget. It must be safe to run twice at once."""

    name: str
    run: Callable[[Budget], Counts]
    # Seconds between ticks: a divisor of a minute, of an hour in minutes, or of a day in hours.
    every: int
    budget: float = 5.0
    # Seconds after which django-q2 ends a run as hung; None for never. The default is over twice the longest
    # request, because a run may wait for the previous run's requests before its own.
    timeout: int | None = 900
    # When there is next something to do. A job that can tell is also run between ticks.
    next_due: Callable[[], datetime | None] | None = None
    # How many rows are owed, for a job that has a backlog.
    owed: Callable[[], int] | None = None
    # It delivers nothing, so an application's tests do not run it.
    housekeeping: bool = False
    # In a cluster it always has a run, which waits for work, so that none has to be started when work arrives.
    is_resident: bool = False

    def __post_init__(self) -> None:
        self.cron()

    def cron(self) -> str:
        for unit, span, form in ((1, 60, "* * * * * */{}"), (60, 60, "*/{} * * * *"), (3600, 24, "0 */{} * * *")):
            step, rest = divmod(self.every, unit)
            if not rest and 0 < step < span and span % step == 0:
                return form.format(step)
        raise ValueError(f"Job {self.name!r} cannot tick every {self.every} s: cron has no such step.")

    def is_due(self) -> bool:
        due_at = self.next_due() if self.next_due else None
        return due_at is not None and due_at <= clock.now()


registry: dict[str, Job] = {}


def register(job: Job) -> None:
    if registry.setdefault(job.name, job) is not job:
        raise ValueError(f"There is already a job named {job.name!r}.")
