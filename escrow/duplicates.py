"""Finding a guid that was decided under another remote, which may be the same service by another name."""

from collections.abc import Collection
from typing import Any, TypeVar

from escrow.models import Crossing, Order
from outbox.core import sql
from outbox.models import Remote
from outbox.transport import urls

R = TypeVar("R", Crossing, Order)


def originals(row: R, polled: Collection[str], *, paused_is_polled: bool = False) -> list[R]:
    """The decided rows that this one may duplicate, newest first. `polled` names the remotes that are polled for such.

    Only a remote that is polled, and is at another origin, is known to be another service.
    """
    modes = {Remote.Mode.ACTIVE, Remote.Mode.PAUSED} if paused_is_polled else {Remote.Mode.ACTIVE}

    def is_another_service(other: Remote) -> bool:
        is_polled = other.name in polled and other.mode in modes and not other.is_withdrawn
        return is_polled and urls.origin(other.config.url) != urls.origin(row.remote.config.url)

    same_guid: list[Any] = sql.select(type(row), "WHERE guid = %s", [row.guid])
    decided = [other for other in same_guid if other.decided_at and other.remote_id != row.remote_id]
    found = [each.original if each.is_duplicate else each for each in decided if not is_another_service(each.remote)]
    return sorted(found, key=lambda other: other.decided_at, reverse=True)
