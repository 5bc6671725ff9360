"""A remote under a new name, with its history or without it, and remotes that share guids."""

import pytest
from django.core.management import CommandError
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

from escrow import api, jobs, orders
from escrow.fakes import ORDERS_CLAIM_PATH, ORDERS_PENDING_PATH
from escrow.models import Account, Crossing, Order
from outbox import api as outbox
from outbox.core.budget import Budget
from outbox.models import Remote
from outbox.testing import Receiver, drain
from tests.escrow.conftest import Remote as Service
from tests.support.helpers import command, fresh, in_background
from tests.support.pages import act, confirm, page, row_url

CROSSINGS, ORDERS = "/office/escrow/crossing/", "/office/escrow/order/"


def reward(ticket):
    ticket.credit("bob", 7)
    return api.Verdict("placed", "Done")


@pytest.fixture
def serve(casino, settings, clock):
    """Declare just these remotes, each at a URL, and poll them for crossings and orders."""

    def serve(token="the-token", **urls):
        settings.OUTBOX = {"REMOTES": {name: {"URL": url, "TOKEN": token} for name, url in urls.items()}}
        settings.ESCROW |= {"REMOTES": list(urls)}
        orders.handlers.clear()
        for name in urls:
            paths = {"pending_path": ORDERS_PENDING_PATH, "claim_path": ORDERS_CLAIM_PATH}
            api.order_handler(name, **paths, accepts=["placed"])(reward)

    serve(casino=casino.server.url)
    return serve


@pytest.fixture
def offer(casino, clock):
    """Offer a cash-out to ada and an order that rewards bob. Returns the two balances afterwards."""

    def offer(*services, amount=40, number=7):
        for service in services or [casino]:
            service.offer("cashout", "ada", amount, guid=f"cash:{number}")
            service.order(guid=f"siege_start:{number}", created_at=1)
        clock.shift(31)
        drain()
        return api.balance("ada"), api.balance("bob")

    return offer


@pytest.fixture
def other():
    service = Service()
    with service.server:
        yield service


def rename(old, new):
    assert Remote.objects.filter(name=old).update(name=new)


def system_accounts():
    return {account.name: account.balance for account in Account.objects.filter(system=True).exclude(cents=0)}


def heard_twice_alike(casino):
    return [verdicts == verdicts[:1] * 2 for verdicts in casino.verdicts.values()] == [True, True]


def test_after_renames_a_guid_is_still_known_and_a_new_remote_may_take_the_old_name(
    casino, other, serve, offer, settings, client, root
):
    settings.ESCROW |= {"MAX_EXPOSURE": 100}
    assert offer() == (40, 7)
    for old, new in (("casino", "arcade"), ("arcade", "hall")):
        rename(old, new)
        serve(**{new: casino.server.url})
        assert offer() == (40, 7)
    assert [offer(number=8), offer(number=9)] == [(80, 14), (80, 21)]
    assert Crossing.objects.needing_attention().get().guid == "cash:9"

    serve(hall=casino.server.url, casino=other.server.url)
    assert offer(other) == (120, 28)
    key = Remote.objects.get(name="casino").pk
    theirs = {f"chips:casino#{key}": -40, f"orders:casino#{key}": -7}
    assert system_accounts() == {"chips:casino": -80, "orders:casino": -21} | theirs
    assert page(client, "/office/escrow/account/").count("for the remote hall") == 2


@pytest.mark.parametrize("how", ["in settings", "by staff"])
def test_a_renamed_remote_that_offers_settled_work_again_is_paid_once(casino, serve, offer, how):
    assert offer() == (40, 7)
    serve(token="the-token" if how == "in settings" else "a-new-token", arcade=casino.server.url)
    if how == "by staff":
        outbox.rename_remote("casino", "arcade", actor="ada")
    assert (offer(), heard_twice_alike(casino)) == ((40, 7), True)
    assert (Remote.objects.get().name, Crossing.objects.owed().count(), Order.objects.owed().count()) == (
        "arcade",
        0,
        0,
    )


def test_a_rename_during_a_claim_loses_no_answer(casino):
    def claim(request):
        with in_background(lambda: rename("casino", "arcade")):
            return casino(request)

    casino.instead["claim"] = claim
    casino.offer("cashout", "ada", 40)
    assert jobs.run_crossings(Budget(5)) == {"settled": 1}


def test_rows_from_the_first_release_are_bound_to_their_remote_and_go_on(casino, serve, offer, settings):
    def migrate(target):
        executor = MigrationExecutor(connection)
        executor.migrate([target] if target else executor.loader.graph.leaf_nodes())

    settings.ESCROW |= {"REVIEW_ABOVE": 100}
    casino.offer("cashout", "cy", 200, guid="approved")
    casino.offer("cashout", "cy", 300, guid="changed")
    offer()
    api.approve(Crossing.objects.get(guid="approved"), actor="ada")
    Crossing.objects.filter(guid="changed").update(flag="Offered again on other terms.", repeats=1)
    casino.crossings["changed"]["amount"] = 30
    migrate(("escrow", "0001_initial"))
    try:
        rename("casino", "arcade")
    finally:
        migrate(None)
    serve(arcade=casino.server.url)
    assert [offer(), offer(number=8)] == [(40, 7), (80, 14)]
    assert system_accounts() == {"chips:casino": -280, "orders:casino": -14}
    waiting = Crossing.objects.needing_attention().get()
    assert (waiting.guid, waiting.state, waiting.amount) == ("changed", "review", 30)


def test_two_live_remotes_that_use_the_same_guids_are_both_served(casino, other, serve, offer):
    serve(casino=casino.server.url, other=other.server.url)
    assert offer(casino, other) == (80, 14)


@pytest.fixture
def moved(casino, serve, offer):
    """Both are decided. The service then gets a new name and a new URL, so that its history stays behind."""
    assert offer() == (40, 7)
    with Receiver(casino.answer) as server:
        serve(arcade=server.url)
        yield server


def in_review():
    return Crossing.objects.get(state="review"), Order.objects.get(state="review")


@pytest.mark.parametrize("fate", ["withdrawn", "not polled", "paused", "off"])
def test_a_guid_decided_under_a_remote_that_is_out_of_use_waits_for_review(casino, moved, serve, offer, declare, fate):
    if fate == "not polled":
        declare("casino", URL=casino.server.url)
    elif fate != "withdrawn":
        serve(casino=casino.server.url, arcade=moved.url)
        outbox.set_mode("casino", fate, actor="ada")
    assert [offer(), offer(), offer(number=8)] == [(40, 7), (40, 7), (80, 14)]
    assert (Crossing.objects.needing_attention().get(), Order.objects.needing_attention().get()) == in_review()
    assert api.retry_orders(Order.objects.all(), actor="ada") == 0


def test_a_service_that_is_added_twice_is_served_once(casino, serve, offer, clock):
    serve(casino=casino.server.url, again=casino.server.url)
    casino.instead = {"settled": 200, "mischief/claim": 200}
    assert offer() == (40, 7)
    waiting = in_review()
    casino.instead.clear()
    for _ in range(2):
        clock.shift(31)
        drain()
    assert [fresh(row).state for row in waiting] == ["closed", "closed"]
    assert offer() == (40, 7)


def test_declining_a_duplicate_repeats_the_first_verdict(casino, moved, offer, client, root):
    offer()
    for url, row in zip((CROSSINGS, ORDERS), in_review(), strict=True):
        assert row_url(row.original) in page(client, row_url(row))
        asked = act(client, url, "decline", row)
        assert "told that first verdict again" in asked.content.decode()
        confirm(client, asked)
    drain()
    assert (heard_twice_alike(casino), offer()) == (True, (40, 7))
    assert [Crossing.objects.owed().count(), Order.objects.owed().count()] == [0, 0]
    assert [Crossing.objects.filter(state="settled").count(), Order.objects.filter(accepted=True).count()] == [1, 1]


def test_declining_one_on_other_terms_does_not_say_ok(casino, moved, offer):
    offer(amount=41)
    assert api.decline(in_review()[0], actor="ada")
    drain()
    assert (casino.verdicts["cash:7"][-1]["reason"], api.balance("ada")) == ("declined", 40)


def test_a_guid_is_recognised_after_its_remotes_name_has_gone_to_another_service(casino, other, serve, offer):
    assert offer() == (40, 7)
    serve("a-new-token", arcade=casino.server.url, casino=other.server.url)
    assert (offer(), len(in_review())) == ((40, 7), 2)


def test_a_new_name_does_not_reset_the_exposure(casino, serve, offer):
    offer(amount=10_000)
    offer(amount=10_000, number=8)
    serve("a-new-token", arcade=casino.server.url)
    assert offer(amount=10_000, number=8)[0] == 10_000
    assert Crossing.objects.get(remote__name="arcade").held_for == "exposure"


def test_approving_a_possible_duplicate_shows_that_it_passes_the_exposure_limit(moved, offer, client, root):
    offer(amount=10**9)
    asked = act(client, CROSSINGS, "approve", in_review()[0])
    assert "more than MAX_EXPOSURE above its buy-ins" in asked.content.decode()


@pytest.mark.parametrize("approved_first", [False, True])
def test_an_order_is_approved_only_as_staff_saw_it(casino, moved, offer, clock, approved_first):
    offer()
    seen = in_review()[1]
    assert not approved_first or api.approve(seen, actor="ada")
    casino.order(guid=seen.guid, created_at=2)
    clock.shift(31)
    drain()
    assert (api.approve(seen, actor="ada"), fresh(seen).state, api.balance("bob")) == (False, "review", 7)
    assert api.approve(fresh(seen), actor="ada")
    drain()
    assert (api.balance("bob"), '"created_at":2' in fresh(seen).offer) == (14, True)


def test_declining_a_different_order_does_not_say_that_it_was_accepted(casino, moved, clock, client, root):
    guid = casino.order(guid="siege_start:7", created_at=2)
    clock.shift(31)
    drain()
    order = Order.objects.get(state="review")
    with pytest.raises(api.InvalidHandler, match="no refusals"):
        api.decline(order, actor="ada")
    assert "no refusals" in confirm(client, act(client, ORDERS, "decline", order)).content.decode()
    paths = {"pending_path": ORDERS_PENDING_PATH, "claim_path": ORDERS_CLAIM_PATH}
    api.order_handler("arcade", **paths, accepts=["placed"], refusals=["bounced"])(reward)
    confirm(client, act(client, ORDERS, "decline", order))
    drain()
    assert (casino.verdicts[guid][-1]["status"], api.balance("bob"), fresh(order).is_duplicate) == ("bounced", 7, False)


def test_approving_one_that_is_not_a_duplicate_serves_it_once(moved, offer, client, root):
    offer()
    with pytest.raises(CommandError, match="already settled under casino"):
        command("escrow", "approve", "arcade", "cash:7")
    for url, row in zip((CROSSINGS, ORDERS), in_review(), strict=True):
        asked = act(client, url, "approve", row)
        assert "only if it is a different" in asked.content.decode()
        confirm(client, asked)
    drain()
    assert (api.balance("ada"), api.balance("bob")) == offer() == (80, 14)


def test_recovery_knows_a_guid_that_was_settled_under_the_old_name(moved):
    assert not api.recover("arcade", "cash:7", kind="cashout", account="ada", amount=40, actor="ada", reason="r")
    assert (api.balance("ada"), Crossing.objects.count()) == (40, 1)


@pytest.fixture
def both_in_review(casino, serve, offer, settings):
    serve(casino=casino.server.url, again=casino.server.url)
    settings.ESCROW |= {"REVIEW_ABOVE": 10}
    casino.instead["settled"] = 200
    offer()
    first, second = Crossing.objects.filter(state="review")
    return first, second


def test_two_approvals_of_one_crossing_under_two_names_pay_once(both_in_review):
    assert [api.approve(row, actor="ada") for row in both_in_review] == [True, True]
    drain()
    assert (api.balance("ada"), Crossing.objects.get(state="review").original.state) == (40, "settled")


def test_declining_the_second_after_the_first_was_paid_asks_again_and_then_agrees(casino, both_in_review, client, root):
    first, second = both_in_review
    asked = act(client, CROSSINGS, "decline", second)
    api.approve(first, actor="ada")
    drain()
    asked = confirm(client, asked)
    assert ("told that first verdict again" in asked.content.decode(), fresh(second).state) == (True, "review")
    confirm(client, asked)
    drain()
    assert {request.json()["ok"] for request in casino.sent_to("settled")} == {True}
    assert (fresh(second).state, api.balance("ada")) == ("duplicate", 40)
