"""Copying trees between this machine and a drive, for the `files` command. Unchanged files are skipped."""

import contextlib
import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from django.core.management.base import CommandError

from outbox.errors import OutboxError
from outbox.files import api, changes, names, staging, tree
from outbox.files.backends.spellings import fold
from outbox.files.drives import writable
from outbox.files.models import Node
from outbox.files.reader import Reader
from outbox.management import inputs
from outbox.models import Remote

# One transaction queues at most this many files, and no more once it has this many bytes.
BATCH_FILES = 50
BATCH_BYTES = 4 * 1024 * 1024

Place = Sequence[str]


@dataclass(frozen=True)
class LocalFile:
    path: Path
    # Its name on the drive.
    name: str
    size: int


@dataclass(frozen=True)
class LocalFolder:
    place: Place
    files: list[LocalFile] = field(default_factory=list)


@dataclass
class Copied:
    files: int = 0
    size: int = 0
    unchanged: int = 0
    held: int = 0


def scan(remote: Remote, source: Path, place: Place) -> list[LocalFolder]:
    """Check all of a file or a tree, so that a bad name or an unreadable file does not leave half of it queued."""
    folders = [] if source.is_dir() else [LocalFolder(place[:-1])]

    def add(path: Path, place: Place, folder: LocalFolder | None) -> None:
        with inputs.reading(path):
            size = path.stat().st_size
            if path.is_file() and folder:
                path.open("rb", buffering=0).close()
                folder.files.append(LocalFile(path, writable(remote, place)[-1], size))
                return
            if not path.is_dir():
                raise CommandError(f"{str(path)!r} is neither a file nor a folder.")
            if folder and path.is_symlink():
                raise CommandError(f"{str(path)!r} is a link to a folder. Put that folder by itself.")
            children = sorted(path.iterdir())
        folders.append(inner := LocalFolder(place and writable(remote, place)))
        for child in children:
            add(child, [*place, child.name], inner)

    add(source, place, folders[0] if folders else None)
    return folders


def list_first(remote: Remote, place: Place) -> dict[str, Node]:
    """List a folder, so that a write replaces the files in it. Replacing an unseen file would be a conflict."""
    with contextlib.suppress(api.Unavailable, api.NotFound):
        return {node.name: node for node in api.drive(remote).scandir(names.join(*place))}
    folder = tree.at(remote.pk, place)
    return {node.name: node for node in tree.children(folder)} if folder else {}


def put(remote: Remote, folders: Sequence[LocalFolder], progress: Callable[[int], object], *, is_tree: bool) -> Copied:
    copied = Copied()
    known = list_first(remote, folders[0].place[:-1] if is_tree else folders[0].place)
    for folder in folders:
        if is_tree:
            node = api.drive(remote).mkdir(names.join(*folder.place))
            copied.held += node.held and not node.is_on_remote
            known = list_first(remote, folder.place) if node.is_on_remote else {n.name: n for n in tree.children(node)}
        changed = []
        for file in folder.files:
            if file.name in known and _is_uploaded(remote, file, [*folder.place, file.name], known[file.name]):
                copied.unchanged += 1
                progress(file.size)
            else:
                changed.append(file)
        for batch in _batches(changed):
            for node in _queue(remote, folder.place, batch, progress):
                copied.files += 1
                copied.size += node.size
                copied.held += node.held and not node.is_on_remote
    return copied


def _batches(files: Sequence[LocalFile]) -> Iterator[list[LocalFile]]:
    batch: list[LocalFile] = []
    for file in files:
        if batch and (len(batch) == BATCH_FILES or file.size + sum(each.size for each in batch) > BATCH_BYTES):
            yield batch
            batch = []
        batch.append(file)
    if batch:
        yield batch


def _queue(remote: Remote, place: Place, files: Sequence[LocalFile], progress: Callable[[int], object]) -> list[Node]:
    def content(file: LocalFile) -> Iterator[bytes]:
        with inputs.reading(file.path), file.path.open("rb", buffering=0) as stream:
            while chunk := stream.read(staging.CHUNK):
                progress(len(chunk))
                yield chunk

    with staging.all_staged(remote.pk, map(content, files)) as staged:
        blobs = {file.name: blob for file, blob in zip(files, staged, strict=True)}
        paths = [[*place, name] for name in blobs]
        return changes.make(remote.pk, paths, lambda: changes.write_many(remote.pk, place, blobs, hold=True))


def _known_sha256(node: Node) -> str:
    """The digest of a file that has just been listed, or "" if only a download can tell."""
    if blob := staging.staged_blob(node):
        return blob.sha256
    return node.base_sha256 if node.base_version == node.seen_version else ""


def _sha256(path: Path) -> str:
    with inputs.reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_uploaded(remote: Remote, file: LocalFile, place: Place, node: Node) -> bool:
    if node.is_folder or node.size != file.size:
        return False
    try:
        if blob := staging.staged_blob(node):
            # Putting it again is the way to replace staged bytes that have been lost.
            staging.open_blob(blob).close()
        if not (sha256 := _known_sha256(node)):
            opened = Reader(remote, for_application=False, insist=False).read(place)
            opened.file.close()
            sha256 = opened.sha256
    except api.FileError:
        return False
    return sha256 == _sha256(file.path)


class Download:
    """Copies from a drive. Each file appears whole, or not at all."""

    def __init__(self, remote: Remote, progress: Callable[[int], object]) -> None:
        self.drive, self.progress, self.copied = api.drive(remote), progress, Copied()
        self._written: dict[tuple[int, int, str], str] = {}

    def get(self, node: Node, path: str, destination: Path) -> None:
        inside = self.drive.scandir(path) if node.is_folder else []
        with _writing(destination):
            if node.is_folder:
                destination.mkdir(parents=True, exist_ok=True)
            elif other := destination.exists() and self._written.get(_identity(destination)):
                raise CommandError(f"This disk takes {path!r} and {other!r} for one name. Get one of them by itself.")
            else:
                self._get_file(node, path, destination)
                self._written[_identity(destination)] = path
        for each in inside:
            self.get(each, names.join(path, each.name), destination / each.name)

    def _get_file(self, node: Node, path: str, destination: Path) -> None:
        is_alike = destination.is_file() and destination.stat().st_size == node.size
        if is_alike and _known_sha256(node) == _sha256(destination):
            self.copied.unchanged += 1
            return
        if destination.exists() and not destination.is_file():
            raise CommandError(f"Cannot write {str(destination)!r}: something other than a file has that name.")
        partial = destination.with_name(f".waybill-{secrets.token_hex(8)}.part")
        try:
            with self.drive.open(path) as source:
                destination.parent.mkdir(parents=True, exist_ok=True)
                with partial.open("xb") as file:
                    if destination.exists():
                        shutil.copymode(destination, partial)
                    shutil.copyfileobj(source, file)
                    size = file.tell()
            if node.modified_at:
                os.utime(partial, (node.modified_at.timestamp(),) * 2)
            partial.replace(destination)
        finally:
            partial.unlink(missing_ok=True)
        self.copied.files += 1
        self.copied.size += size
        self.progress(size)


def _identity(path: Path) -> tuple[int, int, str]:
    """The same for two spellings of one name. The name is part of it, since hard links share the rest."""
    status = path.lstat()
    return status.st_dev, status.st_ino, fold(str(path))


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OutboxError:
        raise
    except OSError as error:
        raise CommandError(f"Cannot write {str(path)!r}: {error.strerror}.") from None
