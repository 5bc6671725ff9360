import pytest

from escrow import api as escrow
from escrow.fakes import Casino
from escrow.models import Transfer
from outbox import api, testing
from outbox.models import Attempt, AuditEntry, Message, Remote
from outbox.monitoring import metrics, retention
from outbox.remotes import deleting
from tests.host.models import Invoice
from tests.support.helpers import emit


@pytest.fixture
def shop(transactional_db, receiver):
    api.save_remote("shop", url=receiver.url + "/secret-path", token="t0ken", actor="ada")
    emit(remote="shop", stream="s"), api.push_snapshot("shop", "/stock", {}), api.flush()
    return receiver


def test_a_remote_that_is_owed_nothing_goes_with_its_history(shop):
    emit(remote="shop")
    with pytest.raises(api.InvalidRemote, match=r"cannot be deleted: it has owed messages \(1\)"):
        api.delete_remote("shop", actor="ada")
    api.flush()
    api.delete_remote("shop", actor="ada", reason="Closed")
    assert [model.objects.count() for model in (Remote, Message, Attempt)] == [0, 0, 0]
    assert str(AuditEntry.objects.latest("pk")) == "ada deleted shop"
    with pytest.raises(api.UnknownRemote):
        emit(remote="shop")


def test_retention_finishes_a_long_history_and_keeps_a_row_that_the_host_points_at(shop, monkeypatch):
    invoice = Invoice.objects.create(notice=Message.objects.get())
    monkeypatch.setattr(deleting, "PATIENCE", 0)
    api.delete_remote("shop", actor="ada")
    left = Remote.objects.get()
    assert (left.sealed_secrets, left.sealed_url, b"shop" in metrics.text()) == ("", "", False)
    with pytest.raises(api.OutboxError):
        api.set_mode(left, "active", actor="ada")
    retention.prune()
    assert [model.objects.count() for model in (Invoice, Message, Attempt)] == [1, 1, 0]
    invoice.delete(), retention.prune()
    assert not Remote.objects.exists()


def test_a_declared_remote_must_be_withdrawn_first(crm, settings):
    with pytest.raises(api.InvalidRemote, match="remove it there first"):
        api.delete_remote("crm", actor="ada")
    settings.OUTBOX = {}
    api.delete_remote("crm", actor="ada")
    assert not Remote.objects.exists()


def test_a_remote_that_holds_money_stays_and_the_ledger_outlasts_one_that_does_not(transactional_db, settings):
    settings.ESCROW = {"REMOTES": ["casino"]}
    with testing.Receiver() as server:
        casino = Casino()
        server.default = casino
        api.save_remote("casino", url=server.url, actor="ada")
        escrow.credit("ada", 10, external_id="gift")
        casino.offer("buyin", "ada", 10), testing.drain()
        with pytest.raises(api.InvalidRemote, match="holds money"):
            api.delete_remote("casino", actor="ada")
        casino.offer("cashout", "ada", 10), testing.drain()
        api.delete_remote("casino", actor="ada")
        assert (Transfer.objects.count(), escrow.balance("ada"), api.is_enabled("casino")) == (3, 10, False)
        api.save_remote("casino", url=server.url, actor="ada")
        casino.offer("buyin", "ada", 4), testing.drain()
        assert escrow.balance("ada") == 6
