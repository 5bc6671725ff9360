from datetime import timedelta

import pytest
from django.utils import timezone

from outbox import api
from outbox.admin.messages import formatted
from outbox.models import Attempt, AuditEntry, Message, Remote
from outbox.testing import Response
from tests.support.helpers import emit, emit_numbers, fresh, remote
from tests.support.pages import MARKUP, act, page, row_url

LISTS = ["remote", "message", "attempt", "auditentry", "snapshot", "heartbeat"]
MESSAGES, REMOTES = "/office/outbox/message/", "/office/outbox/remote/"


@pytest.fixture
def parked(crm):
    crm.script(Response(410, body=MARKUP.encode()))
    message = api.emit("crm", f"/{MARKUP}", {"private": MARKUP}, key=MARKUP, stream=MARKUP)
    api.flush()
    return message


@pytest.mark.parametrize("site", ["admin", "office"])
@pytest.mark.parametrize("use_tz", [True, False])
def test_every_page_opens_on_its_own_site_with_text_as_text(client, settings, use_tz, root, parked, site):
    settings.USE_TZ = use_tz
    api.push_snapshot("crm", f"/{MARKUP}", {})
    api.set_mode("crm", "paused", actor=MARKUP, reason=MARKUP)
    api.retry(parked, actor=root, reason=MARKUP)
    urls = [f"/{site}/outbox/{name}/" for name in LISTS] + [f"/{site}/outbox/remote/add/"]
    urls += [row_url(row, site) for row in (parked, remote(), *Attempt.objects.all(), *AuditEntry.objects.all())]
    other = {"admin": "office", "office": "admin"}[site]
    for url in urls:
        html = page(client, url)
        assert (MARKUP in html, f'href="/{other}/' in html) == (False, False), url


def test_payloads_and_replies_need_their_own_permission(client, staff, parked):
    Message.objects.update(key="k", stream="s", path="/")
    urls = [row_url(parked), row_url(Attempt.objects.get())]
    Attempt.objects.update(url="")
    staff("view_message", "view_attempt")
    assert ["alert(1)" in page(client, url) for url in urls] == [False, False]
    assert client.get("/office/outbox/attempt/", {"reply__startswith": "<"}).status_code == 400
    assert client.get(MESSAGES, {"body__gt": "{"}).status_code == 400
    staff("view_message", "view_attempt", "view_payload")
    assert ["alert(1)" in page(client, url) for url in urls] == [True, True]


def test_a_payload_is_indented_only_where_that_changes_nothing(client, root, crm):
    bodies = [b'{"a":1}', b'{"a":1.10}', b"\xff\x00", b'"\\ud800"']
    pages = [page(client, row_url(api.emit("crm", "/", body))) for body in bodies]
    shown = [html.partition("<pre>")[2].partition("</pre>")[0].replace("&quot;", '"') for html in pages]
    assert shown == ['{\n  "a": 1\n}', '{"a":1.10}', "\\xff[U+0000]", '"\\ud800"']


@pytest.mark.parametrize(
    ("url", "action", "permission", "audited"),
    [
        (MESSAGES, "retry", "retry_message", "retried"),
        (MESSAGES, "discard", "discard_message", "discarded"),
        (REMOTES, "pause", "pause_remote", "paused"),
        (REMOTES, "resume", "pause_remote", "resumed"),
        (REMOTES, "send_test", "test_remote", "sent a test message"),
        (REMOTES, "switch_off", "change_remote", "switched off"),
    ],
)
def test_each_action_asks_first_needs_its_permission_and_is_audited(
    client, staff, parked, url, action, permission, audited
):
    row = parked if url == MESSAGES else remote()
    if action == "resume":
        Remote.objects.update(mode="paused")
    others = {"retry_message", "discard_message", "pause_remote", "change_remote"} - {permission}
    staff("view_message", "view_remote", *others)
    act(client, url, action, row, confirmed=1, reason="why")
    member = staff("view_message", "view_remote", permission)
    assert "for the audit log" in act(client, url, action, row).content.decode()
    assert not AuditEntry.objects.exists()
    response = act(client, url, action, row, confirmed=1, reason="why", path="/", from_row=1)
    entry = AuditEntry.objects.about(row).get()
    assert (entry.actor, entry.actor_id, entry.action, entry.reason) == (member.email, str(member.pk), audited, "why")
    assert response.redirect_chain == [(row_url(row), 302)]


def test_a_discard_needs_a_reason(client, root, parked):
    assert "required" in act(client, MESSAGES, "discard", parked, confirmed=1, reason=" ").content.decode()
    assert fresh(parked).state == "parked"


def test_nothing_can_be_edited_or_deleted_by_hand(client, root, parked):
    api.retry(parked, actor="ada")
    for row in (parked, remote(), Attempt.objects.get(), AuditEntry.objects.get()):
        assert client.post(row_url(row), {"state": "delivered"}).status_code == 403
        assert client.post(row_url(row).replace("change", "delete"), {"post": "yes"}).status_code == 403


def test_search_finds_a_pasted_key_id_or_stream(client, root, crm):
    delivered = emit(key="order 7")
    api.flush()
    owed = emit(stream="account-1")
    terms = [" order 7\t", f" {delivered.webhook_id} ", Attempt.objects.get().correlation_id, "account-1", "order"]
    found = [list(client.get(MESSAGES, {"q": term}).context["cl"].result_list) for term in terms]
    assert found == [[delivered]] * 3 + [[owed], []]


def test_every_owed_message_says_why_it_waits(client, root, crm, parked):
    def says(message, text):
        return text in page(client, row_url(message)) and text in page(client, MESSAGES)

    crm.script(500)
    failing, behind = emit(), emit(stream=MARKUP)
    scheduled = emit(not_before=timezone.now() + timedelta(days=1))
    api.flush()
    due = emit()
    assert says(parked, "Parked after: HTTP 410.")
    assert says(failing, "Backing off until")
    assert says(behind, "Behind an earlier message")
    assert f'its stream. <a href="{row_url(parked)}">' in page(client, MESSAGES)
    assert row_url(parked) in page(client, row_url(behind))
    assert says(scheduled, "Not before")
    assert says(due, "waiting its turn")
    crm.default = 503
    emit_numbers(3), api.flush()
    assert says(due, f'Its remote is down: HTTP 503. <a href="{row_url(remote())}">')
    assert says(scheduled, "Not before")
    api.set_mode("crm", "paused", actor="ada")
    assert says(due, f'Its remote is paused. <a href="{row_url(remote())}">')


def test_a_remotes_page_sums_its_policy_up_and_its_figures_link_to_their_rows(client, root, parked):
    html = page(client, row_url(remote()))
    query = f"?remote__id__exact={remote().pk}&state__exact=parked"
    assert "8 attempts over about 64 minutes" in html
    assert f'<a href="{MESSAGES}{query.replace("&", "&amp;")}">1</a>' in html
    assert list(client.get(MESSAGES + query).context["cl"].result_list) == [parked]
    assert page(client, MESSAGES, created_at__gte="2020-01-01 00:00:00+00:00")


def test_dead_workers_are_announced(client, root):
    assert "Is qcluster running?" in page(client, MESSAGES)


@pytest.mark.parametrize("action", ["pause", "resume"])
def test_whoever_may_only_pause_cannot_switch_a_remote_back_on(client, staff, crm, action):
    api.set_mode("crm", "off", actor="ada")
    staff("view_remote", "pause_remote")
    assert 'value="resume"' not in page(client, row_url(remote()))
    response = act(client, REMOTES, action, remote(), confirmed=1)
    assert ("only someone who may change remotes" in response.text, remote().mode) == (True, "off")


def test_a_deep_and_wide_payload_is_not_indented_out_of_all_proportion():
    body = b"[" * 60 + b"0," * 40_000 + b"0" + b"]" * 60
    assert formatted(body) == body.decode()
