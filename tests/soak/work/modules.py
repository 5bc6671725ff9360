"""Modules that are switched on and off, with changing versions and configs."""

from capabilities import api, catalogue
from capabilities.fakes import Registry
from capabilities.models import ModuleDecision
from tests.soak.project import journal
from tests.soak.work.base import Violation, Work, differences

SLUGS = [f"module-{number}" for number in range(500)]
VERSIONS = ("1.0", "2.0")


class Modules(Work):
    name = "modules"
    jobs = ("capabilities.project", "capabilities.drift")
    fault_rate = 0.3

    def install(self):
        for slug in SLUGS:
            for version in VERSIONS:
                manifest = {"capability": slug, "version": version, "specs": [f"{slug}/*"]}
                schema = {"properties": {"quorum": {"type": "integer"}}}
                api.register_module(manifest, config_schema=schema, needs_authority=False)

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
            self.install()
        self.registry, self.changes = Registry(), 0
        self.receive(soak, "registry", self.answer)

    def answer(self, request):
        self.changes += "capability" in request.json()["payload"]
        return self.registry(request)

    def heard(self):
        return {"enabled": dict(self.registry.enabled), "changes": self.changes}

    def check(self, asked, stored, heard):
        latest = {each["slug"]: each["terms"] for each in asked}
        wanted = {slug: terms for slug, terms in latest.items() if terms}
        yield from (Violation("registry differs", line) for line in differences(wanted, heard["enabled"]))
        yield from (Violation("decision misrecorded", line) for line in differences(wanted, stored["enabled"]))

    def count(self, asked, stored, heard):
        enables = sum(bool(each["terms"]) for each in asked)
        counts = {"enables": enables, "disables": len(asked) - enables, "rollbacks": stored["undone"]}
        return counts | {"requests heard": heard["changes"]}
