"""Double entry, in cents.

Every transfer first locks the account OUTSIDE, until its transaction ends. With a single lock,
transfers cannot deadlock, however many a transaction makes.
"""

from dataclasses import dataclass
from decimal import Decimal

from escrow import signals
from escrow.errors import InsufficientFunds, InvalidTransfer, TransferConflict
from escrow.models import Account, Entry, Order, Transfer
from escrow.values import MAX_BALANCE_CENTS, Amount, checked_name, positive_cents, to_cents, to_units
from outbox.core import db, sql
from outbox.core.announcements import announce
from outbox.core.text import storable
from outbox.models import AuditEntry, Remote

# The other side of `credit` and `debit`.
OUTSIDE = "outside"
CORRECTIONS = "correction"
_SCOPES = {Account.Purpose.CHIPS.value: "crossing", Account.Purpose.ORDERS.value: "order"}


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
        """Change an account by so many cents, once. A debit may not leave it below `floor`."""
        name = checked_name(name, "account")
        if not isinstance(reason, str):
            raise InvalidTransfer(f"The reason must be text, not {type(reason).__name__}.")
        with db.write_transaction():
            outside = lock()
            account = Account.objects.get_or_create(name=name, system=False)[0]
            other = _account_of(self.remote, self.purpose) if self.remote else outside
            scope = scope_of(other) if self.remote else self.scope
            payer, payee = (other, account) if change > 0 else (account, other)
            terms = {"payer_id": payer.pk, "payee_id": payee.pk, "cents": abs(change)}

            if first := Transfer.objects.filter(scope=scope, external_id=external_id).first():
                if any(getattr(first, field) != value for field, value in terms.items()):
                    raise TransferConflict(
                        f"{external_id!r} already moved {first.amount} from {first.payer} to {first.payee}."
                    )
                return first
            if change < 0 and account.cents + change < floor:
                raise InsufficientFunds(
                    f"{name} holds {account.balance}, so {to_units(-change)} would take it below {to_units(floor)}."
                )
            account.cents += change
            other.cents -= change
            if max(abs(account.cents), abs(other.cents)) > MAX_BALANCE_CENTS:
                raise InvalidTransfer("The amount is too large: a balance would pass its limit.")

            transfer = Transfer.objects.create(
                scope=scope, external_id=external_id, reason=storable(reason), order=self.order, **terms
            )
            for side, cents in ((account, change), (other, -change)):
                Entry.objects.create(transfer=transfer, account=side, cents=cents, cents_after=side.cents)
                side.save(update_fields=["cents"])
            announce(signals.transfer_posted, Transfer, transfer=transfer)
        return transfer


def lock() -> Account:
    """Lock the whole ledger until the open transaction ends."""
    found = sql.take(Account, 'WHERE name = %s AND "system"', [OUTSIDE], wait=True)
    rows = Account.objects.select_for_update(no_key=True)
    return found[0] if found else rows.get_or_create(name=OUTSIDE, system=True)[0]


def _find_account(remote: Remote, purpose: str) -> Account | None:
    found = sql.select(Account, "WHERE remote_id = %s AND purpose = %s", [remote.pk, str(purpose)])
    return found[0] if found else None


def _account_of(remote: Remote, purpose: str) -> Account:
    """The ledger is locked."""
    if account := _find_account(remote, purpose):
        return account
    name = f"{purpose}:{remote.name}"
    if Account.objects.filter(name=name, system=True).exists():
        # It belongs to a remote that once had this name. No remote's name has a "#", and a scope has limited length.
        name = f"{name[:50]}#{remote.pk}"
    return Account.objects.create(name=name, system=True, remote=remote, purpose=purpose)


def scope_of(account: Account) -> str:
    """The scope of the transfers of a remote's account."""
    return _SCOPES[account.purpose] + account.name.removeprefix(account.purpose)


def chips_accounts() -> list[Account]:
    """Each remote's. Its balance is the remote's settled buy-ins less its settled cash-outs."""
    # The range lets the query use the index of remotes' accounts.
    return sql.select(Account, "WHERE remote_id > 0 AND purpose = %s", [Account.Purpose.CHIPS.value])


def credit(account: str, amount: Amount, *, external_id: str, reason: str = "") -> Transfer:
    """Add to an account, once for `external_id`. A repeat returns the first transfer."""
    return Book().credit(account, amount, checked_name(external_id, "external_id"), reason)


def debit(account: str, amount: Amount, *, external_id: str, reason: str = "", floor: Amount = 0) -> Transfer:
    """Take from an account, once for `external_id`. Raises InsufficientFunds if that would leave it below `floor`."""
    return Book().debit(account, amount, checked_name(external_id, "external_id"), reason, floor)


def balance(account: str) -> Decimal:
    """Zero for an account that has never been used."""
    return to_units(cents_of(checked_name(account, "account")))


def cents_of(name: str) -> int:
    return Account.objects.filter(name=name, system=False).values_list("cents", flat=True).first() or 0


def correct(
    account: str, amount: Amount, *, external_id: str, actor: object, reason: str, debt: bool = False
) -> Transfer:
    """Post a person's correction, of either sign, and audit it. With `debt` it may leave the account below zero."""
    change, external_id = to_cents(amount), checked_name(external_id, "external_id")
    if not change or not reason.strip():
        raise InvalidTransfer("A correction needs an amount other than zero, and a reason.")
    with db.write_transaction():
        lock()
        repeat = Transfer.objects.filter(scope=CORRECTIONS, external_id=external_id).exists()
        floor = -MAX_BALANCE_CENTS if debt else 0
        transfer = Book(scope=CORRECTIONS).post(account, change, external_id, reason=reason.strip(), floor=floor)
        if not repeat:
            subject = transfer.payee if change > 0 else transfer.payer
            detail = {"amount": to_units(change), "transfer": transfer.pk}
            AuditEntry.of(subject, "corrected", actor=actor, reason=reason, **detail).save()
    return transfer
