"""Freezing what a caller hands us into the request that is sent."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from django.core.serializers.json import DjangoJSONEncoder
from django.utils.http import parse_header_parameters

from outbox.core.english import gettext_noop
from outbox.core.schema import setting_name
from outbox.errors import InvalidMessage
from outbox.messages import forms
from outbox.models.message import JSON
from outbox.options import options
from outbox.remotes import headers
from outbox.transport import urls

FORM = "application/x-www-form-urlencoded"
_BYTES = (bytes, bytearray, memoryview)


class _Encoder(DjangoJSONEncoder):
    def default(self, o: Any) -> Any:
        if isinstance(o, Decimal) and not o.is_finite():
            raise ValueError("Out of range float values")
        return super().default(o)


_ENCODER = _Encoder(allow_nan=False, ensure_ascii=False, separators=(",", ":"))


def freeze_request(method: object, payload: object, content_type: object) -> dict[str, Any]:
    """A message's `method`, `body` and `content_type`."""
    method = "POST" if method == "POST" else clean_method(method)
    content_type = JSON if content_type is None else clean_content_type(content_type)
    if payload is None and (method != "POST" or not is_json(content_type)):
        return {"method": method, "body": b"", "content_type": ""}
    if method in {"GET", "HEAD"}:
        raise InvalidMessage(f"A {method} has no body. Pass None as the payload, and put its parameters in the path.")
    if not content_type and payload != b"":
        raise InvalidMessage("The content type is empty, but there is a payload.")
    return {"method": method, "body": freeze(payload, content_type), "content_type": content_type}


def freeze(payload: object, content_type: str = JSON) -> bytes:
    limit = options().max_payload_bytes
    try:
        body = bytes(payload) if isinstance(payload, _BYTES) else _encode(payload, content_type, limit).encode()
    except _TooLarge:
        raise InvalidMessage(f"The payload is over {_limit_name()}.") from None
    except RecursionError:
        cause = "it is nested too deeply, or has a circular reference"
    except UnicodeError:
        cause = "it holds a lone surrogate, which is not valid Unicode"
    except (TypeError, ValueError) as error:
        cause = "it holds NaN or Infinity" if "Out of range float" in str(error) else str(error).rstrip(".")
    else:
        if len(body) > limit:
            raise InvalidMessage(f"The payload is {len(body):,} bytes, over {_limit_name()}.")
        return body
    raise InvalidMessage(f"The payload cannot be sent as {'JSON' if is_json(content_type) else content_type}: {cause}.")


class _TooLarge(Exception):
    pass


def _limit_name() -> str:
    return f"{setting_name('OUTBOX', 'MAX_PAYLOAD_BYTES')} ({options().max_payload_bytes:,})"


def _encode(payload: object, content_type: str, limit: int) -> str:
    # Up to twice the limit, the payload is encoded, so that the error can give its size.
    _room_after([payload], 2 * limit)
    if is_json(content_type):
        return _ENCODER.encode(payload)
    if parse_header_parameters(content_type)[1].get("charset", "utf-8").lower() not in {"utf-8", "utf8"}:
        raise ValueError("text is encoded as UTF-8, so give bytes for another charset")
    if isinstance(payload, str):
        return payload
    if not is_form(content_type):
        raise TypeError(f"it must be bytes or text, not {type(payload).__name__}")
    fields, room = [], 2 * limit
    for field in forms.fields(payload):
        fields.append(field)
        if (room := room - len(field)) < 0:
            raise _TooLarge
    return "&".join(fields)


def _room_after(values: Any, room: int) -> int:
    """Subtract the least size of the encoded values, and raise _TooLarge as soon as no room is left.

    A small structure that holds one list many times, as YAML aliases make, can encode to gigabytes.
    """
    room -= len(values)
    for value in values:
        if room < 0:
            break
        if isinstance(value, str):
            room -= len(value)
        elif isinstance(value, int):
            room -= value.bit_length() // 4
        elif isinstance(value, (list, tuple)):
            room = _room_after(value, room)
        elif isinstance(value, (dict, Mapping)):
            room = _room_after([*value.values()], _room_after(value, room))
    if room < 0:
        raise _TooLarge
    return room


def is_json(content_type: str) -> bool:
    return content_type == JSON or bool(re.search(r"[/+]json$|/x-amz-json-", _media_type(content_type)))


def is_form(content_type: str) -> bool:
    return _media_type(content_type) == FORM


def _media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def clean_content_type(value: object) -> str:
    shape = rf"({headers.TOKEN}/{headers.TOKEN} *(;[ -~]*)?)?"
    if not (isinstance(value, str) and len(value) <= 255 and re.fullmatch(shape, value.strip(" "))):
        raise InvalidMessage(f"The content type must be like 'text/plain', in up to 255 characters, not {value!r:.80}.")
    return value.strip(" ")


def clean_method(value: object) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"[A-Za-z][A-Za-z-]{0,15}", value)):
        raise InvalidMessage(f"The method must be a word such as PUT or DELETE, not {value!r:.80}.")
    if (method := value.upper()) in {"CONNECT", "TRACE"}:
        raise InvalidMessage(f"The method {method} cannot be used for a message.")
    return method


def clean_headers(given: object) -> dict[str, str] | None:
    try:
        cleaned = headers.clean(given)
    except ValueError as error:
        raise InvalidMessage(f"The headers {error}.") from None
    if headers.has(cleaned, "Authorization"):
        raise InvalidMessage("The headers must not include Authorization: credentials belong to the remote.")
    return cleaned or None


def clean_path(path: object) -> str:
    if not isinstance(path, str):
        raise InvalidMessage(f"The path must be text, not {type(path).__name__}.")
    try:
        return urls.clean_path(path)
    except ValueError as error:
        raise InvalidMessage(gettext_noop("The path {path}", path=repr(path[:80])) + f" {error}.") from None
