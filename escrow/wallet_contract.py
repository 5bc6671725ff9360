"""What escrow needs of a wallet, as a test that an application runs on its own class."""

import threading
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from decimal import Decimal

from django.db import connection, connections, transaction

from escrow.errors import InsufficientFunds, InvalidTransfer, UnknownAccount
from escrow.values import NO_FLOOR, to_units
from escrow.wallets import Wallet
from outbox.core import db

_ANY_DEBT = to_units(NO_FLOOR)
# Seconds that a second transaction is given to overtake the first. A sound wallet passes whatever this is.
_HEAD_START = 0.3


def assert_wallet_contract(
    wallet: type[Wallet], account: str, *, unknown: str | None = "@nobody:invalid", whole_units: bool = False
) -> None:
    """Test a wallet class on an account that exists and is not in debt. A sound one is left with the same balance.

    `unknown` is a name that it must refuse, or None if it opens accounts on first use. With `whole_units` it
    must raise InvalidTransfer for a fraction.
    """
    contract = _Contract(wallet(), account, whole_units)
    with db.write_transaction():
        contract.check_moves()
        contract.check_floor()
        if unknown is not None:
            contract.check_unknown(unknown)
        transaction.set_rollback(True)
    _require(contract.balance() == contract.opening, "A rollback of the default database must undo a move.")
    if connection.vendor == "postgresql" and db.in_transaction():
        warnings.warn("Concurrent moves were not tested. Run this in a TransactionTestCase.", stacklevel=2)
    elif connection.vendor == "postgresql":
        contract.check_race()


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise AssertionError(rule)


class _Contract:
    def __init__(self, wallet: Wallet, account: str, whole_units: bool) -> None:
        self.wallet, self.account, self.whole_units = wallet, account, whole_units
        self.opening = self.balance()

    def balance(self) -> Decimal:
        balance = self.wallet.balance(self.account)
        _require(isinstance(balance, Decimal | int), f"balance() must return a Decimal, not {balance!r}.")
        return balance

    def move(self, amount: str, floor: Decimal = _ANY_DEBT, account: str = "") -> Decimal:
        with transaction.atomic():
            external_id = f"contract:{uuid.uuid4()}"
            return self.wallet.move(account or self.account, Decimal(amount), external_id=external_id, floor=floor)

    def is_refused(self, amount: str, floor: Decimal) -> bool:
        with suppress(InsufficientFunds):
            self.move(amount, floor)
            return False
        return True

    def check_moves(self) -> None:
        if self.whole_units:
            with suppress(InvalidTransfer):
                self.move("0.25")
                raise AssertionError("A wallet of whole units must raise InvalidTransfer for a fraction.")
        for amount in ("10.00", "10.00", "-10.00") if self.whole_units else ("10.25", "10.25", "-0.01", "-10.49"):
            wanted, returned = self.balance() + Decimal(amount), self.move(amount)
            _require(self.balance() == wanted, f"A move of {amount} must change the balance by exactly that.")
            is_right = isinstance(returned, Decimal | int) and returned == wanted
            _require(is_right, f"move() must return the new balance, {wanted}, as a Decimal, not {returned!r}.")

    def check_floor(self) -> None:
        """Holds work by raising the floor, so one above zero must count too."""
        floor = self.balance() - 3
        _require(
            self.is_refused("-4" if self.whole_units else "-3.01", floor),
            "A move that would pass its floor must raise InsufficientFunds.",
        )
        _require(not self.is_refused("-3", floor), "A move that ends exactly at its floor must be made.")

    def check_unknown(self, name: str) -> None:
        for amount in ("1", "-1"):
            with suppress(UnknownAccount):
                with suppress(InsufficientFunds):
                    self.move(amount, account=name)
                raise AssertionError(f"A move of {amount} for {name!r} must raise UnknownAccount.")
        with suppress(UnknownAccount):
            _require(not self.wallet.balance(name), f"balance({name!r}) must raise UnknownAccount, or return zero.")

    def check_race(self) -> None:
        """Two transactions each spend the last unit above the floor, and the second starts before the first commits."""
        started = threading.Event()

        def second() -> bool:
            try:
                connection.ensure_connection()
                started.set()
                return self.is_refused("-1", self.opening)
            finally:
                started.set()
                connections.close_all()

        self.move("1")
        with ThreadPoolExecutor(1) as pool:
            with transaction.atomic():
                self.move("-1", self.opening)
                refused = pool.submit(second)
                started.wait()
                wait([refused], _HEAD_START)
            rule = "Two transactions spent the same money. move() must lock the balance, as select_for_update() does."
            _require(refused.result(), rule)
