"""What the API raises. When it does, nothing has changed. Most are also what Python raises for a local file."""

from collections.abc import Sequence

from outbox.errors import OutboxError


class FilesError(OutboxError):
    pass


class InvalidPath(FilesError, ValueError):
    pass


class NotFound(FilesError, FileNotFoundError):
    pass


class AlreadyExists(FilesError, FileExistsError):
    pass


class IsAFolder(FilesError, IsADirectoryError):
    pass


class NotAFolder(FilesError, NotADirectoryError):
    pass


class StagingError(FilesError, OSError):
    """The staging folder is not set, is full, or does not hold what it should."""


class Unavailable(FilesError, OSError):
    """Only the remote can answer, and it did not."""

    # From a listing: the names that are known to be in the folder, which may hold more.
    known: Sequence[str] = ()
