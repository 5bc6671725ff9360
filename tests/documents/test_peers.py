"""Which remotes are peers, and the names that documents use for them."""

import uuid

import pytest
from django.test import Client

from outbox import api as outbox
from outbox.documents import api, protocol, receiving
from outbox.documents.models import Document
from outbox.documents.testing import Refusal, peering
from outbox.models import Remote
from outbox.testing import drain
from outbox.transport import signing
from tests.documents.support import Stranger, events, everything, skip_to
from tests.support.helpers import command, fresh


@pytest.fixture
def list_peers(settings):
    def list_peers(names):
        settings.OUTBOX = settings.OUTBOX | {"PEERS": names}

    return list_peers


@pytest.mark.parametrize("kind", ["hello", "proposal"])
def test_a_webhook_receiver_is_not_a_peer(document, declare, list_peers, caplog, kind):
    list_peers(None)
    crm = Stranger(Client(), "crm", signing.new_secret())
    declare("crm", URL="http://127.0.0.1:1", SIGNING_SECRETS=[crm.secret])
    before = everything()
    status, fields = crm.post(kind, document=str(uuid.uuid4()), title="Junk")
    assert (status, fields["error"], "PEERS" in fields["message"]) == (401, "unauthorized", True)
    assert (everything(), events(caplog)) == (before, ["documents.refused"])
    list_peers(["crm"])
    crm.propose()


def test_proposing_to_a_remote_makes_it_a_peer(paris, list_peers):
    list_peers(None)
    with pytest.raises(Refusal, match="PEERS"):
        paris.propose("Too early")
    api.propose("paris", title="Ours")
    assert paris.propose("Theirs").state == "active"


@pytest.mark.parametrize("answer", [api.Admit(), api.Reject("No")], ids=["admitted", "declined"])
def test_a_remote_stays_a_peer_only_if_we_admitted_its_document(paris, list_peers, answer):
    api.proposal_hook(lambda document: answer)
    paris.propose("While it was listed")
    list_peers(None)
    status, _fields = Stranger(Client(), "paris", paris.secret).post("hello")
    assert status == (200 if answer == api.Admit() else 401)


@pytest.mark.parametrize("names", [None, ["rome"]])
def test_the_rule_applies_to_another_transport(paris, list_peers, names):
    list_peers(names)
    drain()
    proposal = protocol.Proposal(session=uuid.uuid4(), document=uuid.uuid4(), title="Junk")
    with pytest.raises(Refusal, match="PEERS"):
        receiving.receive(Remote.objects.get(name="paris"), "berlin", proposal)
    assert not Document.objects.exists()


def test_the_test_helper_keeps_to_a_list_of_the_projects_own(transactional_db, settings):
    with peering("paris") as paris, peering("rome") as rome:
        assert [each.propose("Minutes").state for each in (paris, rome)] == ["active", "active"]
    settings.OUTBOX = {"PEERS": ["rome"]}
    with peering("paris") as paris, pytest.raises(Refusal, match="PEERS"):
        paris.propose("Minutes")


@pytest.fixture
def rename(settings):
    def rename(old, new):
        remotes = {new if name == old else name: each for name, each in settings.OUTBOX["REMOTES"].items()}
        settings.OUTBOX = settings.OUTBOX | {"REMOTES": remotes, "PEERS": None}
        outbox.rename_remote(old, new, actor="ada")

    return rename


def test_documents_go_on_in_both_directions_after_their_remote_is_renamed(document, paris, rename):
    api.gate(lambda envelope: api.Later() if envelope.update == b"later" else api.Admit())
    undecided = paris.publish(document, b"later")
    api.publish(document, b"before")
    rename("paris", "head-office")

    api.publish(document, b"after")
    api.decide(undecided, api.Admit())
    assert paris.publish(document, b"theirs").sender == "paris"
    ours, theirs = api.propose("head-office", title="Ours"), paris.propose("Theirs")
    for new in (ours, theirs):
        api.publish(new, b"new")
    drain()

    assert (paris.updates(document), paris.answer_to(undecided)) == ([b"before", b"after"], api.Admit())
    assert [(paris.updates(new), paris.publish(new, b"reply").state) for new in (ours, theirs)] == [
        ([b"new"], "admitted")
    ] * 2
    assert {each.peer.name for each in Document.objects.all()} == {"head-office"}
    assert command("documents", "test", "head-office") == "head-office is there.\n"
    assert {request.json()["to"] for request in paris.receiver.requests} == {"paris"}


def test_a_proposal_whose_reply_was_lost_keeps_the_name_it_was_sent_to(paris, rename, clock):
    document = api.propose("paris", title="Minutes")
    paris.receiver.script(paris, lambda request: paris(request) and 500)
    drain()
    rename("paris", "head-office")
    assert paris.publish(document, b"theirs").state == "admitted"
    drain()
    assert fresh(document).state == "active"


def test_renaming_a_misnamed_remote_lets_its_proposals_go(paris, rename, clock):
    drain()
    rename("paris", "pairs")
    document = api.propose("pairs", title="Minutes")
    api.publish(document, b"ours")
    drain()
    assert (fresh(document).setback, "wrong_node" in fresh(document).last_error) == ("unknown", True)
    rename("pairs", "paris")
    skip_to(clock, document)
    drain()
    assert (paris.updates(document), paris.publish(document, b"theirs").state) == ([b"ours"], "admitted")


def test_one_remote_serves_a_peer_whose_node_has_changed(document, paris, rename):
    rename("paris", "lyon")
    lyon = Stranger(Client(), "lyon", paris.secret)
    assert lyon.send(*lyon.chain(lyon.propose(), b"under the new name")) == ["admitted"]
    assert paris.publish(document, b"under the old name").state == "admitted"


@pytest.mark.parametrize("same_secret", [False, True])
def test_a_new_remote_with_the_old_name_does_not_take_over_its_documents(
    document, paris, rename, list_peers, same_secret
):
    rename("paris", "old")
    newcomer = Stranger(Client(), "paris", paris.secret if same_secret else signing.new_secret())
    outbox.save_remote("paris", actor="ada", url=paris.receiver.url, signing_secrets=[newcomer.secret])
    list_peers(["old", "paris"])
    assert Document.objects.get(uid=newcomer.propose()).peer.name == "paris"
    if not same_secret:
        assert newcomer.send(*newcomer.chain(document.uid, b"forged"))[1]["error"] == "unknown_document"
    assert paris.publish(document, b"theirs").state == "admitted"
