import re

import pytest
from django.contrib.auth.hashers import make_password

from capabilities import api
from capabilities.admin.deciding import Decide
from capabilities.models import DriftCheck, ModuleDecision
from capabilities.testing import assert_converged
from outbox import api as outbox
from outbox.models import AuditEntry
from outbox.monitoring import groups, panels
from outbox.testing import drain
from tests.capabilities.helpers import DID, POLLS, audited, decision, disable, enable, error, project
from tests.support.pages import MARKUP, act, kept, page, row_url

CATALOGUE = "/office/capabilities/moduledecision/"
ENABLE, DISABLE, CHECK = f"{CATALOGUE}enable/git-trust/", f"{CATALOGUE}disable/git-trust/", f"{CATALOGUE}check-drift/"
PASSWORD = " correct horse "


@pytest.fixture
def governor(staff, client):
    member = staff("enable_module", "disable_module")
    member.set_password(PASSWORD)
    member.save()
    client.force_login(member)
    return member


def plan_in(text):
    return dict(re.findall(r'name="(plan)" value="([^"]*)"', text))


def confirm(client, url, shown=None, **data):
    """Confirm the plan on the page `shown`, or else the one that these terms get now."""
    terms = {"version": "0.1"} | data
    shown = client.post(url, terms).text if shown is None else shown
    return client.post(url, {"confirmed": "1", "password": PASSWORD} | plan_in(shown) | terms, follow=True).text


def test_enabling_and_disabling_show_the_plan_then_need_the_password(client, governor, registry):
    assert ("Not enabled" in page(client, CATALOGUE), ENABLE in page(client, CATALOGUE)) == (True, True)
    plan = page(client, ENABLE, confirmed="1", password=PASSWORD)
    assert [text for text in ("The plan", DID, registry.did, "Your password, again") if text not in plan] == []
    assert "That is not your password." in confirm(client, ENABLE, password="a wrong guess")
    assert "a wrong guess" not in confirm(client, ENABLE, password="a wrong guess")
    assert "This field is required." in confirm(client, ENABLE, password="", slug="git-trust")
    assert audited() == []

    assert "git-trust is enabled. The decision is being sent" in confirm(client, ENABLE, reason="Voted")
    assert (decision().enabled_by, AuditEntry.objects.get().reason) == (governor.email, "Voted")
    project()
    assert ("Applied" in page(client, CATALOGUE), DISABLE in page(client, row_url(decision()))) == (True, True)

    assert "the pages that require it become unavailable" in page(client, DISABLE)
    assert "That is not your password." in confirm(client, DISABLE, password=PASSWORD.strip())
    assert "git-trust is disabled." in confirm(client, DISABLE, reason="Keys leaked")
    assert (decision().enabled, decision().reason) == (False, "Keys leaked")


@pytest.mark.parametrize("password", ["", make_password(None)], ids=["empty", "unusable"])
def test_a_user_with_no_password_types_the_slug(client, governor, identity, password):
    governor.password = password
    governor.save()
    client.force_login(governor)
    assert "Type git-trust to confirm" in page(client, ENABLE)
    assert "That is not git-trust." in confirm(client, ENABLE, slug="polls")
    assert "git-trust is enabled. No registry is set" in confirm(client, ENABLE, slug=" Git-Trust ")


def test_five_wrong_passwords_end_the_session_and_an_upgraded_hash_does_not(client, governor, identity, settings):
    governor.password = make_password(PASSWORD, salt="short")
    governor.save()
    client.force_login(governor)
    for _ in range(4):
        confirm(client, ENABLE, password="guess")
    assert "git-trust is enabled" in confirm(client, ENABLE)
    assert "short" not in type(governor).objects.get().password
    assert ["Log in" in confirm(client, DISABLE, password="guess") for _ in range(5)] == [False] * 4 + [True]
    confirm(client, DISABLE)
    assert decision().enabled


def test_nobody_is_asked_to_confirm_what_would_be_refused(client, governor, identity, settings):
    assert "git-trust is not enabled." in client.get(DISABLE, follow=True).content.decode()
    assert [client.get(f"{CATALOGUE}{verb}/chess/").status_code for verb in ("enable", "disable")] == [404, 404]
    enable()
    assert re.search(r"git-trust is already enabled[^<]+ \S+ enabled it at ", confirm(client, ENABLE))
    disable()
    settings.CAPABILITIES = {"DID": "did:web:renamed.example"}
    assert "did:web:renamed.example" in page(client, ENABLE)
    settings.CAPABILITIES = {}
    shown = page(client, ENABLE)
    assert ("needs our own DID" in shown, 'name="password"' in shown) == (True, False)
    assert audited() == ["enabled", "disabled"]


def test_a_stale_disable_plan_leaves_a_newer_decision_on_and_asks_again(client, governor, identity, polls):
    url = f"{CATALOGUE}disable/polls/"
    enable("polls", "1.0")
    stale = page(client, url)
    disable("polls"), enable("polls", "2.0")
    for shown in ("", stale):
        again = confirm(client, url, shown)
        assert ("The plan has changed" in again, "polls@2.0" in again, api.is_enabled("polls")) == (True, True, True)
    assert "polls is disabled." in confirm(client, url, again)
    enable("polls", "2.0")
    assert "The plan has changed" in confirm(client, url, again)
    assert api.is_enabled("polls")


@pytest.mark.parametrize("change", ["a newer decision", "another authority"])
def test_a_stale_enable_plan_asks_again(client, governor, identity, settings, change):
    stale = page(client, ENABLE)
    if change == "a newer decision":
        enable(), disable(reason="Keys leaked")
    else:
        settings.CAPABILITIES = {"DID": "did:web:renamed.example"}
    assert "The plan has changed" in confirm(client, ENABLE, stale)
    assert not api.is_enabled("git-trust")


@pytest.mark.parametrize("url", [ENABLE, DISABLE])
def test_a_decision_that_is_made_during_the_confirmation_is_kept(client, governor, identity, monkeypatch, url):
    steps, commit = [enable, disable] if url == ENABLE else [disable, enable], Decide.commit
    if url == DISABLE:
        enable()
    monkeypatch.setattr(Decide, "commit", lambda *arguments: [step() for step in steps] and commit(*arguments))
    assert "has been decided again" in confirm(client, url)
    assert api.is_enabled("git-trust") == (url == DISABLE)


def test_a_module_with_versions_and_settings_is_planned_on_the_terms_that_are_typed(client, governor, identity, polls):
    url = f"{CATALOGUE}enable/polls/"
    first = page(client, url)
    assert ('<option value="2.0" selected>' in first, 'name="password"' in first) == (True, False)
    for config, said in [
        ('{"quorum": 0}', "less than the minimum"),
        ("{quorum: 3}", "is not JSON"),
        ('{"quorum": 1, "quorum": 2}', "is given twice"),
        ('{"quorum": "\\u0000"}', "NUL"),
        ("[" * 100_000, "nested"),
        ("[]", "must be an object"),
    ]:
        shown = confirm(client, url, version="1.0", config=config)
        assert (said in shown, 'name="password"' in shown) == (True, False)
    assert "Select a valid choice" in confirm(client, url, version="3.0")
    terms = {"version": "1.0", "config": '\ufeff{\r\n"quorum": 3}\r\n'}
    # The terms cannot be edited beside the plan, where an edit would seem to count.
    plan, again = client.post(url, terms).text, client.post(url, terms | {"change": "1"}).text
    assert ("polls@1.0" in plan, "<select" in plan, '<option value="1.0" selected>' in again) == (True, False, True)
    # The typed reason goes to the terms and comes back.
    changing = client.post(url, terms | {"change": "1", "reason": "A vote"}).text
    assert 'name="reason" value="A vote"' in changing
    assert "A vote</textarea>" in client.post(url, terms | {"reason": "A vote"}).text
    assert audited() == []
    confirm(client, url, **terms)
    assert "already enabled" in client.get(url, follow=True).text
    assert (decision("polls").version, decision("polls").config) == ("1.0", {"quorum": 3})
    disable("polls")
    assert "&quot;quorum&quot;: 3" in page(client, url)


def test_each_action_is_behind_its_own_permission(client, staff, registry, polls):
    registry.refuse()
    enable("polls", "1.0")
    project()
    urls = {"enable_module": ENABLE, "disable_module": f"{CATALOGUE}disable/polls/", "retry_module": CHECK}
    staff()
    assert client.get(CATALOGUE).status_code == 403
    for granted in ("view_moduledecision", *urls):
        staff(granted)
        shown = page(client, CATALOGUE)
        for needed, url in urls.items():
            assert (url in shown, client.post(url).status_code != 403) == (needed == granted,) * 2
        act(client, CATALOGUE, "retry", decision("polls"), confirmed="1")
        assert ("Retry now" in shown, "retried" in audited()) == (granted == "retry_module",) * 2
        assert "projectionFailed" not in shown
    declared = groups.declared()
    assert [name for name in declared if "capabilities.enable_module" in declared[name]] == ["governor"]
    assert [name for name in declared if "capabilities.retry_module" in declared[name]] == ["operator", "governor"]


def test_retry_covers_only_the_projections_that_it_counted_and_acts_once(client, root, registry, polls):
    enable("polls", "1.0")
    project()
    registry.refuse()
    enable()
    project()
    asked = act(client, CATALOGUE, "retry", decision(), decision("polls"))
    assert asked.context["title"] == "Retry 1 projection?"
    disable("polls")
    project()
    said = [client.post(CATALOGUE, kept(asked) | {"confirmed": 1}, follow=True).text for _ in range(2)]
    assert ("1 projection is due now." in said[0], "already been confirmed" in said[1]) == (True, True)
    assert [entry.subject_label for entry in AuditEntry.objects.filter(action="retried")] == ["git-trust"]


def test_state_cannot_be_edited_added_or_deleted(client, root, identity):
    row = row_url(enable())
    for url in (row, row.replace("change", "delete"), f"{CATALOGUE}add/"):
        assert client.post(url, {"enabled": "", "post": "yes"}).status_code == 403
    assert decision().enabled


def test_a_failure_is_explained_retried_and_drift_is_checked_on_demand(client, root, registry, listener):
    registry.refuse("permissionDenied", "Not an operator")
    enable()
    project()
    for url in (CATALOGUE, f"{CATALOGUE}?state__exact=failed", row_url(decision())):
        assert "after: permissionDenied: Not an operator." in client.get(url).text
    failed, unchecked = panels.registry["modules"].troubles
    assert list(failed.rows()) == list(panels.registry["modules"].owed()) == [decision()]

    outbox.set_mode("registry", "paused", actor="ada")
    shown = page(client, CATALOGUE)
    assert ("remote is paused" in shown, "/office/outbox/remote/" in shown, CHECK in shown) == (True, True, False)
    outbox.set_mode("registry", "active", actor="ada")
    registry.relent()
    assert "1 projection is due now." in act(client, CATALOGUE, "retry", decision(), confirmed="1").text
    drain()
    assert_converged(registry)

    registry.forget()
    assert client.get(CHECK).status_code == 405
    listener.script(503)
    client.post(CHECK)
    drain()
    assert re.search(r"over HTTPS\. Its list could not be read at [^<]+: HTTP 503\.", page(client, CATALOGUE))
    assert "Failing" in page(client, row_url(unchecked.rows().get()))
    client.post(CHECK)
    drain()
    assert_converged(registry)
    assert "last checked for drift at" in page(client, CATALOGUE)
    assert "Found drift" in page(client, "/office/capabilities/driftcheck/")
    assert AuditEntry.objects.about(DriftCheck.objects.get()).first().actor == root.email
    assert (ModuleDecision.objects.owed().count(), failed.rows().count(), unchecked.rows().count()) == (0, 0, 0)


def test_text_from_apps_users_and_the_registry_stays_text_and_the_key_is_nowhere(client, root, listener, settings):
    manifest = POLLS | {"title": MARKUP, "description": MARKUP, "vocabulary": {"actions": [MARKUP]}}
    api.register_module(manifest, config_schema={"properties": {MARKUP: {"title": MARKUP}}})
    api.enable("polls", "1.0", actor=MARKUP, config={MARKUP: MARKUP}, reason=MARKUP)
    pages = [page(client, f"{CATALOGUE}disable/polls/")]
    api.disable("polls", actor=MARKUP, reason=MARKUP)
    listener.default = error(MARKUP, message=MARKUP)
    api.check_drift(actor=MARKUP, reason=MARKUP)
    drain()
    urls = [CATALOGUE, f"{CATALOGUE}enable/polls/", row_url(decision("polls")), row_url(DriftCheck.objects.get())]
    pages += [page(client, url) for url in urls] + [page(client, CATALOGUE, state__exact="failed")]
    pages.append(confirm(client, f"{CATALOGUE}enable/polls/", version="1.0", config=f'{{"a{MARKUP}": 1}}'))
    for shown in pages:
        assert (MARKUP in shown, "&lt;script&gt;" in shown) == (False, True)
        assert settings.CAPABILITIES["SIGNING_KEY"] not in shown
