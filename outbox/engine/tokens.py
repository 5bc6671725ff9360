"""Lease tokens that also tell other runs how much of a remote's concurrency their holder may use.

A run that claims ahead has more rows leased than in flight, so counting its rows would overstate its share.
"""

import re
import secrets
from collections import Counter
from collections.abc import Iterable

# The holder, its places, whether the row is claimed ahead, and random digits.
_FORM = re.compile(r"(\w{6})-(\d{3})[+-]\w{5}")
AHEAD = "+"


def new_holder() -> str:
    return secrets.token_hex(3)


def new(holder: str, places: int, *, ahead: bool) -> str:
    """The holder starts the row only while it has fewer than `places` of the remote's rows in flight."""
    return f"{holder}-{places:03d}{AHEAD if ahead else '-'}{secrets.randbits(20):05x}"


def is_ahead(token: str) -> bool:
    """Whether the row was claimed before there was a place for it, so that it may never have been started."""
    return AHEAD in token


def used_by_others(holder: str, leases: Iterable[tuple[str, int]]) -> int:
    """The most rows that other runs can have in flight, given each token of a remote and its number of rows."""
    rows: Counter[str] = Counter()
    places: dict[str, int] = {}
    for token, count in leases:
        name, limit = (parts[1], int(parts[2])) if (parts := _FORM.fullmatch(token)) else (token, count)
        rows[name] += count
        places[name] = max(limit, places.get(name, 0))
    return sum(min(rows[name], places[name]) for name in rows if name != holder)
