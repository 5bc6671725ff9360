"""Running an order's handler, and sending its verdict."""

from collections.abc import Sequence
from datetime import datetime

from django.db import OperationalError
from django.db.models import Exists, F, Q

from escrow import locks, orders
from escrow.errors import UnknownAccount
from escrow.kinds.base import OfferedWork, is_interrupted, wait_for_offer
from escrow.models import Order
from escrow.models.offers import OrderQuerySet
from outbox.core import clock, db
from outbox.core.connections import borrow
from outbox.core.english import gettext_noop
from outbox.core.leases import from_now, write
from outbox.core.text import storable
from outbox.engine.kinds import Try, Turn, register
from outbox.engine.results import Failure, Result, result_of
from outbox.models import Remote
from outbox.transport.client import Client

State = Order.State
_NOT_SENT = Result(failure=Failure.LOCAL, error=gettext_noop("It was not sent"))
# Seconds that a handler waits for a lock, before it is undone and the orders behind it go first.
LOCK_WAIT = 0.5


@register
class Orders(OfferedWork[Order]):
    """Lock order: the remote, then its orders. A handler's transaction locks its order, its guid, then accounts."""

    name, model, job = "orders", Order, orders.ORDERS
    retry = orders.BACKOFF

    def due_times(self) -> dict[int, datetime]:
        due: dict[int, datetime] = {}
        for pk, name in Remote.objects.filter(name__in={name for name, _path in orders.handlers}).values_list(
            "pk", "name"
        ):
            firsts = [at for rows in _queues(pk, name) for at in rows.values_list("due_at", flat=True)[:1] if at]
            if firsts:
                due[pk] = min(firsts)
        return due

    def room(self, turn: Turn) -> int:
        """`select` takes one order at a time for each handler."""
        return len(orders.handlers)

    def select(self, turn: Turn, limit: int) -> list[Order]:
        queues = _queues(turn.remote.pk, turn.remote.name)
        firsts = [order for rows in queues for order in rows.filter(due_at__lte=turn.now).take(1)]
        return sorted(firsts, key=lambda order: order.due_at or turn.now)[:limit]

    def prepare(self, turn: Turn, rows: Sequence[Order]) -> list[tuple[Order, orders.Handler]]:
        return [(order, orders.handlers[turn.remote.name, order.feed.path]) for order in rows]

    def perform(self, task: tuple[Order, orders.Handler], client: Client) -> Result:
        order, handler = task
        try:
            if not self._decide(order, handler):
                return _NOT_SENT
        except UnknownAccount as error:
            return Result(failure=Failure.INTERNAL, error=storable(str(error), 300))
        except OperationalError as error:
            if not locks.is_busy(error):
                raise
            return Result(
                failure=Failure.LOCAL, error=gettext_noop("Another transaction has locked a row that its handler needs")
            )
        return result_of(client.call(handler.claim_path, bytes(order.verdict or b"")))

    def _decide(self, order: Order, handler: orders.Handler) -> bool:
        """Run the handler, unless it has run. Returns whether there is a verdict for this worker to send."""
        with borrow(), db.write_transaction():
            if not Order.objects.still_leased([order]):
                return False
            if order.verdict is None:
                if orders.send_to_review(order):
                    return False
                with locks.timeout(LOCK_WAIT):
                    handler.decide(order)
            # The lease may have ended while the handler ran, but the row's lock kept other workers away.
            return order.renew(self.lease_seconds(order.remote))

    def record_success(self, order: Order, data: None) -> str:
        write(order, state=State.ANSWERED, rest_until=None)
        return "answered"

    def record_failure(self, order: Order, each: Try[Order]) -> None:
        if order.decided_at:
            # The verdict keeps its due time: if only the reply was lost, the remote will not offer it again.
            write(order, state=State.DECIDED)
        elif not is_interrupted(each):
            write(order, rest_until=from_now(self.retry.delay(order.attempts)))
            wait_for_offer(order, each)


def _queues(remote_id: int, name: str) -> list[OrderQuerySet]:
    """For each of a remote's handlers, the orders that may start when they are due, earliest first.

    None starts while another is in flight, and an undecided one only if the latest poll listed it and is not outdated.
    """
    listed = Q(feed__due_at__gt=clock.now(), feed__lease__isnull=True, listed_at=F("feed__polled_at"))
    paths = [path for remote, path in orders.handlers if remote == name]
    return [
        own.filter(listed | ~Q(state=State.OFFERED))
        .exclude(Exists(own.in_flight()), lease__isnull=True)
        .order_by("due_at", "pk")
        for own in (Order.objects.filter(remote_id=remote_id, feed__path=path, due_at__isnull=False) for path in paths)
    ]
