"""Finding a guid that was decided under another remote, which may be the same service by another name."""

from collections.abc import Collection
from typing import Any, TypeVar

from escrow.models import Crossing, Order
from outbox.core import clock, sql
from outbox.models import Remote
from outbox.transport import urls

R = TypeVar("R", Crossing, Order)


def origin_of(remote: Remote) -> str:
    return "{}://{}:{}".format(*urls.origin(remote.config.url))


def decided_now(remote: Remote) -> dict[str, Any]:
    """The columns that say when and where a crossing or an order was decided."""
    return {"decided_at": clock.now(), "decided_origin": origin_of(remote)}


def originals(row: R, polled: Collection[str], *, paused_is_polled: bool = False) -> list[R]:
    """The decided rows that this one may duplicate, newest first. `polled` names the remotes that are polled.

    A row is known to be another service's only if its remote is polled, and neither is nor was at this one's origin.
    """
    modes = {Remote.Mode.ACTIVE, Remote.Mode.PAUSED} if paused_is_polled else {Remote.Mode.ACTIVE}

    def is_another_service(other: R) -> bool:
        remote = other.remote
        is_polled = remote.name in polled and remote.mode in modes and not remote.is_withdrawn
        return is_polled and origin_of(row.remote) not in {origin_of(remote), other.decided_origin}

    same_guid: list[Any] = sql.select(type(row), "WHERE guid = %s", [row.guid])
    decided = [other for other in same_guid if other.decided_at and other.remote_id != row.remote_id]
    found = [each.original if each.is_duplicate else each for each in decided if not is_another_service(each)]
    return sorted(found, key=lambda other: other.decided_at, reverse=True)
