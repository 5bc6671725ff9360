"""Double entry, in cents. The ledger records each movement, and has the wallet make it."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from escrow import accounts, signals, wallets
from escrow.errors import InsufficientFunds, InvalidTransfer, TransferConflict
from escrow.models import Account, Entry, Hold, Order, Transfer
from escrow.values import NO_FLOOR, Amount, checked_name, checked_reason, positive_cents, to_cents, to_units
from outbox.core import clock, db, sql
from outbox.core.announcements import announce
from outbox.core.english import gettext_noop
from outbox.core.leases import write
from outbox.models import AuditEntry, Remote

CORRECTIONS = "correction"


@dataclass(frozen=True, kw_only=True)
class Book:
    """A kind of transfer. Its other side is OUTSIDE, or a remote's account, which then sets the scope of its ids."""

    scope: str = ""
    remote: Remote | None = None
    purpose: str = ""
    order: Order | None = None

    def credit(self, account: str, amount: Amount, external_id: str, reason: str) -> Transfer:
        return self.post(account, positive_cents(amount), external_id, reason=reason)

    def debit(self, account: str, amount: Amount, external_id: str, reason: str, floor: Amount) -> Transfer:
        return self.post(account, -positive_cents(amount), external_id, reason=reason, floor=to_cents(floor, "floor"))

    def post(self, name: str, change: int, external_id: str, *, reason: str = "", floor: int = 0) -> Transfer:
        """Change an account by so many cents, once. A debit may not leave less than `floor` available."""
        with db.write_transaction():
            account = accounts.lock(name)[name]
            other = accounts.of_remote(self.remote, self.purpose) if self.remote else accounts.outside()
            scope = accounts.scope_of(other) if self.remote else self.scope
            payer, payee = (other, account) if change > 0 else (account, other)
            return post(payer, payee, abs(change), scope, external_id, reason=reason, floor=floor, order=self.order)


def post(
    payer: Account,
    payee: Account,
    cents: int,
    scope: str,
    external_id: str,
    *,
    reason: str,
    floor: int,
    order: Order | None = None,
) -> Transfer:
    """Move money once for its scope and id. The caller has locked the ordinary accounts, and rolls back on an error."""
    terms = {"payer": payer, "payee": payee, "cents": cents}
    # The row goes in first, so that of two transactions with one id only the winner calls the wallet.
    transfer, is_new = Transfer.objects.get_or_create(
        scope=scope, external_id=external_id, defaults=terms | {"reason": checked_reason(reason), "order": order}
    )
    if not is_new:
        if (transfer.payer_id, transfer.payee_id, transfer.cents) != (payer.pk, payee.pk, cents):
            raise TransferConflict(
                f"{external_id!r} already moved {transfer.amount} from {transfer.payer} to {transfer.payee}."
            )
        return transfer
    # In the order of the accounts' locks, since the wallet locks rows of its own.
    for account, change in sorted([(payer, -cents), (payee, cents)], key=lambda side: (side[0].system, side[0].name)):
        entry = Entry(transfer=transfer, account=account, cents=change)
        if account.system:
            accounts.add_to_system(account, change)
        else:
            _move(entry, floor if change < 0 else NO_FLOOR)
        entry.save()
    announce(signals.transfer_posted, Transfer, transfer=transfer)
    return transfer


def _move(entry: Entry, floor: int) -> None:
    """Have the wallet make one side of a transfer, and note the balances after it."""
    account, change, transfer = entry.account, entry.cents, entry.transfer
    accounts.check_limit(after := account.cents + change)
    # A capture was promised its money, so the other holds do not count against it.
    reserved = reserved_before_spending(account) if change < 0 and transfer.scope != Hold.SCOPE else 0
    kept = 0 if floor == NO_FLOOR else reserved
    side = transfer.scope or ("credit" if change > 0 else "debit")
    if transfer.scope == Hold.SCOPE and change > 0:
        side = "capture"
    try:
        in_wallet = wallets.move(account.name, change, external_id=f"{side}:{transfer.external_id}", floor=floor + kept)
    except InsufficientFunds as error:
        raise shortfall(account.name, -change, floor, kept) from error
    write(account, cents=after)
    entry.cents_after, entry.wallet_cents = after, None if in_wallet == after else in_wallet
    if reserved:
        keep_holds_payable(account, in_wallet - reserved)


def shortfall(name: str, cents: int, floor: int, reserved: int) -> InsufficientFunds:
    if floor == NO_FLOOR and reserved:
        text = gettext_noop(
            "{name} holds {balance}, of which {reserved} is reserved, and the wallet does not let it go into debt."
        )
    elif floor == NO_FLOOR:
        text = gettext_noop("{name} holds {balance}, and the wallet does not let it go into debt.")
    elif reserved:
        text = gettext_noop(
            "{name} holds {balance}, of which {reserved} is reserved, so {amount} would take it below {floor}."
        )
    else:
        text = gettext_noop("{name} holds {balance}, so {amount} would take it below {floor}.")
    amounts = {"reserved": to_units(reserved), "amount": to_units(cents), "floor": to_units(floor)}
    return InsufficientFunds(text.format(name=name, balance=balance(name), **amounts))


def reserved_cents(name: str, now: datetime | None = None) -> int:
    [(cents,)] = sql.run(
        """SELECT COALESCE(SUM(cents), 0) FROM escrow_hold WHERE state = 'pending' AND expires_at > %s
        AND account_id = (SELECT id FROM escrow_account WHERE name = %s AND "system" = %s)""",
        [now or clock.now(), name, False],
    )
    return int(cents)


def reserved_before_spending(account: Account) -> int:
    """Close a locked account's expired holds too. A clock that is set back would revive them without their money."""
    sql.do(
        """UPDATE escrow_hold SET state = 'released', closed_at = expires_at
        WHERE account_id = %s AND state = 'pending' AND expires_at <= %s""",
        [account.pk, now := clock.now()],
    )
    return reserved_cents(account.name, now)


def keep_holds_payable(account: Account, available: int) -> None:
    """Lower the floors of pending holds, so that a debt which was allowed later cannot make their captures fail."""
    Hold.objects.pending().filter(account=account, floor_cents__gt=available).update(floor_cents=available)


def credit(account: str, amount: Amount, *, external_id: str, reason: str = "") -> Transfer:
    """Add to an account, once for `external_id`. A repeat returns the first transfer."""
    return Book().credit(account, amount, checked_name(external_id, "external_id"), reason)


def debit(account: str, amount: Amount, *, external_id: str, reason: str = "", floor: Amount = 0) -> Transfer:
    """Take from an account, once for `external_id`. At least `floor` must stay available."""
    return Book().debit(account, amount, checked_name(external_id, "external_id"), reason, floor)


def transfer(
    payer: str, payee: str, amount: Amount, *, external_id: str, reason: str = "", floor: Amount = 0
) -> Transfer:
    """Move money between two accounts, once for `external_id`. `floor` is the payer's."""
    cents, least = positive_cents(amount), to_cents(floor, "floor")
    external_id = checked_name(external_id, "external_id")
    with db.write_transaction():
        return post(*lock_sides(payer, payee), cents, "", external_id, reason=reason, floor=least)


def lock_sides(payer: str, payee: str) -> tuple[Account, Account]:
    locked = accounts.lock(checked_name(payer, "payer"), checked_name(payee, "payee"))
    if payer == payee:
        raise InvalidTransfer("The payer and the payee must be different accounts.")
    return locked[payer], locked[payee]


def balance(account: str) -> Decimal:
    """What the wallet has for an account, including what is reserved."""
    return to_units(wallets.cents_of(checked_name(account, "account")))


def available(account: str) -> Decimal:
    """The balance, less what is reserved."""
    return to_units(wallets.cents_of(checked_name(account, "account")) - reserved_cents(account))


def correct(
    account: str, amount: Amount, *, external_id: str, actor: object, reason: str, debt: bool = False
) -> Transfer:
    """Post a person's correction, of either sign, and audit it. With `debt` it may leave the account below zero."""
    change, external_id = to_cents(amount), checked_name(external_id, "external_id")
    if not change or not reason.strip():
        raise InvalidTransfer(gettext_noop("A correction needs an amount other than zero, and a reason."))
    with db.write_transaction():
        subject = accounts.lock(account)[account]
        repeat = Transfer.objects.filter(scope=CORRECTIONS, external_id=external_id).exists()
        floor = NO_FLOOR if debt else 0
        posted = Book(scope=CORRECTIONS).post(account, change, external_id, reason=reason.strip(), floor=floor)
        if not repeat:
            detail = {"amount": to_units(change), "transfer": posted.pk}
            AuditEntry.of(subject, "corrected", actor=actor, reason=reason, **detail).save()
    return posted
