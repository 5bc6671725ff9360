"""What people do to crossings, orders and bad rows. Each returns whether it changed anything."""

from django.utils import timezone

from escrow import crossings
from escrow.models import BadRow, Crossing, Feed, Order
from escrow.orders import ORDERS
from outbox.engine.cluster import wake
from outbox.engine.db import write_transaction
from outbox.models import AuditEntry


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


def dismiss(row: Crossing | BadRow, *, actor: object, reason: str = "") -> bool:
    """Mark a crossing's flag, or a bad row, as seen."""
    with write_transaction():
        if isinstance(row, Crossing):
            changed = Crossing.objects.filter(pk=row.pk, flag=row.flag).exclude(flag="").update(flag="")
        else:
            changed = BadRow.objects.filter(pk=row.pk, dismissed=False).update(dismissed=True)
        if changed:
            said = row.flag if isinstance(row, Crossing) else row.problem
            AuditEntry.of(row, "dismissed", actor=actor, reason=reason, said=said).save()
    return bool(changed)


def retry_order(order: Order, *, actor: object, reason: str = "") -> bool:
    """End an order's backoff, and poll now. Its handler runs again only if the remote still offers it."""
    with write_transaction():
        now = timezone.now()
        # The feed first, as a turn takes them.
        Feed.objects.filter(pk=order.feed_id).not_in_flight().update(due_at=now)
        owed = Order.objects.filter(pk=order.pk).owed().not_in_flight()
        owed.filter(state=Order.State.DECIDED).update(due_at=now)
        if changed := owed.update(rest_until=None):
            AuditEntry.of(order, "retried", actor=actor, reason=reason).save()
            wake(ORDERS)
    return bool(changed)
