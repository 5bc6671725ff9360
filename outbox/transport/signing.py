"""Symmetric signatures, as the Standard Webhooks specification defines them."""

import base64
import functools
import hmac
import re
import secrets
import time
from collections.abc import Mapping, Sequence

from outbox.core.english import gettext_noop

PREFIX = "whsec_"
# Seconds by which a signed request may be older, or newer, than our clock.
TOLERANCE = 300


def new_secret() -> str:
    return PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()


@functools.lru_cache(maxsize=2048)
def key_of(secret: str) -> bytes:
    encoded = secret.removeprefix(PREFIX).rstrip("=")
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        key = b""
    # Without its prefix, a short word is more likely a password or a mistake than a key.
    if len(key) < (1 if secret.startswith(PREFIX) else 16):
        raise ValueError(gettext_noop("{subject} must each be {prefix} followed by base64.", prefix=PREFIX))
    return key


def webhook_headers(webhook_id: str, body: bytes, signing_secrets: Sequence[str]) -> dict[str, str]:
    """The headers that identify a request and sign it, once for each secret."""
    timestamp = str(int(time.time()))
    headers = {"Idempotency-Key": webhook_id, "webhook-id": webhook_id, "webhook-timestamp": timestamp}
    if signing_secrets:
        headers["webhook-signature"] = " ".join(signatures(webhook_id, timestamp, body, signing_secrets))
    return headers


def is_signed(headers: Mapping[str, str], body: bytes, signing_secrets: Sequence[str]) -> bool:
    """Whether one of the secrets has signed this id, timestamp and body. It may have done so long ago."""
    webhook_id, timestamp = headers.get("webhook-id", ""), headers.get("webhook-timestamp", "")
    # With a full stop in either, the same signed bytes could be split in another place.
    if not (re.fullmatch(r"[\w-]+", webhook_id, re.ASCII) and re.fullmatch(r"[0-9]{1,12}", timestamp)):
        return False
    given = [each for each in headers.get("webhook-signature", "").split() if each.isascii()]
    wanted = signatures(webhook_id, timestamp, body, signing_secrets)
    return any(hmac.compare_digest(one, other) for one in wanted for other in given)


def is_recent(timestamp: str) -> bool:
    """Whether a timestamp of digits is within the tolerance of this machine's clock, which also stamps our own."""
    return abs(time.time() - int(timestamp)) <= TOLERANCE


def signatures(webhook_id: str, timestamp: str, body: bytes, signing_secrets: Sequence[str]) -> list[str]:
    """The entries of a `webhook-signature` header, one for each secret."""
    content = f"{webhook_id}.{timestamp}.".encode(errors="replace") + body
    digests = (hmac.new(key_of(secret), content, "sha256").digest() for secret in signing_secrets)
    return [f"v1,{base64.b64encode(digest).decode()}" for digest in digests]
