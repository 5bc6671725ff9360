"""Comparing the content of a file on the remote with content that we know."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from outbox.files.backends.base import Backend, Entry
from outbox.files.models import Node

# For a larger file, trust the version without hashing, and check the target before uploading.
LARGE = 4 * 1024 * 1024

Write = Callable[[bytes], object]


@dataclass
class RemoteFile:
    """A file on the remote. It is downloaded only if its size and version do not decide a comparison."""

    backend: Backend
    path: str
    entry: Entry

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        return digest.hexdigest() if self.backend.read(self.path, digest.update) else ""

    def has_content(self, size: int, sha256: str) -> bool:
        return not self.entry.is_folder and self.entry.size == size and self.sha256 == sha256

    def is_baseline_of(self, node: Node) -> bool:
        same = not self.entry.is_folder and self.entry.version == node.base_version
        doubtful = self.backend.coarse_versions and self.entry.size <= LARGE
        if node.base_sha256 and (doubtful or not same):
            return self.has_content(node.base_size, node.base_sha256)
        return same

    def may_be_start_of(self, size: int, read: Callable[[Write], object]) -> bool:
        """Whether this could be an unfinished copy of the `size` bytes that `read` streams."""
        if self.entry.is_folder or self.entry.size > size:
            return False
        if size > LARGE:
            return True
        whole, start = bytearray(), bytearray()
        read(whole.extend)
        self.backend.read(self.path, start.extend)
        return whole.startswith(start)
