"""Helpers for the tests of an application that writes files. They work in `TestCase` and in pytest."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.conf import settings
from django.test import override_settings
from django.utils import timezone

from outbox import testing
from outbox.core.jobs import Counts
from outbox.engine.actions import probe_now
from outbox.files import tree
from outbox.files.models import PendingOp

__all__ = ["drain", "local_drive"]


@contextmanager
def local_drive(remote: str) -> Iterator[Path]:
    """Declare `remote` as a new temporary folder, which is yielded, with a staging folder of its own."""
    current = getattr(settings, "OUTBOX", {})
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as staging:
        remotes = {**current.get("REMOTES", {}), remote: {"URL": Path(root).as_uri()}}
        with override_settings(OUTBOX={**current, "REMOTES": remotes, "STAGING_DIR": staging}):
            yield Path(root)


def drain(*, timeout: float = 30.0) -> Counts:
    """Like `outbox.testing.drain`, but what is settling, backing off or held by an outage gets one try at once."""
    tree.drives().update(held_until=None)
    for remote in tree.drives().filter(down_since__isnull=False):
        probe_now(remote)
    now = timezone.now()
    PendingOp.objects.owed().filter(ready_at__gt=now).update(ready_at=now)
    PendingOp.objects.not_in_flight().filter(due_at__gt=now).update(due_at=now)
    return testing.drain(timeout=timeout)
