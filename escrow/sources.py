"""What polling needs to know of crossings and of orders."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, Generic, TypeVar

from django.db.models import Q

from escrow.models import Feed
from escrow.models.offers import Offered
from outbox.core.leases import Changes, OwedQuerySet
from outbox.core.outcomes import Outcome, Refused
from outbox.core.text import internal_error
from outbox.transport.reply import Reply

R = TypeVar("R", bound=Offered)


@dataclass(frozen=True)
class Offer:
    members: dict[str, Any]
    text: str


@dataclass(frozen=True, kw_only=True)
class Source(ABC, Generic[R]):
    """One feed, and what is done with its rows."""

    remote: str
    path: str
    interval: float
    # Looked up at the start of each pass, which a rename then cannot disturb.
    remote_id: int = 0
    model: ClassVar[Any]
    # Whether a 404 only means that the remote does not have this feature yet.
    optional: ClassVar[bool] = False

    def rows(self) -> OwedQuerySet[R]:
        """Every row of this kind from this remote."""
        rows: OwedQuerySet[R] = self.model.objects.filter(remote_id=self.remote_id)
        return rows

    # Recording a poll.

    @abstractmethod
    def new(self, feed: Feed, offer: Offer) -> R:
        """An unsaved row for a guid that we have not met."""

    @abstractmethod
    def awaiting_offer(self, polled_at: datetime) -> Q:
        """The rows that become due if a poll that began at this time lists them."""

    @abstractmethod
    def offered_again(self, feed: Feed, row: R, offer: Offer) -> Changes:
        """What else changes as such a row becomes due. It may raise BadReply."""

    @abstractmethod
    def withdrawable(self) -> Q:
        """The undecided rows that are closed when a poll no longer lists them."""

    def close(self, rows: OwedQuerySet[R]) -> None:
        """Close those that a whole poll has not listed."""
        rows.update(state="closed", due_at=None, lease=None)

    def polled(self) -> None:
        """Called once a whole list is recorded."""
        return

    # Working on the rows.

    def startable(self) -> OwedQuerySet[R]:
        """The rows that this feed may start once they are due."""
        return self.rows()

    @abstractmethod
    def take(self, limit: int, now: datetime) -> tuple[list[R], bool]:
        """Lock up to `limit` rows to start now. Also returns whether to look for more at once."""

    @abstractmethod
    def perform(self, row: R) -> Reply | None:
        """Make the row's request, on a thread."""

    @abstractmethod
    def settle(self, row: R, reply: Reply | None, counts: Counter[str]) -> Outcome:
        """Act on the reply, in a transaction in which the row is locked and still ours."""

    def fail(self, row: R, error: Exception) -> Outcome:
        """An internal error gives no verdict, and the next offer tries again."""
        return Refused(error=internal_error(error))

    def recorded(self, rows: Sequence[R]) -> None:
        """Called once these new rows are stored, or the outcomes of these claimed ones."""
        return
