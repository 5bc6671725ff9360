"""Paths and names: which are allowed, which are transient, and how conflict names are formed."""

import hashlib
import os
import re
from collections.abc import Sequence
from posixpath import splitext

from outbox.core.text import is_storable
from outbox.files.backends.base import PRIVATE
from outbox.files.backends.spellings import fold
from outbox.files.errors import InvalidPath

MAX_NAME_BYTES = 255
# Nextcloud takes no more, so a name that we make keeps to this.
MAX_MADE_NAME_BYTES = 250
MAX_PATH_BYTES = 1024
# A longer path, which a conflict name or someone else may have made, can still be read, moved and trashed.
MAX_KNOWN_PATH_BYTES = 2000
MAX_DEPTH = 64

_TRANSIENT_ENDS = (".crdownload", ".part", ".partial", ".download", ".tmp", ".temp", ".swp", ".swx", "~")
_TRANSIENT_STARTS = (".~lock.", "~$")
_CONFLICT = re.compile(r" \(sync-conflict \d+\)")

PathLike = str | os.PathLike[str]


def split(path: PathLike) -> list[str]:
    """Split and validate a path. Leading, trailing and repeated slashes are ignored."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise InvalidPath(f"A path must be text, not {type(text).__name__}.")
    names = [name for name in text.split("/") if name not in {"", "."}]
    if cause := problem(names):
        raise InvalidPath(f"The path {text[:120]!r} {cause}.")
    return names


def problem(names: Sequence[str], limit: int = MAX_KNOWN_PATH_BYTES) -> str:
    """Return why this path is invalid on every drive, or "" if it is not."""
    if len(names) > MAX_DEPTH:
        return f"must be at most {MAX_DEPTH} names deep"
    if ".." in names:
        return "must not contain '..'"
    if not all(map(is_storable, names)):
        return "must be valid Unicode, with no NUL"
    if any(len(name.encode()) > MAX_NAME_BYTES for name in names):
        return f"must not contain a name of more than {MAX_NAME_BYTES} bytes"
    if len(join(*names).encode()) > limit:
        return f"must be at most {MAX_PATH_BYTES:,} bytes long"
    if names and names[0].lower() == PRIVATE:
        return f"must not be in {PRIVATE}, which is reserved for the trash and unfinished uploads"
    return ""


def join(*parts: str) -> str:
    return "/".join(filter(None, parts))


def key(name: str) -> str:
    """A short hash that is equal for all spellings that any remote treats as the same name. It is stored in rows."""
    return hashlib.sha256(fold(name).encode()).hexdigest()[:16]


def is_transient(name: str) -> bool:
    """Whether programs use such a name for a temporary or unfinished file."""
    return name.lower().endswith(_TRANSIENT_ENDS) or name.lower().startswith(_TRANSIENT_STARTS)


def finished(name: str) -> str:
    """The name without the ending that marks an unfinished file, if it has one."""
    stem, extension = splitext(name)
    return stem if extension.lower() in _TRANSIENT_ENDS and stem.strip(". ") else name


def shortened(text: str, limit: int) -> str:
    return text.encode()[: max(limit, 0)].decode(errors="ignore")


def marked(name: str, mark: str, *, is_folder: bool = False, limit: int = MAX_MADE_NAME_BYTES) -> str:
    """The name with `mark` before its extension, shortened to fit `limit` bytes."""
    stem, extension = (name, "") if is_folder else splitext(name)
    if len((mark + extension).encode()) >= limit:
        stem, extension = name, ""
    return shortened(stem, limit - len((mark + extension).encode())) + mark + extension


def in_conflict(name: str, seconds: int, *, is_folder: bool) -> str:
    return marked(_CONFLICT.sub("", name), f" (sync-conflict {seconds})", is_folder=is_folder)


def is_in_conflict(name: str) -> bool:
    return bool(_CONFLICT.search(name))
