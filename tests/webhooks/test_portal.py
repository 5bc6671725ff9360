import html
import re

import pytest
from django.test import Client
from django.urls import reverse

from outbox.api import InvalidArgument
from outbox.models import Attempt, AuditEntry, Message, Remote
from outbox.testing import Response
from outbox.transport import curl
from outbox.webhooks import api, urls
from outbox.webhooks.models import Endpoint
from outbox.webhooks.portal.access import ACTIONS_PER_MINUTE
from outbox.webhooks.testing import drain
from tests.support.pages import MARKUP, page
from tests.webhooks.conftest import add, numbers, publish

READ_ONLY = {"endpoints", "events", "endpoint", "delivery"}


@pytest.fixture
def client():
    return Client(enforce_csrf_checks=True)


def token_of(tenant="acme", **options):
    return api.portal_url(tenant, **options).split("/")[2]


def address(name, *arguments, token=None):
    return reverse(f"outbox_webhooks:{name}", args=[token or token_of(), *arguments])


def every_address(token, endpoint, delivery):
    values = {"token": token, "public_id": endpoint.public_id, "webhook_id": delivery.webhook_id}
    return {
        url.name: reverse(f"outbox_webhooks:{url.name}", kwargs={name: values[name] for name in url.pattern.converters})
        for url in urls.urlpatterns
    }


def answers(server):
    return {"url": server.url + "/new", "events": "*", "since": "2020-01-01T00:00"}


def everything():
    return [list(model.objects.order_by("pk").values()) for model in (Endpoint, Remote, Message, AuditEntry)]


@pytest.fixture
def delivery(customer):
    publish(), drain()
    return Message.objects.get()


def test_no_address_works_with_another_tenants_ids(client, customer, delivery):
    theirs, token = add(customer.url, "other"), token_of("other")
    before = everything()
    with_ids = {name: url for name, url in every_address(token, customer.endpoint, delivery).items() if "/ep_" in url}
    mixed = [url for url in every_address(token, theirs, delivery).values() if "/msg_" in url]
    assert (len(with_ids), len(mixed)) == (len(urls.urlpatterns) - 3, 2)
    for url in [*with_ids.values(), *mixed]:
        assert {client.get(url).status_code, client.post(url, answers(customer)).status_code} - {405} == {404}, url
    shown = page(client, address("endpoints", token=token))
    shown += page(client, address("endpoint", theirs.public_id, token=token), q=delivery.webhook_id)
    assert (everything(), "/hook" in shown, "invoice.paid</code>" in shown) == (before, False, False)


def test_no_address_works_with_an_expired_or_altered_link(client, customer, delivery, clock):
    expired, before = token_of(expires_in=60, back_url="/account/"), everything()
    clock.shift(61)
    altered = token_of().partition(":")[0] + ":" + token_of("other").partition(":")[2]
    for token, said in ((expired, "has expired"), (altered, "is not valid"), ("é\0", "is not valid")):
        for url in every_address(token, customer.endpoint, delivery).values():
            for response in (client.get(url), client.post(url, answers(customer))):
                assert response.status_code == 405 or (response.status_code, said in response.text) == (403, True), url
    assert (everything(), 'href="/account/"' in client.get(address("events", token=expired)).text) == (before, True)


def test_every_action_is_audited_and_no_page_changes_anything_or_shows_a_secret(client, customer, delivery):
    found, before = every_address(token_of(actor="ann"), customer.endpoint, delivery), everything()
    for url in found.values():
        response = client.get(url)
        assert customer.endpoint.secret not in response.text
        if response.status_code != 405:
            assert (response.status_code, response["Referrer-Policy"], response.cookies) == (200, "no-referrer", {})
            assert "no-store" in response["Cache-Control"]
    assert everything() == before
    for name in sorted([name for name in found if name not in READ_ONLY], key="delete".__eq__):
        count = AuditEntry.objects.filter(actor="ann (portal)").count()
        assert client.post(found[name], answers(customer)).status_code in {200, 303}, name
        assert AuditEntry.objects.filter(actor="ann (portal)").count() > count, name


@pytest.mark.parametrize("seconds", [60, -3600], ids=["a minute later", "the clock is set back"])
def test_actions_are_limited_for_each_tenant_whatever_the_link(client, customer, delivery, clock, seconds):
    for number in range(ACTIONS_PER_MINUTE):
        assert client.post(address("add", token=token_of(actor=str(number)))).status_code == 400
    before = everything()
    for name, url in every_address(token_of(), customer.endpoint, delivery).items():
        if name not in READ_ONLY:
            response = client.post(url, answers(customer))
            assert (response.status_code, 0 < int(response["Retry-After"]) <= 60) == (429, True), name
    assert (everything(), client.get(address("endpoints")).status_code) == (before, 200)
    assert client.post(address("add", token=token_of("other")), answers(customer)).status_code == 303
    clock.shift(seconds)
    assert client.post(address("add"), answers(customer)).status_code == 303


def test_a_reply_is_shown_only_if_it_came_from_a_public_address(client, customer, settings, monkeypatch):
    def send():
        event = publish()
        drain()
        return event.deliveries.get()

    def is_shown(message):
        shown = page(client, address("delivery", customer.endpoint.public_id, message.webhook_id))
        assert (MARKUP in shown, Attempt.objects.about(message).get().reply.endswith(MARKUP)) == (False, True)
        return html.escape(MARKUP) in shown

    customer.default = Response(body=MARKUP.encode())
    private = send()
    with monkeypatch.context() as patch:
        for name in ("no_proxy", "NO_PROXY"):
            patch.delenv(name, raising=False)
        # The receiver stands in for a public address, and then for a proxy too.
        patch.setattr(curl, "is_allowed", lambda address, networks=(): address == "127.0.0.1")
        public = send()
        patch.setenv("http_proxy", customer.url)
        proxied = send()
    settings.OUTBOX = {}
    # Only the log is changed: nothing is sent there.
    Attempt.objects.update(url="https://customer.example/…")
    assert [*map(is_shown, (private, public, proxied))] == [False, True, False]


def test_an_edit_keeps_what_a_colleague_has_changed_meanwhile(client, customer):
    endpoint, url = customer.endpoint, address("change", customer.endpoint.public_id)
    shown = html.unescape(re.search('name="shown" value="(.*?)"', page(client, url))[1])
    api.change_endpoint(endpoint, url=customer.url + "/moved", events=["invoice.*"], actor="bob")
    typed = {"url": customer.url + "/hook", "events": "*", "description": "Billing", "shown": shown}
    assert client.post(url, typed).status_code == 303
    saved = Endpoint.objects.get()
    assert (saved.url, saved.events, saved.description) == (customer.url + "/moved", ["invoice.*"], "Billing")


@pytest.mark.parametrize(("action", "tones"), [("pause", ["good", "warn"]), ("enable", ["warn", "warn"])])
def test_an_action_that_changes_nothing_says_so(client, customer, action, tones):
    pages = [client.post(address(action, customer.endpoint.public_id), follow=True).text for _ in tones]
    assert [re.search(r'wh-(\w+)" role="status"', each)[1] for each in pages] == tones


def test_a_bidi_override_in_a_payload_is_shown_by_its_number(client, customer):
    api.publish("acme", "user.created", {"name": "a\u202eb"})
    url = address("delivery", customer.endpoint.public_id, Message.objects.get().webhook_id)
    assert "a[U+202E]b" in page(client, url)


def test_a_customer_is_told_the_cause_and_nothing_of_our_settings(client, customer, settings, clock):
    def causes():
        publish(), drain()
        shown = page(client, address("endpoint", customer.endpoint.public_id))
        assert "OUTBOX" not in shown
        clock.shift(100)
        return shown

    api.change_endpoint(customer.endpoint, description=MARKUP, actor="ada")
    assert MARKUP not in page(client, address("endpoints")) + page(
        client, address("change", customer.endpoint.public_id)
    )
    Remote.objects.update(timeout=0.05)
    customer.default = Response(delay=600)
    assert "No reply in time" in causes()
    Remote.objects.update(timeout=15)
    customer.stop()
    assert "The connection failed" in causes()
    settings.OUTBOX = {}
    assert "does not lead to a public address" in causes()
    for values, cause in (
        ({}, "The URL must lead to a public address."),
        ({"url": "customer"}, "The URL must start with https"),
        ({"events": []}, "Choose at least one event."),
        ({"events": "x\0"}, "matches no event"),
    ):
        response = client.post(address("add"), answers(customer) | values)
        assert (response.status_code, cause in response.text, "OUTBOX" in response.text) == (400, True, False)


def test_deliveries_are_paged_filtered_and_found(client, customer):
    def listed(**query):
        return re.findall(
            r"deliveries/(msg_\w+)", page(client, address("endpoint", customer.endpoint.public_id), **query)
        )

    customer.default = lambda request: 200 if request.json()["data"]["n"] else 500
    for number in range(27):
        publish(number)
    drain()
    ids = [each.webhook_id for each in Message.objects.order_by("-pk")]
    assert (listed(), listed(before=ids[24]), listed(state="pending"), listed(state="failed")) == (
        ids[:25],
        ids[25:],
        ids[26:],
        [],
    )
    assert (listed(q=f" {ids[3]} "), listed(q="\0"), listed(before="x", state="\0")) == ([ids[3]], [], ids[:25])
    customer.default = 200
    client.post(address("resend", customer.endpoint.public_id, ids[26])), drain()
    assert (numbers(customer).count(0), listed(state="pending")) == (2, [])
    for since in ("", "soon", "0001-01-01T00:00"):
        assert client.post(address("recover", customer.endpoint.public_id), {"since": since}).status_code == 400


def test_the_base_template_can_be_replaced(client, customer, settings, tmp_path):
    (tmp_path / "outbox/portal").mkdir(parents=True)
    (tmp_path / "outbox/portal/base.html").write_text("Our shop {% block content %}{% endblock %}")
    settings.TEMPLATES = [settings.TEMPLATES[0] | {"DIRS": [tmp_path]}]
    assert re.match(rf"(?s)Our shop.*{customer.url}/hook", page(client, api.portal_url("acme")))


@pytest.mark.parametrize("options", [{"expires_in": 0}, {"expires_in": 10**9}, {"back_url": "javascript:x"}])
def test_a_link_that_makes_no_sense_is_refused(options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        api.portal_url("acme", **options)
