"""Remotes that ignore letter case or normalise Unicode, and so treat several spellings as the same name.

Such a remote usually repeats the spelling that it was asked about. Only a listing shows the one that it stores.
"""

import hashlib
import posixpath
import unicodedata
from collections.abc import Callable
from typing import Protocol

from outbox.core.english import gettext_noop
from outbox.core.text import one_line
from outbox.files.backends.base import Backend, Failed, Offline, Ready, Versions
from outbox.files.backends.common import half_done, name_of, parent_of


class Move(Protocol):
    """A back end's own move, which may assume that the two paths are different names."""

    def __call__(self, source: str, target: str, *, resume: bool, ready: Ready) -> Versions: ...


def fold(path: str) -> str:
    """The same text for any two spellings that any remote treats as the same name."""
    return unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", path).upper().casefold())


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


# From the strictest comparison to the loosest, since a remote may normalise and yet tell letter case apart.
_COMPARISONS: list[Callable[[str], str]] = [str, _composed, lambda name: _composed(name).lower(), fold]


def stored_name(backend: Backend, path: str) -> str | None:
    """Lists the parent only if another spelling finds something too, so a remote that does not fold is never listed."""
    parent, name = parent_of(path), name_of(path)
    if not backend.stat(path):
        return None
    if not any(backend.stat(posixpath.join(parent, other)) for other in other_spellings(name)):
        return name
    listed = [entry.name for entry in backend.listdir(parent) or []]
    for key in _COMPARISONS:
        wanted = key(name)
        if found := next((each for each in listed if key(each) == wanted), None):
            return found
    # It is hidden from listings, or has just gone.
    return name if backend.stat(path) else None


def other_spellings(name: str) -> list[str]:
    """One other spelling for each way that a remote may fold names. Some ignore case only in ASCII."""
    others = [unicodedata.normalize(form, name) for form in ("NFC", "NFD")]
    for in_ascii in (True, False):
        letters = (each for each in name if each.isascii() == in_ascii and each.swapcase().swapcase() == each)
        if letter := next((each for each in letters if each.swapcase() != each), None):
            others.append(name.replace(letter, letter.swapcase(), 1))
    # A longer name than any disk allows would draw an error.
    return [other for other in dict.fromkeys(others) if other != name and len(other.encode()) <= 255]


def are_one(backend: Backend, one: str, other: str) -> bool:
    """Whether two paths lead to the same file or folder, which exists."""
    if fold(one) != fold(other) or not (backend.stat(one) and backend.stat(other)):
        return False
    while one != other:
        if name_of(one) != name_of(other) and backend.stored_name(one) != backend.stored_name(other):
            return False
        one, other = parent_of(one), parent_of(other)
    return True


def interim_path(source: str, target: str) -> str:
    """The temporary path for a rename between two spellings. It is in the same folder, so no sweep deletes it."""
    mark = hashlib.sha256(f"{name_of(source)}/{name_of(target)}".encode()).hexdigest()[:16]
    return posixpath.join(parent_of(source), f"{name_of(target)[:40]}.renaming-{mark}")


def move(backend: Backend, plain: Move, source: str, target: str, *, resume: bool, ready: Ready) -> Versions:
    """Move by `plain`, with the extra steps that two spellings of one name need."""
    above = "/".join(target.split("/")[: source.count("/") + 1])
    if above == source or (above != target and are_one(backend, source, above)):
        raise Failed(one_line(gettext_noop("{source} cannot move into itself", source=repr(source))))
    if fold(source) != fold(target):
        return plain(source, target, resume=resume, ready=ready)
    interim = interim_path(source, target)
    if resume and backend.stat(interim):
        with half_done():
            # On S3 either step may be half done.
            is_out = backend.stored_name(source) in {None, name_of(target)}
            first = {} if is_out else plain(source, interim, resume=True, ready=ready)
            return _chained(first, plain(interim, target, resume=True, ready=ready))
    if not are_one(backend, source, target):
        return plain(source, target, resume=resume, ready=ready)
    if backend.stored_name(source) == name_of(target) or _respell(backend, plain, source, target, ready):
        return {}
    first = plain(source, interim, resume=False, ready=ready)
    with half_done():
        return _chained(first, plain(interim, target, resume=False, ready=ready))


def _respell(backend: Backend, plain: Move, source: str, target: str, ready: Ready) -> bool:
    """Try it in one step. Most servers say that the name is taken, and Linux reports success but changes nothing."""
    try:
        # Resuming would mistake the file for its own copy, and delete it.
        plain(source, target, resume=False, ready=ready)
    except Failed as failure:
        if failure.in_doubt or isinstance(failure, Offline):
            raise
        return False
    with half_done():
        return backend.stored_name(target) == name_of(target)


def _chained(first: Versions, second: Versions) -> Versions:
    return {**second, **{old: second.get(new, new) for old, new in first.items()}}
