"""What the API raises. When it does, nothing has changed. Most are also what Python raises for a local file."""

from collections.abc import Sequence

from outbox.errors import OutboxError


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


class StagingError(FileError, OSError):
    """The staging folder is not set, is full, or does not hold what it should."""


class Unavailable(FileError, OSError):
    """Only the remote can answer, and it did not."""

    # From a listing: the names that are known to be in the folder, which may hold more.
    known: Sequence[str] = ()
