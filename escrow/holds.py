"""Holds: money that is reserved, and later captured or released. Each change is made under the account's lock."""

from datetime import timedelta

from escrow import accounts, ledger, wallets
from escrow.errors import HoldClosed, InvalidTransfer, TransferConflict
from escrow.models import Hold, Transfer
from escrow.values import Amount, checked_name, checked_reason, positive_cents, to_cents
from outbox.core import clock, db
from outbox.core.leases import write

LONGEST = timedelta(days=366)

State = Hold.State


def reserve(
    account: str,
    amount: Amount,
    *,
    external_id: str,
    expires_in: timedelta | float,
    payee: str | None = None,
    reason: str = "",
    floor: Amount = 0,
) -> Hold:
    """Keep an amount from being spent, once for `external_id`. A repeat returns the first hold, as it now is."""
    cents, least, lifetime = positive_cents(amount), to_cents(floor, "floor"), _lifetime(expires_in)
    external_id = checked_name(external_id, "external_id")
    with db.write_transaction():
        payer = accounts.lock(account)[account]
        if payee is not None and checked_name(payee, "payee") == account:
            raise InvalidTransfer("The payer and the payee must be different accounts.")
        reserved = ledger.reserved_before_spending(payer)
        terms = {"account_id": payer.pk, "payee_name": payee or "", "cents": cents}
        rest = {"floor_cents": least, "reason": checked_reason(reason), "expires_at": clock.now() + lifetime}
        hold, is_new = Hold.objects.get_or_create(external_id=external_id, defaults=terms | rest)
        if not is_new:
            if any(getattr(hold, name) != value for name, value in terms.items()):
                raise TransferConflict(f"{external_id!r} already reserved {hold.amount} of {hold.account}.")
            return hold
        if payee is not None:
            # An unknown payee is refused now, since the capture must not fail.
            wallets.cents_of(payee)
        if (available := wallets.cents_of(account) - reserved - cents) < least:
            raise ledger.shortfall(account, cents, least, reserved)
        ledger.keep_holds_payable(payer, available)
    return hold


def _lifetime(given: object) -> timedelta:
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds <= LONGEST.total_seconds():
        raise InvalidTransfer(
            f"expires_in must be a timedelta or seconds, above zero and at most {LONGEST.days} days, not {given!r}."
        )
    return timedelta(seconds=seconds)


def capture(hold: Hold | str, amount: Amount | None = None) -> Transfer:
    """Pay a hold, or part of it, and release the rest. A repeat returns the first transfer."""
    with db.write_transaction():
        row = _find(hold)
        name = row.account.name
        payer, payee = (
            ledger.lock_sides(name, row.payee_name)
            if row.payee_name
            else (accounts.lock(name)[name], accounts.outside())
        )
        row.refresh_from_db()
        if (cents := row.cents if amount is None else positive_cents(amount)) > row.cents:
            raise InvalidTransfer(f"The hold {row.external_id!r} is for only {row.amount}.")
        if row.state == State.RELEASED or row.is_expired:
            raise HoldClosed(f"The hold {row.external_id!r} {'has expired' if row.is_expired else 'was released'}.")
        paid = ledger.post(payer, payee, cents, Hold.SCOPE, row.external_id, reason=row.reason, floor=row.floor_cents)
        if row.state == State.PENDING:
            write(row, state=State.CAPTURED, transfer_id=paid.pk, closed_at=clock.now())
    return paid


def release(hold: Hold | str) -> bool:
    """Free what a hold has reserved. False if it was released before, or has expired."""
    with db.write_transaction():
        row = _find(hold)
        accounts.lock(row.account.name)
        row.refresh_from_db()
        if row.state == State.CAPTURED:
            raise HoldClosed(f"The hold {row.external_id!r} was captured.")
        was_reserved = row.state == State.PENDING and not row.is_expired
        # One that has expired is closed too, or a clock that is set back would revive it.
        if row.state == State.PENDING:
            write(row, state=State.RELEASED, closed_at=clock.now())
    return was_reserved


def _find(hold: Hold | str) -> Hold:
    external_id = hold.external_id if isinstance(hold, Hold) else checked_name(hold, "hold's external_id")
    if (row := Hold.objects.select_related("account").filter(external_id=external_id).first()) is None:
        raise InvalidTransfer(f"There is no hold {external_id!r}.")
    return row
