"""The HTTP endpoints: authenticate the sender, call `receive`, and sign the reply."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from django.contrib.auth.decorators import login_not_required
from django.db import transaction
from django.http import HttpRequest, HttpResponse, UnreadablePostError
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.debug import sensitive_variables

from outbox.core import db, log
from outbox.core.english import gettext_noop
from outbox.documents import identity, receiving, wire
from outbox.documents.models import Document
from outbox.documents.options import options
from outbox.documents.protocol import Query, Refusal
from outbox.errors import InvalidRemote, UnusableRemote
from outbox.models import Remote
from outbox.remotes import config
from outbox.transport import signing

# Any other refusal is a 409: the request is valid, but conflicts with what is stored.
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
    peer_node: str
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
        if isinstance(asked, Query):
            content = wire.plain(receiving.query(caller.peer, caller.node, asked))
        else:
            answers = receiving.receive(caller.peer, caller.node, asked, peer_node=caller.peer_node)
            content = wire.dump_reply(asked, answers)
    except Refusal as refused:
        refusal = refused
        if caller:
            log.warning("documents.refused", peer=caller.peer.name, code=refusal.code, message=refusal.message)
    except db.UNAVAILABLE as error:
        log.warning("database.unavailable", error=str(error))
        refusal = Refusal("failed", gettext_noop("The database is busy or unavailable, and nothing was stored."))
    except Exception:
        # A hook has most likely raised. The exception's text is logged, and is not sent to the peer.
        log.exception("documents.receive_failed", peer=caller and caller.peer.name)
        refusal = Refusal("failed", gettext_noop("The receiver failed, and nothing was stored. Its log says why."))

    body = json.dumps({"error": refusal.code, "message": refusal.message} if refusal else content).encode()
    headers = {"Allow": "POST", "Cache-Control": "no-store, no-transform"}
    if caller:
        headers |= signing.webhook_headers(wire.REPLY_ID + request.headers["webhook-id"], body, caller.keys)
    status = STATUSES.get(refusal.code, 409) if refusal else 200
    return HttpResponse(body, status=status, content_type="application/json", headers=headers)


def _verify(request: HttpRequest) -> _Caller:
    """A refusal from here is not signed, because an unknown sender could forward it to the peer as our reply."""
    if request.method != "POST":
        raise Refusal("method", "Only POST is allowed.")
    body = _read(request)
    sender, node = _name(request, wire.FROM), _name(request, wire.TO)
    candidates = identity.remotes_known_as(sender)
    if node != options().node and not Document.objects.filter(peer__in=candidates, node=node).exists():
        raise Refusal("wrong_node", gettext_noop("This is not the node {node}.", node=repr(node)))
    keys = {each: _keys_of(each) for each in candidates if sender != node}
    signers = [each for each in keys if signing.is_signed(request.headers, body, keys[each])]
    request_id = request.headers.get("webhook-id", "")
    is_request = request_id.startswith(wire.REQUEST_ID) and len(request_id) <= 100
    if not (signers and is_request):
        raise Refusal(
            "unauthorized",
            gettext_noop("There is no peer named {sender} whose secret signed this request.", sender=repr(sender)),
        )
    if not signing.is_recent(request.headers["webhook-timestamp"]):
        raise Refusal(
            "stale", gettext_noop("The timestamp is over {seconds} s from our clock.", seconds=signing.TOLERANCE)
        )
    fields = wire.load_object(body)
    # The headers are not signed. Both sides have the secret, so only this stops a reflection of our own request.
    if (fields.get("from"), fields.get("to")) != (sender, node):
        raise Refusal("unauthorized", "'from' and 'to' must be the same in the body as in the headers.")
    peer = _choose(signers, fields.get("document"))
    return _Caller(peer=peer, node=node, peer_node=sender, keys=keys[peer], fields=fields)


@sensitive_variables()
def _keys_of(remote: Remote) -> Sequence[str]:
    try:
        return remote.get_endpoint().signing_secrets
    except UnusableRemote:
        return ()


def _choose(signers: list[Remote], uid: object) -> Remote:
    """A renamed remote and a new one with its old name may share a secret. The document tells them apart."""
    if len(signers) == 1:
        return signers[0]
    with suppress(ValueError, Document.DoesNotExist):
        return Document.objects.get(uid=UUID(str(uid)), peer__in=signers).peer
    return next(filter(identity.is_peer, signers), signers[0])


def _read(request: HttpRequest) -> bytes:
    """Read from the stream, so that our limit holds whatever the host's DATA_UPLOAD_MAX_MEMORY_SIZE."""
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
        config.check_name(name)
    except InvalidRemote:
        raise Refusal("malformed", f"The header {header} must name a node.") from None
    return name
