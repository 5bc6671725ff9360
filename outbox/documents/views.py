"""The HTTP endpoints: prove who is asking, hand the request on, and sign the reply."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from django.contrib.auth.decorators import login_not_required
from django.db import transaction
from django.http import HttpRequest, HttpResponse, UnreadablePostError
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.debug import sensitive_variables

from outbox import remote_config, remotes
from outbox.documents import receiving, wire
from outbox.documents.models import Document
from outbox.documents.options import options
from outbox.documents.protocol import Refusal
from outbox.engine import db, log
from outbox.errors import InvalidRemote, UnusableRemote
from outbox.models import Remote
from outbox.transport import signing

# Any other refusal is a 409: the request is sound, and does not fit what we hold.
STATUSES = {
    "malformed": 400,
    "bad_hash": 400,
    "unauthorized": 401,
    "stale": 401,
    "wrong_node": 404,
    "unknown_document": 404,
    "unknown_envelope": 404,
    "method": 405,
    "too_large": 413,
    "failed": 503,
}


@dataclass(frozen=True, kw_only=True)
class _Caller:
    peer: Remote
    node: str
    keys: Sequence[str] = field(repr=False)
    fields: dict[str, Any] = field(repr=False)


@transaction.non_atomic_requests
@login_not_required
@csrf_exempt
@sensitive_variables()
def endpoint(request: HttpRequest, kind: str) -> HttpResponse:
    caller, refusal, content = None, None, {}
    try:
        caller = _verify(request)
        asked = wire.load(kind, caller.fields)
        content = wire.dump_reply(asked, receiving.receive(caller.peer, caller.node, asked))
    except Refusal as refused:
        refusal = refused
        if caller:
            log.warning("documents.refused", peer=caller.peer.name, code=refusal.code, message=refusal.message)
    except db.UNAVAILABLE as error:
        log.warning("database.unavailable", error=str(error))
        refusal = Refusal("failed", "The database is busy or unavailable, and nothing was stored.")
    except Exception:
        # Most likely a hook. Its text is for our log, and not for the peer.
        log.exception("documents.receive_failed", peer=caller and caller.peer.name)
        refusal = Refusal("failed", "The receiver failed, and nothing was stored. Its log says why.")

    body = json.dumps({"error": refusal.code, "message": refusal.message} if refusal else content).encode()
    headers = {"Allow": "POST", "Cache-Control": "no-store, no-transform"}
    if caller:
        headers |= signing.webhook_headers(wire.REPLY_ID + request.headers["webhook-id"], body, caller.keys)
    status = STATUSES.get(refusal.code, 409) if refusal else 200
    return HttpResponse(body, status=status, content_type="application/json", headers=headers)


def _verify(request: HttpRequest) -> _Caller:
    """Nothing that is refused here gets a signed reply, which could be passed off as the peer's."""
    if request.method != "POST":
        raise Refusal("method", "Only POST is allowed.")
    body = _read(request)
    sender, node = _name(request, wire.FROM), _name(request, wire.TO)
    if node != options().node and not Document.objects.filter(peer__name=sender, node=node).exists():
        raise Refusal("wrong_node", f"This is not the node {node!r}.")
    allowed = options().peers
    peer = remotes.find_remote(sender) if sender != node and (allowed is None or sender in allowed) else None
    try:
        keys = peer.endpoint().signing_secrets if peer else ()
    except UnusableRemote:
        keys = ()
    request_id = request.headers.get("webhook-id", "")
    is_request = request_id.startswith(wire.REQUEST_ID) and len(request_id) <= 100
    if not (peer and is_request and signing.is_signed(request.headers, body, keys)):
        raise Refusal("unauthorized", f"There is no peer named {sender!r} whose secret signed this request.")
    if not signing.is_recent(request.headers):
        raise Refusal("stale", f"The timestamp is over {signing.TOLERANCE} s from our clock.")
    fields = wire.load_object(body)
    # The headers are not signed. Both sides hold the secret, so this is what stops our own request, sent back.
    if (fields.get("from"), fields.get("to")) != (sender, node):
        raise Refusal("unauthorized", "'from' and 'to' must be the same in the body as in the headers.")
    return _Caller(peer=peer, node=node, keys=keys, fields=fields)


def _read(request: HttpRequest) -> bytes:
    """From the stream, so that our limit holds whatever the host's DATA_UPLOAD_MAX_MEMORY_SIZE."""
    too_large = Refusal("too_large", f"A request may have up to {wire.MAX_BODY_BYTES:,} bytes.")
    try:
        if int(request.META.get("CONTENT_LENGTH") or 0) > wire.MAX_BODY_BYTES:
            raise too_large
        body = request.read(wire.MAX_BODY_BYTES + 1)
    except (ValueError, UnreadablePostError):
        raise Refusal("malformed", "The body could not be read.") from None
    if len(body) > wire.MAX_BODY_BYTES:
        raise too_large
    return body


def _name(request: HttpRequest, header: str) -> str:
    name = request.headers.get(header, "")
    try:
        remote_config.check_name(name)
    except InvalidRemote:
        raise Refusal("malformed", f"The header {header} must name a node.") from None
    return name
