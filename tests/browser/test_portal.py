"""A customer's stories in the portal, with a real worker and the customer's own server."""

import re

import pytest
from playwright.sync_api import expect
from standardwebhooks import Webhook

from outbox.testing import Receiver
from tests.support.processes import PATIENCE, until

pytestmark = pytest.mark.slow


@pytest.fixture
def server():
    with Receiver() as server:
        yield server


@pytest.fixture
def portal(browser, up, site, request):
    """A page with no login, at the link of a new tenant."""
    link = site.manage("webhooks", "portal", request.node.name).stdout.strip()
    with browser.new_context(base_url=up.url, permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page, errors = context.new_page(), []
        page.on("pageerror", errors.append)
        page.goto(link)
        yield page
        assert (errors, context.cookies()) == ([], [])


def click(page, name, role="button"):
    with page.expect_navigation():
        page.get_by_role(role, name=name, exact=True).click()


def add_endpoint(page, url):
    click(page, "Add endpoint", "link")
    page.get_by_label("URL").fill(url)
    page.get_by_label("All events").uncheck()
    page.get_by_label("invoice.*").check()
    expect(page.get_by_label("invoice.paid")).to_be_disabled()
    click(page, "Add endpoint")
    return page.url.partition("?")[0]


def copied_secret(page):
    click(page, "Reveal")
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def test_a_customer_adds_tests_rotates_and_deletes_an_endpoint(portal, server):
    click(portal, "Event catalogue", "link")
    portal.locator("[id='invoice.paid']").get_by_text("Example").click()
    expect(portal.locator("[id='invoice.paid']").get_by_text('"cents": 4900')).to_be_visible()
    click(portal, "Endpoints", "link")
    endpoint = add_endpoint(portal, server.url + "/hooks")
    secrets = [copied_secret(portal)]
    click(portal, "Rotate", "link")
    click(portal, "Rotate secret")
    secrets.append(copied_secret(portal))

    portal.get_by_label("Send a test").select_option("invoice.paid")
    click(portal, "Send")
    # The page reloads by itself.
    expect(portal.locator("#attempts")).to_contain_text("HTTP 200")
    expect(portal.locator("#payload")).to_contain_text('"cents": 4900')
    [request] = server.requests
    assert len(set(secrets)) == 2
    assert [Webhook(each).verify(request.body, dict(request.headers))["type"] for each in secrets] == [
        "invoice.paid"
    ] * 2
    click(portal, "Resend")
    assert server.wait_for(2)[1].headers["webhook-id"] == request.headers["webhook-id"]

    portal.goto(endpoint)
    click(portal, "Delete", "link")
    click(portal, "Delete endpoint")
    expect(portal.get_by_text("No endpoints yet")).to_be_visible()


def test_on_a_phone_a_customer_finds_an_endpoint_disabled_and_recovers_what_it_missed(portal, server, site, request):
    def fits():
        return portal.evaluate("document.documentElement.scrollWidth <= innerWidth")

    portal.set_viewport_size({"width": 360, "height": 740})
    portal.emulate_media(color_scheme="dark")
    server.script(410)
    endpoint = add_endpoint(portal, f"{server.url}/{'long' * 30}")
    invoice = '{"id": "in_1", "cents": 1, "currency": "EUR"}'
    site.manage("webhooks", "publish", request.node.name, "invoice.paid", invoice)
    until(lambda: portal.goto(endpoint) and portal.get_by_text("It answered 410 Gone.").count())
    assert fits()
    click(portal, "Enable and recover")
    server.wait_for(2)
    click(portal, re.compile("invoice.paid"), "link")
    expect(portal.locator("#attempts")).to_contain_text(re.compile("HTTP 200.*HTTP 410", re.S))
    assert fits()
    assert portal.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(14, 15, 19)"
