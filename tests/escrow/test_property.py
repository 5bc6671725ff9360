"""Offers, repeats, top-ups, lost replies and crashes, in a seeded order."""

import json
import random
from contextlib import suppress

import pytest
from django.db.models import Sum

from escrow import api
from escrow.fakes import ORDERS_CLAIM_PATH, ORDERS_PENDING_PATH
from escrow.models import Account, Crossing, Entry, Order
from outbox import api as outbox
from outbox.core.leases import from_now
from outbox.engine.turns import Turns
from outbox.models import Message
from outbox.testing import Response, drain
from tests.support.helpers import shared_out

pytestmark = pytest.mark.thorough

USERS = ["ada", "bob", "cy"]
FLOOR = -20
# The kinds of work whose results a crash loses.
LOSSES = [{"crossing_polls", "order_polls"}, {"crossings", "orders"}, {"messages"}]


def recording_all_but(lost, record=Turns.record):
    return lambda lane, *args, **options: [] if lane.kind.name in lost else record(lane, *args, **options)


def place(ticket):
    try:
        ticket.debit(ticket.data["buyer"], ticket.data["fee"])
    except api.InsufficientFunds:
        return api.Verdict("bounced")
    return api.Verdict("placed")


@pytest.mark.parametrize("seed", shared_out(range(2)))
def test_what_the_remote_was_told_is_what_the_ledger_did(casino, any_wallet, settings, clock, monkeypatch, seed):
    settings.ESCROW |= {"BUYIN_FLOOR": FLOOR}
    paths = {"pending_path": ORDERS_PENDING_PATH, "claim_path": ORDERS_CLAIM_PATH}
    api.order_handler("casino", **paths, accepts=["placed"], refusals=["bounced"], interval=5)(place)
    chance, network = random.Random(seed), random.Random(-seed)
    topped_up, holds = dict.fromkeys(USERS, 0), []

    def unreliable(request):
        fault = network.random()
        if fault < 0.1:
            return network.choice([Response(None), 500])
        response = casino(request)
        return Response(None) if fault < 0.25 else response

    def top_up():
        user, amount = chance.choice(USERS), chance.randrange(1, 60)
        api.credit(user, amount, external_id=str(chance.random()))
        topped_up[user] += amount

    def pay():
        (payer, payee), amount = chance.sample(USERS, 2), chance.randrange(1, 40)
        with suppress(api.InsufficientFunds):
            api.transfer(payer, payee, amount, external_id=str(chance.random()))
            topped_up[payer] -= amount
            topped_up[payee] += amount

    def reserve():
        with suppress(api.InsufficientFunds):
            terms = {"external_id": str(chance.random()), "expires_in": chance.choice([20, 2000])}
            holds.append(api.reserve(chance.choice(USERS), chance.randrange(2, 40), **terms))

    def end_hold():
        if holds and (hold := holds.pop(chance.randrange(len(holds)))).expires_at > from_now(10):
            if chance.random() < 0.7:
                topped_up[hold.account.name] -= api.capture(hold, chance.choice([None, 1])).amount
            else:
                assert api.release(hold)

    def repeat(rows, member):
        if rows:
            rows[chance.choice(list(rows))][member] = "pending"

    def crash():
        # The requests are made, and their answers are never recorded.
        with monkeypatch.context() as patch:
            patch.setattr(Turns, "record", recording_all_but(chance.choice(LOSSES)))
            drain()

    moves = [
        *[
            lambda: casino.offer(
                chance.choice(["buyin", "buyin", "cashout"]), chance.choice(USERS), chance.randrange(80)
            )
        ]
        * 3,
        lambda: casino.order(buyer=chance.choice(USERS), fee=chance.randrange(1, 50)),
        lambda: repeat(casino.crossings, "state"),
        lambda: repeat(casino.orders, "status"),
        *[lambda: clock.shift(chance.choice([3, 30, 400]))] * 2,
        top_up,
        lambda: chance.choice([pay, reserve, reserve, end_hold, end_hold])(),
        lambda: chance.choice([pay, reserve, end_hold])(),
        drain,
        drain,
        crash,
    ]
    casino.server.default = unreliable
    for _ in range(150):
        chance.choice(moves)()
        assert not Account.objects.aggregate(total=Sum("cents"))["total"]
        assert min(map(api.available, USERS)) >= FLOOR
    casino.server.default = casino
    for _ in range(5):
        clock.shift(4000)
        outbox.retry(Message.objects.needing_attention(), actor="ada")
        drain()

    assert (list(Crossing.objects.owed()), list(Order.objects.owed())) == ([], [])
    assert not Entry.objects.filter(account__system=False, cents_after__lt=FLOOR * 100).exists()
    assert casino.verdicts.keys() == casino.crossings.keys() | casino.orders.keys()
    assert {len({json.dumps(each) for each in heard}) for heard in casino.verdicts.values()} == {1}
    expected = dict(topped_up)
    for guid, row in casino.crossings.items():
        if casino.verdicts[guid][0]["ok"]:
            expected[row["matrix_user"]] += row["amount"] * (1 if row["kind"] == "cashout" else -1)
    for guid, row in casino.orders.items():
        expected[row["buyer"]] -= row["fee"] * (casino.verdicts[guid][0]["status"] == "placed")
    assert {user: api.balance(user) for user in USERS} == expected
    if any_wallet:
        assert len(any_wallet.moves()) == Entry.objects.filter(account__system=False).count()
