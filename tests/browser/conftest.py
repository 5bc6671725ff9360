import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.processes import PATIENCE, find_program
from tests.support.site import Site

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="package")
def browser():
    # The headless shell has no windows and toolbars to draw, so it takes far less processor time.
    chromium = find_program("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
    if not chromium:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("demo")) as site:
        yield site


@pytest.fixture(scope="package")
def up(site):
    up = site.migrated("demo", "demo/branch").up("--demo")
    # So that later commands act on the demo.
    site.env["WAYBILL_DEMO"] = "true"
    yield up
    assert (up.stop(), "Traceback" in up.output) == (0, False), up.output


@pytest.fixture(scope="package")
def login(browser, up):
    """The cookies that the demo's printed login gives. Checking a password is slow on purpose, so it is done once."""
    with browser.new_context(base_url=up.url) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.goto("/")
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password").fill(up.password)
        page.get_by_role("button", name="Log in").click()
        page.wait_for_url("**/admin/")
        return context.storage_state()


@pytest.fixture
def demo(browser, up, login):
    """A page that is logged in to the demo, at its first page."""
    with browser.new_context(base_url=up.url, storage_state=login) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.goto("/admin/")
        yield page
