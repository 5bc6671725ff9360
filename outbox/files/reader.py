"""Reading a drive. Reads combine pending changes with the remote's contents, or offline, its last known contents."""

import functools
import hashlib
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import IO, TypeVar

from django.db import transaction

from outbox.core import clock
from outbox.errors import UnusableRemote
from outbox.files import availability, discovery, duplicates, sides, staging, tree
from outbox.files.backends import backend_for
from outbox.files.backends.base import Backend, Entry, Failed, Offline
from outbox.files.changes import shown
from outbox.files.errors import IsAFolder, NotAFolder, NotFound, StagingError, Unavailable
from outbox.files.models import Node
from outbox.files.options import staging_dir
from outbox.files.sides import Side
from outbox.files.staging import staged_blob
from outbox.models import Remote

T = TypeVar("T")
Path = Sequence[str]


class Reader:
    """Serves one call. With `for_application`, the files that it sees get a baseline, and can then be replaced."""

    def __init__(self, remote: Remote, *, for_application: bool = True) -> None:
        self.remote = remote
        self.for_application = for_application
        # Why the remote is not asked. While its breaker is open, it is asked only if no local answer exists.
        self.offline = "It is switched off" if remote.mode == Remote.Mode.OFF else ""
        if not self.offline and availability.is_throttled(remote):
            self.offline = remote.last_error or "It has asked us to wait"
        self._is_presumed_down = not self.offline and remote.probe_at is not None and remote.probe_at > clock.now()
        if self._is_presumed_down:
            self.offline = remote.last_error or "It is down"
        # The remote has just said that it lacks the folder that `_find` reached.
        self._is_local_only = False

    def _asking_if_needed(self, read: Callable[[], T]) -> T:
        try:
            return read()
        except Unavailable:
            if not self._is_presumed_down:
                raise
        self._is_presumed_down, self.offline = False, ""
        return read()

    def _ask(self, request: Callable[[Backend], T], path: Path, *, needed: bool) -> T | None:
        """Make a request. If the remote is offline, raise if its answer is `needed`, and otherwise return None."""
        if not self.offline:
            try:
                return request(backend_for(self.remote.get_endpoint()))
            except (Offline, UnusableRemote) as error:
                self.offline = str(error)
                transaction.on_commit(functools.partial(availability.report, self.remote, error), robust=True)
            except Failed as error:
                raise Unavailable(f"Cannot read {shown(path)} on {self.remote}: {error}.") from None
        if needed:
            raise self._unknown(path)
        return None

    def _unknown(self, path: Path) -> Unavailable:
        return Unavailable(
            f"Cannot read {shown(path)}, because {self.remote} is unavailable: {self.offline.rstrip('.')}."
        )

    def _refresh(self, folder: Node, only: str | None, path: Path, *, needed: bool) -> bool | None:
        request = functools.partial(duplicates.refresh, folder=folder, only=only, for_application=self.for_application)
        return self._ask(request, path, needed=needed)

    def find(self, path: Path, *, fresh: bool) -> Node | None:
        """Return the node at a path. The remote is asked about unknown names, and with `fresh` about the last one."""
        return self._asking_if_needed(lambda: self._find(path, fresh=fresh))

    def _find(self, path: Path, *, fresh: bool) -> Node | None:
        known = tree.at(self.remote.pk, path)
        if known and not known.is_folder and (not fresh or known.is_owed):
            return known
        node, self._is_local_only = tree.root(self.remote.pk), False
        for depth, name in enumerate(path, start=1):
            child = tree.child(node, name)
            if not node.is_folder:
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
            error.known = [node.name for node in children(known)] if known else []
            raise
        return children(folder)

    def _listed(self, path: Path) -> Node:
        known = tree.at(self.remote.pk, path)
        folder = known if known and known.is_folder and known.is_on_remote else self.find(path, fresh=True)
        if folder and folder.is_folder and folder.is_on_remote:
            if self._refresh(folder, None, path, needed=not folder.listed) is False:
                folder = self.find(path, fresh=True)
        elif folder and folder.is_folder and not (folder.listed or self._is_local_only):
            raise self._unknown(path)
        if folder is None:
            raise NotFound(f"There is no {shown(path)}.")
        if not folder.is_folder:
            raise NotAFolder(f"{shown(path)} is a file.")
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
            return node, self._ask(
                lambda backend: discovery.request_at(node.pk, functools.partial(sides.on_remote, backend))[1],
                path,
                needed=True,
            )

        return self._asking_if_needed(read)

    def open(self, path: Path) -> IO[bytes]:
        return self._asking_if_needed(lambda: self._open(path))

    def _open(self, path: Path) -> IO[bytes]:
        failure: Exception = NotFound(f"There is no {shown(path)}.")
        # The drain may finish an upload, or the application move the file, between any two of these steps.
        for attempt in range(3):
            node = self.find(path, fresh=attempt > 0)
            if node is None:
                raise NotFound(f"There is no {shown(path)}.")
            if node.is_folder:
                raise IsAFolder(f"{shown(path)} is a folder.")
            try:
                blob = staged_blob(node)
                if file := staging.open_blob(blob) if blob else self._download(node, path):
                    return file
            except StagingError as error:
                failure = error
        raise failure

    def _download(self, node: Node, path: Path) -> IO[bytes] | None:
        """Download to a temporary file, so that the caller can seek, and a slow reader ties up no connection."""
        before, spill = Node.objects.get(pk=node.pk), staging_dir()
        with ExitStack() as cleanup:
            file = tempfile.SpooledTemporaryFile(staging.CHUNK, dir=str(spill) if spill and spill.is_dir() else None)  # noqa: SIM115
            cleanup.callback(file.close)

            def read(backend: Backend, remote_path: str) -> Entry | None:
                file.seek(0)
                file.truncate()
                return backend.read(remote_path, file.write)

            entry = self._ask(
                lambda backend: discovery.request_at(node.pk, lambda at: read(backend, at))[1], path, needed=True
            )
            if entry is None:
                return None
            if self.for_application:
                file.seek(0)
                _rebase(before, entry, hashlib.file_digest(file, "sha256").hexdigest(), file.tell())
            file.seek(0)
            cleanup.pop_all()
            return file


def _rebase(before: Node, entry: Entry, sha256: str, size: int) -> None:
    """Make content that the application has read the node's baseline, so that its next write may replace it."""
    if (before.base_version, before.base_sha256) == (entry.version, sha256):
        return
    with tree.locked(before.remote_id):
        node = Node.objects.get(pk=before.pk)
        if node.base_version == before.base_version and not node.removed_at and not staged_blob(node):
            base = {"base_version": entry.version, "base_sha256": sha256, "base_size": size}
            changes = discovery.changes_from(node, entry, for_application=True) | base
            if entry.version != node.base_version:
                changes["created_at"] = clock.now()
            node.write(**changes)


def children(folder: Node) -> list[Node]:
    return sorted(Node.objects.filter(parent=folder, removed_at=None), key=lambda node: node.name)
