"""Polls, claims and orders when one path of the remote is down and another is not."""

import pytest

from escrow import api, panel
from escrow.fakes import ORDERS_CLAIM_PATH, ORDERS_PENDING_PATH
from escrow.models import Crossing, Feed, Order
from outbox import signals
from outbox.engine import clock_steps
from outbox.models import Attempt
from outbox.monitoring import metrics
from outbox.testing import Response, drain
from tests import clocks
from tests.support.helpers import emit_numbers, remote
from tests.support.pages import page

clock = clocks.clock

PATHS = {"pending_path": ORDERS_PENDING_PATH, "claim_path": ORDERS_CLAIM_PATH}


@pytest.fixture
def ticks(clock):
    def ticks(count):
        for _ in range(count):
            clock.shift(3)
            drain()

    return ticks


def failing_polls():
    [trouble] = [each for each in panel.CROSSINGS.troubles if each.name == "polls"]
    return [feed.path for feed in trouble.rows()]


def test_a_dead_remote_is_down_is_polled_at_its_usual_pace_and_is_served_as_it_returns(casino, ticks):
    casino.instead["pending"] = 521
    ticks(30)
    assert b'waybill_remote_down{remote="casino"} 1.0' in metrics.text()
    assert (len(casino.sent_to("pending")), failing_polls()) == (30, [])
    guid = casino.offer("cashout", "ada", 5)
    casino.instead.clear()
    ticks(1)
    assert (len(casino.verdicts[guid]), remote("casino").is_down) == (1, False)


def test_a_tick_does_not_override_retry_after(casino, ticks, clock):
    casino.instead["pending"] = Response(429, headers={"Retry-After": "200"})
    ticks(7)
    assert len(casino.sent_to("pending")) == 1
    clock.shift(180)
    ticks(1)
    assert len(casino.sent_to("pending")) == 2


def test_the_breaker_of_another_kind_does_not_hide_failing_polls(casino, ticks):
    casino.instead = {"/hook": 503, "pending": 500}
    emit_numbers(3, remote="casino")
    ticks(4)
    assert (remote("casino").is_down, failing_polls()) == (True, ["/api/games/escrow/pending"])


def test_healthy_polls_leave_the_breaker_of_failing_claims_open_and_the_order_survives(casino, ticks, heard):
    opened, closed = heard(signals.breaker_opened), heard(signals.breaker_closed)
    guids = [casino.offer(kind, "ada", 10) for kind in ["cashout", "cashout", "buyin", "buyin", "cashout"]]
    casino.instead["claim"] = 503
    ticks(20)
    assert (len(opened), len(closed), remote("casino").is_down) == (1, 0, True)
    assert set(Crossing.objects.values_list("state", "attempts")) == {("offered", 0)}
    casino.instead.clear()
    ticks(2)
    assert ([casino.verdicts[guid][0]["ok"] for guid in guids], api.balance("ada"), len(closed)) == ([True] * 5, 10, 1)


def test_a_cash_out_that_alone_looks_like_an_outage_lets_its_buy_in_by_as_other_claims_succeed(casino, ticks):
    bad, buyin = casino.offer("cashout", "ada", 5), casino.offer("buyin", "ada", 5)
    casino.instead["claim"] = lambda request: 503 if request.json()["guid"] == bad else casino(request)
    for _ in range(6):
        casino.offer("cashout", "bob", 1), casino.offer("cashout", "bob", 1)
        ticks(1)
    assert (api.balance("bob"), casino.verdicts[buyin][0]["reason"]) == (12, "insufficient_funds")


@pytest.mark.parametrize("step", [0, -3600], ids=["later", "with the clock set back"])
def test_on_a_quiet_remote_a_cash_out_that_alone_draws_503_lets_its_buy_in_by(casino, ticks, clock, step):
    api.credit("ada", 5, external_id="a")
    bad, buyin = casino.offer("cashout", "ada", 5), casino.offer("buyin", "ada", 5)
    casino.instead["claim"] = lambda request: 503 if request.json()["guid"] == bad else casino(request)
    ticks(1)
    clock_steps.catch_up()
    clock.shift(step)
    clock_steps.catch_up()
    ticks(9)
    assert (casino.verdicts[buyin][0]["ok"], Crossing.objects.get(guid=bad).attempts >= 3) == (True, True)


def test_a_buy_in_that_is_the_first_claim_to_succeed_after_an_outage_still_waits_for_its_cash_out(casino, ticks):
    cashout, buyin = casino.offer("cashout", "ada", 5), casino.offer("buyin", "ada", 5)
    casino.instead["claim"] = 503
    ticks(6)

    def claim(request):
        is_back = casino.crossings[buyin]["state"] == "claimed" or request.json()["guid"] == buyin
        return casino(request) if is_back else 503

    casino.instead["claim"] = claim
    ticks(4)
    assert [casino.verdicts[guid][0]["balance_after"] for guid in (cashout, buyin)] == [5, 0]


def test_a_crossing_that_is_withdrawn_during_an_outage_is_closed_and_the_breaker_with_it(casino, ticks):
    casino.offer("cashout", "ada", 5)
    casino.instead["claim"] = 503
    ticks(4)
    assert remote("casino").is_down
    casino.crossings.clear()
    drain()
    ticks(2)
    assert (Crossing.objects.get().state, remote("casino").is_down) == ("closed", False)


def test_a_crossing_keeps_its_place_through_retry_after(casino, ticks):
    api.credit("ada", 10, external_id="a")
    guids = [casino.offer("buyin", "ada", 10) for _ in range(2)]
    casino.instead["claim"] = Response(503, headers={"Retry-After": "5"})
    ticks(1)
    casino.instead.clear()
    assert list(Crossing.objects.order_by("pk").values_list("queued", flat=True)) == [True, True]
    ticks(2)
    assert [casino.verdicts[guid][0]["ok"] for guid in guids] == [True, False]


def test_the_text_of_a_handlers_exception_is_logged_and_not_stored(casino, caplog):
    api.order_handler("casino", **PATHS, accepts=["ok"])(lambda ticket: {}["card 4242"])
    casino.order()
    drain()
    assert Order.objects.get().last_error == Attempt.objects.get().error == "Internal error (KeyError); see the log."
    assert "card 4242" in caplog.text


def test_the_query_of_a_polled_path_is_never_shown(casino, settings, client, root, caplog):
    settings.ESCROW |= {"PENDING_PATH": "/pending?key=sesame"}
    casino.server.default = Response(body=b"[7")
    drain()
    logged = [vars(record) for record in caplog.records]
    pages = [page(client, f"/office/{name}/") for name in ("escrow/feed", "escrow/badrow", "outbox/attempt")]
    assert (len(logged), "sesame" in str([Feed.objects.get(), logged, pages, *Attempt.objects.values()])) == (2, False)
