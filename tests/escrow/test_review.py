"""What waits for staff, and what becomes of an approval."""

import threading

import pytest
from django.core.management import CommandError

from escrow import api, signals
from escrow.models import Crossing
from outbox import api as outbox
from outbox.models import AuditEntry
from outbox.testing import Response, drain
from tests import clocks
from tests.support.helpers import command, fresh
from tests.support.pages import act, confirm, page, row_url
from tests.support.processes import PATIENCE

clock = clocks.clock

ADA = "@ada:example.org"
CROSSINGS = "/office/escrow/crossing/"


def states():
    return list(Crossing.objects.order_by("pk").values_list("state", flat=True))


def test_by_default_huge_cash_outs_with_no_buy_in_wait_for_review(casino):
    for _ in range(3):
        casino.offer("cashout", ADA, 10**12)
    drain()
    assert (states(), api.balance(ADA), casino.verdicts) == (["review"] * 3, 0, {})


def test_the_limit_is_on_cash_outs_less_buy_ins_and_an_approval_pays_beyond_it(casino, client, root):
    api.credit(ADA, 50_000, external_id="wages")
    for kind, amount in [("buyin", 500), ("cashout", 10_500), ("cashout", 1), ("buyin", 20), ("cashout", 20)]:
        casino.offer(kind, ADA, amount)
    drain()
    assert states() == ["settled", "settled", "review", "settled", "settled"]
    asked = act(client, CROSSINGS, "approve", Crossing.objects.get(state="review"))
    assert "MAX_EXPOSURE above its buy-ins. Without it, the exposure is 10,000.00" in asked.content.decode()
    confirm(client, asked)
    casino.offer("buyin", "@bob:x", 1)
    drain()
    assert (states()[2:], api.balance(ADA)) == (["settled"] * 3 + ["refused"], 60_001)


@pytest.mark.parametrize(("limit", "paid"), [(None, 16), ("", 3), (0, 0), ("6000.00", 2)])
def test_cash_outs_that_are_claimed_at_once_share_the_limit_and_none_lifts_it(casino, settings, limit, paid):
    settings.ESCROW |= {"MAX_EXPOSURE": limit}
    for number in range(16):
        casino.offer("cashout", f"player {number}", 3000)
    drain()
    assert (states().count("settled"), states().count("review")) == (paid, 16 - paid)


@pytest.fixture
def large(casino, settings):
    settings.ESCROW |= {"REVIEW_ABOVE": 100}
    casino.offer("cashout", ADA, 100)
    casino.offer("cashout", ADA, 101, guid="g")
    drain()
    drain()
    assert (api.balance(ADA), len(casino.sent_to("claim")), "g" in casino.verdicts) == (100, 2, False)
    return Crossing.objects.needing_attention().get()


def test_approval_claims_again_and_then_moves_the_money(casino, large):
    assert [api.approve(large, actor="ada") for _ in range(2)] == [True, False]
    assert api.balance(ADA) == 100
    drain()
    assert (api.balance(ADA), len(casino.sent_to("claim")), casino.verdicts["g"][0]["ok"]) == (201, 3, True)
    assert (api.decline(large, actor="ada"), AuditEntry.objects.about(large).get().action) == (False, "approved")


@pytest.mark.parametrize("heard", [False, True])
def test_a_list_that_arrives_after_the_decision_is_not_taken_for_a_new_offer(casino, large, heard):
    decided = threading.Event()

    def on_decision(**arguments):
        if heard:
            outbox.flush()
        decided.set()

    listed = Response(body=[dict(casino.crossings["g"])])
    casino.instead["pending"] = lambda request: decided.wait(PATIENCE) and listed
    signals.crossing_decided.connect(on_decision)
    api.approve(large, actor="ada")
    drain()
    signals.crossing_decided.disconnect(on_decision)
    assert (api.balance(ADA), len(casino.sent_to("claim")), len(casino.verdicts["g"])) == (201, 3, 1)


def test_a_declined_crossing_is_told_so(casino, large):
    assert api.decline(large, actor="ada", reason="too much")
    drain()
    assert casino.verdicts["g"] == [{"guid": "g", "ok": False, "reason": "declined", "balance_after": 100}]


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("status", [503, 404])
def test_an_approval_outlasts_a_failing_claim_which_is_shown(casino, large, clock, status, listed):
    api.approve(large, actor="ada")
    casino.instead = {"claim": status} | ({} if listed else {"pending": Response(body=None)})
    drain()
    drain()
    assert Crossing.objects.needing_attention().get().state == "approved"
    del casino.instead["claim"]
    clock.shift(10)
    drain()
    assert api.balance(ADA) == 201


def test_an_approval_outlasts_any_number_of_404s_while_the_crossing_is_listed(casino, large, clock):
    api.approve(large, actor="ada")
    casino.instead["claim"] = 404
    for seconds in [400, 0] * 10:
        clock.shift(seconds)
        drain()
    assert fresh(large).state == "approved"


@pytest.mark.parametrize("row", [{}, {"g": {"guid": "g", "state": "refunded"}}], ids=["dropped", "refunded"])
def test_an_approved_crossing_that_the_remote_gives_up_is_flagged_and_is_paid_if_it_returns(casino, large, clock, row):
    api.approve(large, actor="ada")
    casino.crossings = row.copy()
    for seconds in [400, 0] * 9:
        clock.shift(seconds)
        drain()
    closed = Crossing.objects.needing_attention().get()
    assert (closed.state, "no money has moved" in closed.flag, api.balance(ADA)) == ("closed", True, 100)
    casino.offer("cashout", ADA, 101, guid="g")
    drain()
    assert (api.balance(ADA), list(Crossing.objects.needing_attention())) == (201, [])


def change_after_approval(casino, crossing, **terms):
    assert api.approve(crossing, actor="ada")
    casino.crossings["g"] |= terms
    drain()


@pytest.mark.parametrize("amount", [5000, 7])
def test_on_other_terms_it_returns_to_review_with_those_and_can_then_be_paid(casino, large, client, root, amount):
    change_after_approval(casino, large, amount=amount)
    assert (fresh(large).state, fresh(large).amount, api.balance(ADA)) == ("review", amount, 100)
    assert [api.approve(large, actor="ada"), api.decline(large, actor="ada")] == [False, False]
    assert "Approved as a cashout of 101.00" in page(client, row_url(large))
    asked = act(client, CROSSINGS, "approve", large)
    assert f"<strong>cashout of {amount}.00" in asked.content.decode()
    confirm(client, asked)
    drain()
    assert (api.balance(ADA), list(Crossing.objects.needing_attention())) == (100 + amount, [])


def test_other_terms_that_make_no_sense_are_refused(casino, large):
    change_after_approval(casino, large, amount=-1)
    assert (casino.verdicts["g"][0]["reason"], api.balance(ADA)) == ("invalid_amount", 100)


@pytest.mark.parametrize("action", ["approve", "decline"])
def test_a_confirmation_of_the_old_terms_asks_again(casino, large, client, root, action):
    asked = act(client, CROSSINGS, action, large)
    change_after_approval(casino, large, amount=5000)
    html = confirm(client, asked).content.decode()
    assert ("has changed" in html, "<strong>cashout of 5000.00" in html, fresh(large).state) == (True, True, "review")


def test_the_command_does_not_approve_new_terms_unseen(casino, large):
    change_after_approval(casino, large, amount=5000)
    with pytest.raises(CommandError, match="It is now a cashout of 5000"):
        command("escrow", "approve", "casino", "g")
    assert "cashout of 5000.00" in command("escrow", "approve", "casino", "g", "--anyway")
    drain()
    assert api.balance(ADA) == 5100


def test_staff_are_told_that_a_remote_which_is_not_polled_cannot_settle(large, client, root, settings):
    settings.ESCROW = {}
    asked = act(client, CROSSINGS, "approve", large)
    assert "It cannot settle until that changes." in asked.content.decode()
    assert "Its remote is not in ESCROW" in confirm(client, asked).content.decode()
