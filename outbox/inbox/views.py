"""`POST in/<source>`: verify the request, store it as a message to the source's handler, and only then answer."""

import hashlib
import re
from contextlib import suppress
from uuid import UUID

from django.contrib.auth.decorators import login_not_required
from django.db import transaction
from django.http import HttpRequest, HttpResponse, UnreadablePostError
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.debug import sensitive_variables
from django.views.decorators.http import require_POST

from outbox.core import db, log
from outbox.core.text import is_storable, storable
from outbox.errors import InvalidMessage
from outbox.inbox.config import PREFIX, Source
from outbox.inbox.schemes import Refusal
from outbox.messages import emitting, payloads, storing
from outbox.models import Remote
from outbox.models.message import MAX_KEY_LENGTH
from outbox.options import options
from outbox.remotes.lookup import get_remote

# Headers with such names are credentials, so they are not stored.
_PRIVATE = re.compile(r"authorization|cookie|signature|hmac|token|secret|password|api-?key")


@transaction.non_atomic_requests
@login_not_required
@csrf_exempt
@require_POST
@sensitive_variables()
def receive(request: HttpRequest, source: str) -> HttpResponse:
    try:
        if (config := options().sources.get(source)) is None:
            raise Refusal(404, "There is no such source.")
        body = _read(request)
        key = _key(config.load_scheme()(request, body, config.secrets))
        status, text = 200, _store(PREFIX + source, key, body, request, config)
    except Refusal as refusal:
        status, text = refusal.status, str(refusal)
    except db.UNAVAILABLE as error:
        log.warning("database.unavailable", error=str(error))
        status, text = 503, "The database is unavailable. Send it again."
    return HttpResponse(f"{text}\n", status=status, content_type="text/plain; charset=utf-8")


def _read(request: HttpRequest) -> bytes:
    """Read from the stream, so that our limit holds whatever the host's DATA_UPLOAD_MAX_MEMORY_SIZE."""
    limit = options().max_payload_bytes
    try:
        length = int(request.META.get("CONTENT_LENGTH") or 0)
        body = b"" if length > limit else request.read(limit + 1)
    except (ValueError, UnreadablePostError):
        raise Refusal(400, "The body could not be read.") from None
    if max(length, len(body)) > limit:
        raise Refusal(413, f"A request may have up to {limit:,} bytes.")
    if len(body) < length:
        raise Refusal(400, "The body was cut short.")
    if not body and "Transfer-Encoding" in request.headers:
        # Under WSGI, Django reads a body that has no length as empty.
        raise Refusal(411, "Send the request with a Content-Length.")
    return body


def _key(event_id: object) -> str:
    if event_id is None or event_id is False:
        raise Refusal(401, "The signature is missing or wrong.")
    if isinstance(event_id, bool) or not isinstance(event_id, str | int | UUID):
        # With True as every event's id, all but the first would be dropped as repeats.
        raise TypeError(f"A scheme must return the event's id or None, not {type(event_id).__name__}.")
    if not (key := str(event_id)).strip():
        raise Refusal(400, "The request has no id.")
    fits = len(key) <= MAX_KEY_LENGTH and is_storable(key)
    return key if fits else hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


@sensitive_variables()
def _store(name: str, key: str, body: bytes, request: HttpRequest, source: Source) -> str:
    remote = get_remote(name)
    # Check for a repeat here, because `store` warns when a repeat's headers differ, and a webhook's always do.
    if remote.messages.filter(key=key, namespace="").exists():
        return "Already stored."
    if remote.mode == Remote.Mode.OFF:
        raise Refusal(503, "This source is switched off.")
    message = emitting.draft("", body, key=key, content_type="application/octet-stream")
    with suppress(InvalidMessage):
        message.content_type = payloads.clean_content_type(request.headers.get("Content-Type"))
    message.headers = {
        storable(header.lower()): storable(value)
        for header, value in request.headers.items()
        if not _PRIVATE.search(header.lower()) and not any(secret in value for secret in source.secrets)
    }
    with db.write_transaction():
        storing.store(remote, [message])
    return "Stored."
