"""This app's key in the `OUTBOX` setting."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from outbox.core.parsing import local_path
from outbox.core.schema import Schema, number, setting

MIB = 1024 * 1024


def _folder(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"must be a path, not {type(value).__name__}")
    path = local_path(str(value))
    if not path.is_absolute():
        raise ValueError(f"must be an absolute path, since each process has its own working folder, not {value!r}")
    return path


def _staging(value: Any) -> Path | None:
    # The standalone site has a folder by default, and needs a way to say otherwise.
    return None if str(value).lower() == "database" else _folder(value)


@dataclass(frozen=True, kw_only=True)
class Options(Schema):
    partial = True

    staging_dir: Annotated[Path | None, _staging] = None
    max_file_bytes: Annotated[int, number(int, 1, 16 * 1024 * MIB)] = 256 * MIB
    file_cache_dir: Annotated[Path | None, _folder] = None
    file_cache_bytes: Annotated[int, number(int, 0, 2**50)] = 512 * MIB


options, read = setting("OUTBOX", Options)


def staging_dir() -> Path | None:
    return options().staging_dir
