"""The staging folder. Until its upload, a blob in here is the only copy of a file.

An operation's row refers to its blob. A blob is deleted only after the commit that removes the last such reference.
"""

import contextlib
import hashlib
import os
import re
import time
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from django.db import connection, transaction
from django.utils.crypto import salted_hmac

from outbox.core import bulk, db, log
from outbox.files import tree
from outbox.files.errors import FileError, StagingError
from outbox.files.models import Node, PendingOp
from outbox.files.options import staging_dir

CHUNK = 1024 * 1024
# Seconds since its last byte before an unreferenced blob is deleted. Until then a call may still be writing it.
ABANDONED_AFTER = 3600

Content = bytes | bytearray | memoryview | str | IO[Any] | Iterable[bytes]


@dataclass(frozen=True, kw_only=True)
class Blob:
    name: str
    size: int
    sha256: str

    @classmethod
    def of(cls, op: PendingOp) -> "Blob":
        return cls(name=op.blob, size=op.size, sha256=op.sha256)


def staged_blob(node: Node) -> Blob | None:
    """The newest bytes that are waiting to be uploaded."""
    uploads = PendingOp.objects.owed().filter(node=node).exclude(blob="")
    return next((Blob.of(op) for op in sorted(uploads, key=lambda op: -op.pk)), None)


def folder() -> Path:
    if path := staging_dir():
        return path
    raise StagingError("Set OUTBOX['STAGING_DIR'] to a folder on a lasting disk, where files wait for their upload.")


def _owner() -> str:
    """The prefix of this database's blobs. A test run or a second site that shares the folder must not sweep them."""
    database = [str(connection.settings_dict[key]) for key in ("NAME", "HOST", "PORT")]
    return salted_hmac("outbox.files.staging", repr(database), algorithm="sha256").hexdigest()[:8]


@contextlib.contextmanager
def _on_disk() -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        failure = StagingError(f"Cannot write to the staging folder {folder()}: {error.strerror or error}.")
        raise failure from error


@contextlib.contextmanager
def staged(remote_id: int, content: Content) -> Iterator[Blob]:
    """Sync the content to disk. If the block raises, the blob is removed."""
    chunks, digest, size = _chunks(content), hashlib.sha256(), 0
    path = folder() / f"{_owner()}-{remote_id}-{uuid.uuid4().hex}"
    with _on_disk():
        _make(path.parent)
        # Unbuffered, so that closing it after a full disk cannot fail again.
        file = path.open("xb", buffering=0)
    try:
        with file:
            # Errors from the caller's own stream are not turned into StagingError.
            for chunk in chunks:
                digest.update(chunk)
                size += len(chunk)
                with _on_disk():
                    while chunk:
                        chunk = chunk[file.write(chunk) :]
            with _on_disk():
                os.fsync(file.fileno())
                _sync(path.parent)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    try:
        yield Blob(name=path.name, size=size, sha256=digest.hexdigest())
    except FileError:
        # After any other error the commit may have gone through, so the blob is left to the sweep.
        path.unlink(missing_ok=True)
        raise


def _chunks(content: Any) -> Iterator[memoryview]:
    pieces: Iterable[Any]
    if isinstance(content, bytes | bytearray | memoryview | str):
        pieces = [content]
    elif hasattr(content, "chunks"):
        # A Django File, which this rewinds.
        pieces = content.chunks()
    elif hasattr(content, "read"):
        pieces = iter(lambda: content.read(CHUNK) or None, None)
    elif isinstance(content, Iterable) and not isinstance(content, Mapping | Set):
        pieces = content
    else:
        raise TypeError(f"The content must be bytes, text, an open file or an iterable, not {type(content).__name__}.")
    return (memoryview(piece.encode() if isinstance(piece, str) else piece).cast("B") for piece in pieces)


def _make(path: Path) -> None:
    if not path.is_dir():
        _make(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def confirm(blob: Blob) -> None:
    """Check that the blob still exists. The drive's lock then keeps the sweep from it until the transaction ends."""
    if not (folder() / blob.name).exists():
        raise StagingError("The write was idle for so long that its staged bytes were deleted. Write it again.")


def open_blob(blob: Blob) -> IO[bytes]:
    path = folder() / blob.name
    try:
        file = path.open("rb")
    except OSError as error:
        raise StagingError(
            f"This machine cannot read the staged bytes in {path}: {error.strerror}. "
            "Every machine must share the staging folder."
        ) from error
    if (size := os.fstat(file.fileno()).st_size) != blob.size:
        file.close()
        raise StagingError(f"The staged bytes in {path} are damaged: there are {size:,}, and not {blob.size:,}.")
    return file


def release(names: Collection[str]) -> None:
    """After the commit, delete those of these blobs that no owed operation refers to."""
    if names:
        transaction.on_commit(lambda: _delete_unclaimed(list(names)), robust=True)


def _delete_unclaimed(names: Sequence[str]) -> int:
    deleted = 0
    for some in bulk.chunks(names):
        for name in set(some) - set(PendingOp.objects.owed().filter(blob__in=some).values_list("blob", flat=True)):
            (folder() / name).unlink(missing_ok=True)
            deleted += 1
    return deleted


def sweep() -> int:
    """Delete the blobs that a rollback or a crash has left, and count them."""
    path = staging_dir()
    if path is None or not path.is_dir():
        return 0
    old: dict[int, list[str]] = {}
    ours = re.compile(_owner() + r"-(\d+)-[0-9a-f]{32}")
    with os.scandir(path) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if (match := ours.fullmatch(entry.name)) and entry.stat().st_mtime < time.time() - ABANDONED_AFTER:
                    old.setdefault(int(match[1]), []).append(entry.name)
    swept = 0
    for remote_id, names in old.items():
        # A transaction that may yet refer to a blob has its drive's lock. If so, the next sweep tries again.
        with contextlib.suppress(*db.UNAVAILABLE):
            for some in bulk.batches(names):
                with tree.locked(remote_id, briefly=True):
                    swept += _delete_unclaimed(some)
    if swept:
        log.info("files.swept", count=swept)
    return swept
