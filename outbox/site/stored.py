"""Secrets that the standalone site makes for itself."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured

from outbox.core.decoding import decode


def stored_secret(path: Path, make: Callable[[], str]) -> str:
    """Read a secret from a file. On first use, make it, in a file that only its owner can read."""
    try:
        if not path.exists():
            # Link the finished file into place, so that concurrent starts agree and a crash leaves no partial file.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
                draft.write(make() + "\n")
                draft.flush()
                os.fsync(draft.fileno())
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, path)
        secret = decode(path.read_bytes()).strip()
    except OSError as error:
        raise ImproperlyConfigured(f"Cannot read or create {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ImproperlyConfigured(f"Cannot read {path}: {error}.") from None
    if not secret:
        raise ImproperlyConfigured(f"{path} is empty. Restore it, or remove it to have a new one made.")
    return secret
