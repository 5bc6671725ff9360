"""A mediator that does all that one can without the registry's key."""

import json
import random
from collections import Counter

from joserfc import jwe

from capabilities import wire
from capabilities.didcomm import envelopes, fake_dids
from capabilities.didcomm.envelopes import ENVELOPE
from capabilities.didcomm.fakes import Mediator

STRANGER = fake_dids.party("stranger")


def anonymously(message, recipient):
    [(name, key)] = recipient.keys.items()
    protected = {"alg": envelopes.ANONCRYPT, "enc": "A256CBC-HS512"}
    header, key, *rest = jwe.encrypt_compact(protected, json.dumps(message), key, protected.values()).split(".")
    recipients = [{"header": {"kid": name}, "encrypted_key": key}]
    return {"protected": header, "recipients": recipients, **dict(zip(("iv", "ciphertext", "tag"), rest, strict=True))}


def forgeries(request, agent):
    """By name, replies which say that a request has succeeded, and which must not be believed."""
    ours, registry, thread = agent.find(request["issuer"]), agent.party, request["id"]
    payload = request["payload"] | {"enabled": "/enable/" in request["type"], "capabilities": []}
    body = {"type": f"{request['type']}#response", "threadId": thread, "issuer": registry.did, "payload": payload}
    plain = {"id": "1", "type": ENVELOPE, "from": registry.did, "to": [ours.did], "thid": thread, "body": body}
    impostor = type(registry)(did=registry.did, keys=dict(zip(registry.keys, STRANGER.keys.values(), strict=True)))
    other = wire.new_id()

    def by_registry(changes=None, kind=ENVELOPE, **headers):
        return envelopes.pack(kind, body | (changes or {}), registry, ours, **{"thid": thread} | headers)

    return {
        "plain": lambda: plain,
        "anonymous": lambda: anonymously(plain, ours),
        "another DID": lambda: envelopes.pack(ENVELOPE, body, STRANGER, ours, thid=thread, **{"from": registry.did}),
        "another key": lambda: envelopes.pack(ENVELOPE, body, impostor, ours, thid=thread),
        "another sender": lambda: by_registry(**{"from": STRANGER.did}),
        "another issuer": lambda: by_registry({"issuer": STRANGER.did}),
        "another addressee": lambda: by_registry(to=[STRANGER.did]),
        "another thread": lambda: by_registry({"threadId": other}, thid=other),
        "two threads": lambda: by_registry(thid=other),
        "another type": lambda: by_registry(kind="https://didcomm.org/basicmessage/2.0/message"),
        "altered": lambda: by_registry() | {"iv": "A" * 22},
    }


class UnreliableMediator(Mediator):
    """It puts a forged reply ahead of each real one, repeats some requests, and holds back a share of the replies."""

    def __init__(self, agent, own, chance=None, holds=0):
        super().__init__(agent, own)
        self.chance, self.holds, self.held, self.counts = chance or random.Random(0), holds, [], Counter()
        # Called when a request has been left without a reply.
        self.on_silence = lambda: None

    def forward(self, request):
        document = request["body"]
        self.store(document["issuer"], self.chance.choice(list(forgeries(document, self.agent).values()))())
        self.counts["forged replies"] += 1
        if not (reply := self.agent.answer(request)):
            self.on_silence()
        elif self.chance.random() < self.holds:
            self.held.append(reply)
            self.on_silence()
        else:
            self.deliver(reply)
            if self.chance.random() < 0.3:
                self.deliver(self.agent.answer(request))
                self.counts["repeated replies"] += 1

    def release(self):
        """Deliver the held replies, newest first."""
        while self.held:
            self.deliver(self.held.pop())
            self.counts["late replies"] += 1
