"""How each sender signs. A scheme returns the sender's id for the event, or None if the request is not genuine."""

import base64
import hmac
import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from django.http import HttpRequest
from django.views.decorators.debug import sensitive_variables

from outbox.transport import signing

Scheme = Callable[[HttpRequest, bytes, Sequence[str]], object]


class Refusal(Exception):
    """An answer other than 200. Nothing has been stored."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


@sensitive_variables()
def standard(request: HttpRequest, body: bytes, secrets: Sequence[str]) -> str | None:
    prefix = "webhook" if "webhook-signature" in request.headers else "svix"
    event_id, timestamp, given = (
        request.headers.get(f"{prefix}-{name}", "") for name in ("id", "timestamp", "signature")
    )
    wanted = [each.encode() for each in signing.signatures(event_id, timestamp, body, secrets)]
    if not _matches(given.split(), wanted):
        return None
    _check_time(timestamp)
    return _required(event_id, f"{prefix}-id header")


@sensitive_variables()
def stripe(request: HttpRequest, body: bytes, secrets: Sequence[str]) -> str | None:
    parts = [part.strip().partition("=") for part in request.headers.get("Stripe-Signature", "").split(",")]
    timestamp = next((value for name, _, value in parts if name == "t"), "")
    wanted = [digest.hex().encode() for digest in _digests(f"{timestamp}.".encode(errors="replace") + body, secrets)]
    if not _matches((value for name, _, value in parts if name == "v1"), wanted):
        return None
    _check_time(timestamp)
    event_id = None
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        event_id = json.loads(body)["id"]
    return _required(event_id, "id in its body")


@sensitive_variables()
def github(request: HttpRequest, body: bytes, secrets: Sequence[str]) -> str | None:
    wanted = [f"sha256={digest.hex()}".encode() for digest in _digests(body, secrets)]
    if not _matches([request.headers.get("X-Hub-Signature-256", "")], wanted):
        return None
    return _required(request.headers.get("X-GitHub-Delivery"), "X-GitHub-Delivery header")


@sensitive_variables()
def shopify(request: HttpRequest, body: bytes, secrets: Sequence[str]) -> str | None:
    # Shopify's newer Events API sends the same headers without the prefix.
    prefix = "X-Shopify" if "X-Shopify-Hmac-Sha256" in request.headers else "Shopify"
    wanted = [base64.b64encode(digest) for digest in _digests(body, secrets)]
    if not _matches([request.headers.get(f"{prefix}-Hmac-Sha256", "")], wanted):
        return None
    # The Event-Id header is not unique: one action can cause webhooks of several topics, which share it.
    return _required(request.headers.get(f"{prefix}-Webhook-Id"), f"{prefix}-Webhook-Id header")


BUILT_IN: dict[str, Scheme] = {scheme.__name__: scheme for scheme in (standard, stripe, github, shopify)}


@sensitive_variables()
def _digests(content: bytes, secrets: Sequence[str]) -> list[bytes]:
    return [hmac.digest(secret.encode(), content, "sha256") for secret in secrets]


def _matches(given: Iterable[str], wanted: Sequence[bytes]) -> bool:
    return any(hmac.compare_digest(one.encode(errors="replace"), other) for one in given for other in wanted)


def _check_time(timestamp: str) -> None:
    is_number = re.fullmatch(r"[0-9]{1,12}", timestamp)
    if not (is_number and signing.is_recent(timestamp)):
        raise Refusal(401, f"The timestamp is over {signing.TOLERANCE} s from our clock.")


def _required(event_id: object, where: str) -> str:
    if not (isinstance(event_id, str) and event_id.strip()):
        raise Refusal(400, f"The request has no {where}.")
    return event_id
