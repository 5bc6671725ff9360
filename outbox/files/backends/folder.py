"""A folder on this machine, or mounted on it: file:///path.

Each folder of a path is opened relative to its parent's descriptor, so no symbolic link is ever followed.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import IO
from urllib.parse import unquote, urlsplit

from outbox.core.english import gettext_noop
from outbox.core.text import one_line
from outbox.errors import UnusableRemote
from outbox.files.backends import renaming, spellings
from outbox.files.backends.base import Entry, Failed, Full, Offline, Ready, Versions
from outbox.files.backends.common import (
    BLOCK_SIZE,
    Source,
    abandoned_uploads,
    delete_uploads,
    is_name,
    local_or,
    name_of,
    not_replaceable,
    temporary_path,
)
from outbox.files.backends.renaming import Place

MAX_PATH_BYTES = 4095

_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP}
_FULL = {errno.ENOSPC, errno.EDQUOT}
_OUTAGE = {errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ETIMEDOUT, errno.EROFS}
# A network file system that lost its server may still have made the change.
_IN_DOUBT = {errno.EIO, *_OUTAGE} - {errno.EROFS}
_LOOK = gettext_noop("Could not look at {path}: {error}")
_LIST = gettext_noop("Could not list {path}: {error}")
_READ = gettext_noop("Could not read {path}: {error}")
_WRITE = gettext_noop("Could not write {path}: {error}")
_MAKE = gettext_noop("Could not make {path}: {error}")
_DELETE = gettext_noop("Could not delete {path}: {error}")
_MOVE = gettext_noop("Could not move {source} to {path}: {error}")


class Folder:
    # A file's time is only as fine as the kernel's tick, and two seconds on FAT.
    coarse_versions = True

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.root = unquote(parts.path, errors="surrogateescape")
        if parts.netloc.lower() not in {"", "localhost"} or not self.root.startswith("/"):
            raise UnusableRemote(
                gettext_noop("A file:// URL must name no host. Write three slashes: file:///srv/files.")
            )
        if "?" in url or "#" in url or "\0" in self.root:
            raise UnusableRemote(
                gettext_noop("A file:// URL must not contain '?', '#' or a NUL. Write %3F for '?' and %23 for '#'.")
            )
        if os.open not in os.supports_dir_fd:
            raise UnusableRemote(gettext_noop("A file:// URL needs a POSIX system."))

    def check(self, path: str) -> None:
        # We could write it, but no other program could open it.
        if len(os.fsencode(f"{self.root.rstrip('/')}/{path}")) > MAX_PATH_BYTES:
            raise ValueError(f"must not be longer than {MAX_PATH_BYTES:,} bytes, with the drive's folder")

    def stat(self, path: str) -> Entry | None:
        with _reporting(_LOOK, path), _unless_absent(), self._place(path) as place:
            return _entry(name_of(path), place.status())
        return None

    def stored_name(self, path: str) -> str | None:
        return spellings.stored_name(self, path)

    def listdir(self, path: str) -> list[Entry] | None:
        with _reporting(_LIST, path), _unless_absent(), self._folder(path) as folder:
            entries = (_entry(name, Place(folder, name).status()) for name in renaming.names(folder) if is_name(name))
            return [entry for entry in entries if entry]
        return None

    def read(self, path: str, write: Callable[[bytes], object]) -> Entry | None:
        with contextlib.ExitStack() as stack:
            entry = None
            with _reporting(_READ, path), _unless_absent(), self._place(path) as place:
                # Merely opening a pipe or a device can block, or act.
                if (status := place.status()) and stat.S_ISREG(status.st_mode):
                    file = stack.enter_context(_opened(place))
                    entry = _entry(place.name, os.fstat(file))
            if entry is None:
                return None
            while True:
                with _reporting(_READ, path):
                    block = os.read(file, BLOCK_SIZE)
                    if not block and _entry(entry.name, os.fstat(file)) != entry:
                        raise Failed(one_line(gettext_noop("{path} changed while it was being read", path=repr(path))))
                if not block:
                    return entry
                write(block)

    def put(self, path: str, source: IO[bytes], size: int, ready: Callable[[], Entry | None]) -> Entry:
        with contextlib.ExitStack() as stack:
            with _reporting(_WRITE, path):
                upload = stack.enter_context(self._place(temporary_path(path), make=True))
                stack.push(lambda failed, *_: _discard(upload) if failed else None)
                written = _write(upload, Source(source, size))
            if written.st_size != size:
                raise Failed(
                    one_line(
                        gettext_noop(
                            "Only {stored} of {size} bytes of {path} were stored",
                            stored=f"{written.st_size:,}",
                            size=f"{size:,}",
                            path=repr(path),
                        )
                    )
                )
            replacing = ready()
            with _reporting(_WRITE, path, changes=True), self._place(path) as target:
                if replacing is None:
                    renaming.rename(upload, target)
                else:
                    _keep_attributes(target, upload)
                    if (there := _entry(target.name, target.status())) is None or there.version != replacing.version:
                        raise not_replaceable(path)
                    renaming.replace(upload, target)
                renaming.sync_after_change(target.folder)
        return _file(target.name, written)

    def cancel_uploads(self, path: str, ready: Ready) -> None:
        delete_uploads(self, path, ready)

    def mkdir(self, path: str) -> None:
        with _reporting(_MAKE, path, changes=True), self._place(path) as place:
            os.mkdir(place.name, dir_fd=place.folder)
            renaming.sync_after_change(place.folder)

    def move(self, source: str, target: str, *, resume: bool = False, ready: Ready = bool) -> Versions:
        return spellings.move(self, self._plain_move, source, target, resume=resume, ready=ready)

    def _plain_move(self, source: str, target: str, *, resume: bool, ready: Ready) -> Versions:
        ready()
        with (
            _reporting(_MOVE, target, source=source, changes=True),
            self._place(source) as old,
            self._place(target) as new,
        ):
            renaming.rename(old, new, resume=resume)
            renaming.sync_after_change(new.folder)
            renaming.sync_after_change(old.folder)
        return {}

    def delete(self, path: str) -> None:
        with _reporting(_DELETE, path, changes=True), _unless_absent(), self._place(path) as place:
            if (status := place.status()) and stat.S_ISDIR(status.st_mode):
                shutil.rmtree(place.name, dir_fd=place.folder)
            else:
                os.unlink(place.name, dir_fd=place.folder)

    def sweep(self, before: datetime) -> None:
        for path in abandoned_uploads(self, before):
            self.delete(path)

    @contextlib.contextmanager
    def _place(self, path: str, *, make: bool = False) -> Iterator[Place]:
        parent, _, name = path.rpartition("/")
        with self._folder(parent, make=make) as folder:
            yield Place(folder, name or ".")

    @contextlib.contextmanager
    def _folder(self, path: str, *, make: bool = False) -> Iterator[int]:
        try:
            folder = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            text = one_line(
                gettext_noop(
                    "The drive's folder {root} cannot be opened: {error}", root=repr(self.root), error=error.strerror
                )
            )
            raise local_or(Offline, error)(text) from None
        try:
            for name in path.split("/") if path else []:
                outer, folder = folder, _open_folder(Place(folder, name), make=make)
                os.close(outer)
            yield folder
        finally:
            os.close(folder)


def _open_folder(place: Place, *, make: bool) -> int:
    try:
        return os.open(place.name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=place.folder)
    except FileNotFoundError:
        if not make:
            raise
    with contextlib.suppress(FileExistsError):
        os.mkdir(place.name, dir_fd=place.folder)
    return _open_folder(place, make=False)


@contextlib.contextmanager
def _reporting(message: str, path: str, *, source: str = "", changes: bool = False) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = Full if error.errno in _FULL else Offline if error.errno in _OUTAGE else local_or(Failed, error)
        in_doubt = isinstance(error, renaming.HalfDone) or (changes and error.errno in _IN_DOUBT)
        text = message.format(path=repr(path), source=repr(source), error=error.strerror or error)
        raise kind(one_line(text), in_doubt=in_doubt) from None


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _ABSENT:
            raise


def _write(place: Place, source: Source) -> os.stat_result:
    # Each system call hands the interpreter to another thread, and a file object would make four more.
    file = os.open(place.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=place.folder)
    try:
        while block := memoryview(source.read()):
            while block:
                block = block[os.write(file, block) :]
        os.fsync(file)
    finally:
        os.close(file)
    # A network file system may set the time only when the file is closed.
    return os.stat(place.name, dir_fd=place.folder)


def _discard(place: Place) -> None:
    with contextlib.suppress(OSError):
        os.unlink(place.name, dir_fd=place.folder)


def _keep_attributes(old: Place, new: Place) -> None:
    """Copy the extended attributes (on Linux, with the ACL), the mode, the group and the owner, as far as we may."""
    if not (status := old.status()) or not stat.S_ISREG(status.st_mode):
        return
    with contextlib.suppress(OSError), _opened(old) as source, _opened(new) as target:
        for name in os.listxattr(source) if hasattr(os, "listxattr") else []:
            # These attributes sign the old content, or give it privileges.
            if name not in {"security.capability", "security.evm", "security.ima"}:
                with contextlib.suppress(OSError):
                    os.setxattr(target, name, os.getxattr(source, name))
    with contextlib.suppress(OSError):
        os.chmod(new.name, status.st_mode & 0o777, dir_fd=new.folder)
    with contextlib.suppress(OSError):
        os.chown(new.name, -1, status.st_gid, dir_fd=new.folder, follow_symlinks=False)
        os.chown(new.name, status.st_uid, -1, dir_fd=new.folder, follow_symlinks=False)


@contextlib.contextmanager
def _opened(place: Place) -> Iterator[int]:
    file = os.open(place.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=place.folder)
    try:
        yield file
    finally:
        os.close(file)


def _entry(name: str, status: os.stat_result | None) -> Entry | None:
    """Links, pipes, sockets and devices are left out."""
    if status and stat.S_ISDIR(status.st_mode):
        return Entry(name=name, is_folder=True, modified_at=_time(status))
    return _file(name, status) if status and stat.S_ISREG(status.st_mode) else None


def _file(name: str, status: os.stat_result) -> Entry:
    version = f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}"
    return Entry(name=name, size=status.st_size, version=version, modified_at=_time(status))


def _time(status: os.stat_result) -> datetime | None:
    with contextlib.suppress(OverflowError, ValueError, OSError):
        return datetime.fromtimestamp(status.st_mtime, UTC)
    return None
