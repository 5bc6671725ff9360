"""Messages, with streams and keys, from callers who race."""

import random
from collections import defaultdict
from itertools import pairwise

from standardwebhooks import Webhook, WebhookVerificationError

from outbox import api
from outbox.engine.judging import LOST
from outbox.models import Attempt, Message
from outbox.transport.signing import new_secret
from tests.soak.project import journal
from tests.soak.work.base import Violation, Work, digest

STREAMS = [f"stream {number}" for number in range(12)]


class Messages(Work):
    name = "messages"
    jobs = ("outbox.drain", "outbox.assist")
    callers, pace, fault_rate, backlog = 2, 0.4, 0.1, 150

    def __init__(self):
        self.keys, self.arrivals = [], []

    def ask(self, rng):
        drafts = [self.draft(rng) for _ in range(rng.choice([1, 1, 2, 8]))]
        if len(drafts) == 1:
            api.emit("crm", **drafts[0])
        else:
            api.emit_many("crm", drafts)
        # Only now, with the streams and keys locked, is the journal's order that of the commits.
        for draft in drafts:
            journal.note(self.name, name=draft["payload"]["name"], key=draft["key"], stream=draft["stream"])

    def draft(self, rng):
        name = f"{rng.getrandbits(64):016x}"
        key = rng.choice([None, None, name, name, rng.choice(self.keys[-20:] or [name])])
        self.keys += [name] if key == name else []
        stream = rng.choice(STREAMS) if rng.random() < 0.5 else None
        payload = {"name": name, "padding": "x" * 500}
        return {"path": "/hook", "payload": payload, "key": key, "stream": stream, "priority": rng.randrange(3)}

    def owed(self):
        return [Message.objects.owed()]

    def stored(self):
        states = {row.webhook_id: row.state for row in Message.objects.filter(remote__name="crm")}
        return {"states": states, "lost": Attempt.objects.filter(remote__name="crm", error=LOST).count()}

    def serve(self, soak):
        secret, self.soak = new_secret(), soak
        self.webhook, self.rng = Webhook(secret), random.Random(soak.seed)
        self.receive(soak, "crm", self.answer, SIGNING_SECRETS=[secret])

    def answer(self, request):
        if self.rng.random() < 0.02:
            return 500
        try:
            signed = bool(self.webhook.verify(request.body, dict(request.headers)))
        except WebhookVerificationError:
            signed = False
        facts = {"id": request.headers["webhook-id"], "body": digest(request.body), "signed": signed}
        sent_at = int(request.headers["webhook-timestamp"])
        self.arrivals.append({"name": request.json()["name"], **facts, "sent_at": sent_at})
        return 200

    def heard(self):
        thaws = self.soak.chaos.thaws
        return [each | {"at_thaw": any(-1 <= each["sent_at"] - at <= 2 for at in thaws)} for each in self.arrivals]

    def check(self, asked, stored, heard):
        wanted, first, last_sent = promised(asked), {}, {}
        for arrival in heard:
            original = first.setdefault(arrival["name"], arrival)
            if (original["id"], original["body"]) != (arrival["id"], arrival["body"]) or not arrival["signed"]:
                yield Violation("message changed", f"{arrival} first came as {original}")
            # No sender can help being frozen between its last look at its lease and its request.
            if not arrival["at_thaw"]:
                last_sent[arrival["name"]] = max(arrival["sent_at"], last_sent.get(arrival["name"], 0))
        yield from (Violation("message lost", str(wanted[name])) for name in wanted if name not in first)
        yield from (Violation("message unasked", str(first[name])) for name in first if name not in wanted)

        # The network may sit on a repeat, so that is judged by when it was signed.
        streams, places = defaultdict(list), {name: place for place, name in enumerate(wanted)}
        for name in first:
            if name in wanted and wanted[name]["stream"]:
                streams[wanted[name]["stream"]].append(name)
        for stream, names in streams.items():
            for one, other in pairwise(names):
                if places[one] > places[other]:
                    yield Violation("stream out of order", f"in {stream}, {one} overtook {other}")
                elif last_sent.get(one, 0) > first[other]["sent_at"]:
                    yield Violation("stream out of order", f"in {stream}, {one} was sent again after {other}")

        delivered = {each for each, state in stored["states"].items() if state == "delivered"}
        for each in sorted(delivered ^ {arrival["id"] for arrival in heard}):
            said = "never came" if each in delivered else "came"
            yield Violation("message misrecorded", f"{each} {said}, and is {stored['states'].get(each, 'not stored')}")

    def count(self, asked, stored, heard):
        wanted, arrived = promised(asked), len({arrival["name"] for arrival in heard})
        return {
            "committed": len(wanted),
            "in streams": sum(bool(each["stream"]) for each in wanted.values()),
            "repeated keys": len(asked) - len(wanted),
            "rollbacks": stored["undone"],
            "arrived": arrived,
            "repeats": len(heard) - arrived,
        } | ({"tries lost with their worker": stored["lost"]} if stored["lost"] else {})


def promised(asked):
    """By name and in order, what must arrive: of those that share a key, the first."""
    firsts = {}
    for each in asked:
        firsts.setdefault(each["key"] or each["name"], each)
    return {each["name"]: each for each in firsts.values()}
