"""The API's errors. Most are also Python's own file errors. Except for `NotSettled`, the call has changed nothing."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from outbox.errors import OutboxError

if TYPE_CHECKING:
    from outbox.files.models import Conflict


class FileError(OutboxError):
    pass


class InvalidPath(FileError, ValueError):
    pass


class NotFound(FileError, FileNotFoundError):
    pass


class AlreadyExists(FileError, FileExistsError):
    pass


class IsAFolder(FileError, IsADirectoryError):
    pass


class NotAFolder(FileError, NotADirectoryError):
    pass


class NotSettled(FileError):
    """Some conflicts are still open. The others of the same call have been settled."""

    settled: int
    # Why each is still open.
    reasons: "Mapping[Conflict, str]"


class StagingError(FileError, OSError):
    """A file is too large to stage, there is no room for it, or its staged bytes cannot be read."""


class Unavailable(FileError, OSError):
    """The call needs an answer from the remote, and did not get one."""

    # From a listing: the names that are known to be in the folder, which may contain more.
    known: Sequence[str] = ()
