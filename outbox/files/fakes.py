"""A fake drive, which is a temporary folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.conf import settings
from django.test import override_settings


@contextmanager
def local_drive(remote: str) -> Iterator[Path]:
    """Declare `remote` as a new temporary folder, which is yielded, with a staging folder of its own."""
    current = getattr(settings, "OUTBOX", {})
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as staging:
        remotes = {**current.get("REMOTES", {}), remote: {"URL": Path(root).as_uri()}}
        with override_settings(OUTBOX={**current, "REMOTES": remotes, "STAGING_DIR": staging}):
            yield Path(root)
