"""Escrow on the application's own wallet."""

from decimal import Decimal

import pytest
from django.db import IntegrityError, connection, models
from django.test.utils import isolate_apps

from escrow import api, panel
from escrow.fakes import ORDERS_CLAIM_PATH, ORDERS_PENDING_PATH
from escrow.models import Account, Crossing, Order, Transfer
from escrow.testing import assert_wallet_contract
from outbox.core import sql
from outbox.testing import drain
from tests.escrow.purses import Purses
from tests.support.helpers import command
from tests.support.pages import act, confirm, page, row_url
from tests.test_docs import DOCS, blocks


def sell():
    paths = {"pending_path": ORDERS_PENDING_PATH, "claim_path": ORDERS_CLAIM_PATH}

    @api.order_handler("casino", **paths, accepts=["placed"], refusals=["bounced"])
    def place(ticket):
        ticket.debit(ticket.data["buyer"], 7)
        return api.Verdict(ticket.data["answer"])


def test_crossings_and_orders_move_its_money_once_and_the_ledger_records_them(casino, host_wallet, clock, client, root):
    sell()
    host_wallet.put("ada", 1000)
    for _ in range(2):
        casino.offer("buyin", "ada", 400, guid="in"), casino.offer("buyin", "ada", 601, guid="big")
        drain()
        casino.order(guid="o", buyer="ada", answer="placed"), casino.order(guid="no", buyer="ada", answer="bounced")
        clock.shift(31)
        drain()
    assert casino.verdicts["in"] == [{"guid": "in", "ok": True, "balance_after": 600}] * 2
    assert casino.verdicts["big"][0] == {
        "guid": "big",
        "ok": False,
        "reason": "insufficient_funds",
        "balance_after": 600,
    }
    assert host_wallet.moves() == {"crossing:casino:in": ("ada", -40000), "order:casino:o:1": ("ada", -700)}
    assert Account.objects.get(name="chips:casino").balance == 400
    assert (api.balance("ada"), command("escrow", "balance", "ada")) == (593, "593.00\n")
    account = Account.objects.get(name="ada")
    assert [line[-1] for line in client.get(row_url(account)).context["lines"]] == [593, 600]
    asked = act(client, "/office/escrow/account/", "correct", account, amount="-3")
    assert "from 593.00 to 590.00" in asked.text
    assert "590.00" in confirm(client, asked, reason="r").text
    sql.run("DELETE FROM purse")
    assert "Not in the wallet" in page(client, "/office/escrow/account/")


def test_an_unknown_account_is_never_paid_and_staff_see_it(casino, host_wallet):
    sell()
    casino.offer("cashout", "adda", 5, guid="g"), casino.order(buyer="adda", answer="placed")
    drain()
    assert casino.verdicts == {"g": [{"guid": "g", "ok": False, "reason": "unknown_account", "balance_after": 0}]}
    [flagged] = [each for each in panel.CROSSINGS.troubles if each.name == "flagged"]
    said = "The wallet has no account named 'adda'."
    assert (flagged.rows().get().flag.startswith(said), Order.objects.needing_attention().get().last_error) == (
        True,
        said,
    )
    with pytest.raises(api.UnknownAccount):
        api.transfer("ada", "adda", 1, external_id="t", floor=-1)
    assert (Account.objects.filter(system=False).count(), Transfer.objects.count(), host_wallet.moves()) == (0, 0, {})


@pytest.mark.parametrize("fault", [lambda: 1.5, lambda: None, lambda: 1 / 0, lambda: sql.run("SELECT * FROM nowhere")])
def test_a_broken_wallet_gives_no_verdict_moves_nothing_and_stops_no_other(casino, host_wallet, monkeypatch, fault):
    def move(wallet, account, amount, real=Purses.move, **terms):
        after = real(wallet, account, amount, **terms)
        return fault() if account == "ada" else after + Decimal("0.009")

    monkeypatch.setattr(Purses, "move", move)
    casino.offer("cashout", "ada", 5), casino.offer("cashout", "bob", 5, guid="g")
    drain()
    assert (casino.verdicts, api.balance("ada")) == ({"g": [{"guid": "g", "ok": True, "balance_after": 5}]}, 0)
    assert Crossing.objects.needing_attention().get().last_error.startswith("Internal error")


def test_the_built_in_wallet_keeps_the_contract(casino):
    assert_wallet_contract(api.LedgerWallet, "ada", unknown=None)


class NoFloor(Purses):
    def move(self, account, amount, *, external_id, floor):
        return super().move(account, amount, external_id=external_id, floor=min(floor, 0))


class WholeUnits(Purses):
    def move(self, account, amount, **terms):
        return super().move(account, round(amount), **terms)


class OldBalance(Purses):
    def move(self, account, amount, **terms):
        return super().move(account, amount, **terms) - amount


class AnyName(Purses):
    def move(self, account, amount, **terms):
        sql.run("INSERT INTO purse VALUES (%s, 0) ON CONFLICT DO NOTHING", [account])
        return super().move(account, amount, **terms)


class InMemory(Purses):
    held = Decimal(0)

    def move(self, account, amount, **terms):
        self.held = super().move(account, amount, **terms)
        return self.held

    def balance(self, account):
        return super().balance(account) * 0 + self.held


class Unlocked(Purses):
    def read(self, account, lock):
        return super().read(account, "")


@pytest.mark.parametrize(
    ("wallet", "rule"),
    [
        (NoFloor, "pass its floor"),
        (WholeUnits, "by exactly that"),
        (OldBalance, "return the new balance"),
        (AnyName, "must raise UnknownAccount"),
        (InMemory, "rollback"),
        pytest.param(Unlocked, "spent the same money", marks=pytest.mark.only_on("postgres")),
    ],
)
def test_the_contract_names_the_rule_that_a_wallet_breaks(host_wallet, wallet, rule):
    with pytest.raises(AssertionError, match=rule):
        assert_wallet_contract(wallet, "ada")


def test_a_wallet_of_whole_units_may_refuse_fractions_but_not_round_them(host_wallet):
    class Coins(Purses):
        def move(self, account, amount, **terms):
            if amount % 1:
                raise api.InvalidTransfer
            return super().move(account, amount, **terms)

    assert_wallet_contract(Coins, "ada", whole_units=True)
    with pytest.raises(AssertionError, match="InvalidTransfer for a fraction"):
        assert_wallet_contract(WholeUnits, "ada", whole_units=True)


def test_a_wallet_may_refuse_after_its_own_constraint_has_failed(casino, host_wallet, monkeypatch):
    def move(wallet, account, amount, **terms):
        try:
            sql.run("UPDATE purse SET cents = NULL")
        except IntegrityError:
            raise api.InsufficientFunds from None

    monkeypatch.setattr(Purses, "move", move)
    guid = casino.offer("buyin", "ada", 5)
    drain()
    assert casino.verdicts[guid][0]["reason"] == "insufficient_funds"


def test_the_manuals_wallet_keeps_the_contract(casino):
    with isolate_apps("tests.host"):

        class Player(models.Model):  # noqa: DJ008
            name = models.CharField(max_length=255, unique=True)
            coins = models.DecimalField(max_digits=14, decimal_places=2)

            class Meta:
                app_label = "host"

    [example] = [code for code in blocks(DOCS / "escrow.md", "python") if "class PlayerWallet" in code]
    exec(example, names := {"Player": Player})
    with connection.schema_editor() as editor:
        editor.create_model(Player)
    try:
        Player.objects.create(name="ada", coins=1000)
        assert_wallet_contract(names["PlayerWallet"], "ada")
        assert Player.objects.get().coins == 1000
    finally:
        with connection.schema_editor() as editor:
            editor.delete_model(Player)
