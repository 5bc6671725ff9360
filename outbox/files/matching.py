"""Matching names to what a remote stores, where it may ignore letter case or normalise Unicode.

Nothing is assumed about a remote. Two spellings are one name only where it has just shown that they are.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping

from outbox.files import names
from outbox.files.backends.base import Backend, Entry
from outbox.files.backends.spellings import fold


def has_other_spellings(backend: Backend, folder: str, name: str) -> bool:
    """Whether the remote finds something under another spelling too, so that only a listing shows the stored one."""
    forms = {unicodedata.normalize(form, name) for form in ("NFC", "NFD")}
    # Some remotes ignore the case of ASCII letters alone.
    others = (forms | {name.swapcase(), name.encode().swapcase().decode()}) - {name}
    return any(backend.stat(names.join(folder, other)) for other in sorted(others) if not names.problem([other]))


def stored_as(backend: Backend, folder: str, known: Iterable[str], listing: Mapping[str, Entry]) -> dict[str, Entry]:
    """For each known name that a listing lacks but the remote finds, the listed entry that it leads to."""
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
            # This spares a listing for each file.
            matches[name] = candidates[0]
        elif (stored := backend.stored_name(path) or "") in listing:
            matches[name] = listing[stored]
    return matches
