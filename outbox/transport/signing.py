"""Symmetric signatures, as the Standard Webhooks specification defines them."""

import base64
import hmac
import secrets
import time
from collections.abc import Sequence

PREFIX = "whsec_"


def new_secret() -> str:
    return PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()


def key_of(secret: str) -> bytes:
    encoded = secret.removeprefix(PREFIX).rstrip("=")
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        key = b""
    # Without its prefix, a short word is more likely a password or a slip than a key.
    if len(key) < (1 if secret.startswith(PREFIX) else 16):
        raise ValueError(f"must each be {PREFIX} followed by base64")
    return key


def webhook_headers(webhook_id: str, body: bytes, signing_secrets: Sequence[str]) -> dict[str, str]:
    """The headers that identify a request and sign it, once for each secret."""
    timestamp = str(int(time.time()))
    headers = {"Idempotency-Key": webhook_id, "webhook-id": webhook_id, "webhook-timestamp": timestamp}
    if signing_secrets:
        content = f"{webhook_id}.{timestamp}.".encode() + body
        digests = (hmac.new(key_of(secret), content, "sha256").digest() for secret in signing_secrets)
        headers["webhook-signature"] = " ".join(f"v1,{base64.b64encode(digest).decode()}" for digest in digests)
    return headers
