"""The interface of a back end. It transfers bytes and reports failures, and its caller decides what they mean.

A path is names joined by slashes, with none at either end. The drive's root is "", and we never create it:
if it is missing, the disk may just be unmounted.

A remote may ignore letter case or normalise Unicode, so that several spellings lead to one file. `listdir` and
`stored_name` give the spelling that it stores. `stat`, `read` and `put` repeat the one that they were given, since
to know better would take a listing each time.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import IO, Protocol

# Waybill's own folder, at the drive's root. A back end lists it like any folder.
PRIVATE = ".waybill"
UPLOADS = f"{PRIVATE}/uploads"
TRASH = f"{PRIVATE}/trash"

Ready = Callable[[], object]
# Maps each old version to the new one.
Versions = Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A file or a folder on the remote."""

    name: str
    is_folder: bool = False
    size: int = 0
    # Changes with a file's content, is never empty for one, and has the same form from every method.
    version: str = ""
    modified_at: datetime | None = None


class Failed(Exception):
    """Its text is one line that names the cause, contains no secret, and can be stored."""

    def __init__(self, text: str, *, in_doubt: bool = False, retry_after: float | None = None) -> None:
        super().__init__(text)
        # Seconds for which the remote has asked to be left alone.
        self.retry_after = retry_after
        # This call may have taken effect, may yet do so, or is half done. It says nothing about earlier calls.
        self.in_doubt = in_doubt


class Offline(Failed):
    """It looks like an outage: no reply, our credentials refused, a gateway's error, or "slow down"."""


class Throttled(Offline):
    """The remote asks us to slow down. It may go on answering reads, and no one file is the cause."""


class LocalFault(Offline):
    """A fault on our side, such as a lack of file descriptors. Neither the file nor the remote is the cause."""


class BadSource(Failed):
    """The bytes to upload cannot be read, or have the wrong length. The remote is not the cause."""


class TooLarge(Failed):
    """The server, or its proxy, takes no request of this size."""


class Full(Failed):
    """There is no room on the remote."""


class Backend(Protocol):
    """Safe to share between threads. Every failure of the remote or the network is a Failed."""

    # Whether two writes of one size, close in time, may get the same version.
    coarse_versions: bool

    def check(self, path: str) -> None:
        """Raise ValueError ("must not ...") for a path that is known not to work. No network.

        A name that only some servers keep passes. `put`, `mkdir` and `move` then try it out first.
        """

    def stat(self, path: str) -> Entry | None:
        """None if nothing is there, also where a file stands in the place of one of its folders."""

    def stored_name(self, path: str) -> str | None:
        """The remote's own spelling of a path's last name, or None if nothing is there.

        It costs a few `stat` calls, and a listing of the parent if the remote finds other spellings of this name.
        """

    def listdir(self, path: str) -> list[Entry] | None:
        """None if no folder is there."""

    def read(self, path: str, write: Callable[[bytes], object]) -> Entry | None:
        """Stream a whole file. Returns its entry, with a version no newer than the bytes; None if no file is there."""

    def put(self, path: str, source: IO[bytes], size: int, ready: Callable[[], Entry | None]) -> Entry:
        """Stream a file into a folder that exists, so that nobody sees part of it, and verify its size.

        `ready` is called once, just before the file becomes visible. It returns the file to replace, or None if the
        name must be free, and may raise. Returns the entry of our bytes, even if someone has replaced them since.
        """

    def cancel_uploads(self, path: str, ready: Ready) -> None:
        """If possible, stop any earlier `put` to this path that is still in progress from taking effect.

        `ready` is called after those uploads have been listed. It may raise, so that a later one is never cancelled.
        """

    def mkdir(self, path: str) -> None:
        """Make a folder in one that exists. If it is there already, this may fail or not."""

    def move(self, source: str, target: str, *, resume: bool = False, ready: Ready = bool) -> Versions:
        """Move a file or a folder to a free name in a folder that exists. It never overwrites.

        Where a move takes several steps, `resume` finishes one of ours that was cut off. `ready` is called
        before each step, and may raise. Returns the versions that the move has changed.

        If the paths are two spellings of one file or folder, it is renamed. That may go by way of
        `spellings.interim_path`, and until it is resumed neither path then exists.
        """

    def delete(self, path: str) -> None:
        """Destroy a file or a whole folder, if it is there. Only ever called beneath PRIVATE."""

    def sweep(self, before: datetime) -> None:
        """Delete the remains of interrupted uploads that were last written to before this time."""
