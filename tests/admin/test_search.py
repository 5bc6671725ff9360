"""The overview's search box."""

import pytest

from capabilities.models import ModuleDecision
from escrow import api as escrow
from escrow.models import Account, Crossing, Order
from outbox.admin import search
from outbox.documents.models import Document, Envelope
from outbox.files.models import Conflict, Node
from outbox.models import Message, Remote
from outbox.webhooks.models import Endpoint, Event
from tests.monitoring.troubles import OVERVIEW, links, part
from tests.support.helpers import emit, emit_numbers, sqlite_steps
from tests.support.pages import MARKUP, page, row_url


def found(client, term):
    return [url for _text, url in links(page(client, OVERVIEW, q=term).partition('id="found"')[2])]


def test_any_id_of_any_app_is_found_in_any_case(client, root, samples):
    message = emit(key="OrDer-Ärger", stream="CusTomer-7")
    escrow.transfer("ada", "@McCoy:example.com", 1, external_id="TiP-1", reason="A tip")
    Order.objects.filter(guid="placed").update(buyer="@McCoy:example.com")
    document, envelope = Document.objects.get(title="Waiting"), Envelope.objects.first()
    endpoint, event = Endpoint.objects.first(), Event.objects.get()
    for row, terms in (
        (message, [message.key, message.stream, message.webhook_id, f"#{message.pk}"]),
        (Remote.objects.get(name="stored"), ["stored"]),
        (endpoint, [endpoint.public_id, "acme"]),
        (event, [event.public_id]),
        (Crossing.objects.get(guid="large"), ["large", "ada"]),
        (Order.objects.get(guid="placed"), ["placed", "@McCoy:example.com"]),
        (Account.objects.get(name="@McCoy:example.com"), ["@McCoy:example.com"]),
        (Node.objects.get(name="due"), ["due", "folder/due"]),
        (Conflict.objects.get(), ["report"]),
        (document, ["Waiting", str(document.uid)]),
        (envelope, [envelope.hash]),
        (ModuleDecision.objects.get(slug="polls"), ["polls"]),
    ):
        for term in terms:
            assert row_url(row) in found(client, f"\ufeff {term.swapcase()} "), term


def test_it_searches_only_what_the_viewer_may_list(client, staff, crm):
    message = emit(key="crm")
    staff("view_message")
    assert found(client, "crm") == [row_url(message)]
    staff("view_remote")
    assert row_url(message) not in found(client, "crm") != []
    staff()
    assert client.get(OVERVIEW, {"q": "crm"}).status_code == 403


def test_odd_text_finds_nothing_and_stays_text(client, root, crm):
    emit(key=MARKUP)
    html = page(client, OVERVIEW, q=MARKUP)
    assert (MARKUP in html, bool(part(html, "found-message"))) == (False, True)
    emit(key="a\u202eb")
    assert "a[U+202E]b" in page(client, OVERVIEW, q="a\u202eb")
    for term in ("%", "_", "é.*(", "\0", "9" * 30, "é[" * 500, "x " * 5000):
        assert "Nothing was found" in page(client, OVERVIEW, q=term)


def test_many_matches_lead_to_the_list(client, root, crm):
    emit_numbers(12, stream="busy")
    *rows, (text, url) = links(part(page(client, OVERVIEW, q="BUSY"), "found-message"))
    assert (text, client.get(url).context["cl"].result_count) == ("See more in the list", 12)
    assert len([url for _text, url in rows if "/message/" in url]) >= 10


@pytest.mark.only_on("sqlite")
def test_it_does_no_more_work_for_more_history_and_finds_old_rows_by_index(client, root, crm, monkeypatch):
    monkeypatch.setattr(search, "RECENT", 20)
    oldest = emit(key="order-1")
    steps = []
    for count in (30, 2000):
        emit_numbers(count)
        Message.objects.update(state="delivered", line="", due_at=None, finished_at=oldest.created_at)
        assert row_url(oldest) in found(client, "ORDER-1")
        steps.append(sqlite_steps(lambda: found(client, "ORDER-1")))
    assert steps[1] < steps[0] + 20
