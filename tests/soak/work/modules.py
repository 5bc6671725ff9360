"""Modules that are switched on and off, with changing versions and configs."""

import random
from collections import deque

from django.conf import settings
from django.test import override_settings

from capabilities import api, catalogue
from capabilities.didcomm import fake_dids
from capabilities.didcomm.fakes import Agent
from capabilities.fakes import Registry
from capabilities.models import ModuleDecision
from tests.capabilities.didcomm.unreliable import UnreliableMediator
from tests.soak.project import HOME, journal
from tests.soak.work.base import Violation, Work, differences

SLUGS = [f"module-{number}" for number in range(500)]
DIDCOMM = "capabilities.transport.DidcommTransport"
VERSIONS = ("1.0", "2.0")


def uses_didcomm(seed):
    """An installation has one registry, so the seed chooses its transport."""
    return seed % 2 == 1


def register_modules():
    for slug in SLUGS:
        for version in VERSIONS:
            manifest = {"capability": slug, "version": version, "specs": [f"{slug}/*"]}
            schema = {"properties": {"quorum": {"type": "integer"}}}
            api.register_module(manifest, config_schema=schema, needs_authority=False)


class Modules(Work):
    name = "modules"
    jobs = ("capabilities.project", "capabilities.drift")
    fault_rate = 0.3

    def install(self):
        register_modules()
        if uses_didcomm(settings.SOAK["seed"]):
            # The DIDs contain the proxy's URL, which is not known until the soak runs.
            mediator = fake_dids.mediator_party(settings.OUTBOX["REMOTES"]["registry"]["URL"])
            ours = {"TRANSPORT": DIDCOMM, "REGISTRY_DID": fake_dids.registry_party(mediator).did}
            override_settings(
                CAPABILITIES=settings.CAPABILITIES | ours,
                OUTBOX=settings.OUTBOX | {"ALLOWED_NETWORKS": ["127.0.0.1/32"]},
            ).enable()

    def ask(self, rng):
        # A few at a time, moving on, so that most get their last decision while the faults still go on.
        slug = SLUGS[(len(journal.read(self.name)) // 3 + rng.randrange(2)) % len(SLUGS)]
        if was_enabled := api.is_enabled(slug):
            api.disable(slug, actor="ada")
            journal.note(self.name, slug=slug, terms=None)
        if not was_enabled or rng.random() < 0.3:
            terms = {"version": rng.choice(VERSIONS), "config": {"quorum": rng.randrange(1000)}}
            api.enable(slug, terms["version"], actor="ada", config=terms["config"])
            journal.note(self.name, slug=slug, terms=terms)

    def owed(self):
        return [ModuleDecision.objects.owed()]

    def stored(self):
        rows = ModuleDecision.objects.filter(enabled=True)
        return {"enabled": {row.slug: {"version": row.version, "config": row.config} for row in rows}}

    def serve(self, soak):
        # The practice registry serves the catalogue of its own process.
        if not any(module.slug in SLUGS for module in catalogue.served()):
            register_modules()
        self.registry, self.mediator = Registry(), None
        self.registry.heard = deque()
        if not uses_didcomm(soak.seed):
            self.receive(soak, "registry", self.registry)
            return
        # Each decision takes several requests.
        self.fault_rate = 0.15
        self.receive(soak, "registry", lambda request: self.mediator(request))
        own = fake_dids.mediator_party(soak.remotes[HOME]["registry"]["URL"])
        agent = Agent(self.registry, fake_dids.registry_party(own))
        self.mediator = UnreliableMediator(agent, own, random.Random(soak.seed), holds=0.15)

    def stir(self, rng):
        # A reply is held for 2 s on average, which is the timeout.
        if self.mediator and rng.random() < 0.05:
            self.mediator.release()
        if self.mediator and rng.random() < 0.005:
            self.mediator.tokens.clear()

    def heard(self):
        changes = sum(task != "list" for task, _payload in list(self.registry.heard))
        faults = dict(self.mediator.counts) if self.mediator else {}
        return {"enabled": dict(self.registry.enabled), "changes": changes, "faults": faults}

    def check(self, asked, stored, heard):
        latest = {each["slug"]: each["terms"] for each in asked}
        wanted = {slug: terms for slug, terms in latest.items() if terms}
        yield from (Violation("registry differs", line) for line in differences(wanted, heard["enabled"]))
        yield from (Violation("decision misrecorded", line) for line in differences(wanted, stored["enabled"]))

    def count(self, asked, stored, heard):
        enables = sum(bool(each["terms"]) for each in asked)
        counts = {"enables": enables, "disables": len(asked) - enables, "rollbacks": stored["undone"]}
        return counts | {"requests heard": heard["changes"]} | heard.get("faults", {})
