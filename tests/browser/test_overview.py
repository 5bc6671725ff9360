import re

import pytest
from playwright.sync_api import expect

from tests.support.processes import until

pytestmark = pytest.mark.slow
PATIENT = 90_000


def test_a_remote_goes_down_the_overview_and_an_alert_say_so_and_it_returns_and_the_backlog_clears(demo):
    def set_mood(mood):
        with other.expect_navigation():
            other.get_by_role("button", name=mood, exact=True).click()

    def waiting():
        return int(figure.inner_text())

    asked, other = [], demo.context.browser.new_page(storage_state=demo.context.storage_state())
    demo.on("request", lambda request: asked.append(request))
    demo.on("pageerror", lambda error: asked.append(error))
    other.goto(demo.url.replace("/admin/", "/demo/"))
    # The overview is never reloaded from here on.
    figure = demo.locator("[id='remote-practice/messages'] td a").first
    alert = demo.locator("#alerts li", has_text="practice is down")
    expect(demo.locator("#chart-hour .outbox-bars a").first).to_be_attached(timeout=PATIENT)
    expect(demo.locator("#dead")).to_be_hidden(timeout=PATIENT)
    figure.focus()

    set_mood("Down")
    expect(demo.locator("#outages")).to_contain_text(re.compile("practice is down.*refused", re.S), timeout=PATIENT)
    expect(demo).to_have_title(re.compile(r"^\(!\) Overview"))
    expect(alert).to_contain_text("Open", timeout=PATIENT)
    until(lambda: waiting() >= 8)

    set_mood("Healthy")
    expect(demo.locator("#outages")).to_be_hidden(timeout=PATIENT)
    until(lambda: waiting() < 6)
    expect(alert).to_contain_text("Cleared", timeout=PATIENT)
    expect(figure).to_be_focused()
    assert {request.resource_type for request in asked} == {"fetch"}

    demo.set_viewport_size({"width": 360, "height": 700})
    assert demo.evaluate("document.documentElement.scrollWidth") == 360
    expect(demo.get_by_role("navigation", name="All pages").get_by_role("link", name="Remotes")).to_be_visible()

    demo.context.clear_cookies()
    expect(demo.get_by_text("This page is out of date.")).to_be_visible()
