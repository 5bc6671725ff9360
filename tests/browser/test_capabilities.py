import re

import pytest
from playwright.sync_api import expect

from tests.browser.test_demo import press
from tests.support.processes import until

pytestmark = pytest.mark.slow

CATALOGUE = "/admin/capabilities/moduledecision/"


def test_a_module_is_enabled_its_gated_page_opens_and_a_refusal_and_drift_are_put_right(demo, tmp_path):
    password = re.search(r"with the password (\S+)", next(tmp_path.glob("child-*.log")).read_text())[1]
    card = demo.get_by_role("region", name="Git Commit Trust")

    def watch(text):
        until(lambda: demo.goto(CATALOGUE) and card.get_by_text(text, exact=text[0].isupper()).count())

    def decide(verb, password):
        demo.goto(CATALOGUE)
        with demo.expect_navigation():
            card.get_by_role("link", name=verb).click()
        expect(demo.get_by_role("heading", name="The plan")).to_be_visible()
        demo.get_by_label("Your password, again").fill(password)
        press(demo, verb)

    def trick(name):
        demo.goto("/demo/registry/")
        press(demo, name)

    assert demo.goto("/demo/signers/").status == 404
    decide("Enable", "not the password")
    expect(demo.get_by_text("That is not your password.")).to_be_visible()
    decide("Enable", password)
    watch("Applied")
    demo.goto("/demo/signers/")
    expect(demo.get_by_role("heading", name="Commit signers")).to_be_visible()

    trick("Forget")
    demo.goto(CATALOGUE)
    press(demo, "Check drift now")
    watch("drifted: The registry does not have it enabled")
    watch("Applied")

    trick("Refuse")
    decide("Disable", password)
    watch("Failed")
    expect(card).to_contain_text("Its last try ended in: permissionDenied")
    assert demo.goto("/demo/signers/").status == 404
    trick("Relent")
    demo.goto(CATALOGUE)
    with demo.expect_navigation():
        card.get_by_role("button", name="Retry now").click()
    press(demo, "Retry now")
    watch("Applied")
