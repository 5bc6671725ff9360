"""The narrow interface between a visit and the code that reaches a peer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from outbox.documents.protocol import Answer, Found, Frame, Parcel
from outbox.models import Remote
from outbox.transport.reply import Reply

__all__ = ["Receipt", "Transport"]


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """What came of a request. With no `error`, the peer took it."""

    # The answer to a proposal, or the answers to a parcel's first envelopes, in order.
    answers: Sequence[Answer] = ()
    # The reply to a query.
    found: Found | None = None
    error: str = ""
    # For a look-up, "away" or "unknown"; empty means "lookup_failed". For a send, "away" if the peer is unreachable.
    setback: str = ""
    # The code of a refusal that is proven to be the peer's.
    refusal: str = ""
    # For the attempt log. It also tells of an outage, a Retry-After, or a fault of this machine.
    reply: Reply | None = None


class Transport(Protocol):
    """Made for one visit to a peer, and used on one thread. Each call ends within the remote's timeout.

    For healing it also needs `query(request) -> Receipt`, which carries a Compare or a Fetch.
    """

    # The name to address. It starts as the remote's, and is set before the first call if the remote has been renamed.
    peer_node: str

    def __init__(self, peer: Remote, node: str) -> None:
        """`node` is our name. Raises UnusableRemote if the remote cannot be a peer. Uses no network."""

    def look_up(self) -> Receipt: ...

    def deliver(self, parcel: Parcel) -> Receipt: ...

    def send_frame(self, frame: Frame) -> Receipt: ...
