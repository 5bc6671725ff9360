"""What a treasurer is told, and can find."""

import csv
import io
import re
from datetime import timedelta

import pytest
from django.utils import timezone

from escrow import api
from escrow.fakes import ORDERS_CLAIM_PATH, ORDERS_PENDING_PATH
from escrow.models import Account, Crossing
from outbox import api as outbox
from outbox.admin import confirmations
from outbox.testing import drain
from tests.support.helpers import command
from tests.support.pages import act, confirm, page, row_url

CROSSINGS, ORDERS = "/office/escrow/crossing/", "/office/escrow/order/"


def listed(client, url, **query):
    return sorted(map(str, client.get(url, query or None).context["cl"].result_list))


def test_a_statement_is_exported_for_a_period_with_signed_amounts_and_a_running_balance(casino, client, root, clock):
    def export(name, **period):
        response = client.get(row_url(Account.objects.get(name=name)), {"export": 1, **period})
        rows = csv.DictReader(io.StringIO(response.getvalue().decode("utf-8-sig")))
        return [(row["Amount"], row["Balance"], row["Posted by"], row["Reason"]) for row in rows]

    api.credit("ada", 100, external_id="a")
    clock.shift(timedelta(days=2))
    day = timezone.localdate(api.transfer("ada", "bob", 30, external_id="b", reason="=1+1").created_at)
    last = timezone.localdate(api.correct("ada", -5, external_id="c", actor="grace", reason="Twice").created_at)
    clock.shift(timedelta(days=2))
    api.credit("ada", 1, external_id="d")
    assert export("ada", since=day, until=last) == [
        ("-30.00", "70.00", "", "'=1+1"),
        ("-5.00", "65.00", "grace", "Twice"),
    ]
    assert [row[:2] for row in export("outside", since=day)] == [("5.00", "-95.00"), ("-1.00", "-96.00")]
    assert len(export("ada")) == 4
    url = row_url(Account.objects.get(name="ada"))
    assert "Posted by grace" in page(client, url)
    assert "The first day is after the last" in page(client, url, export=1, since="2031-01-02", until="2031-01-01")


def test_a_statement_is_exported_only_with_the_permission_to_view_accounts(client, staff):
    account = api.credit("ada", 1, external_id="a").payee
    staff("view_transfer")
    assert client.get(row_url(account), {"export": 1}).status_code == 403


def test_an_account_links_to_its_crossings_in_review_and_refused(casino, client, root, settings):
    settings.ESCROW |= {"REVIEW_ABOVE": 100}
    account = api.credit("a&b", 1, external_id="a").payee
    for guid, name, amount in [("large", "a&b", 500), ("poor", "a&b", 50), ("other", "bob", 50)]:
        casino.offer("buyin", name, amount, guid=guid)
    drain()
    links = re.findall(r'href="([^"]+)">[^<]*rossings[^<]*\(1\)', page(client, row_url(account)))
    assert [listed(client, link.replace("&amp;", "&")) for link in links] == [["large"], ["poor"]]


@pytest.mark.parametrize(
    ("limit_now", "said"),
    [
        (100, "Its amount of 500.00 is above the review limit of 100.00."),
        ("499.5", "Its amount of 500.00 is above the review limit of 499.50."),
        (500, "It was above the review limit when it was held. Its amount is 500.00, and the limit is now 500.00."),
        (None, "It was above the review limit when it was held. Its amount is 500.00, and there is no limit now."),
    ],
)
def test_a_crossing_held_for_its_amount_shows_both_figures(casino, client, staff, settings, limit_now, said):
    settings.ESCROW |= {"REVIEW_ABOVE": 100}
    casino.offer("cashout", "ada", 500, guid="large")
    drain()
    settings.ESCROW = settings.ESCROW | {"REVIEW_ABOVE": limit_now}
    staff("view_crossing", "review_crossing")
    crossing = Crossing.objects.get()
    shown = [page(client, url) for url in (CROSSINGS, row_url(crossing), "/office/outbox/attention/")]
    for html in [*shown, act(client, CROSSINGS, "approve", crossing).content.decode()]:
        assert said in html
        assert "REVIEW_ABOVE" not in html


def test_a_bounced_order_says_why_and_is_found_by_outcome_and_buyer(casino, client, root):
    paths = {"pending_path": ORDERS_PENDING_PATH, "claim_path": ORDERS_CLAIM_PATH}

    @api.order_handler("casino", **paths, accepts=["placed"], refusals=["bounced_funds"])
    def place(ticket):
        ticket.debit(f"@{ticket.data['buyer_username']}:x", 1, floor=-1)
        return api.Verdict("placed") if ticket.guid == "Yes" else api.Verdict("bounced_funds", "It costs 40 € <b>")

    casino.order(guid="No", buyer_username="ada"), casino.order(guid="Yes", buyer_username="bob")
    drain()
    html = page(client, ORDERS, outcome="bounced")
    assert ('outbox-quiet">Bounced' in html, "It costs 40 € &lt;b&gt;" in html, "outbox-good" in html) == (
        True,
        True,
        False,
    )
    assert listed(client, ORDERS, outcome="accepted") == ["Yes"]
    assert [listed(client, ORDERS, q=term) for term in ("Ada", "@bob:x", "nO")] == [["No"], ["Yes"], ["No"]]


def test_a_guid_is_found_in_another_case(casino, client, root, settings):
    settings.ESCROW |= {"REVIEW_ABOVE": 1}
    casino.offer("cashout", "ada", 5, guid="7d9F")
    drain()
    command("escrow", "approve", "casino", "7D9f")
    drain()
    assert listed(client, CROSSINGS, q="7D9f") == ["7d9F"]
    assert listed(client, "/office/escrow/transfer/", q="7D9f") == ["crossing:casino 7d9F"]


def test_a_poll_is_green_only_while_it_is_made_and_answered(casino, client, root, settings, clock):
    def state():
        return re.search(r'outbox-badge outbox-(\w+)">([^<]+)', page(client, "/office/escrow/feed/")).groups()

    drain()
    assert state() == ("good", "Answering")
    clock.shift(300)
    assert state() == ("warn", "Not polled lately")
    outbox.set_mode("casino", "paused", actor="ada")
    assert state() == ("quiet", "Not polled")
    outbox.set_mode("casino", "active", actor="ada")
    settings.ESCROW = {}
    assert state() == ("quiet", "Not polled")


def test_a_poll_that_gets_a_404_is_not_green(casino, client, root, clock):
    paths = {"pending_path": ORDERS_PENDING_PATH, "claim_path": ORDERS_CLAIM_PATH}
    api.order_handler("casino", **paths, accepts=["placed"])(lambda ticket: api.Verdict("placed"))
    casino.instead["mischief/pending"] = 404
    drain()
    text = page(client, "/office/escrow/feed/")
    assert (text.count("outbox-good"), "The remote answers 404" in text) == (1, True)
    casino.instead.clear(), clock.shift(30), drain()
    assert page(client, "/office/escrow/feed/").count("outbox-good") == 2


@pytest.mark.parametrize("when", ["before the click", "just before the decision"])
def test_a_decline_that_lost_to_an_approval_says_who_was_first(casino, client, root, settings, monkeypatch, when):
    def approve():
        return api.approve(crossing, actor="grace")

    settings.ESCROW |= {"REVIEW_ABOVE": 1}
    casino.offer("cashout", "ada", 5, guid="g")
    drain()
    crossing, use = Crossing.objects.get(), confirmations.use
    asked = act(client, f"{CROSSINGS}?state__exact=review", "decline", crossing)
    if when == "before the click":
        approve()
    else:
        monkeypatch.setattr(confirmations, "use", lambda confirmation: approve() and use(confirmation))
    said = [(message.level_tag, str(message)) for message in confirm(client, asked).context["messages"]]
    assert [tag for tag, text in said if text.startswith("grace approved g first")] == ["warning"]
    assert "success" not in dict(said)
