"""The file objects that a storage opens."""

import io
import re
import shutil
import tempfile
from typing import IO, TYPE_CHECKING, Any, Self

from django.core.files import File

from outbox.core import log
from outbox.files.errors import AlreadyExists, IsAFolder, NotFound

if TYPE_CHECKING:
    from outbox.files.storage import WriteBehindStorage


class StoredFile(File):  # type: ignore[type-arg]
    """Takes the modes of Python's `open`. What is written goes to a temporary file, and is saved on closing."""

    file: IO[Any]

    def __init__(self, storage: "WriteBehindStorage", name: str, mode: str) -> None:
        self.storage, self._name = storage, name
        self._open(mode)
        super().__init__(self.file, name)
        self.mode = mode

    def _open(self, mode: str) -> None:
        if not re.fullmatch(r"[rwax](\+?[bt]?|[bt]\+)", mode):
            raise ValueError(f"{mode!r} is not a mode to open a file in. Use one such as 'rb' or 'wb'.")
        self.mode, self._is_writing = mode, mode[0] != "r" or "+" in mode
        path = self.storage.path_on_drive(self._name)
        self._raw: Any = self._draft() if self._is_writing else self.storage.files().read(path).file
        self.file = self._raw if "b" in mode else io.TextIOWrapper(self._raw, encoding="utf-8")

    def _draft(self) -> IO[bytes]:
        files, path = self.storage.files(), self.storage.path_on_drive(self._name)
        node = files.guess(path, look=False)
        if node and self.mode[0] == "x":
            raise AlreadyExists(f"{self._name!r} exists.")
        if node and node.is_folder:
            raise IsAFolder(f"{self._name!r} is a folder.")
        draft = tempfile.TemporaryFile(self.mode[0].replace("r", "w").replace("x", "w") + "+b")  # noqa: SIM115
        self._old_size, self._old_sha256 = 0, ""
        try:
            if self.mode[0] in "ra":
                old = files.read(path)
                self._old_size, self._old_sha256 = old.size, old.sha256
                with old.file:
                    shutil.copyfileobj(old.file, draft)
        except BaseException as error:
            if not (isinstance(error, NotFound) and self.mode[0] == "a"):
                draft.close()
                raise
        if self.mode[0] == "r":
            draft.seek(0)
        return draft

    @property
    def size(self) -> int:
        if self.closed:
            return self.storage.size(self._name)
        self.flush()
        at, size = self._raw.tell(), self._raw.seek(0, io.SEEK_END)
        self._raw.seek(at)
        return int(size)

    def open(self, mode: str | None = None, *args: Any, **kwargs: Any) -> Self:
        if self.closed or (mode and mode != self.mode):
            self.close()
            self._open(mode or self.mode)
        else:
            self.seek(0)
        return self

    def write(self, data: Any) -> int:
        # A download is a temporary file too, which would take the data and lose it.
        if not self._is_writing:
            raise io.UnsupportedOperation(f"The file was opened with the mode {self.mode!r}, to be read.")
        return int(self.file.write(data))

    def close(self) -> None:
        if self.closed:
            return
        with self.file:
            if self._is_writing:
                self.flush()
                self._raw.seek(0)
                self._save(self.storage.path_on_drive(self._name))

    def _save(self, path: list[str]) -> None:
        if self.mode[0] == "x":
            self.storage.files().create([path], self._raw)
        elif self.mode[0] == "a":
            self.storage.files().append(path, self._raw, start=self._old_size, sha256=self._old_sha256)
        else:
            self.storage.files().replace(path, self._raw)

    def __del__(self) -> None:
        # It is not saved here: garbage may be collected in the middle of a query, or after a later write.
        if hasattr(self, "file") and self._is_writing and not self.closed:
            log.warning("files.not_closed", path=self._name)
            self.file.close()

    def __exit__(self, error_type: Any, *rest: Any) -> None:
        """If the block has raised, the old content stays."""
        if error_type:
            self.file.close()
        self.close()
