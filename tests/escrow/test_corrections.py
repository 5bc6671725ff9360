"""Amounts as people type them, in the admin and on the command line."""

from decimal import Decimal

import pytest
from django.core.management import CommandError

from escrow import api
from escrow.models import Account, Transfer
from outbox.admin import confirmations
from outbox.models import AuditEntry
from tests.support.helpers import command
from tests.support.pages import act, confirm

ACCOUNTS = "/office/escrow/account/"


@pytest.fixture
def account(transactional_db):
    return api.credit("ada", 10, external_id="opening").payee


def correct(typed):
    return command("escrow", "correct", "--external-id", "c", "--reason", "r", "--", "ada", typed)


@pytest.mark.parametrize(
    "typed", ["12,50", "1,250", "1.250", "1 250", "1e3", "1_000", "5-", "\N{EN DASH}5", "(5)", "NaN", "\uff15"]
)
def test_an_ambiguous_amount_is_refused(client, root, account, typed):
    html = act(client, ACCOUNTS, "correct", account, amount=typed, confirmed=1, reason="r").content.decode()
    assert ("Write the amount as" in html, f'type="text" name="amount" value="{typed}"' in html) == (True, True)
    with pytest.raises(CommandError, match="Write the amount as"):
        correct(typed)
    assert api.balance("ada") == 10


@pytest.mark.parametrize(
    ("typed", "question", "change"),
    [
        ("1250.5", "Add 1,250.50 to ada?", "1250.50"),
        (" +.05\xa0", "Add 0.05 to ada?", "0.05"),
        ("\N{MINUS SIGN}5", "Take 5.00 from ada?", "-5"),
    ],
)
def test_the_amount_and_the_new_balance_are_read_back_first(client, root, account, typed, question, change):
    asked, after = act(client, ACCOUNTS, "correct", account, amount=typed), 10 + Decimal(change)
    html = asked.content.decode()
    assert (question in html, f"from 10.00 to {after:,.2f}" in html, api.balance("ada")) == (True, True, 10)
    confirm(client, asked, reason="r")
    assert api.balance("ada") == after
    correct(typed)
    assert api.balance("ada") == after + Decimal(change)


def test_it_needs_its_permission_and_a_reason_and_a_double_click_posts_it_once(client, staff, account):
    member = staff("view_account", "correct_account")

    def ask(amount, row=account, **data):
        return act(client, ACCOUNTS, "correct", row, amount=amount, **data)

    for amount, cause in (("-11", "below zero. Tick"), ("0", "not be zero"), ("9" * 14, "too large")):
        assert cause in ask(amount).content.decode()
    assert "not a system account" in ask("1", Account.objects.get(system=True)).content.decode()
    asked = ask("-12.50", debt="on")
    assert "required" in confirm(client, asked).content.decode()
    said = [confirm(client, asked, reason="Charged twice").content.decode() for _ in range(2)]
    assert ("balance after it was -2.50" in said[0], "already been confirmed" in said[1]) == (True, True)
    assert list(AuditEntry.objects.values_list("actor", "reason")) == [(member.email, "Charged twice")]
    asked = ask("1")
    staff("view_account", "review_crossing")
    confirm(client, asked, reason="r")
    assert str(api.balance("ada")) == "-2.50"


@pytest.mark.parametrize("when", ["before the click", "just before the posting"])
def test_it_asks_again_if_the_balance_has_changed(client, root, account, monkeypatch, when):
    def pay():
        return api.credit("ada", 5, external_id="wages")

    asked, use = act(client, ACCOUNTS, "correct", account, amount="1"), confirmations.use
    if when == "before the click":
        pay()
    else:
        monkeypatch.setattr(confirmations, "use", lambda confirmation: pay() and use(confirmation))
    asked = confirm(client, asked, reason="r")
    assert ("from 15.00 to 16.00" in asked.content.decode(), Transfer.objects.count()) == (True, 2)
    confirm(client, asked, reason="r")
    assert api.balance("ada") == 16
