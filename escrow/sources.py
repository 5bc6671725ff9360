"""What polling needs to know of crossings and of orders."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar

from django.db.models import Q

from escrow.models import Feed
from escrow.models.offers import Offered
from outbox.core.leases import Changes, OwedQuerySet


@dataclass(frozen=True)
class Offer:
    members: dict[str, Any]
    text: str


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    """A path that is polled, and how the rows that it lists are stored."""

    remote: str
    path: str
    interval: float
    model: ClassVar[Any]
    # Whether a 404 only means that the remote does not have this feature yet.
    optional: ClassVar[bool] = False

    @abstractmethod
    def new(self, feed: Feed, offer: Offer) -> Offered:
        """An unsaved row for a guid that is new."""

    @abstractmethod
    def awaiting_offer(self, polled_at: datetime) -> Q:
        """The rows that become due if a poll that began at this time lists them."""

    @abstractmethod
    def offered_again(self, feed: Feed, row: Any, offer: Offer) -> Changes:
        """Further changes to a known row that is offered again. It may raise BadReply."""

    @abstractmethod
    def withdrawable(self) -> Q:
        """The undecided rows that are closed when a poll no longer lists them."""

    def close(self, rows: OwedQuerySet[Any]) -> None:
        """Close rows that a complete list has left out."""
        rows.update(state="closed", due_at=None, lease=None)

    def polled(self, feed: Feed) -> None:
        """Called once a complete list is recorded."""
        return

    def stored(self, feed: Feed, rows: Sequence[Any]) -> None:
        """Called once these new rows are stored."""
        return
