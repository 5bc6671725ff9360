"""Reading a drive. Reads combine pending changes with the remote's contents, or offline, its last known contents."""

import functools
import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import IO, TypeVar

from django.db import transaction

from outbox.core import clock
from outbox.core.english import gettext_noop
from outbox.errors import UnusableRemote
from outbox.files import availability, cache, discovery, duplicates, observations, sides, staging, tree
from outbox.files.backends import backend_for
from outbox.files.backends.base import Backend, Entry, Failed, Offline
from outbox.files.cache import Copy
from outbox.files.changes import shown
from outbox.files.contents import LARGE
from outbox.files.errors import IsAFolder, NotAFolder, NotFound, StagingError, Unavailable
from outbox.files.models import Node
from outbox.files.sides import Side
from outbox.files.staging import Blob, staged_blob
from outbox.models import Remote

T = TypeVar("T")
Path = Sequence[str]

# A hurried reader gives up after BRIEF_TIMEOUT seconds. Others in its process then skip the remote for SILENT_PAUSE.
BRIEF_TIMEOUT = 3
SILENT_PAUSE = 15
# The breaker cannot do this, because it opens only after the commit, and one transaction may make many calls.
_silent_since: dict[tuple[int, str], float] = {}


@dataclass(frozen=True)
class Opened:
    file: IO[bytes]
    sha256: str
    size: int
    # A Unix time.
    modified_at: float | None


class Reader:
    """Serves one call. With `for_application`, the files that it sees get a baseline, and can then be replaced.

    A `hurried` reader waits only briefly for an answer that it can do without. One that does not `insist` never asks
    a remote that is presumed to be down.
    """

    def __init__(
        self, remote: Remote, *, for_application: bool = True, hurried: bool = False, insist: bool = True
    ) -> None:
        self.remote = remote
        self.for_application, self.hurried, self.insist = for_application, hurried, insist
        self._is_guessing = False
        # Why the remote is not asked. While its breaker is open, it is asked only if no local answer exists.
        self.offline = gettext_noop("It is switched off") if remote.mode == Remote.Mode.OFF else ""
        if not self.offline and availability.is_throttled(remote):
            self.offline = remote.last_error or gettext_noop("It has asked us to wait")
        is_silent = hurried and 0 <= time.time() - _silent_since.get(_place(remote), 0) < SILENT_PAUSE
        is_open = remote.probe_at is not None and remote.probe_at > clock.now()
        self._is_presumed_down = not self.offline and (is_open or is_silent)
        if self._is_presumed_down:
            self.offline = remote.last_error or gettext_noop("It is down")
        # The remote has just said that it lacks the folder that `_find` reached.
        self._is_local_only = False

    def _asking_if_needed(self, read: Callable[[], T]) -> T:
        try:
            return read()
        except Unavailable:
            if not (self._is_presumed_down and self.insist):
                raise
        self._is_presumed_down, self.offline = False, ""
        return read()

    def _ask(self, request: Callable[[Backend], T], path: Path, *, needed: bool, strict: bool = False) -> T | None:
        """Make a request. If the remote is offline, raise if its answer is `needed`, and otherwise return None.

        With `strict`, even a hurried reader does not take a refusal for an outage.
        """
        if not self.offline:
            is_optional, began = self._is_guessing or (self.hurried and not needed), time.time()
            try:
                endpoint = self.remote.get_endpoint()
                timeout = min(endpoint.timeout, BRIEF_TIMEOUT) if is_optional else endpoint.timeout
                return request(backend_for(replace(endpoint, timeout=timeout)))
            except (Offline, UnusableRemote) as error:
                self.offline = str(error)
                if is_slow := time.time() - began >= BRIEF_TIMEOUT:
                    _silent_since[_place(self.remote)] = time.time()
                # A drive that is only too slow for a hurried reader is not down.
                if not (is_slow and is_optional):
                    # Django 5.2 logs a hook that fails by its name, which a partial does not have.
                    cause = error
                    transaction.on_commit(lambda: availability.report(self.remote, cause), robust=True)
            except Failed as error:
                if not is_optional or strict:
                    raise Unavailable(
                        gettext_noop(
                            "Cannot read {path} on {remote}: {error}.",
                            path=shown(path),
                            remote=self.remote,
                            error=error,
                        )
                    ) from None
                self.offline = str(error)
        if needed:
            raise self._unknown(path)
        return None

    def _unknown(self, path: Path) -> Unavailable:
        return Unavailable(
            gettext_noop(
                "Cannot read {path}, because {remote} is unavailable: {error}.",
                path=shown(path),
                remote=self.remote,
                error=self.offline.rstrip("."),
            )
        )

    def _refresh(self, folder: Node, only: str | None, path: Path, *, needed: bool) -> bool | None:
        request = functools.partial(duplicates.refresh, folder=folder, only=only, for_application=self.for_application)
        return self._ask(request, path, needed=needed)

    def find(self, path: Path, *, fresh: bool) -> Node | None:
        """Return the node at a path. The remote is asked about unknown names, and with `fresh` about the last one."""
        return self._asking_if_needed(lambda: self._find(path, fresh=fresh))

    def guess(self, path: Path, *, fresh: bool) -> Node | None:
        """Like `find`, but if the remote does not answer soon, a name that is not known counts as missing."""
        self._is_guessing = True
        try:
            return self._find(path, fresh=fresh)
        except Unavailable:
            return None
        finally:
            self._is_guessing = False

    def _find(self, path: Path, *, fresh: bool) -> Node | None:
        known = tree.at(self.remote.pk, path)
        if known and not known.is_folder and (not fresh or known.is_owed):
            return known
        node, self._is_local_only = tree.root(self.remote.pk), False
        for depth, name in enumerate(path, start=1):
            child = tree.child(node, name)
            # Some S3 servers would follow such a name out of the folder, and even out of the drive.
            if not node.is_folder or (child is None and ".." in name.split("\\")):
                return None
            if node.is_on_remote:
                # A folder whose mkdir is still queued may already exist, with other people's files in it.
                unmade = child is not None and child.is_folder and not child.is_on_remote
                doubtful = unmade and (fresh or not known or not node.listed)
                if child is None or doubtful or (fresh and depth == len(path)):
                    answered = self._refresh(
                        node, child.name if child else name, path, needed=not (child or node.listed)
                    )
                    child, self._is_local_only = tree.child(node, name), answered is not None
            elif child is None and not (node.listed or self._is_local_only):
                raise self._unknown(path)
            if child is None:
                return None
            node = child
        return node

    def listdir(self, path: Path) -> list[Node]:
        try:
            folder = self._asking_if_needed(lambda: self._listed(path))
        except Unavailable as error:
            known = tree.at(self.remote.pk, path)
            error.known = [node.name for node in tree.children(known)] if known else []
            raise
        return tree.children(folder)

    def _listed(self, path: Path) -> Node:
        known = tree.at(self.remote.pk, path)
        folder = known if known and known.is_folder and known.is_on_remote else self.find(path, fresh=True)
        if folder and folder.is_folder and folder.is_on_remote:
            if self._refresh(folder, None, path, needed=not folder.listed) is False:
                folder = self.find(path, fresh=True)
        elif folder and folder.is_folder and not (folder.listed or self._is_local_only):
            raise self._unknown(path)
        if folder is None:
            raise NotFound(gettext_noop("There is no {path}.", path=shown(path)))
        if not folder.is_folder:
            raise NotAFolder(gettext_noop("{path} is a file.", path=shown(path)))
        return folder

    def list_unlisted(self, folder: Node, path: Path) -> None:
        """List a folder and each of its subfolders that has never been listed, unless the remote is offline."""
        asked: set[int] = set()
        while not self.offline:
            nodes = [Node.objects.get(pk=folder.pk), *tree.descendants(folder, "parent")]
            unlisted = [n for n in nodes if n.is_folder and n.is_on_remote and not n.listed and n.pk not in asked]
            if not unlisted:
                return
            for node in unlisted:
                asked.add(node.pk)
                self._refresh(node, None, path, needed=False)

    def side(self, path: Path) -> tuple[Node | None, Side | None]:
        """Return the node at a path and its current content. Raises Unavailable if the remote is offline."""

        def read() -> tuple[Node | None, Side | None]:
            node = self._find(path, fresh=True)
            if self.offline:
                raise self._unknown(path)
            if node is None:
                return None, None
            if staged_blob(node) or not node.is_on_remote:
                return node, sides.known(node)
            look = functools.partial(sides.on_remote, inside=sides.known_inside(node))
            return node, self._ask(
                lambda backend: discovery.request_at(node.pk, functools.partial(look, backend))[1],
                path,
                needed=True,
            )

        return self._asking_if_needed(read)

    def open(self, path: Path) -> IO[bytes]:
        return self.read(path).file

    def read(self, path: Path, *, max_age: float = 0) -> Opened:
        """With `max_age`, a cached copy is trusted for that many seconds, and then for as long as its version lasts."""
        return self._asking_if_needed(lambda: self._read(path, max_age))

    def _read(self, path: Path, max_age: float) -> Opened:
        failure: Exception = NotFound(gettext_noop("There is no {path}.", path=shown(path)))
        # The drain may finish an upload, or the application move the file, between any two of these steps.
        for attempt in range(3):
            node = self.find(path, fresh=attempt > 0)
            if node is None:
                raise NotFound(gettext_noop("There is no {path}.", path=shown(path)))
            if node.is_folder:
                raise IsAFolder(gettext_noop("{path} is a folder.", path=shown(path)))
            try:
                blob = staged_blob(node)
                if opened := _staged(node, blob) if blob else self._uploaded(node, path, max_age):
                    return opened
            except StagingError as error:
                failure = error
        raise failure

    def _uploaded(self, node: Node, path: Path, max_age: float) -> Opened | None:
        """The remote's content, from the cache if that is current or the remote is offline."""
        observations.show([before := Node.objects.get(pk=node.pk)])
        known = cache.copy_of(before)
        with ExitStack() as cleanup:
            cached = known and cache.open_content(known.sha256, known.size)
            found = (known, cleanup.enter_context(cached)) if known and cached else None
            if not (found and 0 <= time.time() - found[0].checked_at < max_age):
                request = functools.partial(_fetch, cached=found, trusts_version=bool(max_age))
                answer = self._ask(
                    lambda backend: discovery.request_at(node.pk, functools.partial(request, backend))[1],
                    path,
                    needed=not found,
                    strict=self.for_application,
                )
                if answer:
                    found = answer[0], cleanup.enter_context(answer[1])
                    cache.remember(before, answer[0])
                elif not self.offline:
                    return None
            if not found:
                return None
            copy, file = found
            if self.for_application:
                _rebase(before, copy)
            cleanup.pop_all()
        if cached and cached is not file:
            cached.close()
        return Opened(file, copy.sha256, copy.size, copy.modified_at or _timestamp(before.modified_at))


def _place(remote: Remote) -> tuple[int, str]:
    return remote.pk, remote.url


def _timestamp(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None


def _staged(node: Node, blob: Blob) -> Opened:
    file = cache.open_content(blob.sha256, blob.size) if blob.is_in_database else None
    if file is None:
        file = staging.open_blob(blob)
        if blob.is_in_database:
            cache.keep(blob.sha256, blob.size, file)
    return Opened(file, blob.sha256, blob.size, _timestamp(node.modified_at))


def _fetch(
    backend: Backend, path: str, *, cached: tuple[Copy, IO[bytes]] | None, trusts_version: bool
) -> tuple[Copy, IO[bytes]] | None:
    """Download to a temporary file, so that the caller can seek, and a slow reader ties up no connection."""
    now = time.time()
    if cached and (trusts_version or not backend.coarse_versions or cached[0].size > LARGE):
        if not (entry := backend.stat(path)) or entry.is_folder:
            return None
        if (entry.version, entry.size) == (cached[0].version, cached[0].size):
            return replace(cached[0], checked_at=now), cached[1]
    with ExitStack() as cleanup:
        file = cleanup.enter_context(staging.spool())
        if not (entry := backend.read(path, file.write)):
            return None
        file.seek(0)
        sha256, size = hashlib.file_digest(file, "sha256").hexdigest(), file.tell()  # type: ignore[arg-type]
        if not cached or cached[0].sha256 != sha256:
            cache.keep(sha256, size, file)
        file.seek(0)
        cleanup.pop_all()
    modified_at = _timestamp(entry.modified_at)
    return Copy(version=entry.version, sha256=sha256, size=size, modified_at=modified_at, checked_at=now), file


def _rebase(before: Node, copy: Copy) -> None:
    """Make content that the application has read the node's baseline, so that its next write may replace it."""
    if (before.base_version, before.base_sha256) == (copy.version, copy.sha256):
        return
    modified_at = datetime.fromtimestamp(copy.modified_at, UTC) if copy.modified_at else None
    entry = Entry(name=before.name, size=copy.size, version=copy.version, modified_at=modified_at)
    base = {"base_version": entry.version, "base_sha256": copy.sha256, "base_size": copy.size}
    changes = discovery.changes_from(before, entry, for_application=True) | base
    if entry.version != before.base_version:
        changes["created_at"] = clock.now()
    observations.record([(before, changes)], wait=True)
