"""Reading a remote's JSON with its numbers exact, and keeping copies of it."""

import json
from decimal import Decimal, InvalidOperation
from typing import Any

from outbox.core.english import gettext_noop
from outbox.transport.reply import BadReply, Reply

MAX_ROW_BYTES = 16 * 1024
MAX_DEPTH = 32
TOO_LONG = gettext_noop("It is longer than {limit} bytes", limit=f"{MAX_ROW_BYTES:,}")
TOO_DEEP = gettext_noop("It is nested more than {limit} deep", limit=MAX_DEPTH)


class _Number(Decimal):
    """A JSON number with a fraction or an exponent."""

    @classmethod
    def parse(cls, text: str) -> "_Number":
        try:
            return cls(text)
        except InvalidOperation:
            # An exponent too large for a Decimal must not make the whole reply unreadable.
            return cls("NaN")


def _whole(text: str) -> int | Decimal:
    # int() refuses a very long one, which must not make the whole reply unreadable.
    return int(text) if len(text) < 100 else _Number(text)


_EXACT: dict[str, Any] = {"parse_float": _Number.parse, "parse_int": _whole, "parse_constant": _Number}
DECODER = json.JSONDecoder(**_EXACT)


def read(reply: Reply) -> Any:
    """Raises BadReply if the body is not JSON."""
    return reply.json(**_EXACT)


def loads(text: str) -> Any:
    return DECODER.decode(text)


def dumps(value: Any, depth: int = 0) -> str:
    """Compact ASCII JSON, in which a Decimal is a number. Raises BadReply if it is nested too deeply."""
    if depth > MAX_DEPTH:
        raise BadReply(TOO_DEEP)
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(key)}:{dumps(each, depth + 1)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(dumps(each, depth + 1) for each in value) + "]"
    return str(value) if isinstance(value, Decimal) else json.dumps(value)


def copy_of(row: Any) -> str:
    """A row as it is stored. Raises BadReply if it is too long or too deep."""
    text = dumps(row)
    if len(text) > MAX_ROW_BYTES:
        raise BadReply(TOO_LONG)
    return text
