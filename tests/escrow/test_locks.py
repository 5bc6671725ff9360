"""The application's transactions, side by side with each other and with the worker."""

import random
import threading
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import pytest
from django.db import transaction
from django.db.models import Sum

from escrow import api, jobs, locks
from escrow.fakes import ORDERS_CLAIM_PATH, ORDERS_PENDING_PATH
from escrow.kinds import crossings, orders
from escrow.models import Account, Crossing, Order, Transfer
from outbox.core import sql
from outbox.core.budget import Budget
from outbox.testing import drain
from tests import clocks
from tests.support.helpers import command, emit_numbers, in_background, race
from tests.support.pages import page, row_url
from tests.support.processes import PATIENCE, until

clock = clocks.clock

postgres = pytest.mark.only_on("postgres")
USERS = ["ada", "bob", "cy"]


@contextmanager
def left_open(function):
    """Run a function in another connection's transaction, which commits when the block ends."""
    done, over = threading.Event(), threading.Event()

    def run():
        with transaction.atomic():
            try:
                function()
            finally:
                done.set()
            over.wait(PATIENCE)

    with in_background(run):
        done.wait(PATIENCE)
        try:
            yield
        finally:
            over.set()


@postgres
def test_transactions_on_unrelated_accounts_do_not_wait_and_the_books_always_balance(any_wallet, client, root):
    with ExitStack() as others:
        for name in ("ada", "bob"):
            others.enter_context(left_open(partial(api.credit, name, 5, external_id=name)))
        with transaction.atomic(), locks.timeout(1):
            api.credit("cy", 7, external_id="in")
            api.debit("cy", 1, external_id="out")
            api.capture(api.reserve("cy", 2, external_id="h", expires_in=60))
            api.correct("cy", 1, external_id="c", actor="root", reason="r")
        assert Account.objects.aggregate(Sum("cents")) == {"cents__sum": 0}
    assert sum(account.balance for account in Account.objects.all()) == 0
    outside = Account.objects.get(name="outside")
    assert (outside.balance, set(Transfer.objects.filter(payee__system=False).values_list("payer"))) == (
        -15,
        {(outside.pk,)},
    )
    assert command("escrow", "balance").split()[2:5] == ["[outside]", "-15.00", "ada"]
    assert [line[-1] for line in client.get(row_url(outside)).context["lines"]] == [-15, -14, -16, -17, -10, -5]
    assert "outside part" not in page(client, "/office/escrow/account/")


@postgres
def test_a_locked_account_holds_up_only_its_own_crossings_which_keep_their_order(casino, any_wallet, clock, declare):
    declare("casino", CONCURRENCY=1)
    api.credit("ada", 1, external_id="a")
    hers = [casino.offer(kind, "ada", 5) for kind in ("cashout", "buyin", "buyin")]
    his = casino.offer("cashout", "bob", 5)
    emit_numbers(1, remote="casino")
    with left_open(partial(any_wallet.put, "ada", 2) if any_wallet else partial(api.credit, "ada", 1, external_id="b")):
        for _ in range(5):
            drain()
            clock.shift(3)
        assert (list(casino.verdicts), len(casino.sent_to("/hook"))) == ([his], 1)
        first = Crossing.objects.needing_attention().get()
        assert (first.guid, first.last_error, first.attempts) == (hers[0], locks.BUSY, 0)
    drain()
    assert [casino.verdicts[guid][0]["balance_after"] for guid in hers] == [7, 2, 2]


@postgres
def test_a_crossing_that_found_its_account_locked_queues_for_it(casino, clock, monkeypatch):
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND clock_timestamp() - waitstart > '0.3 s'"
    api.credit("ada", 1, external_id="a")
    casino.offer("cashout", "ada", 5)
    with ExitStack() as later, left_open(partial(api.credit, "ada", 1, external_id="b")):
        drain()
        clock.shift(3)
        monkeypatch.setattr(crossings, "LONG_WAIT", PATIENCE)
        worker = later.enter_context(in_background(lambda: jobs.run_crossings(Budget(30))))
        until(lambda: sql.run(waiting), PATIENCE)
    assert (api.balance("ada"), worker.result(), Crossing.objects.get().last_error) == (7, {"settled": 1}, "")


@postgres
def test_an_order_for_a_locked_account_lets_others_by_and_is_not_bounced(casino, clock, monkeypatch):
    monkeypatch.setattr(orders, "LOCK_WAIT", 0.05)
    paths = {"pending_path": ORDERS_PENDING_PATH, "claim_path": ORDERS_CLAIM_PATH}

    @api.order_handler("casino", **paths, accepts=["placed"], refusals=["bounced"])
    def place(ticket):
        with suppress(Exception):
            return ticket.debit(ticket.data["buyer"], 1, floor=-1) and api.Verdict("placed")
        return api.Verdict("bounced")

    hers, his = casino.order(buyer="ada"), casino.order(buyer="bob")
    with left_open(partial(api.credit, "ada", 1, external_id="a")):
        drain()
        assert (list(casino.verdicts), Order.objects.get(guid=hers).attempts) == ([his], 0)
    clock.shift(3)
    drain()
    assert casino.verdicts[hers][0]["status"] == "placed"


def test_of_transfers_that_race_for_one_id_on_different_accounts_one_wins(any_wallet):
    def credit(name):
        with suppress(api.TransferConflict):
            return api.credit(name, 1, external_id="the same")

    assert len([*filter(None, race(*(partial(credit, name) for name in USERS)))]) == 1
    assert sorted(map(api.balance, USERS)) == [0, 0, 1]


def test_accounts_are_locked_only_in_a_transaction(transactional_db):
    with pytest.raises(api.InvalidTransfer, match="inside a transaction"):
        api.lock_accounts("ada")


def test_racing_transfers_holds_and_crossings_neither_deadlock_nor_overdraw(casino, any_wallet, clock):
    def play(seed):
        chance = random.Random(seed)
        for turn in range(12):
            (payer, payee), amount, name = chance.sample(USERS, 2), chance.randrange(1, 30), f"{seed} {turn}"
            with suppress(api.InsufficientFunds):
                if turn % 3 == 0:
                    api.transfer(payer, payee, amount, external_id=name)
                elif turn % 3 == 1:
                    api.capture(api.reserve(payer, amount, external_id=name, expires_in=3600, payee=payee))
                else:
                    with transaction.atomic():
                        api.lock_accounts(payer, payee)
                        api.debit(payer, amount, external_id=f"{name} out")
                        api.credit(payee, amount, external_id=f"{name} in")

    for name in USERS:
        api.credit(name, 50, external_id=name)
    buyins = [casino.offer("buyin", name, 10) for name in USERS * 2]
    race(drain, *(partial(play, seed) for seed in range(4)))
    clock.shift(3)
    drain()
    bought = sum(10 for guid in buyins if casino.verdicts[guid][0]["ok"])
    assert sum(map(api.balance, USERS)) == 150 - bought
    assert not Account.objects.filter(system=False, entries__cents_after__lt=0).exists()
