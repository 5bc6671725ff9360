"""Visits to one demo, which is costly to start. Each can run alone, and those that disturb the others come last."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.processes import until

pytestmark = pytest.mark.slow

CATALOGUE = "/admin/capabilities/moduledecision/"
DOCUMENTS = "/admin/outbox_documents/document/"
PARK_A_BATCH = """
from django.db import transaction
from outbox.api import emit_many
from outbox.models import Message
with transaction.atomic():
    emit_many("practice", [{"path": "/orders", "payload": {}, "key": f"batch-{n}"} for n in range(120)])
    Message.objects.filter(key__startswith="batch-").update(state="parked", due_at=None, line="", last_error="HTTP 422")
"""


def watch(page, url, text):
    """Reload until the page shows the text."""
    until(lambda: page.goto(url) and page.locator("#content").get_by_text(text).count())


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).click()


def choose(page, action):
    page.locator("select[name=action]").select_option(action)
    # Its label differs between versions of Django.
    with page.expect_navigation():
        page.locator("button[name=index]").click()


def test_a_remote_is_found_by_the_search_box_and_test_keeps_its_unsaved_edits(demo):
    demo.get_by_role("searchbox", name="Search by id or name").fill("PRACTICE")
    press(demo, "Search")
    with demo.expect_navigation():
        demo.locator("#found-remote").get_by_role("link", name="practice").click()
    demo.locator("#id_timeout").fill("17")
    demo.get_by_role("button", name="Test", exact=True).click()
    expect(demo.locator(".messagelist")).to_contain_text(re.compile("The remote practice.*not saved yet", re.S))
    # The question whether to drop the edits is dismissed.
    demo.get_by_role("button", name="Pause", exact=True).click()
    expect(demo.locator("#id_timeout")).to_have_value("17")


def test_a_conflict_is_found_read_and_settled(demo, site):
    archive, trashed = site.path / "waybill-data/demo/archive", ".waybill/trash/*notes.txt"
    until(lambda: list(archive.glob("notes (sync-conflict *).txt")))
    demo.goto("/admin/outbox/attention/")
    with demo.expect_navigation():
        demo.get_by_role("link", name="notes.txt").click()
    label, value = (demo.locator(f".form-row {each}").first.bounding_box() for each in ("label", ".readonly"))
    assert label["x"] + label["width"] <= value["x"], "a value stands beside its label"
    with demo.expect_download() as download:
        demo.locator("li", has_text="Ours:").get_by_role("link", name="Download").click()
    assert download.value.path().read_text().startswith("Our notes")

    press(demo, "Keep ours")
    press(demo, "Keep ours")
    expect(demo.get_by_text("Kept ours in 1 conflict.")).to_be_visible()
    until(lambda: [path.name for path in archive.glob("notes*")] == ["notes.txt"] and list(archive.glob(trashed)))
    assert (archive / "notes.txt").read_text().startswith("Our notes")
    assert next(archive.glob(trashed)).read_text().startswith("Their notes")


def test_a_long_name_leaves_the_other_columns_in_view(demo, site):
    site.manage("shell", "-c", "from outbox.api import emit; emit('practice', '/' + 'W' * 200, {}, key='long')")
    demo.goto("/admin/outbox/message/?q=long")
    assert demo.locator(".results").evaluate("list => list.scrollWidth - list.clientWidth") == 0


def test_a_large_crossing_is_approved_and_traced(demo):
    watch(demo, "/admin/escrow/crossing/?attention=needed", "Waiting for staff")
    demo.goto(demo.locator("tr", has_text="Waiting for staff").get_by_role("link").first.get_attribute("href"))
    press(demo, "Approve")
    expect(demo.get_by_text("cashout of 2500.00")).to_be_visible()
    press(demo, "Approve")
    watch(demo, demo.url, "Delivered")
    expect(demo.get_by_text("2500.00: [chips:practice]")).to_be_visible()
    guid = demo.locator(".field-guid .readonly").inner_text()
    demo.goto("/admin/escrow/transfer/")
    demo.get_by_role("textbox").fill(f"  {guid} ")
    press(demo, "Search")
    demo.goto(demo.get_by_role("link", name=guid).get_attribute("href"))
    expect(demo.get_by_role("link", name=f"crossing {guid}")).to_be_visible()
    watch(demo, "/admin/escrow/order/?state__exact=answered", "Answered")


def test_a_correction_is_taken_as_typed_and_read_back(demo, site):
    site.manage("escrow", "correct", "@grey:demo.example", "100", "--external-id", "grey", "--reason", "To begin")
    demo.goto("/admin/escrow/account/")
    demo.goto(demo.get_by_role("link", name="@grey:demo.example").get_attribute("href"))
    press(demo, "Post a correction")
    # Key by key, since that is when a number field drops characters.
    demo.get_by_label("Amount").press_sequentially("12,50")
    press(demo, "Continue")
    expect(demo.get_by_text("with no commas or spaces")).to_be_visible()
    expect(demo.get_by_label("Amount")).to_have_value("12,50")
    demo.get_by_label("Amount").clear()
    demo.get_by_label("Amount").press_sequentially("\N{MINUS SIGN}5")
    press(demo, "Continue")
    expect(demo.get_by_role("heading", name="Take 5.00 from @grey:demo.example?")).to_be_visible()
    expect(demo.get_by_text("from 100.00 to 95.00")).to_be_visible()
    demo.get_by_label("Reason").fill("Paid twice")
    press(demo, "Post a correction")
    expect(demo.locator("tr", has_text="Paid twice")).to_contain_text(re.compile(r"-5\.00\s+95\.00"))


def test_a_module_is_enabled_its_gated_page_opens_and_a_refusal_and_drift_are_fixed(demo, up):
    card = demo.get_by_role("region", name="Git Commit Trust")

    def watch_card(text):
        until(lambda: demo.goto(CATALOGUE) and card.get_by_text(text, exact=text[0].isupper()).count())

    def decide(verb, password):
        demo.goto(CATALOGUE)
        with demo.expect_navigation():
            card.get_by_role("link", name=verb).click()
        expect(demo.get_by_role("heading", name="The plan")).to_be_visible()
        demo.get_by_label("Your password, again").fill(password)
        press(demo, verb)

    def cause_fault(name):
        demo.goto("/demo/registry/")
        press(demo, name)

    assert demo.goto("/demo/signers/").status == 404
    decide("Enable", "not the password")
    expect(demo.get_by_text("That is not your password.")).to_be_visible()
    decide("Enable", up.password)
    watch_card("Applied")
    demo.goto("/demo/signers/")
    expect(demo.get_by_role("heading", name="Commit signers")).to_be_visible()

    cause_fault("Forget")
    demo.goto(CATALOGUE)
    press(demo, "Check drift now")
    watch_card("drifted: The registry does not have it enabled")
    watch_card("Applied")

    cause_fault("Refuse")
    decide("Disable", up.password)
    watch_card("Failed")
    expect(card).to_contain_text(re.compile("Backing off until .* after: permissionDenied"))
    assert demo.goto("/demo/signers/").status == 404
    cause_fault("Relent")
    demo.goto(CATALOGUE)
    with demo.expect_navigation():
        card.get_by_role("button", name="Retry now").click()
    press(demo, "Retry now")
    watch_card("Applied")


def test_a_stalled_document_is_found_and_resumed(demo):
    until(lambda: demo.goto(DOCUMENTS + "?state__exact=stalled") and demo.get_by_text("has no answer").count())
    demo.goto(demo.get_by_role("link", name="Contract", exact=True).get_attribute("href"))
    expect(demo.get_by_text("Envelope 1 reached branch 5 times, and has no answer")).to_be_visible()
    press(demo, "Resume")
    demo.get_by_label("Reason").fill("The branch will read it now")
    press(demo, "Resume")
    expect(demo.get_by_text("admin resumed: The branch will read it now")).to_be_visible()
    clause = demo.get_by_role("row").filter(has=demo.get_by_role("link", name="demo #1", exact=True))
    until(lambda: demo.reload() and clause.get_by_text("Admitted").count())

    demo.goto(DOCUMENTS)
    book = demo.get_by_role("link", name="Stock book", exact=True).get_attribute("href")
    watch(demo, book, "branch #")
    watch(demo, "/admin/outbox_documents/envelope/?state__exact=rejected", "nowhere to keep that")
    demo.goto(book)
    expect(demo.get_by_text(re.compile("Last heard from at"))).to_be_visible()


def test_a_remote_goes_down_the_overview_and_an_alert_say_so_and_it_returns_and_the_backlog_clears(demo):
    def waiting():
        return int(figure.inner_text())

    asked, other = [], demo.context.new_page()
    demo.on("request", lambda request: asked.append(request))
    demo.on("pageerror", lambda error: asked.append(error))
    other.goto("/demo/")
    # The overview is never reloaded from here on.
    figure = demo.locator("[id='remote-practice/messages'] td a").first
    alert = demo.locator("#alerts li", has_text="practice is down")
    expect(demo.locator("#chart-hour .outbox-bars a").first).to_be_attached()
    expect(demo.locator("#dead")).to_be_hidden()
    figure.focus()

    press(other, "Down")
    expect(demo.locator("#outages")).to_contain_text(re.compile("practice is down.*refused", re.S))
    expect(demo).to_have_title(re.compile(r"^\(!\) Overview"))
    expect(alert).to_contain_text("Open")
    until(lambda: waiting() >= 8)

    press(other, "Healthy")
    expect(demo.locator("#outages")).to_be_hidden()
    until(lambda: waiting() < 6)
    # The overview lists only a few alerts, so others may take the place of one that has cleared.
    expect(alert.filter(has_not_text="Cleared")).to_have_count(0)
    other.goto("/admin/outbox/alert/")
    expect(other.locator("#result_list tr", has_text="practice is down")).to_contain_text("Cleared")
    expect(figure).to_be_focused()
    assert {request.resource_type for request in asked} == {"fetch"}

    demo.set_viewport_size({"width": 360, "height": 700})
    assert demo.evaluate("document.documentElement.scrollWidth") == 360
    expect(demo.get_by_role("navigation", name="All pages").get_by_role("link", name="Remotes")).to_be_visible()

    demo.context.clear_cookies()
    expect(demo.get_by_text("This page is out of date.")).to_be_visible()


def test_messages_are_watched_as_they_are_delivered_retried_and_parked_and_each_trouble_is_fixed(demo, site):
    watch(demo, "/admin/outbox/message/?state__exact=delivered", "-placed")
    watch(demo, "/admin/outbox/message/", "Backing off until")
    watch(demo, "/admin/outbox/message/?state__exact=parked", "-refund")
    with demo.expect_navigation():
        demo.get_by_role("link", name="-refund").last.click()
    expect(demo.get_by_text("Parked after: HTTP 422.")).to_be_visible()
    expect(demo.get_by_text("a retry will succeed")).to_have_count(4)
    press(demo, "Retry now")
    demo.get_by_label("Reason").fill("The refund desk is back")
    press(demo, "Retry now")
    watch(demo, demo.url, "Delivered")
    expect(demo.get_by_text("admin retried: The refund desk is back")).to_be_visible()

    demo.goto("/demo/")
    press(demo, "Down")
    watch(demo, "/admin/outbox/message/", "Its remote is down: Connection refused.")
    waiting = demo.locator("tr", has_text="Its remote is down").first.get_by_role("link").first.get_attribute("href")
    demo.goto("/demo/")
    press(demo, "Healthy")
    watch(demo, waiting, "Delivered")

    demo.goto("/admin/outbox/remote/")
    demo.locator("tr", has=demo.get_by_role("link", name="practice", exact=True)).get_by_role("checkbox").check()
    choose(demo, "Pause")
    press(demo, "Pause")
    watch(demo, "/admin/outbox/message/", "Its remote is paused.")

    demo.goto(demo.get_by_role("link", name="Remote practice").first.get_attribute("href"))
    press(demo, "Test")
    expect(demo.get_by_text("The remote practice").first).to_be_visible()
    press(demo, "Rotate the signing secret")
    demo.get_by_role("button", name="Generate").click()
    secret = demo.get_by_label("New secret").input_value()
    press(demo, "Rotate the signing secret")
    expect(demo.get_by_text("2 signing secrets")).to_be_visible()
    assert (len(secret), secret[6:] in demo.content()) == (50, False)
    press(demo, "Resume"), press(demo, "Resume")

    site.manage("shell", "-c", PARK_A_BATCH)
    demo.set_viewport_size({"width": 390, "height": 800})
    demo.goto("/admin/outbox/message/")
    for name in ("Parked", "Last hour"):
        with demo.expect_navigation():
            demo.get_by_role("navigation", name="Filter").get_by_role("link", name=name).click()
    assert demo.evaluate("document.querySelector('#result_list').scrollWidth") <= 390
    demo.locator("#action-toggle").check()
    demo.get_by_role("button", name="Select all that match").click()
    choose(demo, "Retry now")
    count = int(re.search(r"Retry (\d+) messages\?", demo.title())[1])
    press(demo, "Retry now")
    assert count >= 120
    expect(demo.get_by_text("messages are due now.")).to_be_visible()
    with demo.expect_download() as download:
        demo.goto("/admin/outbox/auditentry/")
        demo.get_by_role("link", name="Export CSV").click()
    assert download.value.path().read_text().count('"retried","outbox.message"') > 120
    watch(demo, "/admin/outbox/message/?q=batch-0&state__exact=delivered", "batch-0")
