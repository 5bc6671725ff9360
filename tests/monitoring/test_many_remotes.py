"""Monitoring and the staff's lists stay the same size, however many remotes there are."""

import pytest
from django.db import connection
from django.db.models.signals import post_init
from django.test.utils import CaptureQueriesContext

from outbox import api
from outbox.core import clock as time
from outbox.core.budget import Budget
from outbox.core.outcomes import Done
from outbox.messages import emitting, storing
from outbox.models import Alert, Attempt, Message, Remote
from outbox.monitoring import metrics, status
from outbox.monitoring.alerts import findings, watcher
from tests.monitoring.troubles import OVERVIEW, park, part, words
from tests.support.pages import page


def add(count, source, server):
    """Remotes that are down, each with one message owed and one attempt."""
    down = {"down_since": time.now(), "probe_at": time.now(), "last_error": "HTTP 503"}
    first = Remote.objects.count()
    rows = [Remote(name=f"{source}{first + n}", source=source, url=server.url, **down) for n in range(count)]
    Remote.objects.bulk_create(rows)
    storing.store_copies([row.pk for row in rows], emitting.draft("/", {}))
    for row in rows:
        Attempt.log({row: [(Message(pk=0), Done(), None)]}, time.now())


@pytest.fixture
def many(crm, db):
    add(60, "api", crm), add(30, "customer", crm)
    api.is_enabled("crm")


def test_metrics_name_fifty_remotes_and_count_the_rest_in_two_groups(many, crm):
    before = metrics.text().decode()
    add(40, "api", crm), add(40, "customer", crm)
    text = metrics.text().decode()
    assert len(text.splitlines()) == len(before.splitlines())
    for group, count in (("(others)", 51), ("(customers)", 70), ("api0", 1), ("crm", 0)):
        assert f'waybill_waiting{{kind="messages",remote="{group}"}} {count}.0' in text
        assert f'waybill_remote_down{{remote="{group}"}} {count}.0' in text
        assert f'waybill_attempts_total{{kind="messages",outcome="done",remote="{group}"}} {count}.0' in text
    report = status.report()
    assert (len(report["remotes"]), report["remotes_not_listed"], report["work"][0]["waiting"]) == (50, 51, 170)


def test_twenty_remotes_have_alerts_of_their_own_and_customers_have_none(many, clock):
    for mode, prefix, rest in (("active", "remote.down.", "(others)"), ("paused", "messages.overdue", "")):
        Remote.objects.update(mode=mode)
        for _ in range(3):
            clock.shift(4 * 3600)
            watcher.watch(Budget(5))
        titles = dict(Alert.objects.open().values_list("key", "title"))
        assert len(titles) == findings.MAX_SEPARATE + 1
        assert [key for key in titles if not key.startswith(prefix) or "customer" in key] == []
        assert titles[prefix + rest] in {"Other remotes that are down: 40", "Messages are overdue"}


def test_the_overview_finds_the_remote_in_trouble_and_a_list_can_be_filtered_by_any(client, root, crm):
    park(crm)
    Remote.objects.bulk_create(Remote(name=f"a{number}", url=crm.url) for number in range(80))
    shown = part(page(client, OVERVIEW), "remotes")
    assert ('id="remote-crm"' in shown, "56 less urgent remotes" in words(shown)) == (True, True)
    listed = client.get("/office/outbox/message/", {"remote__id__exact": Remote.objects.latest("pk").pk})
    assert (listed.context["cl"].result_count, len(listed.context["cl"].filter_specs[1].lookup_choices)) == (0, 51)


def test_no_page_or_check_reads_more_rows_or_makes_more_queries_for_more_remotes(many, crm, client, root):
    def cost():
        made = []
        post_init.connect(note := lambda **arguments: made.append(1), Remote)
        with CaptureQueriesContext(connection) as queries:
            metrics.text(), status.report(), list(findings.of_remotes()), findings.of_work()
            for name in ("overview", "attention", "message", "attempt", "remote"):
                page(client, f"/office/outbox/{name}/")
        post_init.disconnect(note, Remote)
        return len(made), len(queries)

    cost()
    before = cost()
    add(40, "api", crm), add(40, "customer", crm)
    assert cost() == before
