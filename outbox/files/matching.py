"""Matching names to what a remote stores, where it may ignore letter case or normalise Unicode.

Two spellings count as the same name only if the remote has just shown that it treats them so.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from outbox.files import names
from outbox.files.backends.base import Backend, Entry
from outbox.files.backends.spellings import fold, other_spellings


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
