import decimal
import json
from decimal import Decimal
from functools import partial

import pytest
from django.core import serializers
from django.db import IntegrityError, NotSupportedError, transaction
from django.db.models import ProtectedError, Sum

from escrow import api, signals
from escrow.models import Account, Entry, Transfer
from escrow.testing import assert_reconciles
from tests.support.helpers import race

pytestmark = pytest.mark.usefixtures("transactional_db")


def test_an_account_appears_on_first_use_and_all_balances_sum_to_zero():
    assert (api.balance("ada"), Account.objects.filter(system=False).count()) == (0, 0)
    api.credit("ada", Decimal("10.50"), external_id="a", reason="wages")
    transfer = api.debit("ada", 3, external_id="b")
    assert (str(api.balance("ada")), str(transfer.amount), str(transfer.balance_after)) == ("7.50", "3.00", "7.50")
    assert Account.objects.aggregate(Sum("cents")) == Entry.objects.aggregate(Sum("cents")) == {"cents__sum": 0}
    assert_reconciles()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"amount": 1.5}, "not float"),
        ({"amount": "1"}, "not str"),
        ({"amount": True}, "not bool"),
        ({"amount": Decimal("0.001")}, "fraction of a cent"),
        ({"amount": Decimal("1." + "0" * 40 + "1")}, "fraction of a cent"),
        ({"amount": Decimal("1E-999999999")}, "fraction of a cent"),
        ({"amount": Decimal("1E999999999")}, "too large"),
        ({"amount": 10**12 + 1}, "too large"),
        ({"amount": Decimal("NaN")}, "finite"),
        ({"amount": 0}, "above zero"),
        ({"amount": -1}, "above zero"),
        ({"external_id": ""}, "external_id is empty"),
        ({"external_id": None}, "external_id is missing"),
        ({"account": "ada "}, "space at one end"),
        ({"account": "a\0"}, "cannot be printed"),
        ({"account": "a" * 256}, "longer than 255"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("move", [api.credit, api.debit])
def test_a_bad_transfer_is_refused_by_cause(move, arguments, cause):
    with pytest.raises(api.InvalidTransfer, match=cause):
        move(**{"account": "ada", "amount": 1, "external_id": "a"} | arguments)
    assert not Account.objects.filter(system=False).exists()


def test_amounts_are_exact_whatever_the_callers_decimal_context():
    with decimal.localcontext(prec=3):
        api.credit("ada", Decimal("123456.7800"), external_id="a")
        assert str(api.balance("ada")) == "123456.78"


def test_a_repeat_returns_the_first_result_and_is_announced_once(heard):
    posted = heard(signals.transfer_posted)
    api.credit("ada", 5, external_id="a")
    first = api.debit("ada", 5, external_id="b")
    assert api.debit("ada", Decimal("5.00"), external_id="b", reason="other words") == first
    assert (api.balance("ada"), [call["transfer"].external_id for call in posted]) == (0, ["a", "b"])


@pytest.mark.parametrize("terms", [(api.credit, "ada", 6), (api.credit, "bob", 5), (api.debit, "ada", 5)])
def test_a_repeat_on_other_terms_raises(terms):
    api.credit("ada", 5, external_id="a")
    with pytest.raises(api.TransferConflict, match=r"already moved 5\.00"):
        terms[0](*terms[1:], external_id="a")
    assert list(Account.objects.filter(system=False).values_list("name", "cents")) == [("ada", 500)]


def test_a_debit_past_its_floor_moves_nothing_and_leaves_the_transaction_usable():
    with transaction.atomic():
        api.credit("ada", 5, external_id="a")
        with pytest.raises(api.InsufficientFunds, match=r"ada holds 5\.00"):
            api.debit("ada", Decimal("5.01"), external_id="b")
        api.debit("ada", 15, external_id="b", floor=-10)
        api.credit("ada", 1, external_id="c")
    assert api.balance("ada") == -9


@pytest.mark.parametrize("name", ["outside", "[outside]", "chips:casino"])
def test_no_name_reaches_a_system_account(name):
    api.credit("ada", 5, external_id="a")
    assert api.balance(name) == 0
    with pytest.raises(api.InsufficientFunds):
        api.debit(name, 1, external_id="b")
    api.credit(name, 1, external_id="c")
    assert Account.objects.get(system=True).balance == -6


def test_history_cannot_be_changed():
    transfer = api.credit("ada", 5, external_id="a")
    for change in (transfer.save, transfer.delete, Entry.objects.all().delete, partial(Entry.objects.update, cents=1)):
        with pytest.raises(NotSupportedError):
            change()
    with pytest.raises(ProtectedError):
        transfer.payee.delete()
    with pytest.raises(IntegrityError):
        Transfer.objects.create(external_id="a", payer=transfer.payer, payee=transfer.payee, cents=1)


def test_racing_debits_do_not_overdraw():
    def spend(number):
        try:
            return bool(api.debit("ada", 30, external_id=str(number)))
        except api.InsufficientFunds:
            return False

    api.credit("ada", 100, external_id="a")
    assert (sum(race(*(partial(spend, number) for number in range(8)))), api.balance("ada")) == (3, 10)


def test_a_transfer_is_one_row_between_two_accounts(any_wallet):
    api.credit("bob", 10, external_id="a")
    moved = api.transfer("bob", "ada", 4, external_id="t", reason="A debt")
    assert api.transfer("bob", "ada", 4, external_id="t") == moved
    assert (str(moved.payer), str(moved.payee), moved.balance_after, Transfer.objects.count()) == ("bob", "ada", 6, 2)
    for error, arguments, external_id in [
        (api.TransferConflict, ("ada", "bob", 4), "t"),
        (api.InsufficientFunds, ("bob", "ada", 7), "u"),
        (api.InvalidTransfer, ("bob", "bob", 1), "u"),
    ]:
        with pytest.raises(error):
            api.transfer(*arguments, external_id=external_id)
    api.transfer("bob", "ada", 7, external_id="u", floor=-1)
    assert (api.balance("ada"), api.balance("bob")) == (11, -1)


def test_a_dump_loads_over_the_account_that_migrate_opened():
    [outside] = json.loads(serializers.serialize("json", Account.objects.all()))
    for row in serializers.deserialize("json", json.dumps([outside | {"pk": 7}])):
        row.save()
    assert api.credit("ada", 1, external_id="a").payer_id == 7
