"""Sample crossings, and a storefront where players put contracts on adventurers."""

import itertools
import random
import time
from datetime import timedelta

from escrow import api, wire
from escrow.fakes import ORDERS_CLAIM_PATH, ORDERS_PENDING_PATH, Casino
from escrow.models import Order
from outbox.api import snapshot_provider
from outbox.contrib import pete
from outbox.core import clock
from outbox.site.demo.fakes import remote
from outbox.site.demo.messages import REMOTE

# We alone set prices: plain, and signed.
FEES = {"grunt": (40, 50), "mob": (100, 125), "elite": (350, 438), "boss": (1200, 1500)}
# By the anonymous token that the remote knows them by.
ADVENTURERS = {"t-owl": "Owl", "t-fox": "Fox", "t-elk": "Elk", "t-yak": "Yak"}
PLAYERS = {name: f"@{name}:demo.example" for name in ("red", "green", "blue")}
CONTRACT = timedelta(minutes=1)

_casino = Casino()
_steps = itertools.count()


def install() -> None:
    api.order_handler(
        REMOTE,
        pending_path=ORDERS_PENDING_PATH,
        claim_path=ORDERS_CLAIM_PATH,
        accepts=["placed"],
        refusals=["bounced_funds", "bounced_ineligible"],
        interval=10,
    )(place)
    snapshot_provider(REMOTE, pete.ROSTER_PATH, interval=30)(roster)


def place(ticket: api.Ticket) -> api.Verdict:
    tier, buyer, target = (str(ticket.data.get(name)) for name in ("tier", "buyer_username", "target_token"))
    for what, name, known in (("tier", tier, FEES), ("buyer", buyer, PLAYERS), ("target", target, ADVENTURERS)):
        if name not in known:
            return api.Verdict("bounced_ineligible", f"There is no such {what}.")
    # The orders that were placed are the contracts, so placing one needs no write of its own.
    live = Order.objects.filter(accepted=True, decided_at__gt=clock.now() - CONTRACT)
    if any(wire.loads(order.offer)["target_token"] == target for order in live):
        return api.Verdict("bounced_ineligible", f"{ADVENTURERS[target]} is already under contract.")
    fee = FEES[tier][ticket.data.get("signed") is True]
    try:
        ticket.debit(PLAYERS[buyer], fee, reason=f"A contract on {ADVENTURERS[target]} ({tier})")
    except api.InsufficientFunds:
        return api.Verdict("bounced_funds", f"It costs {fee}.")
    return api.Verdict("placed", f"The {tier} is on its way to {ADVENTURERS[target]}.")


def roster() -> object:
    return pete.Roster(
        snapshot_at=int(time.time()),
        adventurers=[
            pete.Adventurer(token=token, name=name, level=3, status="idle") for token, name in ADVENTURERS.items()
        ],
        balances=[pete.Balance(username=name, euro=api.balance(account)) for name, account in PLAYERS.items()],
        tiers=[
            pete.Tier(key=key, display=key.title(), fee=fee, signed_fee=signed) for key, (fee, signed) in FEES.items()
        ],
    ).to_json()


def start(url: str) -> None:
    remote.routes |= dict.fromkeys(_casino.routes(), _casino)
    for account in PLAYERS.values():
        api.credit(account, 1000, external_id=f"welcome {account}", reason="A welcome gift")


def step() -> None:
    count, (name, account) = next(_steps), random.choice(list(PLAYERS.items()))
    _casino.forget_what_is_answered()
    if count % 120 == 0:
        # Above the demo's REVIEW_ABOVE.
        _casino.offer("cashout", account, 2500)
    if count % 5 == 0:
        _casino.offer(random.choice(["buyin", "cashout"]), account, random.randrange(10, 400, 10))
    if count % 20 == 0:
        token, target = random.choice(list(ADVENTURERS.items()))
        tier, signed = random.choice(list(FEES)), random.random() < 0.3
        _casino.order(buyer_username=name, target_token=token, target_name=target, tier=tier, signed=signed)
