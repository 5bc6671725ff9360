"""Checking the headers that a remote or a message adds to a request. No error quotes a value: it may be a secret."""

import json
import re
from collections.abc import Mapping
from typing import Any

from django.views.decorators.debug import sensitive_variables

from outbox.core import parsing
from outbox.core.english import gettext_noop

MAX_COUNT = 50
# Servers commonly refuse a header line of more than 8 KiB.
MAX_LENGTH = 8000
TOKEN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
_RESERVED = {
    **dict.fromkeys(
        ("idempotency-key", "webhook-id", "webhook-timestamp", "webhook-signature"),
        gettext_noop("Waybill sets it to identify and sign the request"),
    ),
    **dict.fromkeys(
        (
            *("connection", "content-length", "expect", "host", "http2-settings", "keep-alive", "proxy-authenticate"),
            *("proxy-authorization", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade"),
        ),
        gettext_noop("it controls the connection or the framing of the request"),
    ),
    "content-type": gettext_noop("give it as a message's content type"),
}


@sensitive_variables()
def clean(given: Any) -> dict[str, str]:
    """Accept a mapping or pairs. Raises ValueError with the text that follows "the headers"."""
    pairs = given.items() if isinstance(given, Mapping) else given
    is_pairs = isinstance(given, Mapping | list | tuple)
    if not (is_pairs and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs)):
        raise ValueError(
            gettext_noop("{subject} must be a mapping of names to values, not {type}.", type=type(given).__name__)
        )
    if len(given) > MAX_COUNT:
        raise ValueError(
            gettext_noop("{subject} must be at most {limit}, not {count}.", limit=MAX_COUNT, count=f"{len(given):,}")
        )
    headers: dict[str, str] = {}
    for name, value in pairs:
        if not (isinstance(name, str) and re.fullmatch(TOKEN, name)):
            raise ValueError(
                gettext_noop("{subject} must have names such as X-Api-Key, with no space, colon or line break.")
            )
        if why := _RESERVED.get(name.lower()):
            raise ValueError(gettext_noop("{subject} must not include {name}: {error}.", name=name, error=why))
        if has(headers, name):
            raise ValueError(
                gettext_noop(
                    "{subject} must not include {name} twice; join its values with a comma.", name=f"{name:.80}"
                )
            )
        headers[name] = _value(name, value)
    if sum(len(name) + len(value) for name, value in headers.items()) > MAX_LENGTH:
        raise ValueError(gettext_noop("{subject} must be at most {limit} characters in all.", limit=f"{MAX_LENGTH:,}"))
    return headers


@sensitive_variables()
def _value(name: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(
            gettext_noop(
                "{subject} must have text or a whole number for {name}, not {type}.",
                name=f"{name:.80}",
                type=type(value).__name__,
            )
        )
    if not (text := str(value).strip(" \t")):
        raise ValueError(gettext_noop("{subject} must have a value for {name}.", name=f"{name:.80}"))
    if not re.fullmatch(r"[\t -~]+", text):
        raise ValueError(
            gettext_noop("{subject} must have only printable ASCII, with no line break, in {name}.", name=f"{name:.80}")
        )
    return text


def has(headers: Mapping[str, str], name: str) -> bool:
    return name.lower() in map(str.lower, headers)


@sensitive_variables()
def parse(text: str) -> Any:
    """Read headers as people type them, for `clean`: a `Name: value` on each line, or a JSON object."""
    if parsing.trimmed(text).startswith("{"):
        try:
            return json.loads(parsing.trimmed(text), object_pairs_hook=list)
        except (ValueError, RecursionError):
            raise ValueError(
                gettext_noop("{subject} must be a JSON object, or lines such as 'X-Api-Key: value'.")
            ) from None
    lines = [line.partition(":") for line in parsing.lines(text) if line]
    if not all(colon for _name, colon, _rest in lines):
        raise ValueError(gettext_noop("{subject} must each be written as 'Name: value'."))
    return [(name.rstrip(), value) for name, _colon, value in lines]
