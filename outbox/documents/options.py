"""This app's keys in the `OUTBOX` setting, read when they are needed."""

from dataclasses import dataclass
from typing import Any

from django.utils.module_loading import import_string

from outbox import remote_config
from outbox.documents.errors import InvalidDocument
from outbox.errors import InvalidRemote
from outbox.options import Cleaner, cleaned, sound


@dataclass(frozen=True, kw_only=True)
class Options:
    node: str | None = None
    # None for every remote that has a signing secret.
    peers: frozenset[str] | None = None
    # A Transport class. None for HTTP.
    documents_transport: Any = None


def _node(value: Any) -> str | None:
    name = value.strip() if isinstance(value, str) else value
    if name is None or name == "":
        return None
    try:
        # The other side names a remote after it.
        remote_config.check_name(name)
    except InvalidRemote as error:
        raise ValueError(error.problem) from None
    return str(name)


def _peers(value: Any) -> frozenset[str] | None:
    if not isinstance(value, list | tuple | set | None):
        raise ValueError("must be a list of the names of remotes")
    return None if value is None else frozenset(filter(None, map(_node, value)))


def _transport(value: Any) -> Any:
    try:
        return None if value is None else import_string(str(value))
    except ImportError as error:
        raise ValueError(f"must be the dotted path of a class: {error}") from None


_CLEANERS: dict[str, Cleaner] = {"NODE": _node, "PEERS": _peers, "DOCUMENTS_TRANSPORT": _transport}


def read() -> tuple[Options, list[str]]:
    """The options that are sound, and a sentence on each that is not."""
    problems: list[str] = []
    return Options(**cleaned("OUTBOX", _CLEANERS, problems, others=None)), problems


def options() -> Options:
    return sound(read())


def our_node() -> str:
    if (node := options().node) is None:
        raise InvalidDocument("Set OUTBOX['NODE'] to the name by which peers know this installation.")
    return node
