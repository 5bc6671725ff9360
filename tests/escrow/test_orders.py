import pytest
from django.db import transaction

from escrow import actions, api, orders, signals
from escrow.fakes import ORDERS_CLAIM_PATH, ORDERS_PENDING_PATH
from escrow.models import BadRow, Feed, Order, Transfer
from outbox.api import set_mode
from outbox.core.jobs import registry
from outbox.engine import clock_steps
from outbox.engine.judging import LOST, SUSPECT_ATTEMPTS
from outbox.models import Message, Remote
from outbox.site.demo import casino as demo
from outbox.testing import Response, drain
from tests import clocks
from tests.host.models import Invoice
from tests.support.helpers import in_background, remote

clock = clocks.clock

PATHS = {"pending_path": ORDERS_PENDING_PATH, "claim_path": ORDERS_CLAIM_PATH}
handles = api.order_handler("casino", **PATHS, accepts=["placed"], refusals=["bounced"])


@pytest.fixture
def runs(casino, settings):
    """The guids that a handler has run for. It writes an invoice, charges twice, and then does as the order says."""
    settings.ESCROW = {}
    guids = []

    @handles
    def handle(ticket):
        guids.append(ticket.guid)
        Invoice.objects.create()
        try:
            ticket.debit("ada", 30)
            ticket.debit("ada", ticket.data.get("tip", 10))
        except api.InsufficientFunds:
            return api.Verdict("bounced", "Zoë says no")
        return api.Verdict(ticket.data.get("then") or "placed")

    api.credit("ada", 100, external_id="a")
    return guids


@pytest.fixture
def next_poll(clock):
    def next_poll(seconds=31):
        clock.shift(seconds)
        return drain()

    return next_poll


def test_an_order_is_handled_charged_and_answered_with_no_message(casino, runs, heard):
    decided = heard(signals.order_decided)
    casino.order(guid="g", tip=0.1)
    assert drain() == {"answered": 1}
    assert casino.verdicts == {"g": [{"guid": "g", "status": "placed", "detail": ""}]}
    assert (str(api.balance("ada")), Invoice.objects.count(), Message.objects.count()) == ("69.90", 1, 0)
    assert [(call["order"].guid, call["order"].transfers.count()) for call in decided] == [("g", 2)]
    assert not Order.objects.owed().exists()


def test_it_is_polled_at_its_interval(casino, runs, next_poll):
    counts = [(next_poll(seconds), len(casino.server.requests))[1] for seconds in (0, 20, 11)]
    assert counts == [1, 1, 2]


def test_a_poll_during_which_the_clock_is_set_back_keeps_its_interval(casino, runs, next_poll, clock):
    casino.server.script(lambda request: clock.shift(-3600) or casino(request))
    counts = [(next_poll(seconds), len(casino.server.requests))[1] for seconds in (0, 20, 11)]
    assert counts == [1, 1, 2]


@pytest.mark.parametrize("seconds", [0, -3600], ids=["later", "with the clock set back"])
def test_an_order_offered_again_gets_the_stored_verdict_and_the_handler_does_not_run(
    casino, runs, next_poll, clock, seconds
):
    casino.order(guid="g")
    drain()
    casino.order(guid="g", tip=1)
    clock_steps.catch_up()
    clock.shift(seconds)
    clock_steps.catch_up()
    next_poll()
    first, again = casino.sent_to("claim")
    assert (runs, again.body, api.balance("ada")) == (["g"], first.body, 60)


def test_a_bounced_order_leaves_no_trace_and_offered_again_is_not_placed_for_free(casino, runs, next_poll):
    casino.order(guid="g", tip=500)
    drain()
    assert (api.balance("ada"), Invoice.objects.count()) == (100, 0)
    api.credit("ada", 1000, external_id="b")
    casino.order(guid="g")
    next_poll()
    assert casino.verdicts["g"] == [{"guid": "g", "status": "bounced", "detail": "Zoë says no"}] * 2
    assert (runs, api.balance("ada"), Invoice.objects.count()) == (["g"], 1100, 0)


@pytest.mark.parametrize(("members", "cause"), [({"tip": "5"}, "InvalidTransfer"), ({"then": "odd"}, "InvalidHandler")])
def test_a_handler_that_raises_rolls_back_backs_off_is_shown_and_stops_no_other(
    casino, runs, next_poll, members, cause
):
    casino.order(guid="bad", **members)
    casino.order(guid="good")
    drain()
    assert (api.balance("ada"), Invoice.objects.count(), list(casino.verdicts)) == (60, 1, ["good"])
    assert cause in Order.objects.needing_attention().get().last_error
    tries = [(next_poll(35), runs.count("bad"))[1] for _ in range(3)]
    assert tries == [2, 2, 3]
    casino.order(guid="bad", tip=5, then=None)
    assert actions.retry_orders(Order.objects.get(guid="bad"), actor="ada")
    drain()
    assert (api.balance("ada"), list(Order.objects.owed())) == (25, [])


def test_a_failing_order_that_is_withdrawn_is_never_charged(casino, runs, next_poll):
    casino.order(then="odd")
    drain()
    casino.orders.clear()
    next_poll(3600)
    assert (len(runs), Order.objects.get().state) == (1, "closed")


def test_a_verdict_whose_reply_is_lost_is_sent_until_it_is_acknowledged(casino, runs, next_poll):
    casino.instead["mischief/claim"] = lambda request: casino(request) and Response(None)
    casino.order(guid="g")
    drain()
    assert Order.objects.needing_attention().get().state == "decided"
    casino.instead.clear()
    next_poll(40)
    assert (runs, len(casino.verdicts["g"]) > 1, Order.objects.get().state) == (["g"], True, "answered")


def test_a_remote_with_no_storefront_is_quiet_and_unharmed(casino, runs, next_poll, caplog):
    casino.instead["mischief/pending"] = 404
    assert [next_poll() for _ in range(4)] == [{}] * 4
    assert (caplog.records, Feed.objects.get().last_error, remote("casino").breakers) == ([], "", {})


def test_one_guid_is_not_handled_by_two_handlers(casino, runs, next_poll):
    casino.order(guid="g")
    drain()
    casino.instead["/other"] = Response(body=[{"guid": "g"}])
    api.order_handler("casino", pending_path="/other", claim_path="/c", accepts=["ok"])(pytest.fail)
    next_poll()
    assert ("belongs to an order" in BadRow.objects.get().problem, casino.sent_to("/c")) == (True, [])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"accepts": "placed"}, "list of"),
        ({"refusals": ["placed"]}, "both"),
        ({"interval": 0}, "interval"),
        ({"claim_path": "https://elsewhere.example/claim"}, "path"),
        ({"remote": Remote(name="casino")}, "by its name"),
        ({}, "already"),
    ],
)
def test_a_bad_handler_is_refused_when_it_is_registered(arguments, cause):
    handles(dict)
    with pytest.raises(api.InvalidHandler, match=cause):
        api.order_handler(**PATHS | {"remote": "casino", "accepts": ["placed"]} | arguments)(list)


@pytest.fixture
def storefront(casino, declare, settings, clock):
    """Place an order with the demo's storefront, and return its status and what it cost."""
    settings.ESCROW = {}
    declare("practice", URL=casino.server.url)
    demo.install()
    api.credit(account := demo.PLAYERS["red"], 1500, external_id="a")

    def order(**members):
        before = api.balance(account)
        guid = casino.order(**{"buyer_username": "red", "target_token": "t-owl", "tier": "grunt"} | members)
        clock.shift(11)
        drain()
        return casino.verdicts[guid][0]["status"], before - api.balance(account)

    return order


@pytest.mark.parametrize(
    ("tier", "fees"), [("grunt", (40, 50)), ("mob", (100, 125)), ("elite", (350, 438)), ("boss", (1200, 1500))]
)
@pytest.mark.parametrize("signed", [False, True])
def test_the_storefront_alone_sets_prices_and_its_roster_lists_them(casino, storefront, tier, fees, signed):
    assert storefront(tier=tier, signed=signed, fee=1) == ("placed", fees[signed])
    roster = casino.sent_to("roster")[0].json()
    assert [(each["fee"], each["signed_fee"]) for each in roster["tiers"] if each["key"] == tier] == [fees]
    assert [each["username"] for each in roster["balances"]] == ["red", "green", "blue"]


def test_the_storefront_gives_no_credit_and_bounces_what_is_ineligible(storefront):
    for members in ({"tier": "dragon"}, {"tier": []}, {"buyer_username": "nobody"}, {"target_token": "t-none"}):
        assert storefront(**members) == ("bounced_ineligible", 0)
    assert storefront(tier="boss") == ("placed", 1200)
    assert storefront() == ("bounced_ineligible", 0)
    assert storefront(tier="elite", target_token="t-fox") == ("bounced_funds", 0)
    assert Transfer.objects.count() == 2


def leave_undecided(casino):
    """Poll, while the remote is paused for long enough that no order starts."""

    def pause_meanwhile(request):
        with in_background(lambda: set_mode("casino", "paused", actor="ada")):
            return casino(request)

    casino.instead["mischief/pending"] = pause_meanwhile
    drain()
    casino.instead.clear()
    set_mode("casino", "active", actor="ada")


def test_an_order_that_keeps_killing_its_worker_is_set_aside(casino, runs, next_poll):
    casino.order(guid="killer")
    leave_undecided(casino)
    for _ in range(SUSPECT_ATTEMPTS):
        with transaction.atomic():
            Order.objects.claim([Order.objects.get()], seconds=25)
    casino.order(guid="good")
    next_poll()
    assert (runs, Order.objects.needing_attention().get().last_error) == (["good"], LOST)


def test_an_order_that_is_withdrawn_while_it_waits_is_never_charged(casino, runs, next_poll):
    casino.order()
    leave_undecided(casino)
    casino.orders.clear()
    next_poll(86_400)
    assert (runs, Order.objects.get().state) == ([], "closed")


def test_a_remote_withdrawn_from_settings_leaves_nothing_due(casino, runs, settings, clock):
    drain()
    settings.OUTBOX = {}
    clock.shift(60)
    assert registry[orders.ORDERS].next_due() is None


def test_the_fake_casino_serves_a_handler_at_its_own_paths(casino):
    paths = {"pending_path": "/shop/pending", "claim_path": "/shop/claim"}
    api.order_handler("casino", accepts=["placed"], **paths)(lambda ticket: api.Verdict("placed"))
    guid = casino.order()
    drain()
    assert [verdict["status"] for verdict in casino.verdicts[guid]] == ["placed"]
    assert len(casino.sent_to("/shop/claim")) == 1
