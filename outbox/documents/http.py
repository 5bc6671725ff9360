"""The default transport: signed POSTs to where the peer mounts outbox.documents.urls."""

import secrets
from collections.abc import Sequence
from typing import Any

from outbox.core.english import gettext_noop
from outbox.documents import wire
from outbox.documents.models.peers import Setback
from outbox.documents.protocol import Frame, Hello, Parcel, Query, Refusal, Request, one_line
from outbox.documents.transport import Receipt
from outbox.errors import UnusableRemote
from outbox.models import Remote
from outbox.transport import signing, urls
from outbox.transport.client import client_for
from outbox.transport.reply import Cause, Reply


def signed(
    request: Request | Query, *, sender: str, recipient: str, keys: Sequence[str]
) -> tuple[bytes, dict[str, str]]:
    """A request's body and headers."""
    body = wire.dump(request, sender=sender, recipient=recipient)
    headers = signing.webhook_headers(wire.REQUEST_ID + secrets.token_hex(16), body, keys)
    return body, headers | {"Content-Type": "application/json", wire.FROM: sender, wire.TO: recipient}


class HttpTransport:
    def __init__(self, peer: Remote, node: str) -> None:
        self.peer_node, self.node, self.endpoint = peer.name, node, peer.get_endpoint()
        if not urls.is_http(self.endpoint.url):
            raise UnusableRemote(gettext_noop("{peer} cannot be a peer: its URL is not http(s).", peer=peer))
        if not self.endpoint.signing_secrets:
            raise UnusableRemote(gettext_noop("{peer} cannot be a peer: it has no signing secret.", peer=peer))

    def look_up(self) -> Receipt:
        return self._post(Hello())

    def deliver(self, parcel: Parcel) -> Receipt:
        return self._post(parcel)

    def send_frame(self, frame: Frame) -> Receipt:
        return self._post(frame)

    def query(self, request: Query) -> Receipt:
        return self._post(request)

    def _post(self, request: Request | Query) -> Receipt:
        keys = self.endpoint.signing_secrets
        body, headers = signed(request, sender=self.node, recipient=self.peer_node, keys=keys)
        client = client_for(self.endpoint)
        reply = client.request("POST", wire.path_of(request), body=body, headers=headers, limit=wire.MAX_BODY_BYTES)
        # The id is new each time, so no earlier reply, and no request, can be mistaken for the reply to this one.
        is_ours = reply.headers.get("webhook-id") == wire.REPLY_ID + headers["webhook-id"]
        if not (is_ours and signing.is_signed(reply.headers, reply.body, keys)):
            return self._unverified(reply)
        try:
            # The status is not signed, so the body alone decides.
            fields = wire.load_object(reply.body)
            if "error" in fields:
                return Receipt(error=self._quote(fields), refusal=str(fields["error"]), reply=reply)
            if isinstance(request, Query):
                return Receipt(found=wire.load_found(request, fields), reply=reply)
            return Receipt(answers=wire.load_reply(request, fields), reply=reply)
        except Refusal as fault:
            return Receipt(error=gettext_noop("The reply is malformed. {error}", error=fault.message), reply=reply)

    def _unverified(self, reply: Reply) -> Receipt:
        """Anyone could have sent a reply that is not signed, so it is always a failure, and only explains the wait."""
        # A 401 is an outage too, but it is the peer's own refusal of our signature, and needs a person.
        if reply.cause is Cause.UNREACHABLE or (reply.is_outage and reply.status not in {None, 401}):
            return Receipt(error=reply.error or reply.problem, setback=Setback.AWAY, reply=reply)
        if reply.status is None:
            setback = Setback.UNKNOWN if reply.cause is Cause.UNRESOLVED else ""
            return Receipt(error=reply.problem, setback=setback, reply=reply)
        try:
            said = self._quote(wire.load_object(reply.body))
        except Refusal:
            said = ""
        error = (
            f"HTTP {reply.status}, {said}"
            if said
            else reply.error or gettext_noop("The reply is not signed with its secret")
        )
        if reply.ok or reply.status in {404, 410}:
            return Receipt(
                error=gettext_noop("That is not {peer_node}. {error}", peer_node=self.peer_node, error=error),
                setback=Setback.UNKNOWN,
                reply=reply,
            )
        return Receipt(error=error, reply=reply)

    def _quote(self, fields: dict[str, Any]) -> str:
        said = ": ".join(str(fields[name]) for name in ("error", "message") if name in fields)
        return one_line(self.endpoint.redact(said)) or ("refused" if "error" in fields else "")
