"""Where balances are kept: in the application's own tables, or by default in the ledger's accounts."""

import math
from decimal import Decimal
from fractions import Fraction
from typing import Protocol

from django.core.exceptions import ImproperlyConfigured
from django.db import transaction

from escrow import accounts
from escrow.errors import InsufficientFunds, UnknownAccount
from escrow.models import Account
from escrow.options import options
from escrow.values import exact_cents, to_units
from outbox.core.english import gettext_noop
from outbox.core.leases import write


class Wallet(Protocol):
    """What `ESCROW["WALLET"]` names. It is made with no arguments."""

    def move(self, account: str, amount: Decimal, *, external_id: str, floor: Decimal) -> Decimal:
        """Add a signed amount in the open transaction, and return the new balance.

        Raise InsufficientFunds if that would be below `floor`, and UnknownAccount if there is no such account.
        """

    def balance(self, account: str) -> Decimal:
        """It may raise UnknownAccount."""


class LedgerWallet:
    """The default wallet, in which any name is an account. Only the ledger may call `move`: it adds the entries."""

    def move(self, account: str, amount: Decimal, *, external_id: str, floor: Decimal) -> Decimal:
        row = accounts.lock(account)[account]
        if (cents := row.cents + exact_cents(amount)) < exact_cents(floor):
            raise InsufficientFunds
        write(row, cents=cents)
        return row.balance

    def balance(self, account: str) -> Decimal:
        return to_units(Account.objects.filter(name=account, system=False).values_list("cents", flat=True).first() or 0)


def current() -> Wallet:
    wallet: Wallet = (options().wallet or LedgerWallet)()
    return wallet


def move(name: str, cents: int, *, external_id: str, floor: int) -> int:
    """Call the wallet in cents. It gets a savepoint, so that it may refuse after a constraint has failed."""
    try:
        with transaction.atomic():
            after = current().move(name, to_units(cents), external_id=external_id, floor=to_units(floor))
        left = _cents(after, "move")
    except UnknownAccount as error:
        raise _unknown(name) from error
    # Holds depend on the floor, so it is kept even if the wallet overlooks it. The caller rolls the move back.
    if left < floor:
        raise InsufficientFunds
    return left


def cents_of(name: str) -> int:
    try:
        return _cents(current().balance(name), "balance")
    except UnknownAccount as error:
        raise _unknown(name) from error


def balance_of(account: Account) -> Decimal | None:
    """For staff to see. None if the wallet no longer has the account."""
    if account.system or not options().wallet:
        return account.balance
    try:
        return to_units(cents_of(account.name))
    except UnknownAccount:
        return None


def _unknown(name: str) -> UnknownAccount:
    return UnknownAccount(gettext_noop("The wallet has no account named {name}.", name=repr(name)))


def _cents(balance: object, method: str) -> int:
    """A wallet may keep fractions of a cent, which cannot be spent here."""
    if isinstance(balance, bool) or not isinstance(balance, Decimal | int):
        raise ImproperlyConfigured(f"The wallet's {method}() must return a Decimal, not {type(balance).__name__}.")
    return math.floor(Fraction(balance) * 100)
