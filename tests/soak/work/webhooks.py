"""Events that fan out to a tenant's endpoints, which now and then answer 410 and are recovered."""

import itertools
import threading
from collections import defaultdict
from contextlib import suppress
from datetime import timedelta

from django.conf import settings
from standardwebhooks import Webhook, WebhookVerificationError

from outbox import api as outbox
from outbox.models import AuditEntry, Message
from outbox.transport.signing import new_secret
from outbox.webhooks import api
from outbox.webhooks.models import Tenant
from tests.soak.project import TIMEOUT, journal
from tests.soak.work.base import Violation, Work

TENANT = "acme"
TYPES = ("invoice.paid", "user.created")
# Each endpoint's path, its pattern, and the types that it must get.
ENDPOINTS = {"/all": ("*", TYPES), "/invoices": ("invoice.*", TYPES[:1]), "/users": ("user.created", TYPES[1:])}
GONE_EVERY = 25


class Webhooks(Work):
    name = "webhooks"
    jobs = ("outbox.drain", "outbox.assist")
    callers, pace, fault_rate = 2, 0.8, 0.1

    def __init__(self):
        self.keys, self.arrivals, self.requests, self.enabling = [], [], itertools.count(1), threading.Lock()

    def install(self):
        for name in TYPES:
            api.register_event(name)

    def ask(self, rng):
        if not api.endpoints_of(TENANT).exists():
            self.subscribe()
        name, kind = f"{rng.getrandbits(64):016x}", rng.choice(TYPES)
        key, stream = rng.choice([name, name, rng.choice(self.keys[-10:] or [name])]), rng.choice([None, "a", "b"])
        self.keys.append(key)
        api.publish(TENANT, kind, {"name": name}, key=key, stream=stream)
        # Only now, with the stream and the key locked, is the journal's order that of the commits.
        journal.note(self.name, name=name, type=kind, key=key, stream=stream)

    def subscribe(self):
        Tenant.lock(TENANT)
        server = settings.SOAK["remotes"]["customers"]
        for path, (pattern, _types) in () if api.endpoints_of(TENANT).exists() else ENDPOINTS.items():
            [secret] = server["SIGNING_SECRETS"]
            endpoint = api.add_endpoint(TENANT, server["URL"] + path, events=[pattern], secret=secret, actor="soak")
            haste = {"timeout": TIMEOUT, "retry_base": 0.2, "retry_cap": 2, "retry_attempts": 100}
            outbox.save_remote(endpoint.public_id, actor="soak", **haste)

    def between(self, rng, *, quiet):
        with self.enabling:
            for endpoint in api.endpoints_of(TENANT).exclude(remote__mode="active"):
                # The clock may have been set back since the endpoint was made.
                with suppress(api.InvalidEndpoint):
                    api.enable_endpoint(endpoint, actor="soak", recover_since=endpoint.created_at - timedelta(days=30))

    def owed(self):
        return [Message.objects.filter(remote__source="customer").exclude(state="delivered")]

    def stored(self):
        return {"disabled": AuditEntry.objects.filter(action="switched off", actor="webhooks.upkeep").count()}

    def serve(self, soak):
        secret = new_secret()
        self.webhook = Webhook(secret)
        self.receive(soak, "customers", self.answer, SIGNING_SECRETS=[secret])

    def answer(self, request):
        if next(self.requests) % GONE_EVERY == 0:
            return 410
        try:
            signed = bool(self.webhook.verify(request.body, dict(request.headers)))
        except WebhookVerificationError:
            signed = False
        facts = {"path": request.path, "id": request.headers["webhook-id"], "signed": signed}
        self.arrivals.append({"name": request.json()["data"]["name"], **facts})
        return 200

    def heard(self):
        return list(self.arrivals)

    def check(self, asked, stored, heard):
        events, firsts = promised(asked), {}
        for arrival in heard:
            first = firsts.setdefault((arrival["path"], arrival["name"]), arrival)
            if first["id"] != arrival["id"] or not arrival["signed"]:
                yield Violation("event changed", f"{arrival} first came as {first}")
        wanted = [(path, name) for name in events for path in ENDPOINTS if events[name]["type"] in ENDPOINTS[path][1]]
        yield from (Violation("event lost", str(each)) for each in wanted if each not in firsts)
        yield from (Violation("event unasked", str(each)) for each in firsts.keys() - set(wanted))
        streams, places = defaultdict(list), {name: place for place, name in enumerate(events)}
        for path, name in firsts:
            if name in events and events[name]["stream"]:
                streams[path, events[name]["stream"]].append(places[name])
        for stream, order in streams.items():
            if order != sorted(order):
                yield Violation("stream out of order", f"{stream} got its events as {order}")

    def count(self, asked, stored, heard):
        return {
            "published": len(promised(asked)),
            "repeated keys": len(asked) - len(promised(asked)),
            "arrived": len({(each["path"], each["name"]) for each in heard}),
            "disabled and recovered": stored["disabled"],
        }


def promised(asked):
    """By name and in order, the events that must arrive: of those that share a key, the first."""
    firsts = {}
    for each in asked:
        firsts.setdefault(each["key"], each)
    return {each["name"]: each for each in firsts.values()}
