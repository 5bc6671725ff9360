from contextlib import suppress
from datetime import timedelta
from functools import partial

import pytest
from django.db import IntegrityError

from escrow import api, reconcile
from escrow.models import Account, Hold, Transfer
from outbox.testing import drain
from tests.support.helpers import race
from tests.support.pages import page, row_url

reserve = partial(api.reserve, "ada", expires_in=timedelta(minutes=5))


@pytest.fixture
def hold(any_wallet):
    api.credit("ada", 100, external_id="wages")
    return reserve(60, external_id="h", reason="A bid")


def test_nothing_can_spend_what_is_reserved(hold, casino):
    guids = [casino.offer("buyin", "ada", amount) for amount in (41, 39)]
    drain()
    assert [casino.verdicts[guid][0]["ok"] for guid in guids] == [False, True]
    for spend in (partial(api.debit, "ada"), partial(api.transfer, "ada", "bob"), reserve):
        with pytest.raises(api.InsufficientFunds, match=r"holds 61\.00, of which 60\.00 is reserved"):
            spend(2, external_id="x")
    assert (api.balance("ada"), api.available("ada"), Hold.objects.count()) == (61, 1, 1)


def test_a_part_is_captured_once_and_the_rest_is_freed(hold, clock):
    with pytest.raises(api.InvalidTransfer, match=r"only 60\.00"):
        api.capture(hold, 61)
    paid = api.capture(hold, 25)
    clock.shift(3600)
    assert (api.capture("h", 25), paid.reason, api.balance("ada"), api.available("ada")) == (paid, "A bid", 75, 75)
    assert reserve(60, external_id="h").state == "captured"
    with pytest.raises(api.TransferConflict):
        api.capture(hold)
    with pytest.raises(api.TransferConflict, match=r"already reserved 60\.00"):
        reserve(5, external_id="h")
    with pytest.raises(api.HoldClosed, match="was captured"):
        api.release(hold)


def test_it_is_released_once(hold):
    assert ([api.release(hold), api.release("h")], api.available("ada")) == ([True, False], 100)
    with pytest.raises(api.HoldClosed, match="was released"):
        api.capture(hold)


def test_it_expires_with_no_worker(hold, clock):
    clock.shift(301)
    with pytest.raises(api.HoldClosed, match="has expired"):
        api.capture(hold)
    assert (api.available("ada"), api.release(hold)) == (100, False)


def test_a_debt_that_a_lower_floor_allowed_does_not_fail_a_capture(hold):
    later = reserve(50, external_id="later", floor=-10, payee="bob")
    api.debit("ada", 30, external_id="d", floor=-40)
    api.capture(later), api.capture(hold)
    assert (api.balance("ada"), api.balance("bob")) == (-40, 50)


def test_of_a_capture_and_a_release_that_race_one_wins(hold):
    def end(how):
        with suppress(api.HoldClosed):
            return how(hold)

    paid, released = race(partial(end, api.capture), partial(end, api.release))
    assert (bool(paid) != bool(released), api.available("ada")) == (True, 40 if paid else 100)


def test_racing_holds_do_not_reserve_the_same_money(hold):
    def take(number):
        with suppress(api.InsufficientFunds):
            return reserve(15, external_id=str(number))

    assert len([*filter(None, race(*(partial(take, number) for number in range(5))))]) == 2


def test_money_that_the_application_spent_by_itself_is_not_captured_into_debt(host_wallet):
    host_wallet.put("ada", 100)
    with pytest.raises(api.UnknownAccount, match="'nobody'"):
        reserve(60, external_id="h", payee="nobody")
    reserve(60, external_id="h")
    host_wallet.put("ada", 10)
    with pytest.raises(api.InsufficientFunds):
        api.capture("h")
    assert (api.capture("h", 10).balance_after, Transfer.objects.count()) == (0, 1)


@pytest.mark.parametrize("expires_in", [0, -1, None, "5", True, float("nan"), timedelta(days=400)])
def test_a_bad_expiry_is_refused(db, expires_in):
    with pytest.raises(api.InvalidTransfer, match="expires_in must be"):
        reserve(1, external_id="h", expires_in=expires_in)


def test_staff_see_it_and_the_database_and_reconcile_check_it(transactional_db, client, root):
    api.credit("ada", 100, external_id="wages")
    reserve(60, external_id="h")
    assert "Holds, which reserve 60.00" in page(client, row_url(Account.objects.get(name="ada")))
    with pytest.raises(IntegrityError):
        Hold.objects.update(state="captured")
    api.capture("h")
    Hold.objects.update(cents=1)
    assert list(reconcile.mismatches()) == ["Hold h does not match its transfer."]
    with pytest.raises(api.InvalidTransfer, match="no hold 'H'"):
        api.release("H")


@pytest.mark.parametrize("spend", [partial(api.debit, "ada"), partial(reserve, expires_in=86_400)])
def test_a_clock_that_is_set_back_does_not_revive_one_whose_money_was_used(hold, clock, spend):
    reserve(40, external_id="long", expires_in=86_400)
    clock.shift(301)
    spend(30, external_id="after it expired")
    clock.shift(-3600)
    with pytest.raises(api.HoldClosed, match="has expired"):
        api.capture(hold)
    assert (api.available("ada"), api.release(hold), api.capture("long").amount) == (30, False, 40)


def test_a_wallet_that_overlooks_the_floor_cannot_spend_what_is_reserved(casino, host_wallet, monkeypatch):
    move = host_wallet.Purses.move
    monkeypatch.setattr(host_wallet.Purses, "move", lambda *args, **given: move(*args, **given | {"floor": 0}))
    host_wallet.put("ada", 100)
    reserve(60, external_id="h")
    guid = casino.offer("buyin", "ada", 41)
    drain()
    assert (casino.verdicts[guid][0].get("reason"), api.balance("ada")) == ("insufficient_funds", 100)
