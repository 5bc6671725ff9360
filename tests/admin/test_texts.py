"""Ordinary text is shown as it is, and what could mislead is shown by its number."""

import pytest

from outbox import api
from outbox.core.text import one_line
from tests.support.pages import act, page, row_url

ORDINARY = "👩\u200d💻 Auf\u200clage"
MESSAGES = "/office/outbox/message/"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_payload_with_a_bom_is_text(client, root, crm, encoding):
    message = api.emit("crm", "/", f'["{ORDINARY}\u202e"]'.encode(encoding))
    assert f"<pre>[\n  &quot;{ORDINARY}[U+202E]&quot;\n]</pre>" in page(client, row_url(message))


def test_an_override_is_shown_on_every_page_and_stays_in_a_form(client, root, crm):
    message = api.emit("crm", "/", {})
    asked = act(client, MESSAGES, "reschedule", message, confirmed=1, reason="a\u202eb", not_before="never")
    assert "a\u202eb</textarea>" in asked.text
    api.discard(message, actor="ada", reason="a\u202eb")
    for url in (row_url(message), "/office/outbox/auditentry/"):
        assert "a[U+202E]b" in page(client, url)
    assert 'value="a\u202eb"' in page(client, MESSAGES, q="a\u202eb")


def test_a_reply_keeps_its_joiners():
    assert one_line(f"\ufeff{ORDINARY}\n\u202e\x1b\0\ud800") == f"{ORDINARY} " + "\ufffd" * 4
