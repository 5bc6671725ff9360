import re
from datetime import timedelta

import pytest
from django.contrib import admin
from django.db import connection
from django.test import RequestFactory
from django.test.utils import CaptureQueriesContext
from django.utils import timezone, translation

from outbox import api
from outbox.admin import board
from outbox.admin.viewer import Viewer
from outbox.core.budget import Budget
from outbox.core.outcomes import Done, Retry
from outbox.models import Attempt, Heartbeat, Message
from outbox.monitoring import metrics, panels, retention, tallies
from outbox.monitoring.alerts import watcher
from outbox.transport.reply import Reply
from tests.benchmarks.seeds import finished
from tests.monitoring.troubles import (
    ATTENTION,
    OVERVIEW,
    break_down,
    links,
    park,
    part,
    run_every_job,
    trouble_escrow,
    words,
)
from tests.support.helpers import Gate, emit, emit_numbers, in_background, remote, sqlite_steps
from tests.support.pages import MARKUP, page


def listed(client, url):
    response = client.get(url)
    assert response.status_code == 200, url
    return len(response.context["cl"].result_list)


def tried(*milliseconds, failed=0, ago=0):
    subject = Message(pk=1)
    tries = [(subject, Done(), Reply(url="", status=200, seconds=each / 1000)) for each in milliseconds]
    tries += [(subject, Retry(error="Lost", delay=0), None)] * failed
    Attempt.log({remote(): tries}, timezone.now() - timedelta(minutes=ago))


@pytest.mark.parametrize("site", ["office", "admin"])
def test_it_is_one_click_from_the_index_of_any_site_and_stays_on_that_site(client, root, crm, site):
    park(crm)
    [url] = [url for text, url in links(page(client, f"/{site}/")) if text == "Overview"]
    found = [url for _text, url in links(page(client, url, refresh=""))]
    assert len(found) > 10
    assert [url for url in found if not url.startswith(f"/{site}/") or client.get(url).status_code != 200] == []


def test_with_no_work_it_says_what_to_do_first(client, root, receiver):
    assert ("Add a remote", "/office/outbox/remote/add/") in links(part(page(client, OVERVIEW), "steps"))
    api.save_remote("shop", actor="ada", url=receiver.url)
    run_every_job()
    html = page(client, OVERVIEW)
    assert "Add a remote Done" in words(html)
    assert "Start the workers Done" in words(html)
    assert "outbox emit shop /hello" in words(html)
    emit(remote="shop")
    html = page(client, OVERVIEW)
    assert (part(html, "steps"), words(part(html, "calm"))[:11]) == ("", "All is well")


def test_dead_workers_are_announced_to_anyone_who_may_see_work(client, staff, crm, clock):
    staff("view_message")
    assert "no heartbeat yet" in words(part(page(client, OVERVIEW), "dead"))
    run_every_job()
    assert part(page(client, OVERVIEW), "dead") == ""
    Heartbeat.objects.filter(job="escrow.poll").update(beat_at=None)
    assert "Some jobs are not running" in part(page(client, OVERVIEW), "dead")
    clock.shift(600)
    html = page(client, OVERVIEW)
    assert re.search("Workers are not running.*qcluster.*10 min ago", words(part(html, "dead")))
    assert ("All is well" in html, 'data-tab="(!) "' in html) == (False, True)


def test_each_figure_links_to_exactly_its_rows(client, root, crm, declare, clock):
    declare("erp", URL=crm.url, CONCURRENCY=2)
    park(crm, 4)
    api.set_mode("crm", "paused", actor="ada")
    emit_numbers(3)
    clock.shift(600)
    emit_numbers(7, "erp")
    crm.default = gate = Gate()
    with in_background(api.flush), gate:
        crm.wait_for(6)
        html = page(client, OVERVIEW)
        for name, waiting, in_flight, attention, owed in (
            ("work/messages", 8, 2, 4, 14),
            ("remote-crm/messages", 3, 0, 4, 7),
            ("remote-erp/messages", 5, 2, 0, 7),
        ):
            _title, *figures = links(part(html, name))
            assert [text for text, _url in figures[:3]] == [str(waiting), str(in_flight), str(attention)]
            assert [listed(client, figures[at][1]) for at in (0, 1, 3)] == [waiting, in_flight, owed]
            assert page(client, figures[2][1]).count('<li id="messages.parked/') == attention
    assert links(part(html, "work/messages"))[4][0] == "10 min"
    assert "Paused: crm" in words(html)


def test_an_outage_is_at_the_top_of_the_page(client, root, crm):
    break_down(crm)
    html = page(client, OVERVIEW)
    assert re.fullmatch(r"crm is down For \d+ s : HTTP 503", words(part(html, "outages")))
    assert words(part(html, "remote-crm")).startswith("crm Down Charts (crm) HTTP 503")


def test_charts_count_the_last_hour_and_day_and_lead_to_those_attempts(client, root, crm, declare):
    declare("erp", URL=crm.url)
    api.is_enabled("crm"), api.is_enabled("erp")
    tried(10, 20, failed=1, ago=2)
    tried(60, ago=55)
    tried(4000, 5910, failed=3, ago=200)
    tried(1, failed=1, ago=25 * 60)
    for _ in ("as they were written", "once they are folded"):
        html = page(client, OVERVIEW)
        for name, said in (("hour", ["3", "1", "30 ms"]), ("day", ["5", "4", "2.0 s"])):
            delivered, failed, latency, *bars = links(part(html, f"chart-{name}"))
            assert [delivered[0], failed[0], latency[0]] == said
            assert [str(listed(client, url)) for _text, url in (delivered, failed)] == said[:2]
            for text, url in bars:
                assert listed(client, url) == sum(map(int, re.search(r"(\d+) delivered, (\d+) failed", text).groups()))
            assert len(bars) >= 2
        retention.prune()
    assert "No attempts" in part(page(client, OVERVIEW, remote="erp"), "chart-day")


def test_one_failure_among_thousands_shows_and_drawings_are_not_localised(client, root, crm, settings, monkeypatch):
    # Without a translation, the page would be in English.
    monkeypatch.setattr("outbox.core.languages.catalogue", lambda: {"All is well": "Alles in Ordnung"})
    settings.USE_THOUSAND_SEPARATOR, settings.LANGUAGE_CODE = True, "de"
    api.is_enabled("crm")
    tried(*[7] * 2500, failed=1)
    with translation.override("de"):
        chart = part(page(client, OVERVIEW), "chart-hour")
    assert (links(chart)[0][0], 'y="98.0" height="2.0"' in chart) == ("2.500", True)
    assert re.findall(r' (?:x|y|d|height|width)="[^"]*,', chart) == []


def test_charts_work_without_time_zones(client, root, crm, settings):
    settings.USE_TZ = False
    emit()
    api.flush()
    assert abs(tallies.series(minutes=1, count=60)[-1].start - timezone.now()) < timedelta(minutes=2)
    assert listed(client, links(part(page(client, OVERVIEW), "chart-hour"))[0][1]) == 1


def test_each_part_is_shown_only_to_those_who_may_view_it(client, staff, crm):
    park(crm)
    trouble_escrow()
    parts = {
        "view_message": "work/messages",
        "view_crossing": "work/crossings",
        "view_order": "work/orders",
        "view_remote": "remotes",
        "view_attempt": "chart-hour",
        "view_heartbeat": "jobs",
        "view_alert": "alerts",
    }
    for permission, name in parts.items():
        staff(permission)
        html = page(client, OVERVIEW, refresh="")
        assert [each for each in parts.values() if part(html, each)] == [name]
        assert [url for _text, url in links(html) if client.get(url).status_code != 200] == []
        assert MARKUP not in html
    staff("view_crossing")
    assert "2 things need attention" in page(client, OVERVIEW)
    staff("view_badrow")
    html = page(client, OVERVIEW)
    assert ("1 thing needs attention" in html, part(html, "work")) == (True, "")
    staff()
    assert (client.get(OVERVIEW).status_code, "Overview" in page(client, "/office/")) == (403, False)
    client.logout()
    assert client.get(OVERVIEW, {"refresh": ""}).status_code == 302


def test_a_figure_has_no_link_on_a_site_without_its_list(root, crm):
    request = RequestFactory().get("/")
    request.user = root
    park(crm)
    [messages, *_others] = board.Board(Viewer(request, admin.AdminSite(name="bare"))).work()
    assert (words(messages["attention"]), links(messages["attention"])) == ("1", [])


def test_it_reads_no_attempt_takes_no_lock_and_makes_no_more_queries_for_more_remotes(client, root, crm, monkeypatch):
    def queries():
        with CaptureQueriesContext(connection) as captured:
            html = page(client, OVERVIEW)
        return [query["sql"] for query in captured], html

    monkeypatch.setattr(board, "REMOTES", 3)
    park(crm)
    for number in range(5):
        few, _html = queries()
        api.save_remote(f"a{number}", actor="ada", url=crm.url)
        emit(remote=f"a{number}")
    many, html = queries()
    assert len(many) == len(few)
    assert [sql for sql in many if "outbox_attempt" in sql or not sql.startswith("SELECT")] == []
    assert words(part(html, "remotes")).count("Active") == 3
    assert (bool(part(html, "remote-crm")), "3 less urgent remotes are not shown" in html) == (True, True)


@pytest.mark.only_on("sqlite")
def test_watching_does_no_more_work_for_more_finished_rows(client, root):
    def work():
        """A full scan of one table would add 90 steps or more."""
        for url in (OVERVIEW, f"{OVERVIEW}?remote=crm", ATTENTION, f"{ATTENTION}?remote=crm"):
            assert client.get(url).status_code == 200
        assert listed(client, "/office/outbox/message/?figure=messages.parked.crm") == 50
        metrics.text(), watcher.watch(Budget(5)), retention.prune()

    history = finished.History()
    history.grow_to(120)
    work()
    few = sqlite_steps(work)
    history.grow_to(3000)
    assert sqlite_steps(work) < few + 60


def test_a_new_kind_of_work_needs_only_a_panel(client, root, crm, monkeypatch):
    urgent = panels.Figure(name="urgent", title="Urgent", rows=lambda: Message.objects.owed().filter(priority=9))
    panel = panels.Panel(
        name="post", title="Post", model=Message, owed=Message.objects.owed, remote=None, figures=[urgent]
    )
    monkeypatch.setitem(panels.registry, "post", panel)
    emit(priority=9), emit()
    _title, figure, waiting, *_others = links(part(page(client, OVERVIEW), "work/post"))
    assert [(text, listed(client, url)) for text, url in (figure, waiting)] == [("Urgent: 1", 1), ("2", 2)]


def test_a_mistyped_address_is_refused(client, root, crm):
    emit()
    for query in ({"remote": "crn"}, {"remote": "\0"}, {"kind": "letters"}):
        assert client.get(OVERVIEW, query).status_code == 404
    for figure in ("letters.parked", "messages", "messages.parked.crn", "messages.parked.\0", "crossings.review"):
        assert client.get("/office/outbox/message/", {"figure": figure}).status_code in {302, 400}
    assert client.post(OVERVIEW).status_code == 405
