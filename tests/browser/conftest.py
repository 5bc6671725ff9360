import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.site import Site

NAMES = ("chromium", "chromium-browser", "google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
expect.set_options(timeout=15_000)


@pytest.fixture
def demo(tmp_path):
    """A page, logged in to a fresh demo with the login that it printed. Its `site` runs commands on the demo."""
    chromium = next(filter(None, map(shutil.which, NAMES)), None)
    if not chromium:
        pytest.skip("Chromium is not installed")
    with Site(tmp_path) as site, sync_playwright() as playwright:
        up = site.migrated("demo", "demo/branch").up("--demo")
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page(base_url=up.url)
        page.goto("/")
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password").fill(up.password)
        page.get_by_role("button", name="Log in").click()
        page.wait_for_url("**/admin/")
        site.env["WAYBILL_DEMO"] = "true"
        page.site = site
        yield page
        assert (up.stop(), "Traceback" in up.output) == (0, False), up.output
