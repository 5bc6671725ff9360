"""This app's key in the `OUTBOX` setting."""

import os
from pathlib import Path
from typing import Any

from outbox.cleaning import local_path
from outbox.options import cleaned, remembered


def _folder(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"must be a path, not {type(value).__name__}")
    path = local_path(str(value))
    if not path.is_absolute():
        raise ValueError(f"must be an absolute path, since each process has its own working folder, not {value!r}")
    return path


def read() -> tuple[Path | None, list[str]]:
    problems: list[str] = []
    return cleaned("OUTBOX", {"STAGING_DIR": _folder}, problems, others=None).get("staging_dir"), problems


staging_dir = remembered("OUTBOX", read)
