"""Checking the headers that a remote or a message adds to a request. No error quotes a value: it may be a secret."""

import json
import re
from collections.abc import Mapping
from typing import Any

from django.views.decorators.debug import sensitive_variables

from outbox.core import parsing

MAX_COUNT = 50
# Servers commonly refuse a header line of more than 8 KiB.
MAX_LENGTH = 8000
TOKEN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
_RESERVED = {
    **dict.fromkeys(
        ("idempotency-key", "webhook-id", "webhook-timestamp", "webhook-signature"),
        "Waybill sets it to identify and sign the request",
    ),
    **dict.fromkeys(
        (
            *("connection", "content-length", "expect", "host", "http2-settings", "keep-alive", "proxy-authenticate"),
            *("proxy-authorization", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade"),
        ),
        "it controls the connection or the framing of the request",
    ),
    "content-type": "give it as a message's content type",
}


@sensitive_variables()
def clean(given: Any) -> dict[str, str]:
    """Accept a mapping or pairs. Raises ValueError with the text that follows "the headers"."""
    pairs = given.items() if isinstance(given, Mapping) else given
    is_pairs = isinstance(given, Mapping | list | tuple)
    if not (is_pairs and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs)):
        raise ValueError(f"must be a mapping of names to values, not {type(given).__name__}")
    if len(given) > MAX_COUNT:
        raise ValueError(f"must be at most {MAX_COUNT}, not {len(given):,}")
    headers: dict[str, str] = {}
    for name, value in pairs:
        if not (isinstance(name, str) and re.fullmatch(TOKEN, name)):
            raise ValueError("must have names such as X-Api-Key, with no space, colon or line break")
        if why := _RESERVED.get(name.lower()):
            raise ValueError(f"must not include {name}: {why}")
        if has(headers, name):
            raise ValueError(f"must not include {name:.80} twice; join its values with a comma")
        headers[name] = _value(name, value)
    if sum(len(name) + len(value) for name, value in headers.items()) > MAX_LENGTH:
        raise ValueError(f"must be at most {MAX_LENGTH:,} characters in all")
    return headers


@sensitive_variables()
def _value(name: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"must have text or a whole number for {name:.80}, not {type(value).__name__}")
    if not (text := str(value).strip(" \t")):
        raise ValueError(f"must have a value for {name:.80}")
    if not re.fullmatch(r"[\t -~]+", text):
        raise ValueError(f"must have only printable ASCII, with no line break, in {name:.80}")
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
            raise ValueError("must be a JSON object, or lines such as 'X-Api-Key: value'") from None
    lines = [line.partition(":") for line in parsing.lines(text) if line]
    if not all(colon for _name, colon, _rest in lines):
        raise ValueError("must each be written as 'Name: value'")
    return [(name.rstrip(), value) for name, _colon, value in lines]
