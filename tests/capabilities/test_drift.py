import threading

import pytest
from django.db import OperationalError, transaction

from capabilities import api, signals
from capabilities.models import DriftCheck
from capabilities.testing import assert_converged
from outbox import api as outbox
from outbox.engine import clock_steps
from outbox.engine.turns import Turns
from outbox.models import Attempt, AuditEntry
from outbox.testing import Response, drain
from outbox.transport import sockets
from tests import clocks
from tests.capabilities.helpers import (
    audited,
    compare,
    decision,
    disable,
    enable,
    error,
    meanwhile,
    project,
    reply,
    writes,
)
from tests.support.helpers import in_background
from tests.support.pages import page
from tests.support.processes import until

clock = clocks.clock


def check_now():
    api.check_drift(actor="ada")
    return compare()


def gap():
    check = DriftCheck.objects.get()
    return round((check.due_at - check.tried_at).total_seconds(), -2)


def test_an_hourly_check_that_agrees_leaves_no_trace(registry, clock, caplog):
    enable()
    project()
    caplog.clear()
    for _ in range(3):
        clock.shift(3000)
        assert compare() == {}
        clock.shift(700)
        assert (compare(), gap()) == ({"drift_checks": 1}, 3600)
    assert (audited(), Attempt.objects.count(), caplog.text) == (["enabled", "projected"], 1, "")


@pytest.mark.parametrize(
    ("enabled", "theirs", "found", "sent"),
    [
        (True, {}, "does not have it enabled", ["enable"]),
        (True, {"polls": {"version": "2.0", "config": {}}}, "another version", ["disable", "enable"]),
        (False, {"polls": {"version": "1.0", "config": {}}}, "has it enabled", ["disable"]),
    ],
)
def test_drift_is_audited_and_projected_again(registry, polls, caplog, enabled, theirs, found, sent):
    enable("polls", "1.0")
    if not enabled:
        disable("polls")
    project()
    registry.enabled, generation = theirs, decision("polls").generation
    with pytest.raises(AssertionError, match="polls should be"):
        assert_converged(registry)
    assert check_now()["drifted"] == 1
    assert (decision("polls").state, decision("polls").generation) == ("pending", generation)
    assert found in AuditEntry.objects.get(action="drifted").reason
    assert "capabilities.drifted" in caplog.text
    project()
    assert writes(registry)[1:] == sent
    assert_converged(registry)


def test_an_enable_that_timed_out_and_lands_after_a_later_disable_is_found_and_fixed(
    registry, listener, clock, monkeypatch
):
    delayed = []
    listener.script(lambda request: delayed.append(request) or Response(delay=60))
    enable()
    with monkeypatch.context() as patch:
        # The time runs out only once the request has left, which a short timeout could not promise.
        patch.setattr(sockets, "_time_left", lambda limits: 0.05 if limits.progress.sent else limits.timeout)
        project()
    assert decision().last_error == "Timed out after 15 s"
    until(lambda: delayed)
    disable()
    project()
    assert_converged(registry)
    registry(delayed[0])
    assert "git-trust" in registry.enabled
    clock.shift(6)
    drain()
    assert_converged(registry)
    assert audited() == ["enabled", "disabled", "projected", "drifted", "projected"]


@pytest.mark.parametrize("cause", ["no answer", "a crash"])
def test_checks_follow_an_unanswered_send_at_doubling_gaps_and_then_are_hourly(registry, clock, monkeypatch, cause):
    registry.lag()
    enable()
    with monkeypatch.context() as patch:
        if cause == "a crash":
            patch.setattr(Turns, "record", lambda *args: [])
        project()
    disable()
    clock.shift(26 if cause == "a crash" else 0)
    project()
    clock.shift(200)
    gaps = []
    for number in range(6):
        if number == 2:
            registry.land()
        assert drain().get("drifted", 0) == (number == 2)
        assert_converged(registry)
        check = DriftCheck.objects.get()
        gaps.append((check.due_at - check.tried_at).total_seconds())
        clock.shift(gaps[-1])
    assert gaps == pytest.approx([200, 400, 800, 1600, 3200, 3600], rel=0.2)
    assert decision().unanswered_at is None


@pytest.mark.parametrize("set_back", [0, 7200])
def test_a_config_that_a_stray_enable_may_have_left_is_written_again_once_it_can_no_longer_land(
    registry, polls, clock, set_back
):
    registry.lag()
    enable("polls", "1.0", config={"quorum": 3})
    project()
    disable("polls")
    enable("polls", "1.0", config={"quorum": 4})
    project()
    registry.forget()
    registry.land()
    assert (check_now(), registry.enabled["polls"]["config"]) == ({"drift_checks": 1}, {"quorum": 3})
    clock_steps.catch_up()
    clock.shift(-set_back)
    clock_steps.catch_up()
    for drifted in (1, 0):
        clock.shift(3601)
        assert drain().get("drifted", 0) == drifted
        assert_converged(registry)


def test_a_list_is_compared_only_with_what_was_applied_before_it_was_requested(registry, listener, polls):
    def decide():
        disable()
        enable("polls", "1.0")
        project()

    enable()
    project()
    listener.script(meanwhile(decide, registry))
    assert check_now() == {"drift_checks": 1}
    assert (decision().state, decision("polls").state) == ("applied", "applied")
    # A decision that is still pending does not count as drift either.
    enable()
    assert (check_now(), "drifted" in audited()) == ({"drift_checks": 1}, False)


def test_a_check_that_is_requested_during_another_runs_again(registry, listener):
    def forget_and_ask():
        registry.forget()
        api.check_drift(actor="ada")

    enable()
    project()
    listener.script(meanwhile(forget_and_ask, registry))
    assert check_now() == {"drift_checks": 2, "drifted": 1}


def test_a_list_is_still_compared_when_its_transaction_is_retried(registry, monkeypatch):
    record, faults = Turns.record, [OperationalError("database is locked")]

    def record_and_fail_once(lane, finished):
        tries = record(lane, finished)
        if faults:
            raise faults.pop()
        return tries

    enable()
    project()
    registry.forget()
    monkeypatch.setattr(Turns, "record", record_and_fail_once)
    assert (check_now(), faults, audited()[2:]) == ({"drift_checks": 1, "drifted": 1}, [], ["drifted"])
    assert DriftCheck.objects.get().lease is None


def test_a_list_that_cannot_be_read_is_no_drift_and_is_warned_of_once(registry, listener, clock, caplog):
    caplog.set_level("INFO")
    enable()
    project()
    api.check_drift(actor="ada")
    entries = [None, {}, {"enabled": True}, {"manifest": {"capability": "a", "version": "1.0"}, "enabled": "yes"}]
    lists = [{}, {"capabilities": None}, *({"capabilities": [entry]} for entry in entries)]
    for answer in (503, 503, *(reply(None, payload) for payload in lists), error("unsupportedType")):
        listener.script(answer)
        assert (compare(), compare()) == ({"drift_checks": 1}, {})
        clock.shift(4400)
    assert (decision().state, gap() >= 3600) == ("applied", True)
    assert "too old" in DriftCheck.objects.get().last_error
    compare()
    assert [caplog.text.count(f"capabilities.drift_check_{word}") for word in ("failing", "recovered")] == [1, 1]
    assert Attempt.objects.about(DriftCheck.objects.get()).count() == 4


def test_an_entry_that_is_listed_but_not_enabled_counts_as_off(registry, listener):
    enable()
    project()
    entry = {"manifest": {"capability": "git-trust", "version": "0.1"}, "enabled": False}
    listener.script(reply(None, {"capabilities": [entry]}))
    assert check_now()["drifted"] == 1


def test_staff_see_what_the_last_check_found(registry, client, root):
    def shown():
        return page(client, "/office/capabilities/moduledecision/"), page(client, "/office/capabilities/driftcheck/")

    enable()
    project()
    registry.forget()
    check_now()
    assert all("1 module differed" in text and "git-trust: The registry does not have" in text for text in shown())
    project()
    check_now()
    assert all("No difference was found." in text and "module differed" not in text for text in shown())
    outbox.set_mode("registry", "paused", actor="ada")
    assert ("Answering" in shown()[1], "Not running" in shown()[1]) == (False, True)


def test_a_check_that_failed_runs_again_soon_after_the_registry_accepts_a_decision(registry, listener, clock):
    listener.script(error("permissionDenied"))
    check_now()
    enable()
    project()
    clock.shift(6)
    assert (compare()["drift_checks"], DriftCheck.objects.get().last_error) == (1, "")


@pytest.mark.only_on("postgres")
def test_a_check_does_not_wait_for_an_applications_transaction_and_so_cannot_deadlock_with_it(registry, polls, clock):
    enable()
    enable("polls", "1.0")
    project()
    registry.forget()
    api.check_drift(actor="ada")
    with transaction.atomic():
        disable("polls")
        with in_background(compare) as check:
            assert check.result(20)["drifted"] == 1
        transaction.set_rollback(True)
    clock.shift(6)
    assert compare()["drifted"] == 1


@pytest.mark.only_on("postgres")
def test_a_reply_is_recorded_without_waiting_for_an_applications_transaction(registry, listener, polls):
    arrived, locked, recorded = threading.Semaphore(0), threading.Event(), threading.Event()

    def answer(request):
        arrived.release()
        locked.wait(20)
        return registry(request)

    def note(decision, **more):
        recorded.set()

    enable()
    enable("polls", "1.0")
    listener.default = answer
    signals.module_projected.connect(note)
    with in_background(project), transaction.atomic():
        assert all(arrived.acquire(timeout=20) for _ in range(2))
        disable("polls")
        locked.set()
        assert recorded.wait(20)
        disable()
    project()
    assert_converged(registry)
