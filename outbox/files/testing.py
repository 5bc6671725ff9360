"""Helpers for the tests of an application that writes files. They work in `TestCase` and in pytest."""

from outbox import testing
from outbox.core import clock
from outbox.core.jobs import Counts
from outbox.engine.actions import probe_now
from outbox.files import tree
from outbox.files.fakes import local_drive
from outbox.files.models import PendingOp

__all__ = ["drain", "local_drive"]


def drain(*, timeout: float = 30.0) -> Counts:
    """Like `outbox.testing.drain`, but it skips debounces, backoffs and the waits of an outage, once."""
    tree.drives().update(held_until=None)
    for remote in tree.drives().filter(down_since__isnull=False):
        probe_now(remote)
    now = clock.now()
    PendingOp.objects.owed().filter(ready_at__gt=now).update(ready_at=now)
    PendingOp.objects.not_in_flight().filter(due_at__gt=now).update(due_at=now)
    return testing.drain(timeout=timeout)
