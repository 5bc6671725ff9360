"""The content of one side of a conflict, in a form that can be stored and compared later."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from posixpath import basename, dirname
from typing import Any

from outbox.core.english import gettext_noop
from outbox.files import matching, names, staging, tree
from outbox.files.backends.base import Backend, Entry, Failed, Offline
from outbox.files.backends.spellings import fold
from outbox.files.contents import LARGE, RemoteFile
from outbox.files.models import Node

Stored = dict[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class Side:
    is_folder: bool = False
    size: int = 0
    # The remote's version. For a folder, a digest of its files' paths and versions.
    version: str = ""
    # Empty for a folder, and for a large file that the application has neither written nor read.
    sha256: str = ""
    # The application wrote this content.
    is_own: bool = False


def load(stored: Stored) -> Side | None:
    return Side(**stored) if stored else None


def dump(side: Side | None) -> Stored:
    return asdict(side) if side else None


def same(one: Side | None, other: Side | None) -> bool:
    """None stands for no file."""
    if one is None or other is None:
        return one is other
    if one.sha256 and other.sha256:
        return one.sha256 == other.sha256
    return (one.is_folder, one.version) == (other.is_folder, other.version)


def on_remote(backend: Backend, path: str, entry: Entry | None = None, *, inside: Collection[str] = ()) -> Side | None:
    """What the remote has at a path. A version can miss a quick rewrite, so a small file is hashed too.

    `inside` has the paths that are known within a folder, because a listing may leave some out.
    """
    if not (entry := entry or backend.stat(path)):
        return None
    if entry.is_folder:
        known_names: dict[str, set[str]] = {}
        for each in inside:
            known_names.setdefault(dirname(each), set()).add(basename(each))
        files = dict(_files(backend, path, "", known_names))
        version = _digest({within: file.version for within, file in files.items()})
        return Side(is_folder=True, size=sum(each.size for each in files.values()), version=version)
    sha256 = RemoteFile(backend, path, entry).sha256 if entry.size <= LARGE else ""
    return Side(size=entry.size, version=entry.version, sha256=sha256)


def as_found(backend: Backend, path: str, entry: Entry) -> Side | None:
    """Their side of a new conflict. If we may not read it, the entry alone describes it, so that our work goes on."""
    try:
        return on_remote(backend, path, entry)
    except Offline:
        raise
    except Failed:
        return Side(is_folder=True) if entry.is_folder else Side(size=entry.size, version=entry.version)


def known(node: Node) -> Side:
    """The content that the application last wrote to a node, or saw in it. This uses no network."""
    if blob := staging.staged_blob(node):
        return Side(size=blob.size, sha256=blob.sha256, is_own=True)
    if not node.is_folder:
        return Side(size=node.size, version=node.base_version, sha256=node.base_sha256)
    files = {path: each for path, each in tree.remote_paths(node, "").items() if not each.is_folder}
    version = _digest({path: each.base_version for path, each in files.items()})
    return Side(is_folder=True, size=sum(each.size for each in files.values()), version=version)


def known_inside(node: Node) -> list[str]:
    return list(tree.remote_paths(node, ""))


def _files(backend: Backend, top: str, inside: str, known: Mapping[str, set[str]]) -> Iterator[tuple[str, Entry]]:
    folder = names.join(top, inside)
    entries = {entry.name: entry for entry in backend.listdir(folder) or ()}
    listed = set(map(fold, entries))
    entries |= matching.hidden(backend, folder, (name for name in known.get(inside, ()) if fold(name) not in listed))
    for name, entry in entries.items():
        path = names.join(inside, name)
        yield from _files(backend, top, path, known) if entry.is_folder else [(path, entry)]


def _digest(versions: Mapping[str, str]) -> str:
    return hashlib.sha256(ascii(sorted(versions.items())).encode()).hexdigest()


def what_changed(label: str, now: Side | None) -> str:
    """A sentence about a side that is no longer as it was. The label is "Our copy" or "Theirs"."""
    if now is None:
        return gettext_noop("{subject} is gone.", subject=label)
    if now.is_own:
        return gettext_noop("{subject} is now a later save by the application.", subject=label)
    return gettext_noop("{subject} has changed.", subject=label)


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The sides of a settled conflict, each with its label, as the drain expects to find them."""

    discarded: str
    discarded_side: Side | None
    kept: str
    kept_is_gone: bool = False
    # Empty where there is nothing to check on the remote. The content there must be one of `kept_sides`.
    kept_path: str = ""
    kept_sides: Sequence[Side | None] = ()
    # The paths that are known within each side.
    in_discarded: Collection[str] = ()
    in_kept: Collection[str] = ()

    def change(self, backend: Backend, path: str) -> str:
        """Return why the side at `path` must not be trashed after all, or "" if it may be."""
        if not same(discarded := on_remote(backend, path, inside=self.in_discarded), self.discarded_side):
            return what_changed(self.discarded, discarded)
        if self.kept_is_gone:
            return what_changed(self.kept, None)
        kept = on_remote(backend, self.kept_path, inside=self.in_kept) if self.kept_path else None
        if self.kept_path and not (kept and any(same(kept, each) for each in self.kept_sides)):
            return what_changed(self.kept, kept)
        return ""
