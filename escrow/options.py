"""The `ESCROW` setting, read when it is first needed."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

from django.conf import settings

from escrow.values import to_cents, to_units
from outbox.cleaning import Cleaner
from outbox.options import beneath_url, cleaned, remembered, remote_names


@dataclass(frozen=True, kw_only=True)
class Options:
    remotes: tuple[str, ...] = ()
    buyin_floor: Decimal = Decimal(0)
    review_above: Decimal | None = None
    max_exposure: Decimal | None = Decimal(10_000)
    pending_path: str = "/api/games/escrow/pending"
    claim_path: str = "/api/games/escrow/claim"
    settled_path: str = "/api/games/escrow/settled"


def _amount(value: Any) -> Decimal:
    try:
        return to_units(to_cents(Decimal(value) if isinstance(value, str) else value))
    except InvalidOperation:
        raise ValueError(f"must be an amount such as 100 or '12.50', not {value!r}") from None


def _limit(value: Any) -> Decimal:
    if (amount := _amount(value)) < 0:
        raise ValueError("must not be below zero; None lifts the limit")
    return amount


_CLEANERS: dict[str, Cleaner] = {
    "REMOTES": remote_names,
    "BUYIN_FLOOR": _amount,
    "REVIEW_ABOVE": _amount,
    "MAX_EXPOSURE": _limit,
    "PENDING_PATH": beneath_url,
    "CLAIM_PATH": beneath_url,
    "SETTLED_PATH": beneath_url,
}


def read() -> tuple[Options, list[str]]:
    """The options that are sound, and a sentence on each that is not."""
    problems: list[str] = []
    values, given = cleaned("ESCROW", _CLEANERS, problems), getattr(settings, "ESCROW", {})
    # For any other key, None means the default.
    if isinstance(given, Mapping) and given.get("MAX_EXPOSURE", "") is None:
        values["max_exposure"] = None
    return Options(**values), problems


options = remembered("ESCROW", read)
