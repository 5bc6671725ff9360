"""This app's jobs."""

from outbox.core.jobs import Job
from outbox.files import drain, queue, tidying
from outbox.files.models import PendingOp

JOBS = (
    # No timeout: an upload takes as long as it takes, and silence on its connection is what ends it.
    Job(
        name=queue.DRAIN,
        run=drain.drain,
        every=15,
        timeout=None,
        next_due=drain.next_due,
        owed=lambda: PendingOp.objects.owed().count(),
    ),
    Job(name="files.tidy", run=tidying.tidy, every=3600, budget=60, housekeeping=True),
)
