import re

import pytest
from playwright.sync_api import expect

from tests.support.processes import until

pytestmark = pytest.mark.slow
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


def test_messages_are_watched_as_they_are_delivered_retried_and_parked_and_each_trouble_is_put_right(demo):
    watch(demo, "/admin/outbox/message/?state__exact=delivered", "-placed")
    watch(demo, "/admin/outbox/message/", "Backing off until")
    watch(demo, "/admin/outbox/message/?state__exact=parked", "-refund")
    with demo.expect_navigation():
        demo.get_by_role("link", name="-refund").last.click()
    expect(demo.get_by_text("Parked after: HTTP 422.")).to_be_visible()
    expect(demo.get_by_text("retry it and it will pass")).to_have_count(4)
    press(demo, "Retry now")
    demo.get_by_label("Reason").fill("The refund desk is back")
    press(demo, "Retry now")
    watch(demo, demo.url, "Delivered")
    expect(demo.get_by_text("admin retried: The refund desk is back")).to_be_visible()

    demo.goto("/demo/")
    press(demo, "Down")
    watch(demo, "/admin/outbox/message/", "Its remote is down: Connection refused.")
    held = demo.locator("tr", has_text="Its remote is down").first.get_by_role("link").first.get_attribute("href")
    demo.goto("/demo/")
    press(demo, "Healthy")
    watch(demo, held, "Delivered")

    demo.goto("/admin/outbox/remote/")
    demo.locator("tr", has=demo.get_by_role("link", name="practice", exact=True)).get_by_role("checkbox").check()
    demo.locator("select[name=action]").select_option("Pause")
    press(demo, "Go")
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

    demo.site.manage("shell", "-c", PARK_A_BATCH)
    demo.set_viewport_size({"width": 390, "height": 800})
    demo.goto("/admin/outbox/message/")
    for name in ("Parked", "Last hour"):
        with demo.expect_navigation():
            demo.get_by_role("navigation", name="Filter").get_by_role("link", name=name).click()
    assert demo.evaluate("document.querySelector('#result_list').scrollWidth") <= 390
    demo.locator("#action-toggle").check()
    demo.get_by_role("button", name="Select all that match").click()
    demo.locator("select[name=action]").select_option("Retry now")
    press(demo, "Go")
    count = int(re.search(r"Retry (\d+) messages\?", demo.title())[1])
    press(demo, "Retry now")
    assert count >= 120
    expect(demo.get_by_text("messages are due now.")).to_be_visible()
    with demo.expect_download() as download:
        demo.goto("/admin/outbox/auditentry/")
        demo.get_by_role("link", name="Export CSV").click()
    assert download.value.path().read_text().count('"retried","outbox.message"') > 120
    watch(demo, "/admin/outbox/message/?q=batch-0&state__exact=delivered", "batch-0")


def test_a_large_crossing_is_approved_and_traced_and_an_account_is_corrected(demo):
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

    demo.goto("/admin/escrow/account/")
    demo.goto(demo.get_by_role("link", name="@red:demo.example").get_attribute("href"))
    press(demo, "Post a correction")
    demo.get_by_label("Amount").fill("12.34")
    demo.get_by_label("Reason").fill("Found under the table")
    press(demo, "Post a correction")
    expect(demo.locator("tr", has_text="Found under the table")).to_contain_text("12.34")
