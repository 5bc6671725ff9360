import dataclasses
import re

from escrow.models import Crossing
from outbox import api
from outbox.monitoring import panels
from outbox.monitoring.alerts import findings
from outbox.testing import drain
from outbox.transport.fakes import Response
from tests.benchmarks.seeds import finished
from tests.monitoring.troubles import ATTENTION, break_down, links, park, part, run_every_job, trouble_escrow, words
from tests.support.pages import MARKUP, page, row_url


def sections(html):
    return re.findall(r'<section id="(\w+\.\w+)"', html)


def test_one_list_covers_every_app_and_says_why(client, root, crm):
    [message] = park(crm)
    trouble_escrow()
    html = page(client, ATTENTION)
    said = {
        "messages.parked": f"{message.key} HTTP 410 crm",
        "crossings.review": "cashout of 500.00",
        "crossings.unheard": "unheard Money has moved. HTTP 410 casino",
        "crossings.bad_rows": "casino",
        "orders.failing": "raising",
    }
    assert (sections(html), MARKUP in html) == (list(said), False)
    for name, text in said.items():
        assert text in words(part(html, name))
        (_button, list_url), (_row, url), *_others = links(part(html, name))
        assert len(client.get(list_url).context["cl"].result_list) == part(html, name).count("<li ")
        assert client.get(url).status_code == 200
    assert (message.key, row_url(message)) in links(html)
    troubles = [each for each in panels.registry["crossings"].troubles if each.rows().model is Crossing]
    assert sorted(row.pk for each in troubles for row in each.rows()) == sorted(
        Crossing.objects.needing_attention().values_list("pk", flat=True)
    )
    assert sections(page(client, ATTENTION, kind="orders")) == ["orders.failing"]
    assert sections(page(client, ATTENTION, remote="crm")) == ["messages.parked"]


def test_every_trouble_of_every_app_can_be_listed_and_can_alert(client, root, monkeypatch):
    """Each is given all the rows of its model, so that a lookup or a `why` that is wrong fails here."""
    finished.History()
    for name, panel in panels.registry.items():
        troubles = [
            dataclasses.replace(each, rows=each.rows().model.objects.all, among_owed=False) for each in panel.troubles
        ]
        monkeypatch.setitem(panels.registry, name, dataclasses.replace(panel, troubles=troubles))
    listed = sections(page(client, ATTENTION))
    assert {"files.conflicts", "files.failing", "documents.stalled", "documents.failing"} <= set(listed)
    assert [finding.key for finding in findings.of_work() if finding.path] == listed


def test_it_shows_only_what_the_viewer_may_view(client, staff, crm):
    trouble_escrow()
    for permission, shown in (("view_order", ["orders.failing"]), ("view_badrow", ["crossings.bad_rows"])):
        staff(permission)
        assert sections(page(client, ATTENTION)) == shown
    staff("view_heartbeat")
    assert client.get(ATTENTION).status_code == 403


def test_a_long_trouble_shows_its_oldest_rows_and_disappears_when_it_is_fixed(client, root, crm, clock):
    [first] = park(crm)
    clock.shift(5)
    park(crm, 24)
    section = part(page(client, ATTENTION), "messages.parked")
    assert (links(section)[1][0], links(section)[-1][0], section.count("<li ")) == (first.key, "And 15 more", 10)
    api.retry(type(first).objects.all(), actor="ada")
    run_every_job()
    assert "Nothing needs attention" in page(client, ATTENTION)
    break_down(crm)
    assert re.search("crm is down.*Nothing else needs attention", words(page(client, ATTENTION)))


def test_a_snapshot_that_does_not_land_is_listed_until_one_does(client, root, crm, clock):
    api.snapshot_provider("crm", "/stock", interval=5)(dict)
    crm.script(Response(500))
    drain()
    assert "crm /stock HTTP 500" in words(part(page(client, ATTENTION), "snapshots.dropped"))
    clock.shift(6)
    drain()
    assert sections(page(client, ATTENTION)) == []
