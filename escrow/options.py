"""The `ESCROW` setting, read when it is needed."""

from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

from escrow.values import to_cents
from outbox import remote_config
from outbox.options import Cleaner, cleaned, sound
from outbox.payloads import clean_path


@dataclass(frozen=True, kw_only=True)
class Options:
    remotes: tuple[str, ...] = ()
    # In cents.
    buyin_floor: int = 0
    review_above: int | None = None
    pending_path: str = "/api/games/escrow/pending"
    claim_path: str = "/api/games/escrow/claim"
    settled_path: str = "/api/games/escrow/settled"


def _remotes(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError("It must be a list of the names of remotes.")
    for name in value:
        remote_config.check_name(name)
    return tuple(dict.fromkeys(value))


def _cents(value: Any) -> int:
    try:
        return to_cents(Decimal(value) if isinstance(value, str) else value)
    except InvalidOperation:
        raise ValueError(f"It must be an amount such as 100 or '12.50', not {value!r}.") from None


_CLEANERS: dict[str, Cleaner] = {
    "REMOTES": _remotes,
    "BUYIN_FLOOR": _cents,
    "REVIEW_ABOVE": lambda value: None if value is None else _cents(value),
    "PENDING_PATH": clean_path,
    "CLAIM_PATH": clean_path,
    "SETTLED_PATH": clean_path,
}


def read() -> tuple[Options, list[str]]:
    """The options that are sound, and a sentence on each that is not."""
    problems: list[str] = []
    return Options(**cleaned("ESCROW", _CLEANERS, problems)), problems


def options() -> Options:
    return sound(read())
