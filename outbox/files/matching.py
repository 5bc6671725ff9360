"""Matching names to what a remote stores, where it may ignore letter case or normalise Unicode.

Two spellings count as the same name only if the remote has just shown that it treats them so.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from posixpath import basename, dirname
from typing import cast

from outbox.files import names
from outbox.files.backends.base import Backend, Entry
from outbox.files.backends.spellings import fold, other_spellings, stored_name

# Seconds for which a listing is used to find stored names.
RECENT = 30


def has_other_spellings(backend: Backend, folder: str, name: str) -> bool:
    """Whether another spelling of the name exists too. If so, only a listing can show which one is stored."""
    others = other_spellings(name)
    return any(backend.stat(names.join(folder, other)) for other in others if not names.problem([other]))


def hidden(backend: Backend, folder: str, unlisted: Iterable[str]) -> dict[str, Entry]:
    """Look up the names that start with a dot, because nginx leaves those out of its listings."""
    dotted = (name for name in unlisted if name.startswith("."))
    return {name: entry for name in dotted if (entry := backend.stat(names.join(folder, name)))}


def stored_as(backend: Backend, folder: str, known: Iterable[str], listing: Mapping[str, Entry]) -> dict[str, Entry]:
    """Map each known name that is missing from a listing to the listed entry that the remote resolves it to."""
    if not (missing := set(known) - listing.keys()):
        return {}
    alike = defaultdict(list)
    for entry in listing.values():
        alike[fold(entry.name)].append(entry)
    matches = {}
    for name in missing:
        path, candidates = names.join(folder, name), alike.get(fold(name))
        if not candidates or not (found := backend.stat(path)):
            continue
        if len(candidates) == 1 and found.version and found.version == candidates[0].version:
            # Matching by version avoids another listing for each file.
            matches[name] = candidates[0]
        elif (stored := backend.stored_name(path) or "") in listing:
            matches[name] = listing[stored]
    if matches:
        # A name that has arrived since the listing is a file of its own, and not another spelling.
        arrived = {entry.name for entry in backend.listdir(folder) or ()}
        matches = {name: entry for name, entry in matches.items() if name not in arrived}
    return matches


@dataclass
class _Listing:
    # The entries by their folded names.
    alike: Mapping[str, list[Entry]]
    made_at: float = field(default_factory=time.monotonic)
    # A name has led to an entry that is spelled differently.
    folds: bool = False


# By drive, the last listing that was made to find a stored name, with its folder.
_recent: dict[int, tuple[str, _Listing]] = {}


class RecentListings:
    """Stands in for a back end's `stat` and `stored_name`, so that many clashes in one folder share a listing.

    It may miss a recent change of spelling, which the next listing of the folder corrects.
    """

    def __init__(self, backend: Backend, remote_id: int) -> None:
        self.backend, self.remote_id, self.stat = backend, remote_id, backend.stat
        self._made: _Listing | None = None

    def listdir(self, path: str) -> list[Entry] | None:
        entries, alike = self.backend.listdir(path), defaultdict(list)
        for entry in entries or ():
            alike[fold(entry.name)].append(entry)
        self._made = _Listing(alike)
        _recent[self.remote_id] = path, self._made
        return entries

    def stored_name(self, path: str) -> str | None:
        name, (folder, listing) = basename(path), _recent.get(self.remote_id, ("", None))
        if listing and folder == dirname(path) and time.monotonic() < listing.made_at + RECENT:
            match listing.alike.get(fold(name)), self.stat(path):
                case [listed], Entry(version=version) if version and version == listed.version:
                    if listed.name == name or listing.folds:
                        return listed.name
        self._made = None
        stored = stored_name(cast(Backend, self), path)
        if self._made and stored not in {None, name}:
            self._made.folds = True
        return stored
