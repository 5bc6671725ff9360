"""Staff actions on crossings, orders and bad rows."""

from collections.abc import Iterator, Mapping
from typing import Any

from django.db.models import Model, QuerySet

from escrow import crossings, locks, orders
from escrow.errors import InvalidHandler
from escrow.models import BadRow, Crossing, Feed, Order
from escrow.orders import ORDERS
from outbox.core import bulk, clock
from outbox.core.db import write_transaction
from outbox.core.english import gettext_noop
from outbox.core.leases import Changes, write
from outbox.engine.cluster import wake
from outbox.messages import actions as message_actions
from outbox.models import AuditEntry, Message
from outbox.models.logs import audit, audit_together

ABANDONED = "abandoned its verdict"


def under_review(row: Crossing | Order) -> list[object]:
    """The facts that staff approve or decline. If they change, the row must be reviewed again."""
    return [row.pk, row.original_id, str(crossings.Terms.of(row)) if isinstance(row, Crossing) else row.offer]


def _in_review(seen: Crossing | Order) -> Crossing | Order | None:
    """Lock the row, if it is still in review and has not changed since it was read."""
    if isinstance(seen, Crossing):
        locks.guid("crossing", seen.guid)
    row = type(seen).objects.filter(pk=seen.pk, state="review").select_for_update(no_key=True).first()
    if isinstance(row, Crossing):
        crossings.record_original(row)
    return row if row and under_review(row) == under_review(seen) else None


def _audit(row: Crossing | Order, action: str, actor: object, reason: str) -> None:
    detail = {"terms": str(crossings.Terms.of(row))} if isinstance(row, Crossing) else {}
    detail |= {"decided_under": row.original.remote.name} if row.original else {}
    AuditEntry.of(row, action, actor=actor, reason=reason, **detail).save()


def approve(crossing: Crossing | Order, *, actor: object, reason: str = "") -> bool:
    """Let a crossing or an order in review go ahead. False if it has left review or has changed.

    A crossing is claimed again, and settled if the remote still has it on the same terms. An order is handled.
    """
    with write_transaction():
        if (row := _in_review(crossing)) is None:
            return False
        if isinstance(row, Crossing):
            write(row, state=Crossing.State.APPROVED, approved=True, due_at=clock.now(), flag="")
        else:
            write(row, state=Order.State.OFFERED, approved=True, due_at=clock.now())
        _audit(row, "approved", actor, reason)
        wake(crossings.POLL if isinstance(row, Crossing) else ORDERS)
    return True


def decline(crossing: Crossing | Order, *, actor: object, reason: str = "") -> bool:
    """Answer a crossing or an order in review, and move nothing. False if it has left review or has changed.

    A crossing is refused as `declined`. An order gets its handler's first refusal, or raises InvalidHandler if it
    has none. But a duplicate gets its original's verdict, which we must not contradict.
    """
    with write_transaction():
        if (row := _in_review(crossing)) is None:
            return False
        if isinstance(row, Order):
            write(row, **_order_declined(row), accepted=False, due_at=clock.now())
            wake(ORDERS)
        elif original := crossings.same_original(row):
            crossings.answer(row, bytes(original.verdict or b""), state=Crossing.State.DUPLICATE, flag="")
        else:
            write(row, flag="")
            crossings.decide(row, refusal="declined")
        _audit(row, "declined", actor, reason)
    return True


def _order_declined(order: Order) -> Changes:
    if order.original and orders.repeats_original(order):
        repeated = {"verdict": bytes(order.original.verdict or b"")}
        return orders.decision(order, orders.Verdict(order.original.status)) | repeated
    if status := orders.refusal_for(order):
        return orders.decision(order, orders.Verdict(status, "Declined by staff."))
    raise InvalidHandler(
        gettext_noop(
            "{guid} differs from the order that was accepted, and its handler has no refusals to answer with.",
            guid=repr(order.guid),
        )
    )


def _batches(chosen: Model | QuerySet[Any]) -> Iterator[Any]:
    """Querysets of the chosen rows, each small enough for one transaction."""
    if isinstance(chosen, Model):
        yield type(chosen)._default_manager.filter(pk=chosen.pk)
        return
    for pks in bulk.batches(sorted(chosen.values_list("pk", flat=True))):
        yield chosen.model._default_manager.filter(pk__in=pks)


@audit_together()
def retry_verdicts(crossings: Crossing | QuerySet[Crossing], *, actor: object, reason: str = "") -> int:
    """Make verdicts that the remote has not heard due now. Returns how many."""
    verdicts = (Message.objects.filter(pk__in=rows.values("message")) for rows in _batches(crossings))
    return sum(message_actions.retry(messages, actor=actor, reason=reason) for messages in verdicts)


def abandon_verdict(crossing: Crossing, *, actor: object, reason: str) -> bool:
    """Discard a parked verdict, for a crossing that the remote has dropped. Returns whether it was parked.

    The decision and its transfer stand. If the remote offers the crossing again, it is told the same verdict.
    """
    with write_transaction():
        verdict = Crossing.objects.filter(pk=crossing.pk).values("message")
        if done := message_actions.discard_parked(Message.objects.filter(pk__in=verdict), actor=actor, reason=reason):
            AuditEntry.of(crossing, ABANDONED, actor=actor, reason=reason).save()
    return bool(done)


def dismiss(rows: Crossing | BadRow | QuerySet[Any], *, actor: object, reason: str = "") -> int:
    """Mark crossings' flags, or bad rows, as seen. Returns how many."""
    flags = {rows.pk: rows.flag} if isinstance(rows, Crossing) else {}
    return dismiss_shown(rows, shown=flags, actor=actor, reason=reason)


@audit_together()
def dismiss_shown(rows: Model | QuerySet[Any], *, shown: Mapping[int, str], actor: object, reason: str) -> int:
    """Like `dismiss`, but leaves a crossing whose flag is no longer the one that `shown` has for it."""
    count = 0
    for batch in _batches(rows):
        text_field, seen = ("flag", {"flag": ""}) if batch.model is Crossing else ("problem", {"dismissed": True})
        with write_transaction():
            unseen = batch.exclude(**seen).order_by("pk").select_for_update(no_key=True)
            locked = [row for row in unseen if row.pk not in shown or row.flag == shown[row.pk]]
            count += batch.filter(pk__in=[row.pk for row in locked]).update(**seen)
            audit(
                ((row, {"said": getattr(row, text_field)}) for row in locked), "dismissed", actor=actor, reason=reason
            )
    return count


@audit_together()
def retry_orders(orders: Order | QuerySet[Order], *, actor: object, reason: str = "") -> int:
    """End orders' backoffs, and poll now. Returns how many. A handler runs again only for one that is still offered."""
    count = 0
    for batch in _batches(orders):
        with write_transaction():
            now = clock.now()
            # Feeds are locked before orders, as in a poll.
            feeds = (
                Feed.objects.filter(pk__in=batch.retryable().values("feed"))
                .order_by("pk")
                .select_for_update(no_key=True)
            )
            Feed.objects.filter(pk__in=[feed.pk for feed in feeds]).not_in_flight().update(due_at=now)
            rows = list(batch.retryable().only("guid", "state").select_for_update(no_key=True))
            due = {Order.State.DECIDED.value: {"due_at": now}}
            Order.objects.write((row, {"rest_until": None, **due.get(row.state, {})}) for row in rows)
            audit(((row, {}) for row in rows), "retried", actor=actor, reason=reason)
            count += len(rows)
            wake(ORDERS)
    return count
