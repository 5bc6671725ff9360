import threading

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import AnonymousUser
from django.db import IntegrityError, connection, transaction
from django.http import Http404
from django.test.utils import CaptureQueriesContext

from capabilities import actions, api, catalogue, signals
from capabilities.models import ModuleDecision
from outbox.models import AuditEntry
from tests.capabilities.helpers import DID, POLLS, audited, decision, disable, enable, project
from tests.host.models import Member
from tests.support.helpers import race


def test_a_decision_keeps_its_history_and_never_contacts_the_registry_itself(listener, heard):
    changes, ada = heard(signals.module_changed), Member.objects.create(email="ada@example.com")
    first = api.enable("git-trust", "0.1", actor=ada, reason="The vote passed")
    assert (first.generation, first.state, first.enabled_by) == (1, "pending", "ada@example.com")
    off = disable(reason=" Keys leaked\r\nsee the minutes ")
    assert (off.enabled, off.generation, off.state, off.version) == (False, 2, "pending", "0.1")
    assert (off.config, off.enabled_at, off.enabled_by) == ({"authority": DID}, first.enabled_at, "ada@example.com")
    enable()
    row = decision()
    assert (row.enabled, row.generation, row.enabled_by, row.enabled_at > first.enabled_at) == (True, 3, "ada", True)
    assert (row.disabled_at, row.disabled_by, row.reason) == (off.disabled_at, "bob", "Keys leaked\nsee the minutes")
    assert [(each["decision"].enabled, each["decision"].generation) for each in changes] == [(1, 1), (0, 2), (1, 3)]
    assert audited() == ["enabled", "disabled", "enabled"]
    entry = AuditEntry.objects.earliest("pk")
    assert (entry.actor_id, entry.reason, entry.detail["generation"]) == (str(ada.pk), "The vote passed", 1)
    assert listener.requests == []


def test_a_decision_its_audit_and_its_signal_go_with_the_callers_transaction(identity, heard):
    changes = heard(signals.module_changed)
    with transaction.atomic():
        enable()
        assert (api.is_enabled("git-trust"), audited(), changes) == (True, ["enabled"], [])
        transaction.set_rollback(True)
    assert (api.is_enabled("git-trust"), audited(), changes) == (False, [], [])


def test_a_plan_writes_nothing(listener):
    with CaptureQueriesContext(connection) as queries:
        plan = api.plan_enable("git-trust", "0.1")
    assert (plan.enabled, plan.config, plan.generation, plan.hold) == (True, {"authority": DID}, 1, "")
    enable()
    with CaptureQueriesContext(connection) as more:
        plan = api.plan_disable("git-trust")
    assert (plan.enabled, plan.version, plan.generation) == (False, "0.1", 2)
    assert {query["sql"].split()[0] for query in [*queries, *more]} == {"SELECT"}


def test_each_refusal_has_its_code_in_the_plan_and_the_commit_and_writes_nothing(identity, polls):
    enable("polls", "1.0")
    for code, said, arguments, options in [
        ("unknownCapability", "git-trust@0.1, polls@1.0, polls@2.0", ["chess", "0.1"], {}),
        ("unknownCapability", "'git-trust@0.2'", ["git-trust", "0.2"], {}),
        ("unknownCapability", "version must be text", ["git-trust", 0.1], {}),
        ("unknownCapability", "git-trust@0.1", [["a"], "0.1"], {}),
        *[("unknownCapability", "git-trust@0.1", [slug], {}) for slug in ("chess", "a\0", "\ud800", None)],
        ("alreadyEnabled", "at version 1.0", ["polls", "2.0"], {}),
        ("notEnabled", "git-trust is not enabled", ["git-trust"], {}),
        ("configInvalid", "'colour'", ["git-trust", "0.1"], {"config": {"colour": "red"}}),
        ("configInvalid", "authority", ["git-trust", "0.1"], {"config": {"authority": "did:web:other"}}),
        *[("configInvalid", "delegate", ["git-trust", "0.1"], {"delegate": did}) for did in (DID, "")],
    ]:
        for call in (api.plan_enable, enable) if len(arguments) == 2 else (api.plan_disable, disable):
            with pytest.raises(api.CapabilityError) as raised:
                call(*arguments, **options)
            assert (raised.value.code, said in str(raised.value)) == (code, True)
    for options in [
        *[{"actor": actor} for actor in (None, " ", 5, AnonymousUser())],
        *[{"actor": "ada", "reason": reason} for reason in (5, "a\0", "\ud800", "a" * 1001)],
    ]:
        with pytest.raises(api.InvalidArgument, match="The reason" if "reason" in options else "The actor"):
            api.disable("polls", **options)
    assert (audited(), ModuleDecision.objects.get().generation) == (["enabled"], 1)


def test_exactly_one_of_racing_decisions_is_made_even_for_a_new_module(identity, monkeypatch):
    """Every racer passes the plan before any commits."""
    planned = threading.Barrier(4)

    def after_all(plan):
        return lambda *args, **kwargs: (plan(*args, **kwargs), planned.wait(30))[0]

    def attempt(decide):
        try:
            return decide().generation
        except api.CapabilityError as error:
            return error.code

    for name in ("plan_enable", "plan_disable"):
        monkeypatch.setattr(actions, name, after_all(getattr(actions, name)))
    rounds = [(enable, "alreadyEnabled"), (disable, "notEnabled"), (enable, "alreadyEnabled")]
    for generation, (decide, code) in enumerate(rounds, start=1):
        assert sorted(race(*[lambda decide=decide: attempt(decide)] * 4), key=str) == [generation, code, code, code]
    assert audited() == ["enabled", "disabled", "enabled"]


@pytest.mark.parametrize(("decide", "undo"), [(enable, disable), (disable, enable)])
def test_a_plans_generation_is_checked_under_the_lock(identity, monkeypatch, decide, undo):
    if decide is disable:
        enable()
    name, generation = f"plan_{decide.__name__}", 1 + ModuleDecision.objects.count()
    make_plan = getattr(actions, name)

    def overtaken(*arguments, **options):
        plan = make_plan(*arguments, **options)
        monkeypatch.setattr(actions, name, make_plan)
        decide(), undo()
        return plan

    monkeypatch.setattr(actions, name, overtaken)
    with pytest.raises(api.StalePlan):
        decide(generation=generation)
    assert (decision().enabled, decision().generation) == (undo is enable, generation + 1)
    with pytest.raises(api.InvalidArgument, match="whole number, not str"):
        decide(generation="3")


def test_decisions_wait_for_a_renamed_registry_and_then_reach_it(registry, settings):
    enable()
    project()
    settings.OUTBOX = {"REMOTES": {"trust": settings.OUTBOX["REMOTES"]["registry"]}}
    disable()
    project()
    assert ("no longer in the settings" in decision().why, list(registry.enabled)) == (True, ["git-trust"])
    settings.CAPABILITIES = settings.CAPABILITIES | {"REGISTRY": "trust"}
    project()
    assert (decision().state, registry.enabled) == ("applied", {})


def test_the_list_has_every_module_with_its_projection(registry, polls):
    def listed(*status):
        return [(each.slug, each.version, each.enabled, each.state) for each in api.list_modules(*status)]

    assert listed() == [("git-trust", "0.1", False, None), ("polls", "2.0", False, None)]
    enable("polls", "1.0")
    assert listed("enabled") == [("polls", "1.0", True, "pending")]
    assert listed("available") == [("git-trust", "0.1", False, None)]
    project()
    assert listed("enabled") == [("polls", "1.0", True, "applied")]
    with pytest.raises(api.InvalidArgument, match="all, enabled, available"):
        listed("on")


def test_a_module_that_has_left_the_catalogue_is_still_listed_and_can_be_disabled(identity):
    api.register_module(POLLS)
    enable("polls", "1.0")
    del catalogue.modules["polls", "1.0"]
    assert [(each.title, each.manifest) for each in api.list_modules("enabled")] == [("polls", {})]
    assert not disable("polls").enabled
    assert [each.slug for each in api.list_modules("available")] == ["git-trust"]


def test_a_gated_view_is_there_only_while_its_module_is_enabled(identity):
    async def later(request, word):
        return word

    gate = api.module_required("git-trust")
    views = [gate(lambda request, word: word), async_to_sync(gate(later))]

    def answers():
        for view in views:
            try:
                yield view(None, word="open")
            except Http404:
                yield 404

    assert list(answers()) == [404, 404]
    enable()
    assert list(answers()) == ["open", "open"]
    disable()
    assert list(answers()) == [404, 404]
    assert not any(map(api.is_enabled, ["chess", "\0", None]))
    with pytest.raises(api.InvalidArgument, match="slug"):
        api.module_required(later)


def test_the_database_refuses_a_projection_that_nothing_would_send(identity):
    enable()
    for change in ({"state": "applied"}, {"due_at": None}, {"generation": 0}):
        with pytest.raises(IntegrityError):
            ModuleDecision.objects.update(**change)


def test_async_code_can_ask_whether_a_module_is_enabled(identity):
    assert async_to_sync(api.ais_enabled)("git-trust") is False
    enable()
    assert async_to_sync(api.ais_enabled)("git-trust") is True
