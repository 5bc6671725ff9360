"""This app's keys in the `OUTBOX` setting, read when they are first needed."""

from dataclasses import dataclass
from typing import Any

from outbox.cleaning import Cleaner, class_with
from outbox.documents.errors import InvalidDocument
from outbox.errors import InvalidRemote
from outbox.options import cleaned, remembered, remote_names
from outbox.remotes import config


@dataclass(frozen=True, kw_only=True)
class Options:
    node: str | None = None
    # None for the remotes that we have proposed to, or whose proposal we have admitted.
    peers: tuple[str, ...] | None = None
    # A Transport class. None for HTTP.
    documents_transport: Any = None


def _node(name: Any) -> str:
    try:
        # The other side names a remote after it.
        config.check_name(name)
    except InvalidRemote as error:
        raise ValueError(error.problem) from None
    return str(name)


_CLEANERS: dict[str, Cleaner] = {"NODE": _node, "PEERS": remote_names, "DOCUMENTS_TRANSPORT": class_with("deliver")}


def read() -> tuple[Options, list[str]]:
    """The valid options, and a sentence on each invalid one."""
    problems: list[str] = []
    return Options(**cleaned("OUTBOX", _CLEANERS, problems, others=None)), problems


options = remembered("OUTBOX", read)


def our_node() -> str:
    if (node := options().node) is None:
        raise InvalidDocument("Set OUTBOX['NODE'] to the name by which peers know this installation.")
    return node
