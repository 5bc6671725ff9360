import pytest
from playwright.sync_api import expect

from tests.support.processes import until

pytestmark = pytest.mark.slow


def watch(page, url, text):
    """Reload until the page shows the text."""
    until(lambda: page.goto(url) and page.locator("#content").get_by_text(text).count())


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).click()


def test_messages_are_watched_as_they_are_delivered_retried_and_parked_and_an_outage_clears(demo):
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
    held = demo.locator("tr", has_text="Its remote is down").first.get_by_role("link").get_attribute("href")
    demo.goto("/demo/")
    press(demo, "Healthy")
    watch(demo, held, "Delivered")

    demo.goto("/admin/outbox/remote/")
    demo.get_by_role("checkbox").last.check()
    demo.locator("select[name=action]").select_option("Pause")
    press(demo, "Go")
    press(demo, "Pause")
    watch(demo, "/admin/outbox/message/", "Its remote is paused.")


def test_a_large_crossing_is_approved_and_traced_and_an_account_is_corrected(demo):
    watch(demo, "/admin/escrow/crossing/?attention=needed", "Waiting for staff")
    demo.goto(demo.locator("tr", has_text="Waiting for staff").get_by_role("link").get_attribute("href"))
    press(demo, "Approve")
    expect(demo.get_by_text("cashout of 2500.00")).to_be_visible()
    press(demo, "Approve")
    watch(demo, demo.url, "Delivered")
    expect(demo.get_by_text("2500.00: [chips:practice]")).to_be_visible()
    watch(demo, "/admin/escrow/order/?state__exact=answered", "Answered")

    demo.goto("/admin/escrow/account/")
    demo.goto(demo.get_by_role("link", name="@red:demo.example").get_attribute("href"))
    press(demo, "Post a correction")
    demo.get_by_label("Amount").fill("12.34")
    demo.get_by_label("Reason").fill("Found under the table")
    press(demo, "Post a correction")
    expect(demo.locator("tr", has_text="Found under the table")).to_contain_text("12.34")
