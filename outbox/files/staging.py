"""Staging, in a folder or else in the database. Until its upload, a blob is the only copy of a file."""

import contextlib
import hashlib
import io
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from django.db import connection
from django.utils.crypto import salted_hmac

from outbox.core import db, sql
from outbox.core.connections import borrow
from outbox.core.english import gettext_noop
from outbox.core.schema import setting_name
from outbox.files import cache, chunks
from outbox.files.errors import FileError, StagingError
from outbox.files.models import Node, PendingOp, StagingFolder
from outbox.files.options import options, staging_dir

CHUNK = 1024 * 1024

Content = bytes | bytearray | memoryview | str | IO[Any] | Iterable[bytes]


@dataclass(frozen=True, kw_only=True)
class Blob:
    name: str
    size: int
    sha256: str

    @classmethod
    def of(cls, op: PendingOp) -> "Blob":
        return cls(name=op.blob, size=op.size, sha256=op.sha256)

    @property
    def is_in_database(self) -> bool:
        return self.name.startswith(chunks.PREFIX)


def staged_blob(node: Node) -> Blob | None:
    """The newest bytes that are waiting to be uploaded."""
    uploads = PendingOp.objects.owed().filter(node=node).exclude(blob="")
    return next((Blob.of(op) for op in sorted(uploads, key=lambda op: -op.pk)), None)


def folder() -> Path:
    if path := staging_dir():
        return path
    raise StagingError(
        gettext_noop(
            "It was staged in a folder. Set {setting} to that folder.", setting=setting_name("OUTBOX", "STAGING_DIR")
        )
    )


def remember_folder() -> None:
    """Record the staging folder, so that its blobs are found if the setting is changed or removed."""
    if path := staging_dir():
        table = StagingFolder._meta.db_table
        unknown = f"NOT EXISTS (SELECT 1 FROM {table} WHERE path = %s)"
        sql.do(f"INSERT INTO {table} (path) SELECT %s WHERE {unknown}", [str(path)] * 2)


def former_folders() -> list[Path]:
    with borrow():
        paths = set(map(Path, StagingFolder.objects.order_by("path").values_list("path", flat=True)))
    return sorted(paths - {staging_dir()})


def owner() -> str:
    """The prefix of this database's blobs. A test run or a second site that shares the folder must not sweep them."""
    database = [str(connection.settings_dict[key]) for key in ("NAME", "HOST", "PORT")]
    return salted_hmac("outbox.files.staging", repr(database), algorithm="sha256").hexdigest()[:8]


@contextlib.contextmanager
def _writing_to(place: str) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        raise StagingError(f"Cannot write to {place}: {error.strerror or error}.") from error


def spool() -> IO[bytes]:
    """A temporary file, which stays in memory while it is small."""
    path = staging_dir()
    return tempfile.SpooledTemporaryFile(CHUNK, dir=str(path) if path and path.is_dir() else None)


@contextlib.contextmanager
def staged(remote_id: int, content: Content) -> Iterator[Blob]:
    """Store the content durably. If the block raises, the blob is removed."""
    with all_staged(remote_id, [content]) as [blob]:
        yield blob


def all_staged(remote_id: int, contents: Iterable[Content]) -> contextlib.AbstractContextManager[list[Blob]]:
    """Like `staged`, for several files, which share one sync of the folder or one transaction."""
    sources = [_pieces(content) for content in contents]
    return _in_folder(remote_id, sources) if staging_dir() else _in_database(sources)


@contextlib.contextmanager
def _in_folder(remote_id: int, sources: Sequence[Iterable[memoryview]]) -> Iterator[list[Blob]]:
    parent, prefix = folder(), owner()
    place, names = f"the staging folder {parent}", [f"{prefix}-{remote_id}-{uuid.uuid4().hex}" for _ in sources]
    blobs: list[Blob] = []
    try:
        with _writing_to(place):
            _make(parent)
        with contextlib.ExitStack() as stack:
            files = []
            for name, pieces in zip(names, sources, strict=True):
                with _writing_to(place):
                    # Unbuffered, so that closing it after a full disk cannot fail again.
                    files.append(stack.enter_context((parent / name).open("x+b", buffering=0)))
                blobs.append(_fill(files[-1], pieces, name, place))
            # All are written first, so that the file system can commit them together.
            with _writing_to(place):
                for file in files:
                    os.fsync(file.fileno())
                _sync(parent)
            cache.keep_all([(blob.sha256, blob.size, file) for blob, file in zip(blobs, files, strict=True)])
    except BaseException:
        _remove(parent, names)
        raise
    try:
        yield blobs
    except FileError:
        # After any other error the commit may have gone through, so the blobs are left to the sweep.
        _remove(parent, names)
        raise


def _remove(parent: Path, names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(OSError):
            (parent / name).unlink()


@contextlib.contextmanager
def _in_database(sources: Sequence[Iterable[memoryview]]) -> Iterator[list[Blob]]:
    # The content is read to its end first, so that a slow source does not keep SQLite locked.
    with contextlib.ExitStack() as stack:
        files = {}
        for pieces in sources:
            file = stack.enter_context(spool())
            files[_fill(file, _limited(pieces), f"{chunks.PREFIX}{uuid.uuid4().hex}", "a temporary file")] = file
        cache.keep_all([(blob.sha256, blob.size, file) for blob, file in files.items()])
        with db.write_transaction():
            for blob, file in files.items():
                file.seek(0)
                chunks.write(blob.name, file)
            yield list(files)


def _limited(pieces: Iterable[memoryview]) -> Iterator[memoryview]:
    limit, size = options().max_file_bytes, 0
    for piece in pieces:
        if (size := size + len(piece)) > limit:
            raise StagingError(
                f"A file that is staged in the database may have at most {limit:,} bytes. "
                f"Raise {setting_name('OUTBOX', 'MAX_FILE_BYTES')}, or set {setting_name('OUTBOX', 'STAGING_DIR')}."
            )
        yield piece


def _fill(file: IO[bytes], pieces: Iterable[bytes | memoryview], name: str, place: str) -> Blob:
    digest, size = hashlib.sha256(), 0
    # Errors from the caller's own stream are not turned into StagingError.
    for piece in pieces:
        digest.update(piece)
        size += len(piece)
        with _writing_to(place):
            while piece:
                # In parts, or a temporary file would first take all of a large piece into memory.
                piece = piece[file.write(piece[:CHUNK]) :]
            file.flush()
    return Blob(name=name, size=size, sha256=digest.hexdigest())


def _pieces(content: Any) -> Iterator[memoryview]:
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


def open_blob(blob: Blob) -> IO[bytes]:
    try:
        return _from_database(blob) if blob.is_in_database else _from_folder(blob)
    except db.UNAVAILABLE as error:
        raise StagingError(
            gettext_noop("The staged bytes cannot be read, because the database is unavailable: {error}", error=error)
        ) from error


def _from_database(blob: Blob) -> IO[bytes]:
    """Copy it out whole, so that it can still be read after the upload has deleted its rows."""
    with contextlib.ExitStack() as cleanup:
        file = cleanup.enter_context(spool())
        if (found := _fill(file, chunks.read(blob.name), blob.name, "a temporary file")) != blob:
            raise StagingError(
                gettext_noop(
                    "The staged bytes in the database are missing or damaged: {size} of {expected} are there.",
                    size=f"{found.size:,}",
                    expected=f"{blob.size:,}",
                )
            )
        file.seek(0)
        cleanup.pop_all()
        return file


def find(name: str) -> Path:
    """Where a blob is on this machine, or else where it should be."""
    if (current := staging_dir()) and os.path.lexists(path := current / name):
        return path
    paths = [each / name for each in former_folders()]
    return next(filter(os.path.lexists, paths), paths[0] if paths and not current else None) or folder() / name


def _from_folder(blob: Blob) -> IO[bytes]:
    path = find(blob.name)
    try:
        # With a buffer size, Python makes no system call to ask whether it is a terminal.
        file = path.open("rb", buffering=io.DEFAULT_BUFFER_SIZE)
    except OSError as error:
        raise StagingError(
            gettext_noop(
                "This machine cannot read the staged bytes in {path}: {error}. Every machine must share "
                "the staging folder.",
                path=path,
                error=error.strerror,
            )
        ) from error
    if (size := os.fstat(file.fileno()).st_size) != blob.size:
        file.close()
        raise StagingError(
            gettext_noop(
                "The staged bytes in {path} are damaged: there are {size}, and not {expected}.",
                path=path,
                size=f"{size:,}",
                expected=f"{blob.size:,}",
            )
        )
    return file
