"""The wire format of Pete, a news and games site that a game bot reports to.

Each value is frozen and checked when it is made. A member with a default is left out of the JSON
when it is zero, empty or false. Times are Unix seconds, given as such or as datetimes.
"""

import functools
import math
import re
import types
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from datetime import datetime
from decimal import Decimal
from typing import Any, ClassVar, Literal, cast, get_args, get_origin, get_type_hints

from outbox import api
from outbox.models import Message

__all__ = [
    "DETAILS_PATH",
    "FACT_PATH",
    "REMOTE",
    "ROSTER_PATH",
    "Adventurer",
    "Balance",
    "Detail",
    "Details",
    "Fact",
    "Gear",
    "House",
    "Item",
    "Pet",
    "Player",
    "Roster",
    "Tier",
    "emit_fact",
    "guid",
    "push_details",
    "push_roster",
]

REMOTE = "pete"
FACT_PATH = "/api/ingest/adventure"
ROSTER_PATH = "/api/ingest/roster"
DETAILS_PATH = "/api/ingest/detail"

# Matches `@name:server` anywhere in a text. A server cannot be only digits, so a time such as `@20:00` is allowed.
_MATRIX_HANDLE = re.compile(r"@[^\s:@]+:(?!\d+(?![\w-]|\.\w))[\w\[]")

Time = int | datetime
Number = int | float | Decimal


@dataclass(frozen=True)
class _Value:
    _public: ClassVar[bool] = True
    # Amounts that Pete reads as integers. Go's decoder refuses `100.0` for one.
    _whole: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for name, kind in _hints(cast(type, type(self))).items():
            value = getattr(self, name)
            if not _fits(value, kind):
                raise self._invalid(name, f"must be {_described(kind)}")
            if name in self._whole:
                if value != int(value):
                    raise self._invalid(name, f"must be a whole number, not {value}; round it first")
                object.__setattr__(self, name, value := int(value))
            if isinstance(value, int) and not -(2**63) <= value < 2**63:
                raise self._invalid(name, "must fit in 64 bits")
            if isinstance(value, list):
                # Store a tuple, so that nothing can be added after validation.
                object.__setattr__(self, name, tuple(value))
            texts = value if isinstance(value, list | tuple) else [value]
            if self._public and any(isinstance(text, str) and _MATRIX_HANDLE.search(text) for text in texts):
                raise self._invalid(name, "is public, and must not hold a Matrix handle (@name:server)")

    def _invalid(self, name: str, problem: str) -> api.InvalidMessage:
        return api.InvalidMessage(f"{type(self).__name__}.{name} {problem}.")

    def to_json(self) -> dict[str, Any]:
        """The value as Pete takes it. A snapshot provider returns this."""
        members = ((each, getattr(self, each.name)) for each in fields(self))
        return {each.name: _to_wire(value) for each, value in members if value or each.default is MISSING}


@functools.cache
def _hints(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {each.name: hints[each.name] for each in fields(kind)}


def _fits(value: Any, kind: Any) -> bool:
    if isinstance(kind, types.UnionType):
        return any(_fits(value, each) for each in get_args(kind))
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if get_origin(kind) is Sequence:
        return isinstance(value, list | tuple) and all(_fits(each, get_args(kind)[0]) for each in value)
    if isinstance(value, float | Decimal) and not math.isfinite(value):
        return False
    return isinstance(value, kind) and (kind is bool or not isinstance(value, bool))


def _described(kind: Any) -> str:
    if get_origin(kind) is Sequence:
        return f"a list of {_described(get_args(kind)[0])}"
    return " or ".join(getattr(each, "__name__", repr(each)) for each in get_args(kind) or [kind])


def _to_wire(value: Any) -> Any:
    if isinstance(value, _Value):
        return value.to_json()
    if isinstance(value, tuple):
        return [_to_wire(each) for each in value]
    if isinstance(value, datetime):
        return int(value.timestamp())
    # Django's encoder would send a Decimal as a string.
    return float(value) if isinstance(value, Decimal) else value


def guid(event_type: str, token: str, time: Time | float) -> str:
    return f"{event_type}:{token}:{int(_to_wire(time))}"


@dataclass(frozen=True, kw_only=True)
class Fact(_Value):
    """Something that happened. `actors` lists the only names that the site may print."""

    guid: str
    event_type: str
    tier: Literal["priority", "bulletin"]
    actors: Sequence[str]
    subject: str = ""
    opponent: str = ""
    boss: str = ""
    zone: str = ""
    region: str = ""
    level: int = 0
    count: int = 0
    outcome: str = ""
    stakes: str = ""
    class_race: str = ""
    milestone: str = ""
    occurred_at: Time
    no_push: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.event_type or not re.fullmatch(rf"{re.escape(self.event_type)}:.+", self.guid):
            raise self._invalid("guid", f"must be '{self.event_type or '<event_type>'}:' followed by an id")


@dataclass(frozen=True, kw_only=True)
class Gear(_Value):
    slot: str
    name: str
    tier: int
    condition: int
    masterwork: bool = False


@dataclass(frozen=True, kw_only=True)
class Detail(_Value):
    hp_current: int
    hp_max: int
    temp_hp: int = 0
    armor_class: int
    abilities: Sequence[int]
    modifiers: Sequence[int]
    gear: Sequence[Gear] = ()
    supplies: int = 0
    threat_level: int = 0
    room: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("abilities", "modifiers"):
            if len(getattr(self, name)) != 6:
                raise self._invalid(name, "must hold six numbers")


@dataclass(frozen=True, kw_only=True)
class Adventurer(_Value):
    token: str
    name: str
    level: int
    class_race: str = ""
    status: Literal["expedition", "idle"]
    zone: str = ""
    region: str = ""
    day: int = 0
    idle_hours: int = 0
    detail: Detail | None = None


@dataclass(frozen=True, kw_only=True)
class Balance(_Value):
    username: str
    euro: Number


@dataclass(frozen=True, kw_only=True)
class Tier(_Value):
    _whole = ("fee", "signed_fee")

    key: str
    display: str
    fee: Number
    signed_fee: Number
    blurb: str = ""


@dataclass(frozen=True, kw_only=True)
class Roster(_Value):
    """The public snapshot."""

    snapshot_at: Time
    adventurers: Sequence[Adventurer]
    balances: Sequence[Balance] = ()
    tiers: Sequence[Tier] = ()


class _Private(_Value):
    _public = False


@dataclass(frozen=True, kw_only=True)
class Item(_Private):
    _whole = ("value",)

    name: str
    type: str
    tier: int
    value: Number
    temper: int = 0
    slot: str = ""
    skill_source: str = ""
    desc: str = ""
    effect: str = ""
    attunement: bool = False
    attuned: bool = False

    def to_json(self) -> dict[str, Any]:
        members = super().to_json()
        if self.skill_source.startswith("magic_item:"):
            del members["skill_source"]
        return members


@dataclass(frozen=True, kw_only=True)
class House(_Private):
    _whole = ("loan_balance",)

    tier: int
    loan_balance: Number = 0
    autopay: bool = False
    rate: Number = 0


@dataclass(frozen=True, kw_only=True)
class Pet(_Private):
    type: str
    name: str
    level: int
    xp: int = 0
    armor_tier: int = 0


@dataclass(frozen=True, kw_only=True)
class Player(_Private):
    localpart: str
    token: str
    inventory: Sequence[Item] = ()
    vault: Sequence[Item] = ()
    equipped: Sequence[Item] = ()
    house: House
    pets: Sequence[Pet] = ()


@dataclass(frozen=True, kw_only=True)
class Details(_Private):
    """The private snapshot. It is always sent on its own."""

    snapshot_at: Time
    players: Sequence[Player]


def _checked(value: _Value, kind: type[_Value]) -> dict[str, Any]:
    # Details that went to the roster's path would be published.
    if not isinstance(value, kind):
        raise api.InvalidMessage(f"Expected a {kind.__name__}, not {type(value).__name__}.")
    return value.to_json()


def emit_fact(fact: Fact) -> Message | None:
    """Queue a fact, once for each guid. None if Pete is off or not set up."""
    payload = _checked(fact, Fact)
    return api.emit(REMOTE, FACT_PATH, payload, key=fact.guid) if api.is_enabled(REMOTE) else None


def push_roster(roster: Roster) -> bool:
    payload = _checked(roster, Roster)
    return api.is_enabled(REMOTE) and api.push_snapshot(REMOTE, ROSTER_PATH, payload)


def push_details(details: Details) -> bool:
    payload = _checked(details, Details)
    return api.is_enabled(REMOTE) and api.push_snapshot(REMOTE, DETAILS_PATH, payload)
