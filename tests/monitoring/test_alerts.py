import dataclasses
import socket
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from escrow.testing import practising
from outbox import api, signals
from outbox.core import jobs
from outbox.core.budget import Budget
from outbox.engine.runs import run_once
from outbox.models import Alert, Message
from outbox.monitoring import panels, status
from outbox.monitoring.alerts import notifications
from outbox.monitoring.alerts.watcher import WATCH
from outbox.site import supervisor
from outbox.transport.fakes import Receiver, Response
from tests import clocks
from tests.monitoring.troubles import (
    ADMINS,
    OVERVIEW,
    break_down,
    drain,
    park,
    part,
    run_every_job,
    trouble_escrow,
    words,
)
from tests.support.helpers import emit, race, remote
from tests.support.pages import MARKUP, page, row_url
from tests.support.processes import free_port

clock = clocks.clock

HOURS = 4 * 3600


def mail_through(settings, backend, **options):
    """As a host does: by MAILERS from Django 6.1, and by the EMAIL_ settings before."""
    backend = f"django.core.mail.backends.{backend}.EmailBackend"
    if hasattr(settings, "MAILERS"):
        settings.MAILERS = {"default": {"BACKEND": backend, "OPTIONS": options}}
        return
    for name, value in {"backend": backend, **options}.items():
        setattr(settings, f"EMAIL_{name.upper()}", value)


def watch():
    jobs.registry[WATCH].run(Budget(5))


@pytest.fixture
def subjects(crm, settings, mailoutbox, clock):
    """`subjects(10, 60)` waits so long before each of two checks, and returns the subjects of the new mail."""
    settings.ADMINS, settings.EMAIL_SUBJECT_PREFIX = ADMINS, ""

    def subjects(*waits, look=watch):
        before = len(mailoutbox)
        for seconds in waits or [0]:
            clock.shift(seconds)
            look()
        return [mail.subject for mail in mailoutbox[before:]]

    return subjects


@pytest.fixture
def chat(crm, declare, settings):
    with Receiver() as receiver:
        declare("chat", URL=receiver.url)
        settings.OUTBOX |= {"ALERT_REMOTE": "chat", "ALERT_PATH": "alerts", "ADMIN_URL": "https://ops.example/office"}
        yield receiver


def recover(receiver):
    receiver.default = 200
    api.retry(Message.objects.all(), actor="ada")
    api.flush()


def test_many_parked_messages_are_one_alert_that_goes_out_once_on_every_channel_and_clears_once(
    subjects, crm, chat, heard, mailoutbox, client, root
):
    started, cleared = heard(signals.alert_started), heard(signals.alert_cleared)
    park(crm, 200)
    assert subjects(0, 10, 3600) == ["Parked messages: 200"]
    park(crm, 5)
    assert subjects(10) == []
    url = "https://ops.example/office/outbox/message/?figure=messages.parked"
    assert mailoutbox[0].to == ["ada@example.com"]
    assert [text for text in ("Remotes: crm", "HTTP 410", "retry them", url) if text not in mailoutbox[0].body] == []
    assert "Parked messages: 205 Open" in words(part(page(client, OVERVIEW), "alerts"))
    assert "/office/outbox/message/?figure=messages.parked" in page(client, row_url(Alert.objects.get()))
    recover(crm)
    assert subjects(0, 50) == []
    assert subjects(10, 10, 3600) == ["Cleared: Parked messages: 205"]
    api.flush()
    first, second = (request.json() for request in chat.requests)
    assert (first["type"], second["type"], first["id"], first["url"]) == (
        "alert.started",
        "alert.cleared",
        second["id"],
        url,
    )
    assert chat.requests[0].path == "/alerts"
    assert [[call["alert"].key for call in calls] for calls in (started, cleared)] == [["messages.parked"]] * 2


def test_a_brief_failure_raises_no_alert_and_an_outage_raises_one(subjects, crm):
    break_down(crm)
    assert subjects(0, 30) == []
    recover(crm)
    assert (subjects(10, 600), Alert.objects.count()) == ([], 0)
    break_down(crm)
    assert subjects(61, 600) == ["crm is down"]
    recover(crm)
    assert subjects(0, 60) == ["Cleared: crm is down"]


def test_trouble_that_flaps_alerts_less_and_less_often(subjects, crm):
    told = []
    for _ in range(12):
        park(crm)
        told += subjects(10)
        recover(crm)
        told += subjects(10, 70, 70)
    assert told == ["Parked messages: 1", "Cleared: Parked messages: 1"] * 2 + ["Parked messages: 1"]
    assert subjects(120) == ["Cleared: Parked messages: 1"]


def test_a_poll_that_keeps_failing_alerts_though_each_failure_is_new(subjects):
    with practising("casino") as casino:
        casino.routes = lambda: {"/api/games/escrow/pending": lambda request: Response(500)}
        assert subjects(0, 25, 25, look=lambda: (drain(), watch())) == []
        assert subjects(25, 25, look=lambda: (drain(), watch())) == ["Failing polls: 1"]


def test_a_series_of_brief_troubles_raises_no_alert(subjects, crm, monkeypatch):
    messages = panels.registry["messages"]
    patient = dataclasses.replace(messages.troubles[0], alert_after=60)
    monkeypatch.setitem(panels.registry, "messages", dataclasses.replace(messages, troubles=[patient]))
    for _ in range(5):
        recover(crm)
        park(crm)
        assert subjects(30) == []
    assert subjects(31) == ["Parked messages: 1"]


def test_alerts_that_start_together_share_a_mail_whose_subject_has_no_outside_text(subjects, mailoutbox, settings):
    settings.ADMINS, admins = [], settings.ADMINS
    trouble_escrow()
    Alert.objects.all().delete()
    settings.ADMINS = admins
    assert subjects(61) == ["Parked messages: 1, and 4 more"]
    assert ("Crossings to review: 1" in mailoutbox[0].body, MARKUP in mailoutbox[0].body) == (True, True)
    assert mailoutbox[0].message().get_content_type() == "text/plain"


def test_concurrent_watchers_notify_once(subjects, crm, chat, heard):
    started, cleared = heard(signals.alert_started), heard(signals.alert_cleared)
    park(crm)
    assert subjects(0, look=lambda: race(*[watch] * 4)) == ["Parked messages: 1"]
    recover(crm)
    assert subjects(0, 61, look=lambda: race(*[watch] * 4)) == ["Cleared: Parked messages: 1"]
    assert (len(started), len(cleared), remote("chat").messages.count()) == (1, 1, 2)


@pytest.mark.parametrize(
    "look", [lambda: call_command("outbox", "watch"), supervisor.alert_if_dead], ids=["cron", "up"]
)
def test_a_dead_cluster_is_reported_from_outside_and_clears_when_it_returns(subjects, crm, chat, look):
    run_every_job()
    emit()
    assert subjects(0, 600, look=look) == []
    assert subjects(60, 60, look=look) == ["Workers are not running"]
    assert ([request.json()["key"] for request in chat.requests], crm.requests) == (["workers.stale"], [])
    assert subjects(100, 100, look=drain) == []
    assert subjects(0, 10, 55, 10, look=run_every_job) == ["Cleared: Workers are not running"]


def test_neither_a_cluster_that_is_starting_nor_having_none_is_an_alert(subjects):
    assert (subjects(0, 600, 600, look=drain), Alert.objects.count()) == ([], 0)
    assert subjects(0, look=lambda: run_once(jobs.registry[WATCH])) == []
    assert (subjects(5, 10, look=run_every_job), Alert.objects.count()) == ([], 0)


def test_a_job_that_keeps_raising_alerts(subjects, monkeypatch):
    monkeypatch.setitem(jobs.registry, "broken", jobs.Job(name="broken", run=lambda budget: 1 / 0, every=30))
    said = subjects(0, 10, 35, 35, look=lambda: [run_once(job) for job in jobs.registry.values()])
    assert said == ["The job broken is failing"]


@pytest.mark.parametrize("answer", [410, 503])
def test_an_alert_that_cannot_be_delivered_raises_no_alert(subjects, crm, chat, answer):
    chat.default = answer
    [message] = park(crm)
    assert subjects(*[5] * 5, 120, look=drain) == ["Parked messages: 1"]
    assert remote("chat").is_down or remote("chat").messages.needing_attention().exists()
    api.discard(message, actor="ada", reason="Stale")
    assert subjects(0, 120, 120, 120, look=drain) == ["Cleared: Parked messages: 1"]
    assert (Alert.objects.count(), remote("chat").messages.count()) == (1, 2)


def test_the_alert_remote_is_watched_for_its_other_work(subjects, chat):
    break_down(chat, "chat")
    assert subjects(61) == ["chat is down"]


def test_mail_that_fails_is_logged_once_and_sent_when_it_can_be_and_stops_no_other_channel(
    subjects, crm, settings, heard, caplog
):
    def raising(**arguments):
        raise RuntimeError

    started = heard(signals.alert_started)
    mail_through(settings, "smtp", host="127.0.0.1", port=free_port())
    settings.OUTBOX |= {"ALERT_REMOTE": "missing"}
    signals.alert_started.connect(raising)
    park(crm)
    caplog.clear()
    assert subjects(0, 61, 61) == []
    signals.alert_started.disconnect(raising)
    events = [record.event for record in caplog.records if getattr(record, "event", "").startswith("alert.")]
    assert (events, len(started)) == (["alert.started", "alert.message_failed", "alert.mail_failed"], 1)
    assert "ConnectionRefusedError" in Alert.objects.get().mail_error
    mail_through(settings, "locmem")
    assert (subjects(61, 61), Alert.objects.get().mail_error) == (["Parked messages: 1"], "")


def test_a_mail_server_that_never_answers_is_given_up(subjects, crm, settings, monkeypatch):
    monkeypatch.setattr(notifications, "MAIL_TIMEOUT", 0.1)
    park(crm)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        mail_through(settings, "smtp", host="127.0.0.1", port=silent.getsockname()[1])
        watch()
    assert "timed out" in Alert.objects.get().mail_error


def test_an_alert_that_clears_while_its_first_mail_is_being_sent_gets_its_second(subjects, crm, monkeypatch, clock):
    send = notifications._mail_admins

    def slowly(*arguments, **options):
        monkeypatch.setattr(notifications, "_mail_admins", send)
        recover(crm)
        assert subjects(0, 61) == []
        send(*arguments, **options)

    monkeypatch.setattr(notifications, "_mail_admins", slowly)
    park(crm)
    assert subjects(0, 10, 10) == ["Parked messages: 1", "Cleared: Parked messages: 1"]


def test_a_trouble_that_cannot_be_counted_is_an_alert_and_silences_no_other(subjects, crm, monkeypatch):
    broken = panels.Trouble(name="lost", title="Lost letters", rows=lambda: 1 / 0, since="at", advice="")
    panel = panels.Panel(name="post", title="Post", model=Message, owed=None, troubles=[broken])
    monkeypatch.setitem(panels.registry, "post", panel)
    assert subjects() == ["Lost letters cannot be counted"]
    park(crm)
    assert subjects() == ["Parked messages: 1"]


def test_a_backlog_that_is_paused_for_hours_is_one_alert_that_outlasts_an_outage(subjects, crm, mailoutbox, chat):
    api.set_mode("crm", "paused", actor="ada")
    api.set_mode("chat", "paused", actor="ada")
    emit()
    assert subjects(0, 3600, 3600) == []
    assert subjects(HOURS, 600, HOURS, HOURS) == ["Messages for crm are overdue"]
    assert "/outbox/message/?figure=messages.owed.crm" in mailoutbox[0].body
    api.set_mode("crm", "active", actor="ada")
    break_down(crm)
    assert subjects(0, 15, 120, 120) == ["crm is down"]
    recover(crm)
    assert subjects(0, 60) == ["Cleared: Messages for crm are overdue, and 1 more"]


def test_what_has_an_alert_of_its_own_or_is_scheduled_is_not_overdue(subjects, crm, chat):
    park(crm)
    emit(not_before=timezone.now() + timedelta(days=1))
    break_down(chat, "chat")
    assert subjects(0, 60, HOURS, HOURS) == ["Parked messages: 1", "chat is down"]
    chat.default = 200
    api.retry(remote("chat").messages.owed().order_by("pk")[:1].get(), actor="ada")
    api.flush()
    assert subjects(0, 60, 600) == ["Cleared: chat is down"]


def test_a_replayed_message_is_owed_from_then_on(subjects, crm, clock):
    def oldest():
        return (timezone.now() - status.by_kind()["messages"][remote().pk].oldest_at).total_seconds()

    delivered = emit()
    api.flush()
    api.set_mode("crm", "paused", actor="ada")
    clock.shift(timedelta(days=2))
    api.replay(delivered, actor="ada")
    assert (0 <= oldest() < 3600, subjects(0, 600)) == (True, [])


def test_a_check_of_an_idle_system_writes_nothing_and_groups_nothing(subjects):
    watch()
    with CaptureQueriesContext(connection) as queries:
        watch()
    assert [each["sql"] for each in queries if not each["sql"].startswith("SELECT") or "GROUP BY" in each["sql"]] == []
