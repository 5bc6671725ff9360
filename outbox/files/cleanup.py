"""The hourly job, which deletes orphaned blobs, old trash and abandoned uploads."""

import contextlib
from collections import Counter
from datetime import UTC, datetime, timedelta

from outbox.core import db, log
from outbox.core.budget import Budget
from outbox.core.jobs import Counts
from outbox.errors import UnusableRemote
from outbox.files import availability, locks, queue, sweeping, tree
from outbox.files.backends import backend_for
from outbox.files.backends.base import TRASH, Failed
from outbox.files.models import PendingOp
from outbox.models import Remote
from outbox.options import options

WaitsFor = PendingOp.WaitsFor
UPLOADS_ABANDONED_AFTER = timedelta(days=1)


def tidy(budget: Budget) -> Counts:
    counts = Counter(swept=sweeping.sweep())
    # The order is random, so that one drive's large trash does not use up every budget.
    for remote in tree.drives().filter(mode=Remote.Mode.ACTIVE, down_since=None).order_by("?"):
        with contextlib.suppress(*db.UNAVAILABLE), db.write_transaction(), contextlib.suppress(locks.Busy):
            # The node that these wait for may have been moved or held with its folder, which unblocks nothing.
            waiting = PendingOp.objects.owed().filter(remote=remote, waits_for__in=[WaitsFor.MOVE_OUT, WaitsFor.NAME])
            queue.unblock(waiting)
        if budget.spent or remote.is_withdrawn or availability.is_throttled(remote):
            continue
        try:
            counts["emptied"] += _empty(remote, budget)
        except (Failed, UnusableRemote) as error:
            if isinstance(error, Failed) and error.retry_after is not None:
                availability.report(remote, error)
            log.warning("files.tidy_failed", remote=remote.name, error=str(error))
    return +counts


def _empty(remote: Remote, budget: Budget) -> int:
    backend, now, emptied = backend_for(remote.get_endpoint()), datetime.now(UTC), 0
    unfinished = {op.target: op.started_at or now for op in PendingOp.objects.started().filter(remote=remote)}
    # A half-done S3 move has a marker among the uploads, so keep everything since the oldest started operation.
    backend.sweep(min([now, *(at.astimezone(UTC) for at in unfinished.values())]) - UPLOADS_ABANDONED_AFTER)
    old = (now - timedelta(days=options().retention_days)).timestamp()
    for entry in backend.listdir(TRASH) or ():
        # Its name starts with the time at which it was trashed. Anything else in there is not ours.
        stamp, path = entry.name.partition("-")[0], f"{TRASH}/{entry.name}"
        is_ours = stamp.isascii() and stamp.isdigit() and len(stamp) >= 10
        if is_ours and int(stamp) < old and path not in unfinished and not budget.spent:
            backend.delete(path)
            emptied += 1
    return emptied
