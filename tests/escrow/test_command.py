import io
from functools import partial

import pytest
from django.core import checks
from django.core.management import CommandError, call_command
from django.db import connection, transaction

from escrow import api
from escrow.fakes import ORDERS_CLAIM_PATH, ORDERS_PENDING_PATH
from outbox.testing import drain
from tests.support.helpers import command

escrow = partial(command, "escrow")


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        ("UPDATE escrow_account SET cents = cents + 1 WHERE name = 'ada'", "Account ada holds 49.01, but its entries"),
        ("UPDATE escrow_account SET cents = 0 WHERE name = 'outside'", "All balances sum to 50.00"),
        (
            "UPDATE escrow_entry SET cents_after = 7 WHERE cents = 5000",
            "The statement of ada goes wrong at transfer a.",
        ),
        ("UPDATE escrow_transfer SET cents = 1 WHERE scope = ''", "Transfer a does not match its entries"),
        ("UPDATE escrow_crossing SET cents = 900", "Crossing c of casino does not match its transfer"),
        ("UPDATE escrow_crossing SET kind = 'buyin'", "Crossing c of casino does not match its transfer"),
        ("UPDATE escrow_crossing SET state = 'refused', transfer_id = NULL", "does not say what the ledger did"),
        ("DELETE FROM escrow_crossing", "Transfer crossing:casino c belongs to no crossing"),
        ("UPDATE outbox_message SET body = (SELECT verdict FROM escrow_order)", "message that differs"),
        ("UPDATE outbox_message SET state = 'discarded'", "will never be sent"),
        ("UPDATE escrow_order SET accepted = false", "Order o of casino was not accepted, but moved 6.00"),
        ("UPDATE escrow_order SET status = 'other'", "does not say what was decided"),
    ],
    ids=lambda value: "" if value.startswith(("UPDATE", "DELETE")) else value,
)
def test_reconcile_names_each_mismatch_and_fails(casino, damage, said):
    @api.order_handler("casino", pending_path=ORDERS_PENDING_PATH, claim_path=ORDERS_CLAIM_PATH, accepts=["placed"])
    def handle(ticket):
        return ticket.debit("ada", 6) and api.Verdict("placed")

    api.credit("ada", 50, external_id="a")
    casino.offer("cashout", "ada", 5, guid="c")
    casino.order(guid="o")
    drain()
    assert escrow("reconcile") == "The books agree.\n"
    with transaction.atomic():
        connection.cursor().execute(damage)
        with pytest.raises(CommandError, match="Mismatches"):
            escrow("reconcile", out=(out := io.StringIO()))
        transaction.set_rollback(True)
    assert said in out.getvalue()


def test_a_correction_is_posted_once_and_balances_are_shown(casino):
    for _ in range(2):
        assert (
            escrow("correct", "ada", "12.50", "--external-id", "c1", "--reason", "r")
            == "The balance of ada after it was 12.50.\n"
        )
    with pytest.raises(CommandError, match="below 0"):
        escrow("correct", "ada", "-20", "--external-id", "c2", "--reason", "r")
    escrow("correct", "ada", "-20", "--external-id", "c2", "--reason", "r", "--debt")
    assert escrow("balance", " ada ") == "-7.50\n"
    assert escrow("balance").split() == ["ACCOUNT", "BALANCE", "[outside]", "7.50", "ada", "-7.50"]


def test_a_forgotten_crossing_is_recovered_once(casino):
    said = [escrow("recover", "casino", "g", "Cashout", "ada", "40", "--reason", "Restored") for _ in range(2)]
    assert (said, escrow("balance", "ada")) == (["Recovered.\n", "It was settled already. Nothing moved.\n"], "40.00\n")
    with pytest.raises(CommandError, match="no account named 'Ada'"):
        escrow("balance", "Ada")


def test_crossings_are_reviewed_and_drained_by_command(casino, settings):
    settings.ESCROW |= {"REVIEW_ABOVE": "0.50"}
    for guid in "ab":
        casino.offer("cashout", "ada", 5, guid=guid)
    with pytest.raises(CommandError, match="2 still owed"):
        call_command("outbox", "drain")
    escrow("approve", "casino", "a")
    escrow("decline", "casino", "b")
    for guid, cause in (("b", "it is refused"), ("z", "no crossing")):
        with pytest.raises(CommandError, match=cause):
            escrow("approve", "casino", guid)
    call_command("outbox", "drain")
    assert [casino.verdicts[guid][0]["ok"] for guid in "ab"] == [True, False]


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ({"REMOTE": []}, "Did you mean 'REMOTES'?"),
        ({"REMOTES": "casino"}, "must be a list"),
        ({"BUYIN_FLOOR": -0.5}, "ESCROW['BUYIN_FLOOR']: The amount must be a Decimal or an int"),
        ({"REVIEW_ABOVE": "1,000"}, "an amount such as"),
        ({"MAX_EXPOSURE": -1}, "None lifts the limit"),
        ({"CLAIM_PATH": "https://elsewhere.example/"}, "not a URL"),
        ({"REMOTES": ["casnio"]}, "poll 'casnio', but there is no such remote"),
    ],
)
def test_a_mistaken_setting_is_named(db, settings, setting, said):
    settings.ESCROW = setting
    assert [said in each.msg for each in checks.run_checks(tags=["outbox"], databases=["default"])] == [True]
