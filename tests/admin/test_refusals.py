from outbox import api
from tests.monitoring.troubles import OVERVIEW, links, words
from tests.support.pages import page, row_url


def test_a_link_that_is_forbidden_or_out_of_date_leads_to_a_page_that_says_so(client, staff, crm):
    api.is_enabled("crm")
    staff("view_remote", "enable_module")
    for url, status, said in (
        ("/office/outbox/message/", 403, "Your permissions do not allow it"),
        ("/office/capabilities/moduledecision/disable/polls/", 403, "Your permissions do not allow it"),
        ("/office/outbox_files/node/download/", 403, "Your permissions do not allow it"),
        (f"{OVERVIEW}?remote=renamed", 404, "renamed or deleted"),
        ("/office/capabilities/moduledecision/enable/gone/", 404, "gone"),
    ):
        response = client.get(url)
        assert (response.status_code, said in words(response.text)) == (status, True), url
        assert ("Go to the home page", "/office/") in links(response.text)


def test_a_page_links_only_to_what_its_viewer_may_open(client, staff, crm):
    message = api.emit("crm", "/", {})
    api.set_mode("crm", "paused", actor="ada")
    urls = ["/office/outbox/message/", row_url(message), "/office/outbox/auditentry/", f"{OVERVIEW}?q={message.key}"]
    for more in ([], ["view_remote"]):
        staff("view_message", "view_auditentry", *more)
        for url in urls:
            html = client.get(url).text
            assert ("crm" in html, f'href="{row_url(message.remote)}"' in html) == (True, bool(more)), url
    assert f'href="{row_url(message)}"' in page(client, urls[0])
