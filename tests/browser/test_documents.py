import re
import signal

import pytest
from playwright.sync_api import expect

from tests.browser.test_demo import press, watch
from tests.support.processes import is_running, until
from tests.support.site import Site

pytestmark = pytest.mark.slow

DOCUMENTS = "/admin/outbox_documents/document/"


def test_a_stalled_document_is_found_and_resumed(demo):
    until(lambda: demo.goto(DOCUMENTS + "?state__exact=stalled") and demo.get_by_text("has no answer").count(), 180)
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


def test_the_second_installation_never_outlives_a_demo_that_is_killed(tmp_path):
    with Site(tmp_path) as site:
        up = site.up("--demo")
        until(lambda: "demo.branch_up" in up.output, 120)
        assert (tmp_path / "waybill-data/demo/branch/waybill.sqlite3").exists()
        children = up.descendants()
        up.stop(signal.SIGKILL)
        assert until(lambda: not any(map(is_running, children)), 120)
