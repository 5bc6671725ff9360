"""Freezing what a caller hands us into the path and the bytes that are sent."""

from decimal import Decimal
from typing import Any

from django.core.serializers.json import DjangoJSONEncoder

from outbox.core.schema import setting_name
from outbox.errors import InvalidMessage
from outbox.options import options
from outbox.transport import urls


class _Encoder(DjangoJSONEncoder):
    def default(self, o: Any) -> Any:
        if isinstance(o, Decimal) and not o.is_finite():
            raise ValueError("Out of range float values")
        return super().default(o)


_ENCODER = _Encoder(allow_nan=False, ensure_ascii=False, separators=(",", ":"))


def freeze(payload: object) -> bytes:
    body = bytes(payload) if isinstance(payload, bytes | bytearray | memoryview) else _encode(payload)
    limit = options().max_payload_bytes
    if len(body) > limit:
        raise InvalidMessage(
            f"The payload is {len(body):,} bytes, over {setting_name('OUTBOX', 'MAX_PAYLOAD_BYTES')} ({limit:,})."
        )
    return body


def _encode(payload: object) -> bytes:
    try:
        return _ENCODER.encode(payload).encode()
    except RecursionError:
        cause = "it is nested too deeply"
    except UnicodeError:
        cause = "it holds a lone surrogate, which is not valid Unicode"
    except (TypeError, ValueError) as error:
        cause = "it holds NaN or Infinity" if "Out of range float" in str(error) else str(error).rstrip(".")
    raise InvalidMessage(f"The payload cannot be sent as JSON: {cause}.")


def clean_path(path: object) -> str:
    if not isinstance(path, str):
        raise InvalidMessage(f"The path must be text, not {type(path).__name__}.")
    try:
        return urls.clean_path(path)
    except ValueError as error:
        raise InvalidMessage(f"The path {path[:80]!r} {error}.") from None
