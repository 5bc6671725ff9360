"""This app's jobs."""

from outbox.core.jobs import Job
from outbox.engine import executor
from outbox.files import cleanup, queue
from outbox.files.kinds import Files

JOBS = (
    # It has no timeout, because an upload may take hours. A request ends when its connection falls silent.
    executor.job_for(queue.DRAIN, [Files()], timeout=None),
    Job(name="files.tidy", run=cleanup.tidy, every=3600, budget=60, housekeeping=True),
)
