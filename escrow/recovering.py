"""Booking a crossing that the remote has settled, and that a database restored from a backup has forgotten."""

from escrow import crossings, wire
from escrow.errors import InvalidTransfer, TransferConflict
from escrow.models import Crossing
from escrow.values import MAX_BALANCE_CENTS, Amount, checked_name, positive_cents
from outbox import remotes
from outbox.engine.db import write_transaction
from outbox.models import AuditEntry, Remote


def recover(
    remote: str | Remote, guid: str, *, kind: str, account: str, amount: Amount, actor: object, reason: str
) -> bool:
    """Settle a crossing on the remote's word, even into debt. Returns False if it is settled already.

    Unlike a correction it is known by its guid, so an offer of it, before or after, moves nothing more.
    """
    terms = crossings.Terms(checked_name(account, "account"), kind, cents := positive_cents(amount))
    if kind not in {crossings.BUYIN, crossings.CASHOUT}:
        raise InvalidTransfer(f"The kind must be buyin or cashout, not {kind!r}.")
    if cents % 100 or not reason.strip():
        raise InvalidTransfer("A recovered crossing needs an amount in whole units, and a reason.")
    source = remotes.get_remote(remote)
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
