"""This app's jobs."""

from outbox import snapshots
from outbox.console import retention
from outbox.console.alerts import watching
from outbox.engine.budget import Budget
from outbox.engine.jobs import Counts, Job
from outbox.messages import drain
from outbox.models import Message
from outbox.remotes import DRAIN, copy_declared


def _watch(budget: Budget) -> Counts:
    # Settings can change with a restart alone, and no `migrate`.
    copy_declared()
    return watching.watch(budget)


JOBS = (
    Job(name=DRAIN, run=drain.drain, every=15, next_due=drain.next_due, owed=lambda: Message.objects.owed().count()),
    Job(name=drain.ASSIST, run=drain.assist, every=30, next_due=drain.next_assist_due),
    Job(name=snapshots.PUSH, run=snapshots.push_due, every=30, next_due=snapshots.next_due),
    Job(name=watching.WATCH, run=_watch, every=15, housekeeping=True),
    Job(
        name=retention.PRUNE, run=retention.prune, every=3600, budget=10, next_due=retention.next_due, housekeeping=True
    ),
)
