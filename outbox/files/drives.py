"""`Drive`, the application's interface to a remote's files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO

from django.db.models import Count, Q, Sum

from outbox.core import bulk
from outbox.errors import UnusableRemote
from outbox.files import changes, names, queue, staging, tree
from outbox.files.backends import backend_for
from outbox.files.errors import InvalidPath, NotFound
from outbox.files.models import Node, PendingOp
from outbox.files.names import PathLike
from outbox.files.reader import Reader
from outbox.models import Remote
from outbox.remotes.lookup import get_remote, with_url
from outbox.transport.endpoint import Endpoint


@dataclass(frozen=True, kw_only=True)
class Pending:
    """What a drive owes. It is false when that is nothing."""

    # `uploads` counts creates and revisions, and `changes` the other operations. Held ones count only as `held`.
    uploads: int
    changes: int
    held: int
    staged_bytes: int

    @classmethod
    def of(cls, remote: Remote) -> "Pending":
        held, upload = Q(waits_for=PendingOp.WaitsFor.RELEASE), Q(kind__in=queue.UPLOADS)
        # The second condition is always true. Without it, SQLite reads through the remote's finished operations.
        owed = PendingOp.objects.owed().filter(remote=remote, waits_for__in=["", *PendingOp.WaitsFor.values])
        counts = owed.aggregate(
            uploads=Count("pk", filter=upload & ~held),
            changes=Count("pk", filter=~upload & ~held),
            held=Count("pk", filter=held),
            staged_bytes=Sum("size", default=0),
        )
        return cls(**counts)

    def __bool__(self) -> bool:
        return bool(self.uploads or self.changes or self.held)


def drive(remote: str | Remote) -> "Drive":
    """The files of a remote. Its URL picks the back end: `https://` WebDAV, `s3://` S3, `file://` a folder."""
    return Drive(with_url(get_remote(remote)).name)


@dataclass(frozen=True)
class Drive:
    """A change is staged and queued in the caller's transaction, and reads show it at once."""

    name: str

    def write(self, path: PathLike, content: staging.Content, *, hold: bool = True) -> Node:
        """Create or replace a file, and any folders above it. `hold=False` uploads even a transient name."""
        remote = get_remote(self.name)
        place = writable(remote, names.split(path), hold=hold)
        with staging.staged(remote.pk, content) as blob:
            return changes.make(remote.pk, [place], lambda: changes.write(remote.pk, place, blob, hold=hold))

    def mkdir(self, path: PathLike) -> Node:
        """Make a folder and any above it, unless it is there."""
        remote, place = get_remote(self.name), names.split(path)
        if place:
            writable(remote, place)
        return changes.make(remote.pk, [], lambda: changes.mkdir(remote.pk, place))

    def rename(self, old: PathLike, new: PathLike) -> Node:
        """Move a file or a folder. A file replaces the file that is known to be at `new`."""
        remote = get_remote(self.name)
        source, target = _not_root(names.split(old)), writable(remote, names.split(new))
        Reader(remote).find(source, fresh=False)
        check = partial(writable, remote)
        return changes.make(remote.pk, [source, target], lambda: changes.rename(remote.pk, source, target, check))

    def trash(self, path: PathLike) -> None:
        """Move a file or a whole folder to the remote's trash."""
        remote, place = get_remote(self.name), _not_root(names.split(path))
        reader = Reader(remote)
        if (node := reader.find(place, fresh=False)) and node.is_folder:
            # Record its contents now, so that the trash can leave whatever someone adds or changes later.
            reader.list_unlisted(node, place)
        changes.make(remote.pk, [place], lambda: changes.trash(changes.existing(remote.pk, place)))

    def open(self, path: PathLike) -> IO[bytes]:
        """A binary file to read, and to close."""
        return self._reader().open(names.split(path))

    def listdir(self, path: PathLike = "") -> list[str]:
        """The names in a folder, sorted."""
        return [node.name for node in self.scandir(path)]

    def scandir(self, path: PathLike = "") -> list[Node]:
        """The nodes in a folder, sorted by name."""
        return self._reader().listdir(names.split(path))

    def exists(self, path: PathLike) -> bool:
        return self._reader().find(names.split(path), fresh=True) is not None

    def stat(self, path: PathLike) -> Node:
        """The node at a path. The remote is asked only about one that is not known."""
        place = names.split(path)
        if node := self._reader().find(place, fresh=False):
            return node
        raise NotFound(f"There is no {changes.shown(place)}.")

    def pending(self) -> Pending:
        return Pending.of(get_remote(self.name))

    def owes(self, path: PathLike) -> bool:
        """Whether any operation is owed for a path, for a folder above it, or for anything inside it."""
        place = names.split(path)
        nodes = tree.walk(get_remote(self.name).pk, place)
        inside = [nodes[-1], *tree.descendants(nodes[-1], "parent")] if len(nodes) > len(place) else []
        owed = PendingOp.objects.owed()
        # What has been trashed or moved away is still there on the remote.
        leaving = [tree.occupant(node.pk, name) for node, name in zip(nodes, place, strict=False)]
        return owed.filter(node__in=[*nodes, *filter(None, leaving)]).exists() or any(
            owed.filter(node__in=some).exists() or owed.filter(node__remote_parent__in=some).exists()
            for some in bulk.chunks(inside)
        )

    def _reader(self) -> Reader:
        return Reader(get_remote(self.name))


def _not_root(path: Sequence[str]) -> Sequence[str]:
    if not path:
        raise InvalidPath("The path must name something in the drive, not the drive itself.")
    return path


def writable(remote: Remote, path: Sequence[str], *, hold: bool = False) -> Sequence[str]:
    """Return the path, or raise InvalidPath. A held file is not uploaded, so its ending need not be allowed."""
    try:
        # Checking a name needs no credentials, so a write is accepted even if they cannot be decrypted.
        backend = backend_for(Endpoint(url=remote.config.url))
        if problem := names.problem(_not_root(path), names.MAX_PATH_BYTES):
            raise ValueError(problem)
        backend.check(names.join(*path[:-1], names.finished(path[-1]) if hold else path[-1]))
    except (InvalidPath, UnusableRemote):
        raise
    except ValueError as error:
        raise InvalidPath(f"On {remote}, the path {changes.shown(path)[:120]} {error}.") from None
    return path
