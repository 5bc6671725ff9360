"""What the back ends do alike."""

import uuid
from typing import IO

from outbox.files.backends.base import UPLOADS, Failed
from outbox.transport.reply import storable

BLOCK_SIZE = 256 * 1024


def one_line(text: str) -> str:
    return storable(" ".join(text.split()), 500)


def temporary_path() -> str:
    return f"{UPLOADS}/{uuid.uuid4().hex}"


def is_name(name: str) -> bool:
    """Whether a name in a stranger's listing is one that a path can hold."""
    return name not in {"", ".", ".."} and "/" not in name and storable(name, 4 * len(name)) == name


class Source:
    """Exactly `size` bytes of a stream. Its failures are never taken for the remote's."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream = stream
        self._size = size
        self._start = stream.tell()
        self._at = 0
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

    def read(self, count: int = BLOCK_SIZE) -> bytes:
        count = min(count, self._size - self._at)
        try:
            block = self._stream.read(count)
            self._at += len(block)
            # The last block is kept back, so that a wrong file never arrives whole.
            wrong = (count and not block) or (self._at == self._size and self._stream.read(1))
        except OSError as error:
            raise Failed(one_line(f"The file to upload cannot be read: {error.strerror or error}")) from None
        if wrong:
            raise Failed(f"The file to upload is not {self._size:,} bytes long")
        return block
