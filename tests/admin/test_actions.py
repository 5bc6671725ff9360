"""Replaying, testing a remote and rotating its secret: through the API, the admin and the command."""

import functools
import sys

import pytest
from django.contrib.admin.models import LogEntry
from django.core.management import CommandError
from django.views.debug import ExceptionReporter
from standardwebhooks import Webhook, WebhookVerificationError

from outbox import api
from outbox.models import Attempt, AuditEntry, Message
from outbox.remotes import vault
from outbox.testing import Receiver, Response
from outbox.transport.signing import new_secret
from tests.admin.test_remote_form import DEFAULTS
from tests.support.helpers import Gate, command, emit, emit_numbers, fresh, in_background, numbers, remote
from tests.support.pages import act, page, row_url
from tests.support.processes import until

REMOTES = "/office/outbox/remote/"
OLD, NEW = new_secret(), new_secret()


run = functools.partial(command, "outbox")


@pytest.fixture
def stored(transactional_db, receiver):
    api.save_remote("crm", actor="ada", url=receiver.url, token="the-token", signing_secrets=[OLD])
    return receiver


def accepted(receiver, *secrets):
    """Whether a receiver that holds each secret would accept the next message."""
    emit(), api.flush()
    request = receiver.requests[-1]

    def verifies(secret):
        try:
            return Webhook(secret).verify(request.body, dict(request.headers)) is not None
        except WebhookVerificationError:
            return False

    return [verifies(secret) for secret in secrets]


def test_a_replay_sends_the_same_bytes_and_id_and_leaves_what_it_cannot_send(crm):
    whole, trimmed, verdict = emit_numbers(3)
    api.flush()
    Message.objects.filter(pk=trimmed.pk).update(body=None)
    Message.objects.filter(pk=verdict.pk).update(namespace="escrow")
    api.discard(emit(), actor="ada", reason="No")
    assert [api.replay(Message.objects.all(), actor="ada", reason="They lost it") for _ in range(2)] == [1, 0]
    api.flush()
    sent = [request.body for request in crm.requests if request.headers["webhook-id"] == whole.webhook_id]
    assert (sent, len(crm.requests), fresh(whole).state) == ([whole.body] * 2, 4, "delivered")
    assert (AuditEntry.objects.about(whole).get().action, Attempt.objects.about(whole).count()) == ("replayed", 2)


def test_a_replayed_stream_goes_in_order_and_ahead_of_its_ready_head(crm):
    emit_numbers(3, stream="s"), api.flush()
    emit(3, stream="s", priority=9)
    Message.objects.owed().update(line="ready")
    api.replay(Message.objects.all(), actor="ada")
    api.flush()
    assert numbers(crm) == [0, 1, 2, 0, 1, 2, 3]


@pytest.mark.parametrize("hurried", [False, True])
def test_a_replay_waits_for_a_later_message_of_its_stream_that_is_in_flight(crm, clock, hurried):
    first = emit(0, stream="s")
    api.flush()
    emit(1, stream="s"), emit(2, stream="s")
    with Gate() as gate:
        crm.script(gate)
        with in_background(api.flush):
            until(lambda: len(crm.requests) == 2)
            api.replay(first, actor="ada")
            if hurried:
                api.retry(first, actor="ada")
            api.flush()
            assert numbers(crm) == [0, 1]
            gate.opened.set()
    clock.shift(30)
    api.flush()
    assert numbers(crm) == [0, 1, 0, 2]


def test_the_command_replays_by_key_or_by_time(crm):
    emit(key="a"), emit(key="b"), api.flush()
    assert run("replay", "--remote", "crm", "--since", "2001-01-01", "--dry-run") == "2 would be owed again.\n"
    assert run("replay", "--remote", "crm", "--since", "2001-01-01", "--until", "2001-01-02 10:00") == "0 owed again.\n"
    for arguments, cause in ((["a", "c"], "key 'c'"), ([], "--since"), (["--since", "noon"], "not a time")):
        with pytest.raises(CommandError, match=cause):
            run("replay", "--remote", "crm", *arguments)
    assert (run("replay", "--remote", "crm", "a"), Message.objects.owed().get().key) == ("1 owed again.\n", "a")


@pytest.mark.parametrize(
    ("answer", "ok", "said"),
    [
        (200, True, "answered HTTP 200"),
        (405, True, "is reachable"),
        (401, False, "Check its credentials"),
        (Response(302, headers={"Location": "/elsewhere"}), False, "redirects are not followed"),
        (503, False, "HTTP 503"),
    ],
)
def test_testing_a_remote_says_what_it_answered_and_sends_none_of_its_work(stored, answer, ok, said):
    emit()
    stored.script(answer)
    finding = api.check_remote("crm", actor="ada")
    [request] = stored.requests
    assert (finding.ok, said in finding.text) == (ok, True)
    assert (request.method, request.headers["Authorization"], remote().breakers) == (
        "GET",
        "Bearer the-token",
        {},
    )


def test_a_test_says_why_there_was_no_answer_and_keeps_to_the_address_rules(client, root, stored):
    with Receiver() as gone:
        api.save_remote("gone", actor="ada", url=gone.url)
    with pytest.raises(CommandError, match="gone did not answer: Connection refused"):
        run("remote", "test", "gone")
    assert "crm answered HTTP 200" in act(client, REMOTES, "test", remote(), from_row=1).content.decode()
    assert "exactly one remote" in act(client, REMOTES, "test", remote(), remote("gone")).content.decode()
    type(remote()).objects.update(source="admin")
    assert "not a public address" in act(client, REMOTES, "test", remote()).content.decode()
    assert len(stored.requests) == 1


def test_a_test_message_goes_first_and_a_refusal_names_its_cause(client, root, crm, declare):
    declare(CONCURRENCY=1)
    emit()
    answer = act(client, REMOTES, "send_test", remote(), confirmed=1, path="/ping")
    assert row_url(Message.objects.latest("pk")) in answer.content.decode()
    api.flush()
    assert (crm.requests[0].path, crm.requests[0].json()["type"]) == ("/ping", "waybill.test")
    assert act(client, REMOTES, "send_test", remote(), confirmed=1, path="/../x").context["form"].errors
    api.set_mode("crm", "off", actor="ada")
    with pytest.raises(CommandError, match="is off"):
        run("remote", "send-test", "crm")


def test_a_rotation_never_breaks_a_receiver_and_never_shows_a_secret(client, root, stored, caplog):
    responses = [act(client, REMOTES, "rotate", remote(), confirmed=1, secret=f" {NEW}\n") for _ in range(2)]
    assert accepted(stored, OLD, NEW) == [True, True]
    assert "Retire old secrets" in page(client, row_url(remote()))
    responses.append(act(client, REMOTES, "rotate", remote(), confirmed=1, secret=f"{NEW}!"))
    assert "followed by base64" in responses[-1].content.decode()
    responses.append(act(client, REMOTES, "retire", remote(), confirmed=1))
    assert (accepted(stored, OLD, NEW), remote().get_endpoint().token) == ([False, True], "the-token")
    entries = list(AuditEntry.objects.order_by("pk").values_list("action", "detail"))
    assert [action for action, _ in entries] == ["added", "rotated its secret", "retired its old secrets"]
    text = "".join(each.content.decode() for each in responses) + str(entries) + caplog.text
    assert (OLD[6:] in text, NEW[6:] in text) == (False, False)


def test_the_command_makes_a_secret_and_shows_it_once(stored, declare):
    made = run("remote", "rotate", "crm").split("now: ")[1].split()[0]
    assert run("remote", "retire", "crm") == "1 retired.\n"
    assert accepted(stored, OLD, made) == [False, True]
    with pytest.raises(CommandError, match="retire the old ones first"):
        [run("remote", "rotate", "crm") for _ in range(5)]
    declare("fixed", URL=stored.url)
    with pytest.raises(CommandError, match="change it there"):
        run("remote", "rotate", "fixed")


@pytest.mark.parametrize("through", ["form", "action", "code"])
def test_an_error_report_contains_no_secret(client, root, stored, declare, monkeypatch, through):
    typed, declared = new_secret(), new_secret()
    declare("fixed", URL=stored.url, TOKEN=declared[6:], SIGNING_SECRETS=[declared])
    monkeypatch.setattr(vault, "seal", lambda secrets: 1 / 0)
    client.raise_request_exception = False
    if through == "code":
        try:
            api.rotate_secret("crm", typed, actor="ada")
        except ZeroDivisionError:
            request, error = None, sys.exc_info()
    else:
        if through == "form":
            response = client.post(row_url(remote()), DEFAULTS | {"url": stored.url, "signing_secrets": typed})
        else:
            response = act(client, REMOTES, "rotate", remote(), confirmed=1, secret=typed)
        request, error = response.wsgi_request, response.exc_info
    # Skip this test's own frame, which contains the secrets.
    reporter = ExceptionReporter(request, error[0], error[1], error[2].tb_next, is_email=True)
    report = reporter.get_traceback_html() + reporter.get_traceback_text()
    assert "ZeroDivisionError" in report
    assert [secret for secret in (typed, declared, OLD) if secret[6:] in report] == []


def test_a_change_in_the_admin_is_written_to_one_log(client, root, stored):
    client.post(row_url(remote()), DEFAULTS | {"url": stored.url, "timeout": 5, "reason": "Slow"})
    assert (AuditEntry.objects.get(action="changed").reason, LogEntry.objects.count()) == ("Slow", 0)
