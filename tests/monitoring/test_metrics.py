import ast
import logging
import re
from datetime import timedelta

import pytest
from django.apps import apps
from django.db import transaction
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from outbox import api
from outbox.core.outcomes import Done
from outbox.models import Attempt, Message, Tally
from outbox.monitoring import retention, tallies
from outbox.transport.fakes import Response
from tests import clocks
from tests.monitoring.troubles import ADMINS, break_down, park, run_every_job, trouble_escrow
from tests.support.helpers import emit, emit_numbers, in_background, race, remote
from tests.support.processes import ROOT

clock = clocks.clock

TOKEN = "the-metrics-token"
CRM = {"kind": "messages", "remote": "crm"}


@pytest.fixture
def scrape(client, settings, crm):
    """Scrapes, and returns a function that gives a sample's value."""
    settings.OUTBOX |= {"METRICS_TOKEN": f"{TOKEN}\n"}

    def scrape():
        response = client.get("/outbox/metrics", headers={"Authorization": f"Bearer {TOKEN}"})
        assert response["Content-Type"].startswith("text/plain; version=0.0.4")
        samples = [
            each for family in text_string_to_metric_families(response.content.decode()) for each in family.samples
        ]
        values = {(each.name, frozenset(each.labels.items())): each.value for each in samples}
        assert len(values) == len(samples)
        return lambda name, /, **labels: values[f"waybill_{name}", frozenset(labels.items())]

    return scrape


def test_metrics_need_the_token_and_are_off_without_one(client, root, settings):
    def answer(header, url="/outbox/metrics"):
        response = client.get(url, headers={"Authorization": header})
        return response.status_code, b"waybill_" in response.content

    assert answer("Bearer ") == answer("") == (404, False)
    settings.OUTBOX = {"METRICS_TOKEN": TOKEN}
    for header in ("", "Bearer", "Bearer ", f"Bearer {TOKEN}x", f"Basic {TOKEN}", TOKEN, "Bearer \xe9"):
        assert answer(header, f"/outbox/metrics?token={TOKEN}") == (401, False)
    client.logout()
    assert answer(f"Bearer {TOKEN}") == answer(f"bearer  {TOKEN} ", "/outbox/metrics/") == (200, True)


def test_metrics_cover_every_app_and_work_with_no_cluster(scrape, crm, clock):
    trouble_escrow()
    park(crm, 2)
    break_down(crm)
    clock.shift(100)
    value = scrape()
    assert [value("waiting", **CRM), value("in_flight", **CRM), value("remote_down", remote="crm")] == [3, 0, 1]
    assert 100 < value("oldest_owed_age_seconds", **CRM) < 200
    assert value("needing_attention", **CRM, trouble="parked") == 2
    assert [value("attempts_total", **CRM, outcome=each) for each in ("done", "wait", "refused")] == [0, 3, 2]
    assert value("needing_attention", kind="crossings", remote="casino", trouble="review") == 1
    assert value("needing_attention", kind="crossings", remote="casino", trouble="flagged") == 0
    assert value("attempts_total", kind="crossings", remote="casino", outcome="done") >= 1
    assert (value("healthy"), value("job_stale", name="escrow.poll")) == (0, 1)
    run_every_job()
    value = scrape()
    assert (value("healthy"), value("job_stale", name="escrow.poll"), value("open_alerts") > 0) == (1, 0, True)


def test_counters_outlast_retention(scrape, crm, clock):
    def counters():
        value = scrape()
        buckets = [value("request_duration_seconds_bucket", **CRM, le=bound) for bound in ("0.1", "10.0", "+Inf")]
        others = (value("request_duration_seconds_sum", **CRM), value("last_success_timestamp_seconds", **CRM))
        return value("attempts_total", **CRM, outcome="done"), buckets, others

    crm.script(Response(delay=0.11))
    for _ in range(4):
        emit_numbers(2)
        api.flush()
        clock.shift(1500)
    done, buckets, (seconds, _at) = before = counters()
    assert (done, buckets[0] < 8, buckets[1:], seconds >= 0.11) == (8, True, [8, 8], True)
    for hours in (0, 3, 24, 24 * 400):
        clock.shift(timedelta(hours=hours))
        retention.prune()
        assert counters() == before
    assert (Attempt.objects.count(), Message.objects.count(), Tally.objects.count()) == (0, 0, 1)


def log_one(ago=0):
    Attempt.log({remote(): [(Message(pk=1), Done(), None)]}, timezone.now() - timedelta(hours=ago))


def test_no_count_is_lost_among_writers_and_folds_and_none_is_kept_from_a_rollback(scrape):
    def write():
        for number in range(30):
            with transaction.atomic():
                log_one(ago=number % 2 * 30)
                transaction.set_rollback(number % 3 == 0)

    api.is_enabled("crm")
    race(write, write, write, *[lambda: [retention.prune() for _ in range(5)]] * 2)
    assert scrape()("attempts_total", **CRM, outcome="done") == Attempt.objects.count() == 60


@pytest.mark.only_on("postgres")
def test_counting_never_waits_for_another_writer(crm):
    api.is_enabled("crm")
    log_one()
    with transaction.atomic():
        log_one()
        with in_background(log_one) as other:
            other.result(30)
    assert tallies.totals()["outbox.message", remote().pk]["done"] == 3


def test_an_idle_system_logs_nothing_and_no_table_grows(crm, clock, caplog, settings, mailoutbox):
    def sizes():
        return {model: model._base_manager.count() for model in apps.get_models()}

    settings.ADMINS = ADMINS
    emit()
    park(crm)
    run_every_job(), run_every_job()
    before = sizes()
    caplog.clear(), mailoutbox.clear()
    with caplog.at_level(logging.DEBUG, "waybill"):
        for seconds in (10, 10, 50, 50):
            clock.shift(seconds)
            run_every_job()
    assert (sizes(), caplog.records, mailoutbox) == (before, [], [])


def log_events():
    for path in (path for package in ("outbox", "escrow", "capabilities") for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and re.fullmatch(r"log\.(info|warning|exception)", ast.unparse(node.func)):
                yield getattr(node.args[0], "value", ast.unparse(node))


def test_log_events_have_fixed_names_that_the_manual_gives():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    events = set(log_events())
    assert "alert.started" in events
    assert sorted(name for name in events if f"`{name}`" not in manual) == []
