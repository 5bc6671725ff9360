"""This app's keys in the `OUTBOX` setting."""

from dataclasses import dataclass
from typing import Annotated, Any

from outbox.core.schema import Schema, class_with, setting, setting_name
from outbox.documents.errors import InvalidDocument
from outbox.remotes.config import remote_names, valid_name


@dataclass(frozen=True, kw_only=True)
class Options(Schema):
    partial = True

    # Peers use it as the name of a remote, so it follows the same rules.
    node: Annotated[str | None, valid_name] = None
    # None means the remotes that we have proposed to, or whose proposal we have admitted.
    peers: Annotated[tuple[str, ...] | None, remote_names] = None
    # A Transport class. None means HTTP.
    documents_transport: Annotated[Any, class_with("deliver")] = None


options, read = setting("OUTBOX", Options)


def our_node() -> str:
    if (node := options().node) is None:
        raise InvalidDocument(
            f"Set {setting_name('OUTBOX', 'NODE')} to the name by which peers know this installation."
        )
    return node
