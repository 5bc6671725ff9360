"""Everything that an application calls. See docs/files.md."""

from outbox.files.access import access_hook
from outbox.files.actions import release, retry, settle
from outbox.files.drives import Drive, Pending, drive
from outbox.files.errors import (
    AlreadyExists,
    FileError,
    InvalidPath,
    IsAFolder,
    NotAFolder,
    NotFound,
    NotSettled,
    StagingError,
    Unavailable,
)

__all__ = [
    "AlreadyExists",
    "Drive",
    "FileError",
    "InvalidPath",
    "IsAFolder",
    "NotAFolder",
    "NotFound",
    "NotSettled",
    "Pending",
    "StagingError",
    "Unavailable",
    "access_hook",
    "drive",
    "release",
    "retry",
    "settle",
]
