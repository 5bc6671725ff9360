"""The `ESCROW` setting."""

from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from escrow.values import to_cents, to_units
from outbox.core.schema import Schema, class_with, setting
from outbox.remotes.config import remote_names, remote_path


def _amount(value: Any) -> Decimal:
    try:
        return to_units(to_cents(Decimal(value) if isinstance(value, str) else value))
    except InvalidOperation:
        raise ValueError(f"must be an amount such as 100 or '12.50', not {value!r}") from None


def _limit(value: Any) -> Decimal:
    if (amount := _amount(value)) < 0:
        raise ValueError("must not be below zero; None lifts the limit")
    return amount


def _wallet(value: Any) -> type:
    class_with("move")(value)
    wallet: type = class_with("balance")(value)
    return wallet


@dataclass(frozen=True, kw_only=True)
class Options(Schema):
    remotes: Annotated[tuple[str, ...], remote_names] = ()
    wallet: Annotated[type | None, _wallet] = None
    buyin_floor: Annotated[Decimal, _amount] = Decimal(0)
    review_above: Annotated[Decimal | None, _amount] = None
    max_exposure: Annotated[Decimal | None, _limit] = Decimal(10_000)
    pending_path: Annotated[str, remote_path] = "/api/games/escrow/pending"
    claim_path: Annotated[str, remote_path] = "/api/games/escrow/claim"
    settled_path: Annotated[str, remote_path] = "/api/games/escrow/settled"


options, read = setting("ESCROW", Options)
