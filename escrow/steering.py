"""What people do to crossings, orders and bad rows."""

from collections.abc import Iterator
from typing import Any

from django.db.models import Model, QuerySet
from django.utils import timezone

from escrow import crossings, wire
from escrow.errors import InvalidTransfer, TransferConflict
from escrow.models import BadRow, Crossing, Feed, Order
from escrow.orders import ORDERS
from escrow.values import MAX_BALANCE_CENTS, Amount, checked_name, positive_cents
from outbox.core import bulk
from outbox.core.db import write_transaction
from outbox.engine.cluster import wake
from outbox.messages import actions
from outbox.models import AuditEntry, Message, Remote
from outbox.models.logs import audit
from outbox.remotes import lookup

ABANDONED = "abandoned its verdict"


def _in_review(crossing: Crossing) -> Crossing | None:
    rows = Crossing.objects.filter(pk=crossing.pk, state=Crossing.State.REVIEW)
    return rows.select_for_update(no_key=True).first()


def approve(crossing: Crossing, *, actor: object, reason: str = "") -> bool:
    """Have a crossing in review claimed again, and settled if the remote still holds it on the same terms."""
    with write_transaction():
        if row := _in_review(crossing):
            crossings.write(row, state=Crossing.State.APPROVED, due_at=timezone.now(), flag="")
            AuditEntry.of(row, "approved", actor=actor, reason=reason, terms=str(crossings.Terms.of(row))).save()
            wake(crossings.POLL)
    return row is not None


def decline(crossing: Crossing, *, actor: object, reason: str = "") -> bool:
    """Refuse a crossing in review, as `declined`."""
    with write_transaction():
        if row := _in_review(crossing):
            crossings.write(row, flag="")
            crossings.decide(row, refusal="declined")
            AuditEntry.of(row, "declined", actor=actor, reason=reason, terms=str(crossings.Terms.of(row))).save()
    return row is not None


def recover(
    remote: str | Remote, guid: str, *, kind: str, account: str, amount: Amount, actor: object, reason: str
) -> bool:
    """After a restore, settle a forgotten crossing on the remote's word, even into debt. False if it is settled.

    Unlike a correction it is known by its guid, so an offer of it, before or after, moves nothing more.
    """
    terms = crossings.Terms(checked_name(account, "account"), kind, cents := positive_cents(amount))
    if kind not in {crossings.BUYIN, crossings.CASHOUT}:
        raise InvalidTransfer(f"The kind must be buyin or cashout, not {kind!r}.")
    if cents % 100 or not reason.strip():
        raise InvalidTransfer("A recovered crossing needs an amount in whole units, and a reason.")
    source = lookup.get_remote(remote)
    offer = wire.dumps({"guid": checked_name(guid, "guid"), "matrix_user": account, "kind": kind, "amount": amount})
    with write_transaction():
        rows = Crossing.objects.select_for_update(no_key=True)
        crossing = rows.get_or_create(remote=source, guid=guid, defaults={"offer": offer})[0]
        if crossing.decided_at:
            if crossing.state == Crossing.State.SETTLED and crossings.Terms.of(crossing) == terms:
                return False
            raise TransferConflict(f"{guid!r} is already {crossing.state}, as a {crossings.Terms.of(crossing)}.")
        crossings.write(crossing, **vars(terms), flag="", last_error="")
        # The chips have changed hands, so no floor applies. The decision then finds this transfer made.
        change = -cents if kind == crossings.BUYIN else cents
        crossings.book_of(source.name).post(account, change, guid, reason=kind, floor=-MAX_BALANCE_CENTS)
        crossings.decide(crossing)
        AuditEntry.of(crossing, "recovered", actor=actor, reason=reason, terms=str(terms)).save()
    return True


def _batches(chosen: Model | QuerySet[Any]) -> Iterator[Any]:
    """The rows as they are now, a transaction's worth at a time."""
    if isinstance(chosen, Model):
        yield type(chosen)._default_manager.filter(pk=chosen.pk)
        return
    for pks in bulk.batches(sorted(chosen.values_list("pk", flat=True))):
        yield chosen.model._default_manager.filter(pk__in=pks)


def retry_verdicts(crossings: Crossing | QuerySet[Crossing], *, actor: object, reason: str = "") -> int:
    """Make verdicts that the remote has not heard due now. Returns how many."""
    verdicts = (Message.objects.filter(pk__in=rows.values("message")) for rows in _batches(crossings))
    return sum(actions.retry(messages, actor=actor, reason=reason) for messages in verdicts)


def abandon_verdict(crossing: Crossing, *, actor: object, reason: str) -> bool:
    """Stop owing a parked verdict, for a crossing that the remote has dropped. Returns whether it was parked.

    The decision and its transfer stand. If the remote offers the crossing again, it is told the same verdict.
    """
    with write_transaction():
        verdict = Crossing.objects.filter(pk=crossing.pk).values("message")
        if done := actions.discard_parked(Message.objects.filter(pk__in=verdict), actor=actor, reason=reason):
            AuditEntry.of(crossing, ABANDONED, actor=actor, reason=reason).save()
    return bool(done)


def dismiss(rows: Crossing | BadRow | QuerySet[Any], *, actor: object, reason: str = "") -> int:
    """Mark crossings' flags, or bad rows, as seen. Returns how many."""
    count = 0
    for batch in _batches(rows):
        said, seen = ("flag", {"flag": ""}) if batch.model is Crossing else ("problem", {"dismissed": True})
        # A flag that has changed since this instance was read has not been seen.
        unseen = batch.exclude(**seen).filter(**({"flag": rows.flag} if isinstance(rows, Crossing) else {}))
        with write_transaction():
            locked = list(unseen.order_by("pk").select_for_update(no_key=True))
            count += batch.filter(pk__in=[row.pk for row in locked]).update(**seen)
            audit(((row, {"said": getattr(row, said)}) for row in locked), "dismissed", actor=actor, reason=reason)
    return count


def retry_orders(orders: Order | QuerySet[Order], *, actor: object, reason: str = "") -> int:
    """End orders' backoffs, and poll now. Returns how many. A handler runs again only for one that is still offered."""
    count = 0
    for batch in _batches(orders):
        with write_transaction():
            now = timezone.now()
            # The feeds first, as a turn takes them.
            feeds = Feed.objects.filter(pk__in=batch.values("feed")).order_by("pk").select_for_update(no_key=True)
            Feed.objects.filter(pk__in=[feed.pk for feed in feeds]).not_in_flight().update(due_at=now)
            rows = list(batch.owed().not_in_flight().only("guid", "state").select_for_update(no_key=True))
            due = {Order.State.DECIDED.value: {"due_at": now}}
            Order.objects.write((row, {"rest_until": None, **due.get(row.state, {})}) for row in rows)
            audit(((row, {}) for row in rows), "retried", actor=actor, reason=reason)
            count += len(rows)
            wake(ORDERS)
    return count
