"""This machine's copies of recently written and read files. Any of them may be lost, and no failure here fails a call.

Content is stored under its SHA-256, so it is never out of date. Which content a node has is a `Copy`.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from io import BytesIO
from pathlib import Path
from typing import IO

from django.core.files import locks
from django.utils.crypto import salted_hmac

from outbox.core import log
from outbox.core.schema import DAY
from outbox.files.contents import LARGE
from outbox.files.models import Node
from outbox.files.options import options

# A file is counted in whole blocks, as the disk stores it.
BLOCK = 4096
# The folder may hold other things, which are left alone.
_OURS = re.compile(r"waybill-([0-9a-f]{64}|new-[0-9a-f]{32})")


@dataclass(frozen=True, kw_only=True)
class Copy:
    """The content that a node had on the remote, when this machine last asked."""

    version: str
    sha256: str
    size: int
    # Unix times.
    modified_at: float | None = None
    checked_at: float = 0


def copy_of(node: Node) -> Copy | None:
    """What this machine has seen since the node got its baseline, or else that baseline."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Copy(**json.loads(_path(_key(node)).read_bytes()))
    return Copy(version=node.base_version, sha256=node.base_sha256, size=node.base_size) if node.base_sha256 else None


def remember(node: Node, copy: Copy) -> None:
    data = json.dumps(asdict(copy)).encode()
    keep(_key(node), len(data), BytesIO(data))


def _key(node: Node) -> str:
    """The key includes the baseline, so an upload from any machine invalidates the other machines' entries."""
    return hashlib.sha256(ascii((node.uid.hex, node.base_version, node.base_sha256)).encode()).hexdigest()


def open_content(sha256: str, size: int) -> IO[bytes] | None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        path = _path(sha256)
        file = cleanup.enter_context(path.open("rb"))
        # A power cut can damage an unsynced file, so small files are hashed. Large files were synced instead.
        if os.fstat(file.fileno()).st_size == size and (size > LARGE or _digest(file) == sha256):
            os.utime(path, (time.time(),) * 2)
            cleanup.pop_all()
            return file
    return None


def _digest(file: IO[bytes]) -> str:
    digest = hashlib.sha256(file.read()).hexdigest()
    file.seek(0)
    return digest


def keep(key: str, size: int, source: IO[bytes]) -> None:
    """Copy a file into the cache, unless it would fill more than half of it, and rewind it."""
    keep_all([(key, size, source)])


def keep_all(files: Sequence[tuple[str, int, IO[bytes]]]) -> None:
    """Like `keep`, for as many of the files as together fill half of the cache at most."""
    room, needed, fitting = options().file_cache_bytes // 2, 0, []
    for key, size, source in files:
        if needed + _disk_usage(size) <= room:
            needed += _disk_usage(size)
            fitting.append((key, size, source))
    try:
        if fitting:
            _make_room(folder := _folder(), needed)
        for each in fitting:
            _copy(folder, *each)
    except OSError as error:
        _warn_once(error.strerror or str(error))
    for _, _, source in fitting:
        source.seek(0)


def _copy(folder: Path, key: str, size: int, source: IO[bytes]) -> None:
    new = folder / f"waybill-new-{uuid.uuid4().hex}"
    try:
        with open(new, "xb", buffering=BLOCK, opener=_private) as file:
            source.seek(0)
            shutil.copyfileobj(source, file)
            if size > LARGE:
                file.flush()
                os.fsync(file.fileno())
        os.utime(new, (time.time(),) * 2)
        new.replace(folder / f"waybill-{key}")
    except BaseException:
        new.unlink(missing_ok=True)
        raise


@functools.cache
def _warn_once(error: str) -> None:
    log.warning("files.cache_failed", error=error)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _disk_usage(size: int) -> int:
    return max(-(-size // BLOCK), 1) * BLOCK


def _path(key: str) -> Path:
    return _folder() / f"waybill-{key}"


def _folder() -> Path:
    if not options().file_cache_bytes:
        raise FileNotFoundError("The cache is off")
    given = options().file_cache_dir
    site = salted_hmac("outbox.files.cache", str(os.getuid()), algorithm="sha256").hexdigest()[:16]
    folder = given or Path(tempfile.gettempdir(), f"waybill-cache-{site}")
    if not folder.exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not given and folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return folder


def _make_room(folder: Path, needed: int) -> None:
    """Add to the count of bytes that all processes share. The folder is listed only when it is full, or once a day."""
    limit = options().file_cache_bytes
    with open(folder / "waybill-usage", "r+b", buffering=0, opener=_private) as usage:
        locks.lock(usage, locks.LOCK_EX)
        used, counted_at = map(int, stored.groups()) if (stored := re.match(rb"(\d+) (\d+) ", usage.read())) else (0, 0)
        if used + needed > limit or time.time() > counted_at + DAY:
            used, counted_at = _evict(folder, keep_bytes=limit * 9 // 10 - needed), int(time.time())
        usage.seek(0)
        usage.write(b"%020d %020d " % (used + needed, counted_at))


def _evict(folder: Path, *, keep_bytes: int) -> int:
    """Delete the files that were used longest ago, and any that was not used for 30 days. Returns the bytes left."""
    files = sorted(_files(folder))
    used = sum(charge for _, charge, _ in files)
    for used_at, charge, name in files:
        if used <= keep_bytes and used_at > time.time() - 30 * DAY:
            break
        (folder / name).unlink(missing_ok=True)
        used -= charge
    return used


def _files(folder: Path) -> Iterator[tuple[float, int, str]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if _OURS.fullmatch(entry.name):
                    yield entry.stat().st_mtime, _disk_usage(entry.stat().st_size), entry.name
