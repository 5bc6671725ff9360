"""A drive as a Django storage."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import datetime
from pathlib import PurePosixPath
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import quote

from django.core.exceptions import ImproperlyConfigured, SuspiciousFileOperation
from django.core.files import File
from django.core.files.storage import Storage
from django.utils.deconstruct import deconstructible

from outbox.core import clock
from outbox.files import links, names
from outbox.files.errors import InvalidPath, NotFound
from outbox.files.handles import StoredFile
from outbox.files.names import PathLike

if TYPE_CHECKING:
    from outbox.files.drives import Drive
    from outbox.files.saved import SavedFiles

__all__ = ["WriteBehindStorage"]

# Django does not pass this on to `_save`, which needs it if another transaction has just taken the name.
_max_length: ContextVar[int | None] = ContextVar("max_length", default=None)


@deconstructible(path="outbox.files.storage.WriteBehindStorage")
class WriteBehindStorage(Storage):
    """Saves in the caller's transaction, and uploads in the background. docs/files.md describes the options."""

    def __init__(
        self,
        # It has a default because sorl-thumbnail creates a field's storage with no arguments, and never uses that one.
        remote: str = "",
        *,
        location: PathLike = "",
        allow_overwrite: bool = False,
        base_url: str | None = None,
        expires: int = 3600,
        public: bool = False,
        trusted: bool = False,
        redirect: bool | str = False,
    ) -> None:
        for option, value in {"allow_overwrite": allow_overwrite, "public": public, "trusted": trusted}.items():
            if not isinstance(value, bool):
                raise _bad_option(option, "True or False", value)
        if type(expires) is not int or expires < 1:
            raise _bad_option("expires", "a whole number of seconds", expires)
        if not (isinstance(redirect, bool) or str(redirect).startswith(("https://", "http://"))):
            raise _bad_option("redirect", "True, False or a URL", redirect)
        try:
            self.folder = names.split(location)
        except InvalidPath as error:
            raise ImproperlyConfigured(f"The storage's option 'location' is refused. {error}") from None
        self.remote, self.location, self.allow_overwrite = remote, names.join(*self.folder), allow_overwrite
        self.base_url, self.expires, self.redirect = base_url, expires, redirect
        self.public, self.trusted = public, trusted

    @property
    def drive(self) -> "Drive":
        # Imported here, because a storage is created while models are still being imported.
        from outbox.files.drives import Drive

        return Drive(self.remote)

    def files(self) -> "SavedFiles":
        from outbox.files.saved import SavedFiles

        if not self.remote:
            raise _bad_option("remote", "the name of a drive", self.remote)
        return SavedFiles(self.remote)

    def path_on_drive(self, name: PathLike) -> list[str]:
        text = posixpath.normpath(os.fspath(name))
        # Some servers take a backslash for a slash.
        if ".." in re.split(r"[/\\]", text) or (text.startswith("/") and text.strip("/")):
            raise SuspiciousFileOperation(f"The name {text[:120]!r} leads outside the storage.")
        return names.split(names.join(self.location, text))

    def is_name_available(self, name: str, max_length: int | None = None) -> bool:
        size = _bytes(posixpath.basename(name))
        if (max_length and len(name) > max_length) or size > names.MAX_NAME_BYTES:
            return False
        if size > names.MAX_MADE_NAME_BYTES and not self.files().can_hold(self.path_on_drive(name)):
            return False
        return self.allow_overwrite or not self.files().guess(self.path_on_drive(name), look=False)

    def get_alternative_name(self, file_root: str, file_ext: str) -> str:
        end = file_ext if self.allow_overwrite else super().get_alternative_name("", file_ext)
        if _bytes(end) >= names.MAX_MADE_NAME_BYTES:
            raise SuspiciousFileOperation(f"The extension {file_ext[:120]!r} leaves no room for a name.")
        return names.shortened(file_root, names.MAX_MADE_NAME_BYTES - _bytes(end)) + end

    def save(self, name: str | None, content: IO[Any], max_length: int | None = None) -> str:
        token = _max_length.set(max_length)
        try:
            return super().save(name, content, max_length)
        finally:
            _max_length.reset(token)

    def _save(self, name: str, content: "File[Any]") -> str:
        if self.allow_overwrite:
            self.files().replace(path := self.path_on_drive(name), content)
        else:
            path = list(self.files().create(map(self.path_on_drive, self._candidates(name)), content))
        return names.join(*path[len(self.folder) :])

    def _candidates(self, name: str) -> Iterator[str]:
        yield name
        path = PurePosixPath(name)
        extension = "".join(path.suffixes)
        while True:
            other = self.get_alternative_name(path.name.removesuffix(extension), extension)
            yield self.get_available_name(str(path.with_name(other)), _max_length.get())

    def _open(self, name: str, mode: str = "rb") -> "File[Any]":
        return StoredFile(self, os.fspath(name), mode)

    def delete(self, name: str) -> None:
        """Moves a file or an empty folder to the remote's trash."""
        if not name or (path := self.path_on_drive(name)) == self.folder:
            raise ValueError("The name must be given to delete().")
        with contextlib.suppress(NotFound):
            self.files().delete(path)

    def exists(self, name: str) -> bool:
        """While the drive is down, a name that is not known counts as missing."""
        try:
            return self.files().guess(self.path_on_drive(name), look=True) is not None
        except InvalidPath:
            return False

    def listdir(self, path: str) -> tuple[list[str], list[str]]:
        place = self.path_on_drive(path)
        try:
            nodes = self.files().listdir(place)
        except NotFound:
            # The storage's own folder is made by the first save.
            if place != self.folder:
                raise
            nodes = {}
        return [name for name in nodes if nodes[name].is_folder], [name for name in nodes if not nodes[name].is_folder]

    def size(self, name: str) -> int:
        return self.files().stat(self.path_on_drive(name)).size

    def get_modified_time(self, name: str) -> datetime:
        return self.files().stat(self.path_on_drive(name)).modified_at or clock.now()

    # A drive keeps only one time for a file.
    get_created_time = get_accessed_time = get_modified_time

    def url(self, name: PathLike | None) -> str:
        path = self.path_on_drive(os.fspath(name or "").lstrip("/"))
        if self.base_url is not None:
            return f"{self.base_url.rstrip('/')}/{quote(names.join(*path[len(self.folder) :]))}"
        return links.url_for(self, path)


def _bytes(text: str) -> int:
    return len(text.encode(errors="replace"))


def _bad_option(option: str, wanted: str, value: object) -> ImproperlyConfigured:
    return ImproperlyConfigured(f"The storage's option {option!r} must be {wanted}, not {value!r}.")
