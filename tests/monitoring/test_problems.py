"""The overview, the list of remotes, `outbox status`, the metrics and the alerts agree on what is wrong."""

import pytest
from django.urls import reverse

from outbox import api
from outbox.core.budget import Budget
from outbox.core.leases import from_now
from outbox.messages import emitting, storing
from outbox.models import Alert, Heartbeat, Message, Remote
from outbox.monitoring import metrics, status
from outbox.monitoring.alerts import findings, watcher
from outbox.transport.fakes import Response
from tests.monitoring.troubles import ATTENTION, OVERVIEW, break_down, links, part, run_every_job, words
from tests.support.helpers import emit, emit_numbers, remote
from tests.support.pages import page, row_url

REMOTES = "/office/outbox/remote/"


@pytest.fixture
def headline(client, root, crm, clock):
    """What the overview says is wrong, after so many seconds with live workers. Empty if all is well."""
    run_every_job()

    def headline(seconds=0):
        clock.shift(seconds)
        Heartbeat.objects.update(beat_at=from_now(0))
        watcher.watch(Budget(5))
        html = page(client, OVERVIEW)
        said = words(part(html, "outages") + part(html, "alerting"))
        assert ("All is well" in html) == status.report()["all_is_well"] == (not said)
        return said

    return headline


def test_a_remote_that_answers_500_alerts_in_a_minute_and_stays_failing_until_it_is_mended(headline, client, crm):
    crm.default = 500
    emit_numbers(200)
    api.flush(timeout=120)
    said = "crm is failing Messages to be tried again: 200. Successes in the last 5 minutes: 0. Last error: HTTP 500."
    assert headline() == said
    assert headline(61) == f"{said} 1 alert is open"
    assert headline(3600).startswith(said)
    assert (Alert.objects.open().get().key, Message.objects.needing_attention().count()) == ("remote.failing.crm", 0)
    assert all('outbox-bad">Failing' in page(client, url) for url in (OVERVIEW, REMOTES, row_url(remote())))
    assert client.get(REMOTES, {"health": "failing"}).context["cl"].result_count == 1
    attempts = dict(links(page(client, row_url(remote()))))["See its failed attempts"]
    assert client.get(attempts).context["cl"].result_count == 200
    assert status.report()["remotes"][0]["state"] == "failing"
    assert b'waybill_remote_failing{remote="crm"} 1.0' in metrics.text()
    assert [client.get(reverse("outbox:health") + query).status_code for query in ("", "?alerts")] == [200, 503]
    crm.default = 200
    api.flush(timeout=120)
    assert headline() == "1 alert is open crm is failing"
    assert "Nothing else needs attention" in page(client, ATTENTION)
    assert headline(61) == ""


@pytest.mark.parametrize(("failures", "successes", "is_failing"), [(7, 3, True), (7, 8, False), (2, 0, False)])
def test_a_remote_is_failing_only_if_it_mostly_fails(headline, crm, failures, successes, is_failing):
    crm.script(*[500] * failures)
    emit_numbers(failures + successes)
    api.flush()
    assert bool(headline()) == is_failing


def test_one_message_that_keeps_failing_is_reported_long_before_it_parks(headline, crm, clock):
    crm.default = 500
    emit()
    for _ in range(3):
        api.flush()
        clock.move_to(Message.objects.get().due_at)
    assert headline().startswith("crm is failing")


@pytest.mark.parametrize("how", ["off", "withdrawn"])
def test_a_remote_that_is_sent_nothing_is_a_problem_only_while_it_has_a_backlog(headline, client, settings, how):
    emit(), api.flush()
    message = emit()
    if how == "off":
        api.set_mode("crm", "off", actor="ada")
    else:
        settings.OUTBOX = {"REMOTES": {}}
    assert "and has a backlog" in headline()
    assert client.get(REMOTES, {"health": "stranded"}).context["cl"].result_count == 1
    api.discard(message, actor="ada", reason="Stale")
    assert headline() == ""


def test_a_long_retry_after_is_a_problem(headline, crm):
    crm.default = Response(429, headers={"Retry-After": "600"})
    emit()
    api.flush()
    assert headline().startswith("crm has asked us to wait")


def test_someone_who_may_not_see_a_problem_is_not_told_that_all_is_well(headline, client, staff, crm):
    break_down(crm)
    staff("view_message")
    assert words(part(page(client, OVERVIEW), "calm")).startswith("Nothing that is shown here needs attention")
    Alert.objects.create(key="remote.down.crm", title="crm is down", seen_at=from_now(0), started_at=from_now(0))
    html = page(client, OVERVIEW)
    assert (words(part(html, "alerting")), part(html, "calm"), "crm" in html) == ("1 alert is open", "", False)


def test_many_failing_remotes_are_a_few_lines_and_alerts_and_customers_are_none(headline, client, crm):
    sources = ["api"] * 30 + ["customer"] * 3
    rows = Remote.objects.bulk_create(Remote(name=f"r{n}", source=each, url=crm.url) for n, each in enumerate(sources))
    storing.store_copies([row.pk for row in rows], emitting.draft("/", {}))
    Message.objects.update(attempts=5, last_error="HTTP 500")
    assert headline().count("is failing") == 5
    text, url = links(part(page(client, OVERVIEW), "outages"))[-1]
    assert (text, client.get(url).context["cl"].result_count) == ("25 more remotes are failing", 30)
    titles = [each.title for each in findings.of_remotes()]
    assert (len(titles), titles[-1]) == (21, "Other remotes that are failing: 10")


def test_a_quiet_remote_is_not_failing_for_one_bad_message_once_others_arrive(headline, crm, clock):
    crm.default = 500
    bad = emit()
    for _ in range(4):
        clock.move_to(Message.objects.get(pk=bad.pk).due_at)
        api.flush()
    crm.default = 200
    emit(), api.flush()
    assert headline(600) == ""


@pytest.mark.parametrize("how", ["retried", "rescheduled"])
def test_a_remote_is_not_failing_for_a_backlog_that_staff_have_dealt_with(headline, crm, clock, how):
    crm.default = 500
    emit_numbers(20)
    api.flush()
    clock.shift(600)
    crm.default = 200
    first, *_rest = Message.objects.order_by("pk")
    api.reschedule(Message.objects.exclude(pk=first.pk), from_now(86_400), actor="ada")
    if how == "retried":
        api.flush()
        api.reschedule(Message.objects.owed(), from_now(0), actor="ada")
    assert headline() == ""
