"""What docs/backups.md says of a database that is restored from an old backup, while remotes keep what they know."""

from decimal import Decimal

import pytest

from capabilities import api as capabilities
from capabilities import testing as capabilities_testing
from escrow import api as escrow
from escrow import testing as escrow_testing
from escrow.models import Account, Crossing, Order
from outbox import api
from outbox.documents import api as documents
from outbox.documents.testing import Refusal, peering
from outbox.files import testing as files_testing
from outbox.files.api import drive
from outbox.files.models import Conflict, PendingOp
from outbox.models import AuditEntry
from outbox.testing import drain
from tests.support.helpers import race
from tests.support.resetting import Snapshot as Backup

ADA = "@ada:example.org"


@pytest.fixture
def casino(transactional_db):
    """Ada holds 100. The books must agree when the test ends."""
    with escrow_testing.practising("casino", REVIEW_ABOVE=500) as casino:
        escrow.credit(ADA, 100, external_id="opening")
        yield casino
    escrow_testing.assert_reconciles()


def recover_from(casino, guid, **changes):
    row = casino.crossings[guid]
    terms = {"kind": row["kind"], "account": row["matrix_user"], "amount": row["amount"]}
    return escrow.recover("casino", guid, **{"actor": "treasurer", "reason": "Restored"} | terms | changes)


def forgotten(casino, kind, amount):
    """A crossing that was settled and heard after the backup, which has now been restored."""
    backup = Backup()
    guid = casino.offer(kind, ADA, amount)
    drain()
    assert casino.crossings[guid]["state"] == "settled"
    backup.restore()
    return guid


def offer_again(casino, guid):
    casino.crossings[guid]["state"] = "claimed"
    drain()


def answers(casino, guid):
    return [verdict["ok"] for verdict in casino.verdicts[guid]]


@pytest.mark.parametrize(("kind", "rightly"), [("buyin", 60), ("cashout", 140)])
def test_a_crossing_that_was_heard_is_lost_unnoticed_until_it_is_recovered(casino, kind, rightly):
    guid = forgotten(casino, kind, 40)
    drain()
    assert escrow.balance(ADA) == 100
    escrow_testing.assert_reconciles()

    assert [recover_from(casino, guid), recover_from(casino, guid)] == [True, False]
    offer_again(casino, guid)
    assert escrow.balance(ADA) == rightly
    assert Account.objects.get(name="chips:casino").balance == 100 - rightly
    assert set(answers(casino, guid)) == {True}
    assert not Crossing.objects.owed().exists()
    assert AuditEntry.objects.filter(action="recovered").count() == 1


def test_a_correction_in_its_place_pays_twice_if_the_crossing_is_offered_again(casino):
    guid = forgotten(casino, "cashout", 40)
    escrow.correct(ADA, 40, external_id=guid, actor="treasurer", reason="Restored")
    offer_again(casino, guid)
    assert escrow.balance(ADA) == 180


def test_a_crossing_that_is_still_offered_moves_once_and_needs_no_recovery(casino):
    guid = forgotten(casino, "cashout", 40)
    offer_again(casino, guid)
    assert not recover_from(casino, guid)
    assert escrow.balance(ADA) == 140


def test_it_is_decided_afresh_so_the_answer_may_differ(casino):
    backup = Backup()
    escrow.credit(ADA, 200, external_id="wage")
    guid = casino.offer("buyin", ADA, 250)
    drain()
    backup.restore()
    offer_again(casino, guid)
    assert answers(casino, guid) == [True, False]
    with pytest.raises(escrow.TransferConflict, match="already refused"):
        recover_from(casino, guid)


def test_money_that_was_spent_can_be_spent_again_and_recovery_then_leaves_a_debt(casino):
    guid = forgotten(casino, "buyin", 100)
    casino.offer("buyin", ADA, 100)
    drain()
    assert [row["state"] for row in casino.crossings.values()] == ["settled", "settled"]
    recover_from(casino, guid)
    assert escrow.balance(ADA) == -100


@pytest.mark.parametrize(
    ("act", "balance", "heard"),
    [
        (lambda casino, row: escrow.approve(row, actor="treasurer"), 100, [True]),
        (lambda casino, row: escrow.decline(row, actor="treasurer"), 100, [True, False]),
        (lambda casino, row: recover_from(casino, row.guid), 700, [True, True]),
    ],
    ids=["approving moves nothing", "declining contradicts", "recovering mends"],
)
def test_a_crossing_that_was_approved_since_is_back_in_review(casino, act, balance, heard):
    guid = casino.offer("cashout", ADA, 600)
    drain()
    backup = Backup()
    escrow.approve(Crossing.objects.get(), actor="treasurer")
    drain()
    backup.restore()
    act(casino, Crossing.objects.get(state="review"))
    drain()
    assert (escrow.balance(ADA), answers(casino, guid)) == (balance, heard)


def test_a_verdict_that_was_owed_is_repeated_and_moves_nothing(casino):
    guid = casino.offer("cashout", ADA, 600)
    drain()
    escrow.decline(Crossing.objects.get(), actor="treasurer")
    backup = Backup()
    drain()
    backup.restore()
    drain()
    first, second = casino.verdicts[guid]
    assert (first, escrow.balance(ADA)) == (second, 100)


def test_an_order_is_lost_if_it_was_heard_and_handled_again_if_it_is_still_offered(casino):
    @escrow.order_handler(
        "casino", pending_path="/api/mischief/pending", claim_path="/api/mischief/claim", accepts=["placed"]
    )
    def place(ticket):
        ticket.debit(ADA, ticket.data["price"])
        return escrow.Verdict("placed")

    backup = Backup()
    casino.order(price=30)
    unheard = casino.order(price=5)
    drain()
    assert escrow.balance(ADA) == 65
    backup.restore()
    casino.order(guid=unheard)
    drain()
    assert (escrow.balance(ADA), Order.objects.get().guid) == (95, unheard)


def test_an_external_id_is_forgotten_with_its_transfer(casino):
    backup = Backup()
    escrow.debit(ADA, 30, external_id="rent")
    backup.restore()
    assert escrow.balance(ADA) == 100
    for _ in range(2):
        escrow.debit(ADA, 30, external_id="rent")
        escrow.credit(ADA, 100, external_id="opening")
    assert escrow.balance(ADA) == 70


def test_recovery_and_a_new_offer_that_race_move_the_money_once(casino):
    guid = forgotten(casino, "cashout", 40)
    race(lambda: recover_from(casino, guid), lambda: recover_from(casino, guid), lambda: offer_again(casino, guid))
    assert escrow.balance(ADA) == 140


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"kind": "gift"}, escrow.InvalidTransfer, "buyin or cashout"),
        ({"amount": Decimal("40.50")}, escrow.InvalidTransfer, "whole units"),
        ({"amount": -40}, escrow.InvalidTransfer, "above zero"),
        ({"account": ""}, escrow.InvalidTransfer, "account is empty"),
        ({"reason": " "}, escrow.InvalidTransfer, "a reason"),
        ({"amount": 41}, escrow.TransferConflict, "already settled, as a cashout of 40.00"),
    ],
)
def test_a_mistaken_recovery_moves_nothing(casino, changes, error, cause):
    guid = casino.offer("cashout", ADA, 40)
    drain()
    with pytest.raises(error, match=cause):
        recover_from(casino, guid, **changes)
    assert escrow.balance(ADA) == 140


def test_an_owed_message_keeps_its_id_and_a_forgotten_key_gets_a_new_one(crm):
    api.emit("crm", "/owed", {}, key="before")
    unwanted = api.emit("crm", "/discarded", {})
    backup = Backup()
    api.discard(unwanted, actor="operator", reason="A mistake")
    api.emit("crm", "/forgotten", {}, key="after")
    drain()
    backup.restore()
    api.emit("crm", "/forgotten", {}, key="after")
    drain()

    def ids(path):
        return [request.headers["webhook-id"] for request in crm.requests if request.path == path]

    assert [(len(ids(path)), len(set(ids(path)))) for path in ("/owed", "/forgotten")] == [(2, 1), (2, 2)]
    assert len(ids("/discarded")) == 1


def test_the_registry_is_taken_back_to_the_old_decision(transactional_db):
    with capabilities_testing.practising() as registry:
        capabilities.enable("git-trust", "0.1", actor="ada")
        drain()
        backup = Backup()
        capabilities.disable("git-trust", actor="ada")
        drain()
        assert not registry.enabled
        backup.restore()
        capabilities.check_drift(actor="ada")
        drain()
        assert "git-trust" in registry.enabled


@pytest.fixture
def folder(transactional_db):
    with files_testing.local_drive("cloud") as folder:
        yield folder


def test_an_upload_that_has_landed_since_is_recognised_without_its_staged_bytes(folder):
    drive("cloud").write("a.txt", b"first")
    backup = Backup()
    files_testing.drain()
    backup.restore()
    files_testing.drain()
    assert not drive("cloud").pending()
    assert (folder / "a.txt").read_bytes() == b"first"


def test_an_upload_whose_bytes_are_nowhere_fails_until_it_is_trashed(folder):
    drive("cloud").write("a.txt", b"first")
    backup = Backup()
    drive("cloud").write("a.txt", b"second")
    files_testing.drain()
    backup.restore()
    files_testing.drain()
    assert "staged bytes" in PendingOp.objects.owed().get().last_error
    drive("cloud").trash("a.txt")
    files_testing.drain()
    assert not drive("cloud").pending()
    assert (folder / "a.txt").read_bytes() == b"second"


def test_a_file_that_was_revised_since_counts_as_a_strangers(folder):
    drive("cloud").write("a.txt", b"first")
    files_testing.drain()
    backup = Backup()
    drive("cloud").write("a.txt", b"second")
    files_testing.drain()
    backup.restore()
    drive("cloud").write("a.txt", b"third")
    files_testing.drain()
    assert (folder / "a.txt").read_bytes() == b"second"
    assert (folder / Conflict.objects.get().ours.path).read_bytes() == b"third"


def test_a_document_that_has_lost_envelopes_refuses_the_next(transactional_db):
    with peering("paris") as paris:
        document = documents.propose("paris", title="Minutes")
        drain()
        backup = Backup()
        paris.publish(document, b"lost")
        backup.restore()
        with pytest.raises(Refusal) as refused:
            paris.publish(document, b"next")
    assert refused.value.code == "gap"
