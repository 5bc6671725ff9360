"""Amounts and names, as callers and remotes give them. Money is stored in whole cents."""

import re
from decimal import Decimal

from escrow.errors import InvalidTransfer
from outbox.core.english import gettext_noop
from outbox.core.parsing import trimmed
from outbox.core.text import storable

MAX_UNITS = 10**12
# Well below the limit of a 64-bit column, so that no sum of balances can overflow either.
MAX_BALANCE_CENTS = 10**17
# The floor of a credit, and of a debit that may go into any debt.
NO_FLOOR = -MAX_BALANCE_CENTS
MAX_NAME_LENGTH = 255
_CENT = Decimal("0.01")

Amount = Decimal | int


def to_cents(amount: object, what: str = "amount") -> int:
    """Accepts either sign, and does not depend on the caller's decimal context."""
    if isinstance(amount, bool) or not isinstance(amount, Amount):
        raise InvalidTransfer(f"The {what} must be a Decimal or an int, not {type(amount).__name__}.")
    value = Decimal(amount)
    if not value.is_finite():
        raise InvalidTransfer(f"The {what} must be a finite number.")
    if value.copy_abs() > MAX_UNITS:
        raise InvalidTransfer(f"The {what} is too large: the limit is {MAX_UNITS:,}.")
    # Tested first, because the ratio of 1E-999999999 would take for ever.
    if value and (value.copy_abs() < _CENT or 100 % value.as_integer_ratio()[1]):
        raise InvalidTransfer(f"The {what} has a fraction of a cent.")
    return exact_cents(value)


def exact_cents(value: Decimal) -> int:
    """For a value that is known to be in whole cents."""
    numerator, denominator = value.as_integer_ratio() if value else (0, 1)
    return numerator * 100 // denominator


def positive_cents(amount: object) -> int:
    cents = to_cents(amount)
    if cents <= 0:
        raise InvalidTransfer("The amount must be above zero.")
    return cents


def read_amount(text: str) -> Decimal:
    """An amount as a person types it. A comma or a third decimal is refused: "1,250" and "1.250" have two readings."""
    plain = trimmed(text).replace("\N{MINUS SIGN}", "-")
    if not re.fullmatch(r"[+-]?([0-9]+|[0-9]*\.[0-9]{1,2})", plain):
        raise InvalidTransfer(
            gettext_noop(
                "Write the amount as 1234.50 or -1234.50, with no commas or spaces and two decimals at "
                "most, not {text}.",
                text=repr(text),
            )
        )
    return to_units(to_cents(Decimal(plain)))


def to_units(cents: int) -> Decimal:
    return Decimal(f"{cents}E-2")


def name_problem(name: object) -> str:
    """Why this cannot name an account, a transfer or a remote's row; empty if it can."""
    if not isinstance(name, str):
        return (
            gettext_noop("{subject} is missing.")
            if name is None
            else gettext_noop("{subject} must be text, not {type}.", type=type(name).__name__)
        )
    if not name.strip():
        return gettext_noop("{subject} is empty.")
    if len(name) > MAX_NAME_LENGTH:
        return gettext_noop("{subject} is longer than {limit} characters.", limit=MAX_NAME_LENGTH)
    # Trimming could merge two names, and keeping the space would allow two names that look the same.
    if name != name.strip():
        return gettext_noop("{subject} has a space at one end.")
    return "" if name.isprintable() else gettext_noop("{subject} holds a character that cannot be printed.")


def checked_name(name: object, what: str) -> str:
    if problem := name_problem(name):
        raise InvalidTransfer(f"The {what} {problem}.")
    return str(name)


def checked_reason(reason: object) -> str:
    if not isinstance(reason, str):
        raise InvalidTransfer(f"The reason must be text, not {type(reason).__name__}.")
    return storable(reason)
