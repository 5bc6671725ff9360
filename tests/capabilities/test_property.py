import random

import pytest

from capabilities import api
from capabilities.kinds.projections import Projections
from capabilities.models import ModuleDecision
from capabilities.testing import assert_converged, practising
from outbox import api as outbox
from outbox.engine.turns import Turns
from outbox.models import AuditEntry
from tests.capabilities.didcomm.unreliable import UnreliableMediator
from tests.capabilities.helpers import POLLS, acknowledged, compare, disable, enable, project
from tests.support.helpers import in_background

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("seed", range(6))
def test_whatever_happens_the_registry_ends_equal_to_our_rows(registry, polls, clock, monkeypatch, seed):
    play(registry, clock, monkeypatch, seed)


@pytest.mark.parametrize("seed", range(2))
def test_so_it_does_behind_a_mediator_that_delays_repeats_and_forges(
    identity, declare, polls, clock, monkeypatch, seed
):
    # One request at a time, so that the seed decides which of them meet each fault.
    declare("registry", URL="http://127.0.0.1", CONCURRENCY=1)
    monkeypatch.setattr("capabilities.didcomm.fakes.Mediator", UnreliableMediator)
    with practising(didcomm="mediated") as registry:
        mediator = registry.mediator
        mediator.chance.seed(seed)
        # No reply is coming, so there is no need to wait out the timeout.
        mediator.on_silence = lambda: clock.shift(15)

        def hold():
            mediator.holds = 0.4

        def calm():
            mediator.holds = 0
            mediator.release()

        faults = [hold, hold, hold, hold, mediator.release, lambda: mediator.tokens.clear()]
        play(registry, clock, monkeypatch, seed, faults=faults, calm=calm)
        acknowledged()
    assert mediator.counts.keys() == {"late replies", "repeated replies", "forged replies"}


def play(registry, clock, monkeypatch, seed, *, faults=(), calm=lambda: None):
    chance, decided = random.Random(seed), {"git-trust": [], "polls": []}
    api.register_module(POLLS | {"capability": "undecided"})
    registry.enabled["undecided"] = {"version": "1.0", "config": {}}
    registry.spelling = ["camel", "snake", "message"][seed % 3]

    def decide():
        # Mostly one module, so that its faults pile up on each other.
        slug = chance.choice(["polls", "polls", "polls", "git-trust"])
        if api.is_enabled(slug):
            made = disable(slug)
        elif slug == "polls":
            made = enable(slug, chance.choice(["1.0", "1.0", "2.0"]), config={"quorum": chance.randint(1, 2)})
        else:
            made = enable(slug)
        decided[slug].append((made.enabled, made.version, made.config))

    def land():
        if registry.late:
            registry.land(chance.randrange(len(registry.late)))

    def during(job, action):
        def move():
            respond, once = registry.respond, iter([action])

            def respond_after_action(document):
                response = respond(document)
                with in_background(next(once, lambda: None)):
                    return response

            with monkeypatch.context() as patch:
                patch.setattr(registry, "respond", respond_after_action)
                job()

        return move

    def crash(job, *, sent):
        def move():
            with monkeypatch.context() as patch:
                patch.setattr(Turns, "record", lambda *args: [])
                if not sent:
                    patch.setattr(Projections, "perform", lambda *args: None)
                job()

        return move

    def forget():
        registry.enabled.pop(chance.choice(list(decided)), None)

    def retry():
        api.retry("polls", actor="ada")

    moves = [
        *[decide, project] * 7,
        *[registry.lag, registry.relent, compare, lambda: clock.shift(chance.choice([1, 13, 30]))] * 3,
        *[registry.lose_answer, retry, during(project, decide)] * 2,
        land,
        *faults,
        registry.refuse,
        forget,
        lambda: api.check_drift(actor="ada"),
        lambda: outbox.set_mode("registry", chance.choice(["active"] * 5 + ["paused"]), actor="ada"),
        during(project, land),
        during(compare, decide),
        crash(project, sent=True),
        crash(project, sent=False),
        crash(compare, sent=True),
    ]

    def work_after(seconds):
        clock.shift(seconds)
        compare()
        project()

    for _ in range(10):
        chosen = chance.choices(moves, k=15)
        for move in chosen:
            move()
        registry.relent()
        calm()
        outbox.set_mode("registry", "active", actor="ada")
        clock.shift(60)
        for slug in decided:
            api.retry(slug, actor="ada")
        project()
        # Delayed requests arrive at the worst time: when every decision counts as applied.
        while registry.late:
            land()
        # Drift from our own requests is found within minutes. What the registry forgot takes up to an hour.
        work_after(900)
        if forget not in chosen:
            assert registry.enabled.keys() - {"undecided"} == {each.slug for each in api.list_modules("enabled")}
        work_after(3700)
        assert_converged(registry)

    for row in ModuleDecision.objects.all():
        assert (row.enabled, row.version, row.config) == decided[row.slug][-1]
        assert row.generation == len(decided[row.slug])
    assert AuditEntry.objects.filter(action__in=["enabled", "disabled"]).count() == sum(map(len, decided.values()))
    assert "undecided" in registry.enabled
