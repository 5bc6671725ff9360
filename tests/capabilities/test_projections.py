import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from capabilities import api, signals
from capabilities.models import DriftCheck, ModuleDecision
from capabilities.testing import assert_converged, practising
from outbox import api as outbox
from outbox.engine.turns import Turns
from outbox.models import Attempt, Remote
from outbox.monitoring import failing, tallies
from outbox.testing import Response, drain
from tests import clocks
from tests.capabilities.helpers import (
    DRIFT,
    PROJECT,
    audited,
    compare,
    decision,
    disable,
    enable,
    error,
    meanwhile,
    project,
    writes,
)
from tests.support.helpers import race, seconds_until

clock = clocks.clock


def test_a_decision_is_sent_once_and_applied_by_the_reply(registry, heard):
    projected = heard(signals.module_projected)
    enable()
    assert (decision().state, decision().why) == ("pending", "Due, and waiting its turn.")
    assert race(project, project, project).count({"projected": 1}) == 1
    row = decision()
    assert (row.state, row.attempts, row.due_at, row.why, row.last_error) == ("applied", 1, None, "", "")
    assert row.applied_at > row.enabled_at
    assert_converged(registry)
    assert (project(), writes(registry), audited()) == ({}, ["enable"], ["enabled", "projected"])
    assert [each["decision"].state for each in projected] == ["applied"]
    assert Remote.objects.get().last_success_at is not None
    assert (disable().state, decision().applied_at, decision().attempts) == ("pending", None, 0)


def test_a_module_with_no_decision_is_never_sent_and_never_disabled(registry, polls, clock):
    registry.enabled["polls"] = theirs = {"version": "2.0", "config": {}}
    drain()
    assert list(registry.heard) == []
    enable()
    drain()
    clock.shift(3601)
    drain()
    assert [(task, payload.get("capability")) for task, payload in registry.heard] == [
        ("enable", "git-trust"),
        ("list", None),
    ]
    assert (registry.enabled["polls"], ModuleDecision.objects.count()) == (theirs, 1)


def test_a_late_answer_to_an_enable_cannot_mark_the_disable_after_it_applied(registry, listener):
    seen = []

    def decide_again():
        disable()
        # Not while the enable is in flight, or the two could land in either order.
        seen.extend([project(), api.retry("git-trust", actor="ada"), decision().why, len(listener.requests)])

    listener.script(meanwhile(decide_again, registry), 500)
    enable()
    assert project() == {"superseded": 1, "failed": 1}
    assert seen == [{}, False, "In progress now.", 1]
    assert (decision().state, decision().attempts, audited()) == ("pending", 1, ["enabled", "disabled"])
    assert api.retry("git-trust", actor="ada")
    project()
    assert_converged(registry)


def test_a_refusal_of_a_superseded_generation_fails_nothing(registry, listener):
    listener.script(meanwhile(disable, error("permissionDenied")))
    enable()
    project()
    assert audited() == ["enabled", "disabled", "projected"]


def test_an_answer_that_outlives_its_lease_is_dropped_and_has_the_registry_checked(registry, listener, clock):
    def overtake():
        clock.shift(26)
        disable()
        project()
        clock.shift(3601)
        compare()

    def frozen(request):
        meanwhile(overtake, lambda request: None)(request)
        return registry(request)

    listener.script(frozen)
    enable()
    project()
    assert (decision().state, decision().enabled, list(registry.enabled)) == ("applied", False, ["git-trust"])
    clock.shift(6)
    drain()
    assert_converged(registry)


def test_a_transient_failure_stays_pending_and_doubles_its_wait_up_to_an_hour(registry, listener, clock):
    enable()
    listener.default = 500
    for attempts, wait in enumerate([10, 20, 40, 80, 160, 320, 640, 1280, 2560, 3600, 3600], start=1):
        project()
        row = decision()
        assert (row.state, row.attempts, row.last_error) == ("pending", attempts, "HTTP 500")
        assert wait <= (row.due_at - row.tried_at).total_seconds() <= wait * 1.2
        assert ModuleDecision.objects.needing_attention().exists() == (attempts >= 8)
        clock.shift(wait * 1.2)
    project()
    assert (project(), decision().why.startswith("Backing off until 2")) == ({}, True)
    listener.default = registry
    clock.shift(4400)
    project()
    assert audited() == ["enabled", "projected"]


def test_a_refusal_is_audited_once_and_converges_when_the_registry_accepts(registry, listener, clock, heard, caplog):
    failures = heard(signals.projection_failed)
    registry.refuse("permissionDenied", "Not an operator.")
    enable()
    for answer in (registry, registry, 503, registry):
        listener.script(answer)
        project()
        row = decision()
        assert row.state == "failed"
        assert answer == 503 or 3600 <= (row.due_at - row.tried_at).total_seconds() <= 4320
        clock.shift(4321)
    assert decision().why == "Its last attempt failed: permissionDenied: Not an operator. Due, and waiting its turn."
    assert (audited(), len(failures)) == (["enabled", "projectionFailed"], 1)
    assert caplog.text.count("capabilities.projection_failed") == 1
    assert ModuleDecision.objects.needing_attention().count() == 1
    registry.relent()
    project()
    assert_converged(registry)
    assert (decision().generation, audited()[2:]) == (1, ["projected"])


def test_a_new_decision_ends_a_failure_and_one_module_delays_no_other(registry, polls):
    registry.refuse()
    enable()
    project()
    registry.relent()
    enable("polls", "1.0")
    project()
    assert (decision().state, decision("polls").state) == ("failed", "applied")
    assert (disable().state, decision().last_error, decision().attempts) == ("pending", "", 0)
    project()
    assert_converged(registry)


@pytest.mark.parametrize(
    ("version", "quorum", "sent"),
    [("1.0", 3, ["enable"]), ("1.0", 4, ["disable", "enable"]), ("2.0", 3, ["disable", "enable"])],
)
@pytest.mark.parametrize("first", ["answered", "unanswered", "crashed"])
def test_other_terms_are_disabled_first(registry, polls, clock, monkeypatch, first, version, quorum, sent):
    enable("polls", "1.0", config={"quorum": 3})
    if first == "unanswered":
        registry.lose_answer()
    with monkeypatch.context() as patch:
        if first == "crashed":
            patch.setattr(Turns, "record", lambda *args: [])
        project()
    disable("polls")
    enable("polls", version, config={"quorum": quorum})
    clock.shift(26)
    project()
    assert writes(registry)[1:] == sent
    assert_converged(registry)


@pytest.mark.parametrize("slow", [["enable"], ["enable", "disable"]], ids=["enables", "both"])
def test_other_terms_converge_at_a_registry_that_answers_202_to_each_change(registry, listener, polls, clock, slow):
    def accepting(request):
        response = registry(request)
        return Response(202) if response.status == 200 and registry.heard[-1][0] in slow else response

    listener.default = accepting
    for quorum in (3, 4):
        if api.is_enabled("polls"):
            disable("polls")
        enable("polls", "1.0", config={"quorum": quorum})
        for _ in range(3):
            project()
            clock.shift(50)
        assert_converged(registry)
    # The first enable might have landed late, so ours is sent once more. After that, nothing is sent.
    for hours in (6, 2):
        registry.heard.clear()
        for _ in range(hours):
            clock.shift(3700)
            drain()
        assert_converged(registry)
    assert (writes(registry), audited().count("drifted")) == ([], 1)


def test_terms_that_are_known_to_be_off_are_not_disabled_again(registry, polls):
    for decide in (lambda: enable("polls", "1.0"), lambda: disable("polls"), lambda: enable("polls", "2.0")):
        decide()
        project()
    assert writes(registry) == ["enable", "disable", "enable"]


def test_a_stray_enable_that_lands_between_the_disable_and_the_enable_is_not_taken_for_ours(
    registry, listener, polls, clock
):
    registry.lag()
    enable("polls", "1.0", config={"quorum": 3})
    project()
    disable("polls")
    project()
    enable("polls", "1.0", config={"quorum": 4})
    listener.script(503)
    project()
    assert decision("polls").last_error == "Disabling it first: HTTP 503"
    clock.shift(13)
    listener.script(meanwhile(registry.land, registry))
    project()
    assert (decision("polls").state, registry.enabled["polls"]["config"]) == ("pending", {"quorum": 3})
    clock.shift(25)
    project()
    assert_converged(registry)


def test_with_no_registry_it_stays_pending_says_why_and_goes_out_once_there_is_one(identity, settings):
    assert enable().why == "No registry is set in CAPABILITIES['REGISTRY']."
    with CaptureQueriesContext(connection) as queries:
        assert (project(), compare(), PROJECT.next_due(), DRIFT.next_due()) == ({}, {}, None, None)
    assert not [query for query in queries if "capabilities" in query["sql"]]
    settings.CAPABILITIES = settings.CAPABILITIES | {"REGISTRY": "registry", "REGISTRY_DID": "did:web:other.example"}
    assert (project(), PROJECT.next_due()) == ({}, None)
    assert "There is no remote named 'registry'" in decision().why
    with practising() as registry:
        with pytest.raises(AssertionError, match="git-trust is pending"):
            assert_converged(registry)
        drain()
        assert_converged(registry)
        assert decision().attempts == 1
        disable()
    # Its row is still there, but the remote has left the settings.
    assert (project(), PROJECT.next_due(), "no longer in the settings" in decision().why) == ({}, None, True)


@pytest.mark.parametrize(("mode", "declared"), [("paused", True), ("off", True), ("paused", False)])
def test_a_paused_or_off_remote_is_sent_nothing_and_spends_no_attempt(registry, listener, settings, mode, declared):
    if not declared:
        settings.OUTBOX = {}
        outbox.save_remote("registry", actor="ada", url=listener.url, token=registry.token)
    outbox.set_mode("registry", mode, actor="ada")
    enable()
    api.check_drift(actor="ada")
    assert (project(), compare(), PROJECT.next_due(), DRIFT.next_due()) == ({}, {}, None, None)
    assert (decision().why, decision().attempts) == (f"Its remote is {mode}.", 0)
    assert (listener.requests, Attempt.objects.count(), DriftCheck.objects.get().attempts) == ([], 0, 0)
    outbox.set_mode("registry", "active", actor="ada")
    with CaptureQueriesContext(connection) as queries:
        assert seconds_until(PROJECT.next_due()) <= 0
    assert len(queries) == 3
    drain()
    assert_converged(registry)


def test_a_decision_that_is_applied_while_failures_are_counted_is_not_failing(registry, listener, clock, monkeypatch):
    def apply_meanwhile(*args, **options):
        counts = recent(*args, **options)
        clock.shift(60)
        project()
        return counts

    listener.script(500)
    enable()
    project()
    recent = tallies.recent
    monkeypatch.setattr(tallies, "recent", apply_meanwhile)
    assert (failing.among(Remote.objects.all()), decision().state) == ({}, "applied")
