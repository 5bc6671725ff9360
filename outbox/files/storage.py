"""A drive as a Django storage."""

import contextlib
import io
import secrets
from datetime import datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from django.contrib.admin.sites import all_sites
from django.core.exceptions import ImproperlyConfigured, SuspiciousFileOperation
from django.core.files import File
from django.core.files.storage import Storage
from django.core.files.utils import validate_file_name
from django.utils.deconstruct import deconstructible

from outbox.core import clock
from outbox.files import names
from outbox.files.errors import NotFound
from outbox.files.links import download_url

if TYPE_CHECKING:
    from outbox.files.drives import Drive

__all__ = ["WriteBehindStorage"]


@deconstructible(path="outbox.files.storage.WriteBehindStorage")
class WriteBehindStorage(Storage):
    """Saves to the local disk, and uploads in the background. `base_url` is where a view of yours serves files."""

    def __init__(self, remote: str, *, base_url: str | None = None) -> None:
        self.remote = remote
        self.base_url = base_url

    @property
    def drive(self) -> "Drive":
        # Imported here, because a storage is created while models are still being imported.
        from outbox.files.drives import Drive

        return Drive(self.remote)

    def get_available_name(self, name: str, max_length: int | None = None) -> str:
        """Add a random suffix, so that the name is unique without asking the remote."""
        validate_file_name(name, allow_relative_path=True)
        *folders, last = str(name).split("/")
        mark = f"_{secrets.token_hex(6)}"
        room = names.MAX_NAME_BYTES
        if max_length is not None:
            room = min(room, max_length - sum(len(folder) + 1 for folder in folders))
        if room <= len(mark):
            raise SuspiciousFileOperation(f"There is no room for a unique name in {name!r}. Raise the max_length.")
        return names.join(*folders, names.marked(last, mark, limit=room))

    def _save(self, name: str, content: "File[Any]") -> str:
        self.drive.write(name, content, hold=False)
        return name

    def _open(self, name: str, mode: str = "rb") -> "File[Any]":
        if set(mode) - set("rbt"):
            raise ValueError(f"This storage opens files only to read them, not with the mode {mode!r}. Use save().")
        file = self.drive.open(name)
        return _Opened(file if "b" in mode else io.TextIOWrapper(file, encoding="utf-8"), name, self, mode)

    def delete(self, name: str) -> None:
        """Moves it to the remote's trash."""
        with contextlib.suppress(NotFound):
            self.drive.trash(name)

    def exists(self, name: str) -> bool:
        return self.drive.exists(name)

    def listdir(self, path: str) -> tuple[list[str], list[str]]:
        nodes = self.drive.scandir(path)
        return [node.name for node in nodes if node.is_folder], [node.name for node in nodes if not node.is_folder]

    def size(self, name: str) -> int:
        return self.drive.stat(name).size

    def get_modified_time(self, name: str) -> datetime:
        return self.drive.stat(name).modified_at or clock.now()

    def url(self, name: str | None) -> str:
        if self.base_url is not None:
            return f"{self.base_url.rstrip('/')}/{quote(name or '')}"
        for site in sorted(all_sites, key=lambda site: (site.name != "admin", site.name)):
            if url := download_url(site.name, self.remote, name or ""):
                return url
        raise ImproperlyConfigured("No admin site has the files app's pages, so give the storage a base_url.")


class _Opened(File):  # type: ignore[type-arg]
    """Knows its size and can be opened again, which the stock class can do only for a path on this machine."""

    def __init__(self, file: Any, name: str, storage: WriteBehindStorage, mode: str) -> None:
        super().__init__(file, name)
        self.storage, self.mode = storage, mode
        raw = getattr(file, "buffer", file)
        self.size = raw.seek(0, io.SEEK_END)
        raw.seek(0)

    def open(self, mode: str | None = None, *args: Any, **kwargs: Any) -> "_Opened":
        if self.closed:
            self.file = self.storage.open(self.name or "", mode or self.mode).file
        self.seek(0)
        return self
