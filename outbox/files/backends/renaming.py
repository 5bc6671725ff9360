"""A rename that does not overwrite, by the best means that the system and the file system have."""

import ctypes
import errno
import functools
import os
import stat
from typing import Any, NamedTuple

# The C function, and its flag for "fail if the name is taken": on Linux, then on macOS.
_EXCLUSIVE = {"renameat2": 1, "renameatx_np": 4}
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EMLINK}


class HalfDone(OSError):
    """An error that came after a change was made."""


class Place(NamedTuple):
    """A name in an open folder."""

    folder: int
    name: str

    def status(self) -> os.stat_result | None:
        try:
            return os.stat(self.name, dir_fd=self.folder, follow_symlinks=False)
        except FileNotFoundError:
            return None


def names(folder: int) -> list[str]:
    return os.listdir(folder)


def replace(source: Place, target: Place) -> None:
    os.replace(source.name, target.name, src_dir_fd=source.folder, dst_dir_fd=target.folder)


def rename(source: Place, target: Place, *, resume: bool = False) -> None:
    """Raises FileExistsError if the name is taken."""
    moving = os.stat(source.name, dir_fd=source.folder, follow_symlinks=False)
    if there := target.status():
        same = os.path.samestat(moving, there)
        if same and _are_one_name(source, target):
            replace(source, target)
        elif same and resume and moving.st_nlink > 1:
            os.unlink(source.name, dir_fd=source.folder)
        else:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        return
    for way in [_rename_exclusively] if stat.S_ISDIR(moving.st_mode) else [_rename_exclusively, _link_and_unlink]:
        if way(source, target):
            return
    # The name was free a moment ago. A folder can displace nothing but an empty folder.
    replace(source, target)


def _are_one_name(source: Place, target: Place) -> bool:
    """Whether these are two spellings of one name, and not two hard links. Unlinking one would then lose the file."""
    if not os.path.sameopenfile(source.folder, target.folder):
        return False
    return len({source.name, target.name}.intersection(names(source.folder))) < 2


@functools.cache
def _exclusive_call() -> tuple[Any, int] | None:
    library = ctypes.CDLL(None, use_errno=True)
    return next(((getattr(library, name), flag) for name, flag in _EXCLUSIVE.items() if hasattr(library, name)), None)


def _rename_exclusively(source: Place, target: Place) -> bool:
    if not (found := _exclusive_call()):
        return False
    call, flag = found
    if call(source.folder, os.fsencode(source.name), target.folder, os.fsencode(target.name), flag) == 0:
        return True
    if (number := ctypes.get_errno()) in _UNSUPPORTED:
        return False
    raise OSError(number, os.strerror(number))


def _link_and_unlink(source: Place, target: Place) -> bool:
    try:
        os.link(source.name, target.name, src_dir_fd=source.folder, dst_dir_fd=target.folder, follow_symlinks=False)
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            return False
        raise
    sync_after_change(target.folder)
    try:
        os.unlink(source.name, dir_fd=source.folder)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise HalfDone(*error.args) from error
    return True


def sync_after_change(folder: int) -> None:
    try:
        os.fsync(folder)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno not in _UNSUPPORTED:
            raise HalfDone(*error.args) from error
