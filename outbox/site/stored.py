"""Secrets that the standalone site makes for itself."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured


def stored_secret(path: Path, make: Callable[[], str]) -> str:
    """The secret in a file that only its owner can read, made on first use."""
    try:
        if not path.exists():
            # Linked into place once whole, so that two first starts agree and a crash leaves no half.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
                draft.write(make() + "\n")
                draft.flush()
                os.fsync(draft.fileno())
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, path)
        saved = path.read_bytes()
    except OSError as error:
        raise ImproperlyConfigured(
            f"Cannot keep the {path.name.replace('_', ' ')} in {path}: {error.strerror}."
        ) from None
    secret = saved.decode(json.detect_encoding(saved), "replace").strip()
    if not secret:
        raise ImproperlyConfigured(f"{path} is empty. Restore it, or remove it to have a new one made.")
    return secret
