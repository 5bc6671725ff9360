import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.processes import PATIENCE, find_program
from tests.support.site import Site

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    chromium = find_program("chromium", "chromium-browser", "google-chrome")
    if not chromium:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("demo")) as site:
        yield site


@pytest.fixture(scope="module")
def up(site):
    up = site.migrated("demo", "demo/branch").up("--demo")
    # So that later commands act on the demo.
    site.env["WAYBILL_DEMO"] = "true"
    yield up
    assert (up.stop(), "Traceback" in up.output) == (0, False), up.output


@pytest.fixture
def demo(browser, up):
    """A page, logged in to the demo with the login that it printed."""
    with browser.new_context(base_url=up.url) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.goto("/")
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password").fill(up.password)
        page.get_by_role("button", name="Log in").click()
        page.wait_for_url("**/admin/")
        yield page
