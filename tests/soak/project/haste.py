"""Waits that have no setting, cut from minutes and hours to seconds. No decision changes."""

import sys
from datetime import timedelta

from capabilities import registry
from capabilities.kinds import drift
from escrow import crossings, orders
from outbox.files import cleanup, sweeping
from outbox.files.kinds import Files
from outbox.remotes import health
from tests.soak.project import LEASE_MARGIN


def change(owner, **values):
    """It fails on a name that has gone, and changes a frozen value in place, for all who have imported it."""
    for name, value in values.items():
        getattr(owner, name)
        (setattr if isinstance(owner, type) else object.__setattr__)(owner, name, value)


def shorten_waits():
    for name, module in list(sys.modules.items()):
        if name.startswith(("outbox.", "escrow.", "capabilities.")) and hasattr(module, "LEASE_MARGIN"):
            change(module, LEASE_MARGIN=LEASE_MARGIN)
    for backoff in (health.PROBES, crossings.REPEATS, orders.BACKOFF, registry.RETRY, Files.retry):
        change(backoff, base=0.5, cap=2)
    change(drift, SOON=2, LATEST=timedelta(seconds=10))
    change(sweeping, ABANDONED_AFTER=3)
    change(cleanup, UPLOADS_ABANDONED_AFTER=timedelta())
