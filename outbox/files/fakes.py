"""A fake drive, which is a temporary folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.conf import settings
from django.test import override_settings


@contextmanager
def local_drive(remote: str) -> Iterator[Path]:
    """Declare `remote` as a new temporary folder, which is yielded, with a staging folder and a cache of its own."""
    current = getattr(settings, "OUTBOX", {})
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as local:
        folders = {"STAGING_DIR": f"{local}/staging", "FILE_CACHE_DIR": f"{local}/cache"}
        remotes = {**current.get("REMOTES", {}), remote: {"URL": Path(root).as_uri()}}
        with override_settings(OUTBOX={**current, "REMOTES": remotes, **folders}):
            yield Path(root)
