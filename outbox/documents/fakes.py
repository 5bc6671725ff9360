"""A fake peer, for tests."""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from uuid import UUID, uuid4

from django.test import RequestFactory, TestCase

from outbox.documents import http, protocol, views, wire
from outbox.documents.models import Document, Envelope
from outbox.documents.protocol import Admit, Answer, Final, Refusal
from outbox.transport import signing
from outbox.transport.fakes import Receiver, Request, Response


class Peer:
    """The other side, in memory. It is reached over HTTP on loopback, and calls our endpoints directly."""

    receiver: Receiver

    def __init__(self, name: str, node: str) -> None:
        self.name, self.node, self.secret = name, node, signing.new_secret()
        # Its answers. Each is a value, or a function of the title or the update.
        self.proposals: Final | Callable[[str], Final] = Admit()
        self.gate: Answer | Callable[[bytes], Answer] = Admit()
        # Every request that it has verified, in order.
        self.requests: list[protocol.Request | protocol.Query] = []
        self._received: defaultdict[UUID, list[protocol.Update]] = defaultdict(list)
        self._answers: dict[str, Answer] = {}
        self._sent: defaultdict[UUID, list[protocol.Update]] = defaultdict(list)
        self._session = uuid4()

    def updates(self, document: Document) -> list[bytes]:
        """Those of ours that it has admitted."""
        return [each.update for each in self._received[document.uid] if self._answers[each.hash] == Admit()]

    def answer_to(self, envelope: Envelope) -> Answer | None:
        """What it has heard of one of its own envelopes."""
        return self._answers.get(envelope.hash)

    def propose(self, title: str) -> Document:
        self.send(protocol.Proposal(session=self._session, document=(uid := uuid4()), title=title))
        return Document.objects.get(uid=uid)

    def publish(self, document: Document, update: bytes) -> Envelope:
        """Send us its next envelope, and return our row of it."""
        chain = self._sent[document.uid]
        position, previous = len(chain) + 1, chain[-1].hash if chain else ""
        digest = protocol.digest(document.uid, self.name, position, previous, update)
        envelope = protocol.Update(position=position, previous=previous, hash=digest, update=update)
        parcel = protocol.Parcel(session=self._session, document=document.uid, envelopes=(envelope,))
        (self._answers[digest],) = self.send(parcel)
        chain.append(envelope)
        return document.envelopes.get(direction=Envelope.Direction.IN, position=position)

    def decide(self, envelope: Envelope, answer: Final) -> None:
        """Answer one of ours late."""
        which: dict[str, Any] = {"document": envelope.document.uid, "position": envelope.position}
        self.send(protocol.LateAnswer(session=self._session, hash=envelope.hash, answer=answer, **which))
        self._answers[envelope.hash] = answer

    def send(self, request: protocol.Request) -> list[Answer]:
        """Make a signed request of us. Raises Refusal if we refuse it."""
        body, headers = http.signed(request, sender=self.name, recipient=self.node, keys=[self.secret])
        posted = RequestFactory().post("/", body, content_type=headers.pop("Content-Type"), headers=headers)
        with TestCase.captureOnCommitCallbacks(execute=True):
            fields = json.loads(views.endpoint(posted, wire.TYPES[type(request)]).content)
        if "error" in fields:
            raise Refusal(fields["error"], fields["message"])
        return wire.load_reply(request, fields)

    def __call__(self, request: Request) -> Response:
        headers: Any = request.headers
        if headers.get(wire.TO, self.name) != self.name:
            return Response(404, body={"error": "wrong_node"})
        if not signing.is_signed(headers, request.body, [self.secret]):
            return Response(401, body={"error": "unauthorized"})
        try:
            self.requests.append(asked := wire.load(request.path.rpartition("/")[2], request.json()))
            if isinstance(asked, protocol.Query):
                status, fields = 200, wire.plain(self._find(asked))
            else:
                status, fields = 200, wire.dump_reply(asked, self._take(asked))
        except Refusal as refusal:
            status, fields = views.STATUSES.get(refusal.code, 409), {"error": refusal.code, "message": refusal.message}
        body = json.dumps(fields).encode()
        signature = signing.webhook_headers(wire.REPLY_ID + headers["webhook-id"], body, [self.secret])
        return Response(status, body=body, headers=signature)

    def _find(self, query: protocol.Query) -> protocol.Found:
        """It lists no documents, and returns envelopes one at a time."""
        if isinstance(query, protocol.Compare):
            return protocol.Listing(documents=(), next=0)
        chain = (self._sent if query.sender == self.name else self._received)[query.document]
        rest = chain[query.after :] or chain[-1:]
        copies = tuple(protocol.Copy(envelope=each, answer=self._answers[each.hash]) for each in rest[:1])
        return protocol.Page(copies=copies, more=len(rest) > 1, closed=False)

    def _take(self, request: protocol.Request) -> list[Answer]:
        if isinstance(request, protocol.Proposal):
            return [self.proposals(request.title) if callable(self.proposals) else self.proposals]
        if isinstance(request, protocol.Parcel):
            return [self._judge(self._received[request.document], each) for each in request.envelopes]
        if isinstance(request, protocol.LateAnswer):
            self._answers[request.hash] = request.answer
        return []

    def _judge(self, received: list[protocol.Update], envelope: protocol.Update) -> Answer:
        if envelope.position > len(received) + 1:
            raise Refusal("gap", f"The next position is {len(received) + 1}.")
        if envelope.position > len(received) and envelope.previous == (received[-1].hash if received else ""):
            self._answers[envelope.hash] = self.gate(envelope.update) if callable(self.gate) else self.gate
            received.append(envelope)
        if envelope.position > len(received) or received[envelope.position - 1].hash != envelope.hash:
            raise Refusal("fork", f"We have another envelope at position {envelope.position}.")
        return self._answers[envelope.hash]
