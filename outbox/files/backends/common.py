"""Helpers that the back ends share."""

import contextlib
import hashlib
import uuid
from collections.abc import Iterator
from datetime import datetime
from typing import IO

from outbox.core.english import gettext_noop
from outbox.core.text import is_storable, one_line
from outbox.files.backends.base import UPLOADS, Backend, BadSource, Failed, LocalFault, Offline, Ready, Throttled
from outbox.transport.network_errors import cause_of
from outbox.transport.reply import OUTAGE_STATUSES, SLOW_DOWN_STATUSES, Cause

BLOCK_SIZE = 256 * 1024
TOO_LARGE = gettext_noop(
    "the file is too large for the server or its proxy; raise client_max_body_size in nginx, "
    "LimitRequestBody in Apache, or the like"
)


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def version_of(etag: str) -> str:
    """One spelling for a weak, a strong and an unquoted ETag, short enough to store."""
    version = etag.strip().removeprefix("W/").strip('"')
    if len(version) > 100 or not (version.isascii() and version.isprintable()):
        return hashlib.sha256(version.encode(errors="replace")).hexdigest()
    return version


def temporary_path(target: str = "") -> str:
    return f"{UPLOADS}/{_mark(target)}{uuid.uuid4().hex}"


def _mark(target: str) -> str:
    return target and hashlib.sha256(target.encode(errors="replace")).hexdigest()[:16] + "-"


def delete_uploads(backend: Backend, target: str, ready: Ready) -> None:
    """Cancel the uploads to a target by deleting their temporary files, so that their final move fails."""
    entries = backend.listdir(UPLOADS) or []
    ready()
    for entry in entries:
        if entry.name.startswith(_mark(target)):
            backend.delete(f"{UPLOADS}/{entry.name}")


def abandoned_uploads(backend: Backend, before: datetime) -> list[str]:
    entries = backend.listdir(UPLOADS) or []
    return [f"{UPLOADS}/{entry.name}" for entry in entries if entry.modified_at and entry.modified_at < before]


def is_name(name: str) -> bool:
    """Whether a name from a server's listing is valid in a path."""
    return name not in {"", ".", ".."} and "/" not in name and is_storable(name)


def not_replaceable(path: str) -> Failed:
    return Failed(one_line(gettext_noop("{path} is no longer the file that was to be replaced", path=repr(path))))


def cannot_keep(name: str, why: str = gettext_noop("it refuses or changes it")) -> Failed:
    return Failed(
        one_line(
            gettext_noop(
                "The server cannot keep the name {name}: {error}. Rename the file or folder",
                name=repr(name[:80]),
                error=why,
            )
        )
    )


def error_class(status: int) -> type[Failed]:
    return Throttled if status in SLOW_DOWN_STATUSES else Offline if status in OUTAGE_STATUSES else Failed


def local_or(otherwise: type[Failed], error: BaseException) -> type[Failed]:
    """The class to raise for an error of the network or the disk."""
    return LocalFault if cause_of(error) is Cause.LOCAL else otherwise


def is_in_doubt(status: int) -> bool:
    """Whether a change that drew this unexpected status may have been made, or may yet be.

    A server may fail halfway through. A gateway that gave up cannot know the outcome, and some answer 503 then.
    """
    return status < 300 or (status >= 500 and status not in {501, 507, 511})


def may_clean_up(error: Exception) -> bool:
    """Whether to remove an upload after this error, or leave it to the sweep.

    A request in doubt may still be using it, and in an outage another request would only wait as long.
    """
    return not (isinstance(error, Offline) or (isinstance(error, Failed) and error.in_doubt))


@contextlib.contextmanager
def half_done() -> Iterator[None]:
    """Something has been changed already, so any failure in this block is in doubt."""
    try:
        yield
    except Failed as failure:
        failure.in_doubt = True
        raise


class Source:
    """Exactly `size` bytes of a stream. Its failures are never blamed on the remote."""

    def __init__(self, stream: IO[bytes], size: int, *, to_end: bool = True) -> None:
        self._stream = stream
        self._size = size
        self._start = stream.tell()
        self._at = 0
        self._to_end = to_end
        if not size:
            self.read()

    def __len__(self) -> int:
        return self._size

    def tell(self) -> int:
        return self._at

    def seek(self, at: int) -> int:
        self._stream.seek(self._start + at)
        self._at = at
        return at

    def part(self, first: int, most: int) -> "Source":
        self.seek(first)
        return Source(self._stream, min(most, self._size - first), to_end=first + most >= self._size)

    def read(self, count: int = BLOCK_SIZE) -> bytes:
        count = min(count, self._size - self._at)
        try:
            block = self._stream.read(count)
            self._at += len(block)
            # The last block is kept back, so that a wrong file never arrives whole.
            wrong = (count and not block) or (self._to_end and self._at == self._size and self._stream.read(1))
        except OSError as error:
            text = one_line(gettext_noop("The file to upload cannot be read: {error}", error=error.strerror or error))
            raise local_or(BadSource, error)(text) from None
        if wrong:
            raise BadSource(f"The file to upload is {'longer' if self._at == self._size else 'shorter'} than expected")
        return block
