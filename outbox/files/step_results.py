"""What carrying one operation out can come to."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from outbox.files.backends.base import Entry, Failed, Versions
from outbox.files.sides import Side


@dataclass(frozen=True, kw_only=True)
class Landed:
    # Of an upload.
    entry: Entry | None = None
    # Set where a move has stopped under another name than its target's.
    name: str = ""
    # The folder was someone else's.
    adopted: bool = False
    # What a move has changed.
    versions: Versions = field(default_factory=dict)
    # What a trash has left, by path.
    spared: Mapping[str, Entry] = field(default_factory=dict)
    # The content of as many of those as are reported.
    spared_sides: Mapping[str, Side | None] = field(default_factory=dict)


class Gone:
    """What was to be moved is no longer on the remote."""


@dataclass
class Clash(Exception):
    """Someone else's work is in the way."""

    cause: str
    theirs: Entry | None
    # Set where it is a file in the place of one of the target's folders.
    folder: str = ""
    side: Side | None = None


class Outdated(Exception):
    """A side of a conflict has changed since someone chose between them. The text says how."""


@dataclass
class SameName(Exception):
    """The remote takes the target for the name of another node, which is spelled differently."""

    node_id: int


@dataclass
class SameFile(Exception):
    """Another node, under another spelling, stands for the very file that this operation is about."""

    node_id: int
    # Under the name that the remote stores.
    entry: Entry
    # An earlier try is still in doubt.
    unsettled: bool


class Withdrawn(Exception):
    """It has not happened, and is no longer wanted as it was."""


@dataclass(frozen=True, kw_only=True)
class Setback:
    error: Failed
    # The remote may have done it, or half of it.
    unsettled: bool
    # A request that changes something got no answer, so the remote may yet carry it out.
    unanswered: bool = False


Settled = Landed | Gone
Result = Settled | Clash | Outdated | SameName | SameFile | Withdrawn | Setback
