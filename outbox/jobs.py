"""This app's jobs."""

from outbox.core.budget import Budget
from outbox.core.jobs import Counts, Job
from outbox.engine import bulk_actions
from outbox.engine.executor import close_orphaned_breakers, job_for
from outbox.messages import assisting, expiry
from outbox.messages import kinds as messages
from outbox.monitoring import retention
from outbox.monitoring.alerts import watcher
from outbox.remotes.lookup import DRAIN, copy_declared
from outbox.snapshots import kinds as snapshots


def _watch(budget: Budget) -> Counts:
    # Settings can change with a restart alone, and no `migrate`.
    copy_declared()
    close_orphaned_breakers()
    expiry.expire_due()
    return watcher.watch(budget)


JOBS = (
    job_for(DRAIN, [messages.Messages()], run=messages.drain, is_resident=True),
    Job(name=messages.ASSIST, run=assisting.assist, every=3600, budget=30),
    job_for(snapshots.PUSH, [snapshots.Snapshots()], every=30, run=snapshots.push_due, owed=None),
    Job(name=bulk_actions.JOB, run=bulk_actions.run, every=60, next_due=bulk_actions.next_due, housekeeping=True),
    Job(name=watcher.WATCH, run=_watch, every=15, housekeeping=True),
    Job(
        name=retention.PRUNE, run=retention.prune, every=3600, budget=10, next_due=retention.next_due, housekeeping=True
    ),
)
