"""The `ESCROW` setting, read when it is first needed."""

from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

from escrow.values import to_cents
from outbox.cleaning import Cleaner
from outbox.options import beneath_url, cleaned, remembered, remote_names


@dataclass(frozen=True, kw_only=True)
class Options:
    remotes: tuple[str, ...] = ()
    # In cents.
    buyin_floor: int = 0
    review_above: int | None = None
    pending_path: str = "/api/games/escrow/pending"
    claim_path: str = "/api/games/escrow/claim"
    settled_path: str = "/api/games/escrow/settled"


def _cents(value: Any) -> int:
    try:
        return to_cents(Decimal(value) if isinstance(value, str) else value)
    except InvalidOperation:
        raise ValueError(f"must be an amount such as 100 or '12.50', not {value!r}") from None


_CLEANERS: dict[str, Cleaner] = {
    "REMOTES": remote_names,
    "BUYIN_FLOOR": _cents,
    "REVIEW_ABOVE": _cents,
    "PENDING_PATH": beneath_url,
    "CLAIM_PATH": beneath_url,
    "SETTLED_PATH": beneath_url,
}


def read() -> tuple[Options, list[str]]:
    """The options that are sound, and a sentence on each that is not."""
    problems: list[str] = []
    return Options(**cleaned("ESCROW", _CLEANERS, problems)), problems


options = remembered("ESCROW", read)
