"""A drive's files under the names that a storage has returned.

The application keeps those names in its own rows. So when a conflict gives our file another name, the old name goes on
leading to our file, and not to the stranger's, for as long as ours has its conflict name.
"""

import contextlib
import errno
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from operator import or_
from posixpath import dirname
from typing import IO, TypeVar

from django.db.models import Q, QuerySet

from outbox.core import db, sql
from outbox.files import changes, locks, names, staging, tree
from outbox.files.conflicts import UNREAD
from outbox.files.drives import writable
from outbox.files.errors import AlreadyExists, InvalidPath, NotFound
from outbox.files.models import Conflict, Node
from outbox.files.reader import Opened, Reader
from outbox.remotes.lookup import get_remote

T = TypeVar("T")
Path = Sequence[str]

# The conflicts that a name still depends on. They are kept past their retention.
IN_USE = Q(ours__removed_at=None, ours__name__contains=" (sync-conflict ")


class SavedFiles:
    """A storage creates one of these for each call."""

    def __init__(self, remote: str) -> None:
        self.remote = get_remote(remote)

    def _conflicts(self) -> QuerySet[Conflict]:
        return Conflict.objects.filter(IN_USE, remote=self.remote).select_related("ours", "folder")

    def resolve(self, path: Path) -> list[str]:
        """The path that the file has on the drive."""
        if not path:
            return []
        named = reduce(or_, (Q(path__endswith=name) for name in path))
        conflicts, real = sorted(self._conflicts().filter(named), key=lambda each: -each.pk), list[str]()
        for name in path:
            moved = (each.ours for each in conflicts if each.name == name and self._is_in(each, real))
            real = ours.path.split("/") if (ours := next(moved, None)) else [*real, name]
        return real

    def _is_in(self, conflict: Conflict, folder: Path) -> bool:
        """Whether the conflict was in this folder, and our copy has not been moved out of it."""
        node, ours = tree.at(self.remote.pk, folder), conflict.ours
        return bool(node and ours and conflict.folder and conflict.folder.path == dirname(ours.path) == node.path)

    def _at(self, path: Path, read: Callable[[Path], T], discard: Callable[[T], object] = bool) -> T:
        """Read at the file's path, and again if a conflict was found meanwhile."""
        real = self.resolve(path)
        try:
            found = read(real)
        except NotFound:
            if self.resolve(path) == real:
                raise
        else:
            if self.resolve(path) == real:
                return found
            discard(found)
        return self._at(path, read, discard)

    def can_hold(self, path: Path) -> bool:
        try:
            return bool(writable(self.remote, path))
        except InvalidPath:
            return False

    def guess(self, path: Path, *, look: bool) -> Node | None:
        """The node, as far as can be told without waiting for a drive that is down. `look` gives it a baseline."""
        reader = Reader(self.remote, for_application=look, hurried=True)
        return self._at(path, lambda real: reader.guess(real, fresh=look))

    def stat(self, path: Path) -> Node:
        def find(real: Path) -> Node:
            if node := Reader(self.remote, hurried=True).find(real, fresh=False):
                return node
            raise NotFound(f"There is no {changes.shown(path)}.")

        return self._at(path, find)

    def read(self, path: Path) -> Opened:
        return self._at(path, Reader(self.remote, hurried=True).read, lambda opened: opened.file.close())

    def read_for_visitor(self, path: Path, *, max_age: float) -> Opened:
        """What a visitor sees gives no baseline, and no visitor waits for a drive that is known to be down."""
        reader = Reader(self.remote, for_application=False, hurried=True, insist=False)
        return self._at(path, lambda real: reader.read(real, max_age=max_age), lambda opened: opened.file.close())

    def listdir(self, path: Path) -> dict[str, Node]:
        """Our side of a conflict is listed under the name that opens it, in place of theirs."""
        real = self.resolve(path)
        listed = {node.name: node for node in Reader(self.remote, hurried=True).listdir(real)}
        for conflict in sorted(self._conflicts(), key=lambda each: each.pk):
            ours = conflict.ours
            if ours and listed.get(ours.name) == ours and self._is_in(conflict, real):
                listed[conflict.name] = listed.pop(ours.name)
        return dict(sorted(listed.items()))

    def create(self, paths: Iterable[Path], content: staging.Content) -> Path:
        """Write to the first of the paths that is free, and return it."""
        with staging.staged(self.remote.pk, content) as blob:
            for path in paths:
                writable(self.remote, path)
                with contextlib.suppress(AlreadyExists):
                    changes.make(self.remote.pk, [], partial(self._add, path, blob))
                    return path
            raise AlreadyExists(f"{changes.shown(path)} exists.")

    def _add(self, path: Path, blob: staging.Blob) -> None:
        real = self.resolve(path)
        if not _claim(self.remote.pk, real):
            raise AlreadyExists
        node = changes.create(self.remote.pk, real, blob)
        # With this baseline it replaces no file, even if the server takes its name for another spelling of one.
        node.write(base_version=UNREAD)

    def _change(self, path: Path, change: Callable[[Path], object]) -> None:
        real = self.resolve(path)

        def locked() -> None:
            # Once the node is locked, no conflict can rename it.
            tree.at(self.remote.pk, real, locks.Lock.EXCLUSIVE)
            change(self.resolve(path))

        changes.make(self.remote.pk, [real], locked)

    def replace(self, path: Path, content: staging.Content) -> None:
        writable(self.remote, path)
        self.guess(path, look=True)
        with staging.staged(self.remote.pk, content) as blob:
            self._change(path, lambda real: changes.write(self.remote.pk, real, blob, hold=False))

    def append(self, path: Path, draft: IO[bytes], *, start: int, sha256: str) -> None:
        """Save a draft that was appended to. Its first `start` bytes, with that digest, are what the file had then."""
        with db.write_transaction(), contextlib.ExitStack() as cleanup:
            locks.paths(self.remote.pk, [self.resolve(path)])
            try:
                current = self.read(path)
                parts, found = [cleanup.enter_context(current.file), draft], current.sha256
            except NotFound:
                parts, found = [draft], ""
            if found == sha256:
                parts = [draft]
            else:
                # Someone else has changed it, so only our addition goes at its end.
                draft.seek(start)
            blocks = (iter(partial(part.read, staging.CHUNK), b"") for part in parts)
            self.replace(path, itertools.chain.from_iterable(blocks))

    def delete(self, path: Path) -> None:
        """Trash a file, or a folder if it is empty."""

        def trash(real: Path) -> None:
            node = changes.existing(self.remote.pk, real)
            if node.is_folder and tree.children(node):
                raise OSError(errno.ENOTEMPTY, "The folder is not empty", names.join(*path))
            changes.trash(node)

        if self.stat(path).is_folder:
            self.listdir(path)
        self._change(path, trash)


def _claim(remote_id: int, path: Path) -> bool:
    """Lock a path, or return False if it is locked. Two uploads of "image.jpg" must not wait for each other."""
    if not locks.are_needed():
        return True
    with contextlib.suppress(locks.Busy), locks.or_busy():
        [(usual, _)] = sql.run("SELECT current_setting('lock_timeout'), set_config('lock_timeout', '200ms', true)")
        locks.paths(remote_id, [path])
        sql.run("SELECT set_config('lock_timeout', %s, true)", [usual])
        return True
    return False
