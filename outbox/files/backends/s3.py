"""An S3 bucket: s3://bucket/prefix?endpoint=...&region=...

A folder is an empty object whose key ends in a slash, or just a prefix of other keys.
"""

import contextlib
import hashlib
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import IO

from outbox.core.english import gettext_noop
from outbox.core.text import one_line
from outbox.files.backends import spellings
from outbox.files.backends.base import UPLOADS, Entry, Failed, Ready, Versions
from outbox.files.backends.bucket import Bucket
from outbox.files.backends.common import (
    abandoned_uploads,
    cannot_keep,
    half_done,
    is_name,
    name_of,
    not_replaceable,
    parent_of,
    temporary_path,
)
from outbox.files.backends.objects import Objects, entry_of
from outbox.transport.endpoint import Endpoint

MAX_KEY_BYTES = 1024
# SeaweedFS takes a backslash for a slash, and hides folders with these names.
_DOUBTFUL = re.compile(r"\\|\A\.uploads\Z|\.versions\Z")


class S3:
    coarse_versions = False

    def __init__(self, endpoint: Endpoint) -> None:
        self.bucket = Bucket(endpoint)
        self.objects = Objects(self.bucket)

    def check(self, path: str) -> None:
        if _has_dot_segment(path):
            raise ValueError("must not contain '.' or '..' beside a backslash, which some S3 servers take for a path")
        # Leave room for the slash that ends a folder's key.
        if len(self._key(path).encode()) >= MAX_KEY_BYTES:
            raise ValueError(f"must not be longer than {MAX_KEY_BYTES - 1:,} bytes, with the drive's prefix")

    def stat(self, path: str) -> Entry | None:
        if path and (head := self.objects.head(self._key(path))):
            return entry_of(name_of(path), head)
        return Entry(name=name_of(path), is_folder=True) if self._is_folder(path) else None

    def stored_name(self, path: str) -> str | None:
        return spellings.stored_name(self, path)

    def listdir(self, path: str) -> list[Entry] | None:
        start, there = self._inside(path), False
        found: dict[str, Entry] = {}
        for page in self.bucket.pages(start, Delimiter="/"):
            for folder in page.get("CommonPrefixes", []):
                name = folder["Prefix"].removeprefix(start).removesuffix("/")
                found.setdefault(name, Entry(name=name, is_folder=True))
            # If a file and a folder share a name, the file is listed.
            for listed in page.get("Contents", []):
                name = listed["Key"].removeprefix(start)
                found[name] = entry_of(name, listed)
            there = there or bool(found)
        if path and not there:
            return None
        return [entry for name, entry in found.items() if is_name(name)]

    def read(self, path: str, write: Callable[[bytes], object]) -> Entry | None:
        return self.objects.read(self._key(path), write) if path else None

    def put(self, path: str, source: IO[bytes], size: int, ready: Callable[[], Entry | None]) -> Entry:
        def replacing() -> str | None:
            old = ready()
            there = self.stat(path)
            if old is None and there is None:
                return None
            if old and there and not there.is_folder and there.version == old.version:
                return old.version
            raise not_replaceable(path) if old else Failed(one_line(gettext_noop("{path} is taken", path=repr(path))))

        self._check_names(path, is_folder=False)
        self._need_folder(parent_of(path))
        version = self.objects.put(self._key(path), source, size, replacing)
        return Entry(name=name_of(path), size=size, version=version, modified_at=datetime.now(UTC))

    def cancel_uploads(self, path: str, ready: Ready) -> None:
        """S3 cannot cancel a request, but its condition keeps it from replacing anything newer."""

    def mkdir(self, path: str) -> None:
        self._check_names(path, is_folder=True)
        self._need_folder(parent_of(path))
        if self.objects.head(self._key(path)):
            raise Failed(one_line(gettext_noop("A file has the name {path}", path=repr(path))))
        self.objects.mark(self._inside(path))

    def move(self, source: str, target: str, *, resume: bool = False, ready: Ready = bool) -> Versions:
        return spellings.move(self, self._plain_move, source, target, resume=resume, ready=ready)

    def _plain_move(self, source: str, target: str, *, resume: bool, ready: Ready) -> Versions:
        moving, there = self.stat(source), self.stat(target)
        if moving is None:
            raise Failed(one_line(gettext_noop("{path} is not there to be moved", path=repr(source))))
        if not there:
            self._check_names(target, is_folder=moving.is_folder)
        # While a folder is being moved, a marker object shows that the partial copy at the target is ours.
        marker = self._key(f"{UPLOADS}/move-{hashlib.sha256(repr((source, target)).encode()).hexdigest()}")
        if there and not (resume and there.is_folder == moving.is_folder and self._is_begun(source, target, marker)):
            raise Failed(one_line(gettext_noop("{path} is taken", path=repr(target))))
        with half_done() if there else contextlib.nullcontext():
            self._need_folder(parent_of(target))
            if parent_of(source):
                # A folder with no marker would vanish with the last thing in it.
                ready()
                self.objects.mark(self._inside(parent_of(source)))
            if moving.is_folder:
                return self._move_folder(self._inside(source), self._inside(target), marker, resume=resume, ready=ready)
            return self.objects.move(self._key(source), self._key(target), resume=resume, ready=ready)

    def _is_begun(self, source: str, target: str, marker: str) -> bool:
        return bool(self.objects.head(marker)) or self.objects.are_alike(self._key(source), self._key(target))

    def delete(self, path: str) -> None:
        beneath = self._keys(self._inside(path))
        for key in [key for key in beneath if not key.endswith("/")]:
            self.objects.delete(key)
        self._unmark(self._inside(path), beneath)
        if self.objects.head(self._key(path)):
            self.objects.delete(self._key(path))

    def sweep(self, before: datetime) -> None:
        for path in abandoned_uploads(self, before):
            self.objects.sweep(self._key(path), before)

    def _key(self, path: str) -> str:
        return self.bucket.prefix + path

    def _inside(self, path: str) -> str:
        return self._key(path and f"{path}/")

    def _keys(self, start: str) -> list[str]:
        return [listed["Key"] for page in self.bucket.pages(start) for listed in page.get("Contents", [])]

    def _is_folder(self, path: str) -> bool:
        """This lists even the root, since only a listing tells a missing bucket from a missing key."""
        pages = self.bucket.pages(self._inside(path), Delimiter="/", MaxKeys=2)
        return any(not path or page.get("Contents") or page.get("CommonPrefixes") for page in pages) or not path

    def _check_names(self, path: str, *, is_folder: bool) -> None:
        """Try out each name that some servers change or hide, and raise if this one does."""
        *folders, last = path.split("/")
        for name, end in [*((folder, "/") for folder in folders), (last, "/" if is_folder else "")]:
            if _DOUBTFUL.search(name) and (_has_dot_segment(name) or not self._keeps(name, end)):
                raise cannot_keep(name)

    def _keeps(self, name: str, end: str) -> bool:
        folder = temporary_path()
        key = self._key(f"{folder}/{name}{end}")
        self.bucket.call("put_object", Key=key, Body=b"")
        listed = [spellings.fold(entry.name) for entry in self.listdir(folder) or []]
        self.objects.delete(key)
        self.delete(folder)
        return listed == [spellings.fold(name)]

    def _need_folder(self, path: str) -> None:
        if not self._is_folder(path):
            raise Failed(one_line(gettext_noop("There is no folder {path}", path=repr(path))))

    def _unmark(self, start: str, keys: list[str]) -> None:
        """Delete folders, deepest first. Some servers have real folders, so even those with no marker need it."""
        for folder in sorted(_folders(start, keys), reverse=True):
            self.objects.delete(folder)

    def _move_folder(self, source: str, target: str, marker: str, *, resume: bool, ready: Ready) -> Versions:
        keys, versions = self._keys(source), dict[str, str]()
        moved = {key: target + key.removeprefix(source) for key in keys}
        if any(len(key.encode()) > MAX_KEY_BYTES for key in moved.values()):
            raise Failed(
                one_line(
                    gettext_noop(
                        "A key in {source} would be longer than {limit} bytes in {path}",
                        source=repr(source),
                        limit=f"{MAX_KEY_BYTES:,}",
                        path=repr(target),
                    )
                )
            )
        ready()
        self.bucket.call("put_object", changes=True, Key=marker, Body=b"moving")
        with half_done():
            self.objects.mark(target)
            for old, new in moved.items():
                if old.endswith("/"):
                    ready()
                    self.objects.mark(new)
                else:
                    versions |= self.objects.move(old, new, resume=resume, ready=ready, may_be_gone=True)
            ready()
            self._unmark(source, keys)
            self.objects.delete(marker)
        return versions


def _folders(start: str, keys: list[str]) -> set[str]:
    return {start} | {key[: at + 1] for key in keys for at in range(len(start), len(key)) if key[at] == "/"}


def _has_dot_segment(path: str) -> bool:
    return not {".", ".."}.isdisjoint(re.split(r"[/\\]", path))
