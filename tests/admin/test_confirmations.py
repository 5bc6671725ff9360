"""A confirmation acts once, and only on what its page showed."""

from datetime import timedelta

import pytest
from django.core.management import CommandError
from django.test import Client
from django.utils import timezone

from outbox import api
from outbox.admin import confirmations
from outbox.admin.confirmations import narrow
from outbox.models import AuditEntry, Confirmation, Message
from outbox.monitoring import retention
from outbox.remotes.lookup import get_remote
from tests.support.helpers import command, emit, emit_numbers, fresh, numbers, race, remote
from tests.support.pages import act, confirm, kept, page, row_url, said

MESSAGES, REMOTES = "/office/outbox/message/", "/office/outbox/remote/"


@pytest.mark.parametrize(
    ("action", "answer", "state"), [("retry", 410, "parked"), ("discard", 410, "parked"), ("replay", 200, "delivered")]
)
def test_rows_that_match_only_after_the_question_are_skipped(client, root, crm, clock, action, answer, state):
    crm.default = answer
    late = emit(not_before=timezone.now() + timedelta(seconds=60))
    shown = emit_numbers(2)
    api.flush()
    asked = act(client, f"{MESSAGES}?state__exact={state}", action, shown[0], select_across=1, index=0)
    assert asked.context["title"] == f"{action.title()} 2 messages?"
    clock.shift(61)
    api.flush()
    assert "2 messages " in confirm(client, asked, reason="Why").text
    assert set(AuditEntry.objects.values_list("subject_id", flat=True)) == {each.pk for each in shown}
    assert fresh(late).state == state


def test_a_second_click_does_nothing(client, root, crm):
    asked = act(client, REMOTES, "send_test", get_remote("crm"))
    confirm(client, asked, path="/")
    assert "had already been confirmed" in confirm(client, asked, path="/").text
    assert Message.objects.count() == 1


def test_of_two_clicks_at_once_one_acts(client, root, crm):
    asked, other = act(client, REMOTES, "send_test", get_remote("crm")), Client()
    other.force_login(root)
    data = kept(asked) | {"confirmed": 1, "path": "/"}
    race(lambda: client.post(REMOTES, data), lambda: other.post(REMOTES, data))
    assert Message.objects.count() == 1


def test_a_replay_is_not_repeated_by_a_second_click_or_a_second_tab(client, root, crm):
    message = emit()
    api.flush()
    first, second = (act(client, MESSAGES, "replay", message) for _ in range(2))
    answers = [(confirm(client, asked).text, api.flush())[0] for asked in (first, first, second)]
    assert numbers(crm) == [0, 0]
    assert ("had already been confirmed" in answers[1], "Nothing was done" in answers[2]) == (True, True)


def test_a_page_that_was_sent_back_for_a_reason_still_acts_once(client, root, crm):
    message = emit()
    asked = act(client, MESSAGES, "discard", message)
    again = confirm(client, asked, reason=" ")
    assert "1 message was discarded" in confirm(client, again, reason="Stale").text
    assert "had already been confirmed" in confirm(client, asked, reason="Stale").text


def test_nothing_is_done_without_a_confirmation_or_with_that_of_another_action(client, root, crm):
    message = emit()
    other = kept(act(client, MESSAGES, "retry", message))["confirmation"]
    for more in ({}, {"confirmation": other}, {"confirmation": "x"}):
        data = {"action": "discard", "_selected_action": message.pk, "confirmed": 1, "reason": "Why", **more}
        assert client.post(MESSAGES, data, follow=True).status_code == 200
    assert fresh(message).state == "pending"


def test_a_question_expires_after_a_day(client, root, crm, clock):
    asked = act(client, MESSAGES, "discard", emit())
    clock.shift(86_401)
    assert "over a day old" in confirm(client, asked, reason="Why").text
    assert (retention.prune()["confirmations"], Confirmation.objects.count()) == (1, 0)


def test_a_stale_resume_asks_again_about_a_remote_that_was_switched_off(client, root, crm):
    api.set_mode("crm", "paused", actor="ada")
    asked = act(client, REMOTES, "resume", remote())
    api.set_mode("crm", "off", actor="ada")
    again = [confirm(client, asked) for _ in range(2)][-1]
    assert ("has changed since you were asked" in again.text, remote().mode) == (True, "off")
    confirm(client, again)
    assert remote().mode == "active"


def test_a_question_and_a_result_name_their_rows(client, root, crm):
    rows = [api.emit("crm", "/", {}, key=f"k{n}") for n in range(6)]
    assert "<strong>k0</strong>" in act(client, MESSAGES, "discard", rows[0]).text
    assert "<strong>k0, k1, k2, k3, k4, …</strong>" in act(client, MESSAGES, "discard", *rows).text
    assert ("success", "Paused crm.") in said(act(client, REMOTES, "pause", remote(), confirmed=1))


def test_a_pause_that_loses_at_the_last_moment_is_not_green(client, root, crm, monkeypatch):
    asked, use = act(client, REMOTES, "pause", get_remote("crm")), confirmations.use
    monkeypatch.setattr(confirmations, "use", lambda row: api.set_mode("crm", "paused", actor="grace") and use(row))
    told = said(confirm(client, asked))
    assert ("warning", "Left alone: 1 remote (crm). grace got there first: paused.") in told
    assert "success" not in dict(told)


def test_a_stale_retire_asks_again_after_another_rotation(client, root, receiver):
    api.save_remote("crm", actor="ada", url=receiver.url)
    api.rotate_secret("crm", actor="ada"), api.rotate_secret("crm", actor="ada")
    asked = act(client, REMOTES, "retire", remote())
    api.rotate_secret("crm", actor="bob")
    assert "has changed since you were asked" in confirm(client, asked).text
    assert api.retire_secrets("crm", actor="ada") == 2


def test_more_rows_can_be_confirmed_than_a_statement_has_parameters(crm):
    message, _other = emit_numbers(2)
    assert list(narrow(Message.objects.all(), [message.pk, *range(-300_000, 0)])) == [message]


def test_no_retry_sends_a_message_before_its_time(client, root, crm, clock):
    scheduled = emit(0, key="later", not_before=timezone.now() + timedelta(days=30))
    crm.script(500)
    failing = emit(1)
    api.flush()
    assert act(client, MESSAGES, "retry", scheduled, failing).context["title"] == "Retry 1 message?"
    assert "Nothing was done" in act(client, MESSAGES, "retry", scheduled, confirmed=1).text
    assert 'value="retry"' not in page(client, row_url(scheduled))
    with pytest.raises(CommandError, match="'later' is not to be sent before"):
        command("outbox", "retry", "later")
    assert api.retry(Message.objects.owed(), actor="ada") == 1
    api.flush()
    assert numbers(crm) == [1, 1]
    clock.shift(30 * 86_400)
    api.flush()
    assert numbers(crm) == [1, 1, 0]
