"""The fake registry as a DIDComm agent, and a fake mediator. For tests and the demo."""

import json
import secrets
import threading
import time
import uuid
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from capabilities.didcomm import dids, envelopes
from capabilities.didcomm.envelopes import ENVELOPE, PICKUP, Message, Unusable
from capabilities.fakes import Document, Registry
from outbox.transport.fakes import Request, Response

Envelope = dict[str, Any]


class Agent:
    """Takes DIDComm messages for a Registry, whose DID becomes the party's. Pass it to a `Receiver`."""

    def __init__(self, registry: Registry, own: dids.Party, *, known: Iterable[dids.Party] = ()) -> None:
        """`known` are the senders whose DIDs are neither a did:key nor a did:peer:2."""
        self.registry, self.party, self._known = registry, own, {each.did: each for each in known}
        registry.did, registry.purpose = own.did, "authentication"

    def find(self, did: str) -> dids.Party:
        return self._known.get(did) or dids.party_of(dids.local_document(did) or {"id": did})

    def open(self, envelope: Envelope, recipient: dids.Party) -> Message:
        message = envelopes.unpack(envelope, recipient, self.find(dids.did_of(envelopes.sender_of(envelope))))
        if message.get("expires_time", float("inf")) <= time.time():
            raise Unusable("it has expired")
        return message

    def answer(self, message: Message) -> Document | None:
        """The reply's document, or None if the registry lags or loses it."""
        if message["type"] != ENVELOPE or message["body"].get("issuer") != message["from"]:
            raise Unusable("it is not a Trust Task of its sender's")
        body = self.registry.respond(message["body"]).body
        return body if isinstance(body, dict) else None

    def pack(self, reply: Document) -> Envelope:
        return envelopes.pack(ENVELOPE, reply, self.party, self.find(reply["recipient"]), thid=reply["threadId"])

    def __call__(self, request: Request) -> Response:
        try:
            message = self.open(request.json(), self.party)
            reply = self.answer(message)
        except (KeyError, Unusable, ValueError):
            return Response(400)
        if reply is None or message.get("return_route") != "all":
            return Response(202)
        return Response(body=self.pack(reply), headers={"Content-Type": envelopes.MEDIA_TYPE})


class _Problem(Exception):
    """Its arguments are an HTTP status, a descriptor and a comment."""


class Mediator:
    """Forwards to an Agent, and keeps its replies for pickup. Pass it to a `Receiver`.

    If its DID has an `#auth` service, it acts as Affinidi's does. Otherwise it answers at any path, with no login.
    """

    def __init__(self, agent: Agent, own: dids.Party) -> None:
        self.agent, self.party = agent, replace(agent.find(own.did), keys=own.keys)
        # The envelopes that wait for each DID, by their ids, oldest first.
        self.inboxes: dict[str, dict[str, Envelope]] = {}
        # The DID of each access token. Clear it to end every session.
        self.tokens: dict[str, str] = {}
        self._challenges: dict[str, tuple[str, str]] = {}
        self._lock = threading.Lock()
        agent.registry.mediator = self

    def forward(self, request: Message) -> None:
        if reply := self.agent.answer(request):
            self.deliver(reply)

    def deliver(self, reply: Document) -> None:
        self.store(reply["recipient"], self.agent.pack(reply))

    def store(self, did: str, envelope: Envelope) -> None:
        with self._lock:
            self.inboxes.setdefault(did, {})[uuid.uuid4().hex] = envelope

    def __call__(self, request: Request) -> Response:
        try:
            if self.party.login:
                return self._as_affinidi(request)
            answer = self._handle(self.agent.open(request.json(), self.party))
            return Response(body=answer, headers={"Content-Type": envelopes.MEDIA_TYPE}) if answer else Response(202)
        except (KeyError, Unusable, ValueError) as error:
            status, descriptor, comment = 403, "message.unpack", f"The message cannot be read: {error}"
        except _Problem as problem:
            status, descriptor, comment = problem.args
        report = json.dumps({"code": f"e.p.{descriptor}", "comment": comment})
        return Response(status, body={"httpCode": status, "errorCodeStr": "DIDCommProblemReport", "message": report})

    def _as_affinidi(self, request: Request) -> Response:
        session = secrets.token_hex(6)
        data: object
        if request.path.endswith("/authenticate/challenge"):
            self._challenges[session] = (request.json()["did"], challenge := secrets.token_hex(16))
            data = {"challenge": challenge, "session_id": session}
        elif request.path.endswith("/authenticate"):
            message = self.agent.open(request.json(), self.party)
            asked, answer = self._challenges.pop(message["body"]["session_id"]), message["body"]["challenge"]
            if (message["type"], asked) != (envelopes.LOGIN, (message["from"], answer)):
                raise _Problem(400, "authentication.session.mismatch", "That is not the answer to the challenge")
            self.tokens[token := secrets.token_urlsafe()] = message["from"]
            data = {"access_token": token}
        elif request.path.endswith("/inbound"):
            if not (did := self.tokens.get(request.headers.get("Authorization", "").removeprefix("Bearer "))):
                return Response(401)
            if (message := self.agent.open(request.json(), self.party))["from"] != did:
                raise _Problem(400, "authorization.did.session_mismatch", "The sender is not the DID that logged in")
            data = {"Ephemeral": json.dumps(answer)} if (answer := self._handle(message)) else "Forwarded"
        else:
            return Response(404)
        return Response(body={"sessionId": session, "httpCode": 200, "data": data})

    def _handle(self, message: Message) -> Envelope | None:
        if message["type"] != envelopes.FORWARD:
            return self._pickup(message)
        if message["body"]["next"] != self.agent.party.did:
            raise _Problem(403, "authorization.receive_forwarded", "The recipient does not take forwarded messages")
        self.forward(self.agent.open(envelopes.attached(message["attachments"][0]), self.agent.party))
        return None

    def _pickup(self, message: Message) -> Envelope:
        body, sender = message["body"], self.agent.find(message["from"])
        if message.get("return_route") != "all":
            raise _Problem(400, "protocol.pickup.return_route", "The header return_route is missing")
        with self._lock:
            inbox, waiting = self.inboxes.setdefault(sender.did, {}), []
            if message["type"] == f"{PICKUP}messages-received":
                for name in body["message_id_list"]:
                    inbox.pop(name, None)
            elif message["type"] == f"{PICKUP}delivery-request" and body["recipient_did"] == sender.did:
                waiting = list(inbox.items())[: body["limit"]]
            else:
                raise _Problem(501, "me.not_implemented", "The message is not supported")
            status = {"message_count": len(inbox)}
        if not waiting:
            return envelopes.pack(f"{PICKUP}status", status, self.party, sender, thid=message["id"])
        found = [{"id": name, "data": {"base64": envelopes.b64(json.dumps(each).encode())}} for name, each in waiting]
        return envelopes.pack(f"{PICKUP}delivery", {}, self.party, sender, thid=message["id"], attachments=found)
