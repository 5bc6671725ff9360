import pytest
from playwright.sync_api import expect

from tests.browser.test_demo import press
from tests.support.processes import until

pytestmark = pytest.mark.slow


def test_a_conflict_is_found_read_and_settled(demo, tmp_path):
    archive = tmp_path / "waybill-data/demo/archive"
    until(lambda: list(archive.glob("notes (sync-conflict *).txt")))
    demo.goto("/admin/outbox/attention/")
    with demo.expect_navigation():
        demo.get_by_role("link", name="notes.txt").click()
    with demo.expect_download() as download:
        demo.locator("li", has_text="Ours:").get_by_role("link", name="Download").click()
    assert download.value.path().read_text().startswith("Our notes")

    press(demo, "Keep ours")
    press(demo, "Keep ours")
    expect(demo.get_by_text("1 conflict was settled.")).to_be_visible()
    until(lambda: [path.name for path in archive.glob("notes*")] == ["notes.txt"] and list(archive.glob(".*/trash/*")))
    assert (archive / "notes.txt").read_text().startswith("Our notes")
    assert next(archive.glob(".waybill/trash/*notes.txt")).read_text().startswith("Their notes")
