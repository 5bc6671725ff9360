"""The possible results of a step."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from outbox.files.backends.base import Entry, Failed, Versions
from outbox.files.sides import Side


@dataclass(frozen=True, kw_only=True)
class Applied:
    # The uploaded file.
    entry: Entry | None = None
    # Set where a move has stopped under another name than its target's.
    name: str = ""
    # A mkdir found that the folder already existed.
    adopted: bool = False
    # A trash found nothing at its source.
    was_gone: bool = False
    # The versions that a move has changed.
    versions: Versions = field(default_factory=dict)
    # The entries that a trash left in place because someone had changed them, by path.
    spared: Mapping[str, Entry] = field(default_factory=dict)
    # The content of those that will be reported as conflicts.
    spared_sides: Mapping[str, Side | None] = field(default_factory=dict)


class SourceGone:
    """What was to be moved is no longer on the remote."""


@dataclass
class Collision(Exception):
    """Someone else has created, changed or removed the target."""

    cause: str
    theirs: Entry | None
    # The path of one of the target's folders, if a file has replaced it.
    folder: str = ""
    side: Side | None = None


class Outdated(Exception):
    """A side of a conflict has changed since someone chose between them. The text says how."""


@dataclass
class SameName(Exception):
    """The remote treats the target as the name of another node, which is spelled differently."""

    node_id: int


@dataclass
class SameFile(Exception):
    """Another node, spelled differently, is the same remote file as this operation's node."""

    node_id: int
    # Under the name that the remote stores.
    entry: Entry
    # An earlier try is still in doubt.
    in_doubt: bool


class Superseded(Exception):
    """The operation was not carried out, and a later change has replaced it."""


@dataclass(frozen=True, kw_only=True)
class StepFailed:
    error: Failed
    # The remote may have done it, or half of it.
    in_doubt: bool
    # A request that changes something got no answer, so the remote may yet carry it out.
    unanswered: bool = False


Finished = Applied | SourceGone
StepResult = Finished | Collision | Outdated | SameName | SameFile | Superseded | StepFailed
