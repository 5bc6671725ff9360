"""Order handlers. A handler decides each order once, and a single request both claims and answers it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, ClassVar, TypeVar

from django.db import OperationalError, transaction
from django.db.models import Q

from escrow import duplicates, ledger, locks, signals, wire
from escrow.errors import InvalidHandler
from escrow.models import Account, Feed, Order, Transfer
from escrow.sources import Offer, Source
from escrow.values import Amount, name_problem
from outbox.core import clock, log
from outbox.core.announcements import announce
from outbox.core.backoff import RetryPolicy
from outbox.core.english import gettext_noop
from outbox.core.leases import Changes
from outbox.core.text import dotted_name
from outbox.errors import InvalidMessage
from outbox.messages.payloads import clean_path
from outbox.transport.reply import BadReply
from outbox.transport.urls import without_query

ORDERS = "escrow.orders"
BACKOFF = RetryPolicy(base=30, cap=3600, jitter=0.1)

State = Order.State


@dataclass(frozen=True)
class Verdict:
    status: str
    detail: str = ""


class Ticket:
    """What a handler is given: the remote's row, and methods to charge for it."""

    def __init__(self, order: Order) -> None:
        self.order = order
        self.guid = order.guid
        self.data: dict[str, Any] = wire.loads(order.offer)
        self._book = ledger.Book(remote=order.remote, purpose=Account.Purpose.ORDERS, order=order)
        self._numbers = itertools.count(1)
        # Set if a transfer could not get a lock, which must not become a verdict even if the handler catches it.
        self._interruption: OperationalError | None = None

    def debit(self, account: str, amount: Amount, *, reason: str = "", floor: Amount = 0) -> Transfer:
        with self._next_id() as external_id:
            return self._book.debit(account, amount, external_id, reason, floor)

    def credit(self, account: str, amount: Amount, *, reason: str = "") -> Transfer:
        with self._next_id() as external_id:
            return self._book.credit(account, amount, external_id, reason)

    @contextmanager
    def _next_id(self) -> Iterator[str]:
        try:
            yield f"{self.guid}:{next(self._numbers)}"
        except OperationalError as error:
            self._interruption = error
            raise


H = TypeVar("H", bound=Callable[[Ticket], Verdict])


@dataclass(frozen=True, kw_only=True)
class Handler(Source):
    """A function that decides the orders listed at one path."""

    model: ClassVar[Any] = Order
    optional: ClassVar[bool] = True
    handle: Callable[[Ticket], Verdict] = field(compare=False, repr=False)
    claim_path: str
    accepts: tuple[str, ...]
    refusals: tuple[str, ...]

    def new(self, feed: Feed, offer: Offer) -> Order:
        listed = {"guid": offer.members["guid"], "offer": offer.text, "buyer": _buyer(offer)}
        return Order(remote=feed.remote, feed=feed, due_at=clock.now(), **listed)

    def awaiting_offer(self, polled_at: datetime) -> Q:
        return _not_in_flight()

    def offered_again(self, feed: Feed, row: Order, offer: Offer) -> Changes:
        if row.feed_id != feed.pk and (self.remote, row.feed.path) in handlers:
            raise BadReply(gettext_noop("Its guid belongs to an order from {path}", path=without_query(row.feed.path)))
        # An order follows its handler to a new path.
        changes: Changes = {"feed_id": feed.pk}
        if row.decided_at:
            return changes
        # Until it is decided the remote may change it, and an approval is only for the offer that staff saw.
        changes |= {"offer": offer.text, "buyer": _buyer(offer), "approved": row.approved and row.offer == offer.text}
        return changes | ({"due_at": None} if row.state == State.REVIEW else {"state": State.OFFERED})

    def withdrawable(self) -> Q:
        return Q(state__in=[State.OFFERED, State.REVIEW], feed__path=self.path) & _not_in_flight()

    def decide(self, order: Order) -> None:
        """Run the handler. Its writes, its transfers and the stored verdict commit together or not at all."""
        with transaction.atomic():
            verdict = self.handle(ticket := Ticket(order))
            if ticket._interruption:
                raise ticket._interruption
            if not isinstance(verdict, Verdict) or verdict.status not in self.accepts + self.refusals:
                raise InvalidHandler(
                    gettext_noop(
                        "It must return a Verdict with one of its statuses, not {verdict}.", verdict=repr(verdict)
                    )
                )
            accepted = verdict.status in self.accepts
            # If the handler caught a database error, its writes will be rolled back, so it cannot accept.
            if accepted and transaction.get_rollback():
                raise InvalidHandler(gettext_noop("It accepted the order after a database error."))
            transaction.set_rollback(not accepted)
        order.write_if_leased(**decision(order, verdict), accepted=accepted)
        announce(signals.order_decided, Order, order=order)


def _buyer(offer: Offer) -> str:
    names = (offer.members.get(member) for member in ("buyer_username", "buyer", "matrix_user"))
    return next((str(name) for name in names if not name_problem(name)), "")


def decision(order: Order, verdict: Verdict) -> Changes:
    body = wire.dumps({"guid": order.guid, "status": verdict.status, "detail": str(verdict.detail)}).encode()
    return {"state": State.DECIDED, "status": verdict.status, "verdict": body, **duplicates.decided_now(order.remote)}


def repeats_original(order: Order) -> bool:
    """Whether declining it repeats its original's verdict. An acceptance must not be taken for a different offer."""
    return order.original is not None and (not order.original.accepted or order.original.offer == order.offer)


def refusal_for(order: Order) -> str:
    """The status for an order that staff decline: its handler's first refusal. Empty if there is none."""
    handler = handlers.get((order.remote.name, order.feed.path))
    return handler.refusals[0] if handler and handler.refusals else ""


def _not_in_flight() -> Q:
    return Q(lease=None) | Q(due_at__lte=clock.now())


def send_to_review(order: Order) -> bool:
    """Send a locked order to review if it may be a duplicate that staff have not approved. Returns whether it went."""
    locks.guid("order", order.guid)
    found = duplicates.originals(order, {remote for remote, _path in handlers})
    original_id = max(found, key=lambda other: bool(other.accepted)).pk if found else order.original_id
    if original_id is None or (order.approved and original_id == order.original_id):
        return False
    # This ends our lease too, so no outcome is recorded over it.
    released = {"lease": None, "due_at": None, "attempts": 0, "last_error": ""}
    Order.objects.filter(pk=order.pk).update(state=State.REVIEW, original=original_id, approved=False, **released)
    log.warning("escrow.order_to_review", remote=order.remote.name, guid=order.guid)
    return True


handlers: dict[tuple[str, str], Handler] = {}


def order_handler(
    remote: str,
    *,
    pending_path: str,
    claim_path: str,
    accepts: Sequence[str],
    refusals: Sequence[str] = (),
    interval: float = 30,
) -> Callable[[H], H]:
    """Decorate a function that takes a Ticket and returns a Verdict, to have it decide a remote's orders.

    A status among `refusals` undoes all that the handler did.
    """
    try:
        path, claim_path = clean_path(pending_path), clean_path(claim_path)
    except InvalidMessage as error:
        raise InvalidHandler(str(error)) from None
    if not isinstance(remote, str):
        raise InvalidHandler(f"The remote must be given by its name, not as a {type(remote).__name__}.")
    if isinstance(accepts, str) or isinstance(refusals, str) or any(map(name_problem, [*accepts, *refusals])):
        raise InvalidHandler("accepts and refusals must each be a list of statuses.")
    if set(accepts) & set(refusals):
        raise InvalidHandler("A status cannot be among both accepts and refusals.")
    if not 1 <= interval <= 86_400:
        raise InvalidHandler(f"The interval must be from one second to one day, not {interval!r}.")
    statuses: dict[str, Any] = {"accepts": tuple(accepts), "refusals": tuple(refusals)}

    def register(handle: H) -> H:
        if (other := handlers.get((remote, path))) and dotted_name(other.handle) != dotted_name(handle):
            raise InvalidHandler(f"{dotted_name(other.handle)} already handles {path!r} for {remote!r}.")
        handlers[remote, path] = Handler(
            remote=remote, path=path, interval=interval, handle=handle, claim_path=claim_path, **statuses
        )
        return handle

    return register
