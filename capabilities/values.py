"""JSON that can be stored, signed and read back unchanged."""

import json
from collections.abc import Mapping
from typing import Any

import rfc8785

from outbox.core.english import gettext_noop
from outbox.core.text import is_storable

MAX_BYTES = 16 * 1024
# The limit on JSON text as it is typed, including white space.
MAX_TYPED = 16 * MAX_BYTES
MAX_DEPTH = 32
# Canonical JSON has only doubles, and PostgreSQL reads a large one back as an integer.
_MAX_NUMBER = 2**53 - 1


def plain(value: object) -> Any:
    """A copy made of JSON's own types. A ValueError's text is a predicate, such as `is not JSON`."""
    room = MAX_BYTES

    def copy(part: object, depth: int) -> Any:
        nonlocal room
        room -= 1 + (len(part) if isinstance(part, str) else 0)
        if room < 0:
            raise ValueError(gettext_noop("{subject} is over {limit} bytes.", limit=f"{MAX_BYTES:,}"))
        if depth > MAX_DEPTH:
            raise ValueError(gettext_noop("{subject} is nested more than {limit} deep.", limit=MAX_DEPTH))
        if isinstance(part, Mapping):
            if not all(isinstance(key, str) for key in part):
                raise ValueError(gettext_noop("{subject} has a key that is not text."))
            return {copy(key, depth): copy(member, depth + 1) for key, member in part.items()}
        if isinstance(part, list | tuple):
            return [copy(member, depth + 1) for member in part]
        _check_scalar(part)
        return part

    canonical = rfc8785.dumps(copy(value, 1))
    if len(canonical) > MAX_BYTES:
        raise ValueError(gettext_noop("{subject} is over {limit} bytes.", limit=f"{MAX_BYTES:,}"))
    return json.loads(canonical)


def _check_scalar(value: object) -> None:
    if isinstance(value, str):
        if not is_storable(value):
            raise ValueError(gettext_noop("{subject} contains a NUL or a lone surrogate."))
    elif isinstance(value, int | float):
        if not abs(value) <= _MAX_NUMBER:
            raise ValueError(gettext_noop("{subject} contains a number that is NaN, or 2^53 or more in size."))
    elif value is not None:
        raise ValueError(gettext_noop("{subject} contains a {type}, which is not JSON.", type=type(value).__name__))


def loads(text: str | bytes) -> Any:
    """Parse JSON that a person has typed. A ValueError's text is a predicate, such as `is not JSON`."""
    if len(text) > MAX_TYPED:
        raise ValueError(gettext_noop("{subject} is over {limit} bytes.", limit=f"{MAX_BYTES:,}"))
    try:
        return json.loads(text.lstrip("\ufeff") if isinstance(text, str) else text, object_pairs_hook=_unrepeated)
    except RecursionError:
        raise ValueError(gettext_noop("{subject} is nested more than {limit} deep.", limit=MAX_DEPTH)) from None
    except ValueError as error:
        raise ValueError(gettext_noop("{subject} is not JSON: {error}.", error=error)) from None


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(gettext_noop("{key} is given twice", key=repr(key[:80])))
        members[key] = value
    return members
