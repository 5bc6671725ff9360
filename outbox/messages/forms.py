"""Encoding a payload as `application/x-www-form-urlencoded`, with nested names as Stripe, Rails and PHP read them."""

import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any
from urllib.parse import quote_plus

from django.core.serializers.json import DjangoJSONEncoder
from django.utils.datastructures import MultiValueDict

MAX_DEPTH = 32


def fields(payload: object) -> Iterator[str]:
    """Each encoded `name=value`. Raises TypeError or ValueError with the cause."""
    if isinstance(payload, MultiValueDict):
        payload = [(name, value) for name, values in payload.lists() for value in values]
    pairs: Any = list(payload.items()) if isinstance(payload, Mapping) else payload
    if not (isinstance(pairs, list | tuple) and all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs)):
        raise TypeError(f"it must be a mapping or a list of pairs, not {type(payload).__name__}")
    for name, value in pairs:
        yield from _nested(_name(name), value, 0)


def _nested(name: str, value: object, depth: int) -> Iterator[str]:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        for key, member in value.items():
            if {"[", "]"} & set(inner := _name(key)):
                raise ValueError(f"the name {inner!r:.80} has a bracket, which would be read as more nesting")
            yield from _nested(f"{name}[{inner}]", member, depth + 1)
    elif isinstance(value, list | tuple):
        for index, member in enumerate(value):
            if member is None:
                raise ValueError(f"the list {name!r:.80} holds None, which a form cannot express")
            yield from _nested(f"{name}[{index}]", member, depth + 1)
    elif value is not None:
        yield f"{quote_plus(name)}={quote_plus(_text(name, value))}"


def _name(name: object) -> str:
    if isinstance(name, bool) or not isinstance(name, str | int) or name == "":
        raise TypeError(f"a name must be text or a whole number, not {name!r:.80}")
    return str.__str__(name) if isinstance(name, str) else str(int(name))


def _text(name: str, value: object) -> str | bytes:
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return str(int(value))
    if isinstance(value, float | Decimal):
        if not math.isfinite(value):
            raise ValueError("it holds NaN or Infinity")
        return str(value)
    try:
        return str(DjangoJSONEncoder().default(value))
    except TypeError:
        raise TypeError(f"{name!r:.80} is a {type(value).__name__}, which a form cannot express") from None
