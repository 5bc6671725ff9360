"""Healing after a restore, between two installations in one process."""

import base64
import random
import uuid
from collections import Counter

import pytest

from outbox import api as outbox
from outbox.core.budget import Budget
from outbox.documents import api, comparing, proofs, protocol, reasons, repairs, signals, wire
from outbox.documents.models import Document, Envelope, Repair
from outbox.documents.panel import PANELS
from outbox.models import Remote
from outbox.models.heartbeat import Cluster
from tests.documents.sides import two_sides
from tests.documents.support import events

pytestmark = pytest.mark.only_on("sqlite")


@pytest.fixture
def sides(transactional_db, clock, monkeypatch):
    monkeypatch.setattr(comparing, "MAX_PAGE", 3)
    with two_sides(monkeypatch) as both:
        yield both


@pytest.fixture
def berlin(sides):
    return sides[0]


@pytest.fixture
def paris(sides):
    return sides[1]


@pytest.fixture
def sync(sides, clock):
    def sync(rounds=3, seconds=5):
        for _ in range(rounds):
            for side in sides:
                side.run()
            clock.shift(seconds)

    return sync


@pytest.fixture
def uid(berlin, paris, sync):
    uid = berlin.propose()
    berlin.publish(uid, b"b0")
    sync(1)
    paris.publish(uid, b"p0")
    sync(1)
    return uid


def lose(side, uid, sync, *updates):
    """Publish and deliver these, and then restore the side from before."""
    backup = side.back_up()
    side.publish(uid, *updates)
    sync(1)
    side.restore(backup)


def by_sender(side, uid):
    log = side.log(uid)
    return [b" ".join(each for each in log if each.startswith(letter)) for letter in (b"b", b"p")]


def states(side, uid):
    with side:
        return {bytes(each.update): (each.state, each.reason) for each in side.document(uid).envelopes.all()}


def assert_at_rest(*sides):
    for side in sides:
        with side:
            owed = [*Document.objects.owed(), *Envelope.objects.owed(), *Repair.objects.owed()]
            assert owed + list(Document.objects.needing_attention()) == []


@pytest.mark.parametrize("sign", ["we publish", "the peer publishes", "we compare"])
def test_a_restored_side_fetches_both_chains_and_sends_its_new_updates_after_them(berlin, paris, uid, sync, sign):
    backup = berlin.back_up()
    berlin.publish(uid, b"b1", b"b2", b"b3", b"b4")
    paris.publish(uid, b"p1", b"p2", b"p3", b"p4")
    sync(1)
    berlin.restore(backup)
    wanted = [b"b0 b1 b2 b3 b4", b"p0 p1 p2 p3 p4"]
    if sign == "we publish":
        berlin.publish(uid, b"b5", b"b6")
        wanted[0] += b" b5 b6"
    elif sign == "the peer publishes":
        paris.publish(uid, b"p5")
        wanted[1] += b" p5"
    else:
        berlin.compare()
    sync()
    assert by_sender(berlin, uid) == by_sender(paris, uid) == wanted
    totals = sum((Counter(detail) for _action, detail in berlin.audit()), Counter())
    assert ({action for action, _ in berlin.audit()}, totals["ours"], totals["theirs"]) == ({"healed"}, 4, 4)
    assert (bool(totals["moved"]), paris.audit()) == (sign == "we publish", [])
    assert_at_rest(berlin, paris)


def test_a_restored_side_that_had_published_nothing_moves_its_new_first_update(berlin, paris, sync):
    uid = berlin.propose()
    sync(1)
    lose(berlin, uid, sync, b"b1")
    berlin.publish(uid, b"b2")
    sync()
    assert berlin.log(uid) == paris.log(uid) == [b"b1", b"b2"]


def test_the_largest_updates_are_fetched(berlin, paris, uid, sync):
    large = [bytes([number]) * protocol.MAX_UPDATE_BYTES for number in range(2)]
    lose(berlin, uid, sync, *large)
    berlin.compare()
    sync(1)
    assert berlin.log(uid)[2:] == large


def test_the_same_bytes_published_again_after_a_restore_are_another_update(berlin, paris, uid, sync):
    lose(berlin, uid, sync, b"b+1")
    berlin.publish(uid, b"b+1")
    sync()
    assert by_sender(berlin, uid) == by_sender(paris, uid) == [b"b0 b+1 b+1", b"p0"]


def test_a_backup_from_before_an_earlier_healing_publishes_nothing_twice(berlin, paris, uid, sync):
    lose(berlin, uid, sync, b"b1", b"b2", b"b3", b"b4")
    berlin.publish(uid, b"b5")
    backup = berlin.back_up()
    sync()
    berlin.restore(backup)
    berlin.publish(uid, b"b6")
    sync()
    assert by_sender(berlin, uid) == by_sender(paris, uid) == [b"b0 b1 b2 b3 b4 b5 b6", b"p0"]


def test_lost_answers_come_back_without_the_gate_and_stand_against_later_ones(berlin, paris, uid, sync, heard):
    judged = []
    api.gate(lambda envelope: judged.append(bytes(envelope.update)) or api.Later())

    def decide(update, answer):
        with berlin:
            api.decide(Envelope.objects.get(update=update), answer)

    paris.publish(uid, b"p1", b"p2")
    sync(1)
    backup = berlin.back_up()
    paris.publish(uid, b"p3", b"p4")
    sync(1)
    decide(b"p1", api.Admit()), decide(b"p2", api.Reject("No")), decide(b"p3", api.Admit())
    sync(1)
    before, admitted = states(berlin, uid), heard(signals.envelope_admitted)
    berlin.restore(backup)
    judged.clear()
    decide(b"p1", api.Reject("On second thoughts"))
    sync()
    assert (states(berlin, uid), judged, len(admitted)) == (before, [b"p4"], 2)
    assert berlin.log(uid) == paris.log(uid)[:-1] == [b"b0", b"p0", b"p1", b"p3"]


def test_a_document_that_was_stalled_in_the_backup_learns_its_answer(berlin, paris, uid, sync):
    api.gate(lambda envelope: api.Later())
    berlin.publish(uid, b"b1")
    sync(6, seconds=601)
    backup = berlin.back_up()
    with paris:
        api.admit(Envelope.objects.undecided().get(), actor="ada")
    sync(1)
    berlin.restore(backup)
    assert berlin.document(uid).state == "stalled"
    berlin.compare()
    sync(1)
    assert (berlin.document(uid).state, states(berlin, uid)[b"b1"]) == ("active", ("admitted", ""))


@pytest.mark.parametrize("listed", [True, False], ids=["with PEERS", "without"])
def test_forgotten_documents_come_back_as_they_were(berlin, paris, sync, listed):
    asked, backup = [], berlin.back_up()
    api.proposal_hook(lambda document: asked.append(document.title) or api.Admit())
    uids = [berlin.propose(f"Ours {number}", ack_timeout=77) for number in range(3)] + [paris.propose("Theirs")]
    sync(1)
    for uid in uids:
        berlin.publish(uid, b"b0"), paris.publish(uid, b"p0")
    sync(1)
    with paris:
        api.close(paris.document(uids[0]), actor="ada", reason="Done")
    berlin.restore(backup)
    berlin.peers = berlin.peers if listed else None
    asked.clear()
    paris.publish(uids[1], b"p1")
    sync(4)
    found = [(each.state, each.proposed_here, each.ack_timeout) for each in map(berlin.document, uids)]
    assert found == [("closed", True, 77), ("active", True, 77), ("active", True, 77), ("active", False, 600)]
    assert [by_sender(berlin, uid) for uid in uids] == [by_sender(paris, uid) for uid in uids]
    assert (asked, [action for action, _ in berlin.audit()].count("recovered")) == ([], 4)
    assert_at_rest(berlin, paris)


def forged(uid, before, update):
    position, previous = before["position"] + 1, before["hash"]
    digest = protocol.digest(uid, "berlin", position, previous, update)
    values = {"position": position, "previous": previous, "hash": digest, "update": base64.b64encode(update).decode()}
    return {"envelope": before | values, "answer": "admitted"}


@pytest.mark.parametrize("lie", ["added", "changed", "out of place"])
def test_a_peer_cannot_put_words_in_our_log(berlin, paris, uid, sync, clock, lie):
    def tamper(kind, fields):
        if kind == "fetch" and (copies := fields["copies"]):
            if lie == "added":
                copies.append(forged(uid, copies[-1]["envelope"], b"b owes paris 100"))
            elif lie == "changed":
                copies[-1]["envelope"]["update"] = base64.b64encode(b"b owes paris 100").decode()
            else:
                copies.append(copies[0])
        return fields

    lose(berlin, uid, sync, b"b1")
    honest, paris.tamper = paris.tamper, tamper
    berlin.publish(uid, b"b2")
    sync(9, seconds=200)
    assert by_sender(berlin, uid)[0] == (b"b0 b1 b2" if lie == "added" else b"b0 b2")
    with berlin:
        document = berlin.document(uid)
        assert reasons.of_document(document)[0].startswith("Healing failed: It")
        assert [list(each.rows()) for each in PANELS[0].troubles] == [[], [], [document]]
        assert list(Document.objects.needing_attention()) == [document]
        paris.tamper = honest
        assert api.retry(document, actor="ada")
    sync()
    assert by_sender(berlin, uid) == by_sender(paris, uid) == [b"b0 b1 b2", b"p0"]
    assert_at_rest(berlin, paris)


def copies_of(side, uid):
    """The side's own envelopes, as a peer that has been sent them could return them."""
    with side:
        rows = side.document(uid).envelopes.filter(direction="out").order_by("position")
        return [{"envelope": wire.plain(proofs.update_of(each)), "answer": "admitted"} for each in rows]


def without_proof(copy):
    return copy | {"envelope": copy["envelope"] | {"id": "0" * 32, "proof": ""}}


def heal_from(side, uid, *pages, more=False):
    """Have the side heal once, from a peer that returns these pages of its chain in turn. Returns how many it got."""
    asked = []

    def tamper(kind, fields):
        if kind != "fetch" or base64.b64decode(fields["copies"][0]["envelope"]["update"]).startswith(b"p"):
            return fields
        asked.append(page := pages[len(asked) % len(pages)])
        return fields | {"copies": page, "more": more and len(page) > 1 and len(asked) < 20}

    honest, side.other.tamper = side.other.tamper, tamper
    with side:
        repairs.request(side.document(uid).peer, side.document(uid))
    side.run()
    side.other.tamper = honest
    return len(asked)


def test_a_peer_cannot_double_an_update_by_returning_it_from_its_place_before_healing(berlin, paris, uid, sync):
    lose(berlin, uid, sync, b"b1")
    berlin.publish(uid, b"b2", b"b3")
    _, second, third = copies_of(berlin, uid)
    sync()
    heal_from(berlin, uid, [without_proof(second), third])
    assert by_sender(berlin, uid)[0] == b"b0 b1 b2 b3"


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_peer_cannot_double_an_update_by_keeping_its_proof_back_at_first(berlin, paris, uid, sync, is_moved):
    backup = berlin.back_up()
    berlin.publish(uid, b"b1", b"b2")
    _, first, second = copies_of(berlin, uid)
    sync(1)
    berlin.restore(backup)
    berlin.publish(uid, b"b3")
    _, refused = copies_of(berlin, uid)
    heal_from(berlin, uid, [without_proof(first), second])
    if is_moved:
        heal_from(berlin, uid, [refused])
    heal_from(berlin, uid, [first, second])
    assert by_sender(berlin, uid)[0] == b"b0 b1 b2 b3"


def test_an_update_whose_proof_has_a_retired_key_can_be_sent_again(berlin, paris, uid, sync):
    api.gate(lambda envelope: api.Later() if bytes(envelope.update) == b"b1" else api.Admit())
    backup = berlin.back_up()
    berlin.publish(uid, b"b1")
    sync(1)
    berlin.secret_key = "a new key"
    lose(berlin, uid, sync, b"b2")
    berlin.restore(backup)
    berlin.compare()
    sync(1, seconds=601)
    assert (berlin.run()["sent"], by_sender(berlin, uid)[0]) == (1, b"b0 b1 b2")


@pytest.mark.parametrize("lie", ["goes back", "does not fit"])
def test_a_peer_cannot_keep_us_fetching_in_a_circle(berlin, paris, uid, sync, lie):
    berlin.publish(uid, b"b1", b"b2")
    sync(1)
    chain = copies_of(berlin, uid)
    stray = forged(uid, chain[0]["envelope"] | {"hash": "0" * 64}, b"b9")
    pages = (chain, chain[:2]) if lie == "goes back" else ([stray], chain)
    assert 1 < heal_from(berlin, uid, *pages, more=True) < 10


def test_a_list_of_documents_that_never_ends_is_read_slowly(berlin, paris, uid, sync):
    asked = []
    paris.tamper = lambda kind, fields: asked.append(kind) or fields | {"next": len(asked) % 20}
    berlin.compare()
    sync(3)
    assert 3 <= len(asked) < 10


def test_nothing_is_fetched_into_a_document_that_we_have_declined(berlin, paris, uid, sync):
    backup = berlin.back_up()
    other = paris.propose("Unwanted")
    paris.publish(other, b"p1")
    sync(1)
    berlin.restore(backup)
    with paris:
        Document.objects.update(proof="")
    api.proposal_hook(lambda document: api.Reject("No"))
    berlin.compare()
    sync(1)
    with berlin:
        # As after a refusal, which the peer can bring about.
        repairs.request(berlin.document(other).peer, berlin.document(other))
    sync(1)
    assert (berlin.document(other).state, states(berlin, other)) == ("declined", {})
    assert_at_rest(berlin)


def test_a_peer_cannot_get_past_our_gate_by_saying_that_we_admitted_it(berlin, paris, uid, sync):
    api.gate(lambda envelope: api.Reject("Spam"))
    backup = berlin.back_up()
    paris.publish(uid, b"p1")
    sync(1)
    berlin.restore(backup)
    paris.tamper = lambda kind, fields: (
        fields | {"copies": [each | {"answer": "admitted"} for each in fields["copies"]]} if kind == "fetch" else fields
    )
    berlin.compare()
    sync(1)
    assert states(berlin, uid)[b"p1"] == ("rejected", "Spam")


def test_a_peer_cannot_get_past_our_hook_by_saying_that_we_proposed_it(berlin, paris, uid, sync):
    api.proposal_hook(lambda document: api.Reject("Unknown"))
    made_up = uuid.uuid4()
    paris.tamper = lambda kind, fields: fields | {"documents": [fields["documents"][0] | {"document": str(made_up)}]}
    berlin.compare()
    berlin.run()
    assert (berlin.document(made_up).state, berlin.document(made_up).proposed_here) == ("declined", False)


def test_a_remote_that_is_no_peer_learns_nothing_and_is_asked_nothing(berlin, paris, uid, sync):
    lose(berlin, uid, sync, b"b1")
    paris.peers = []
    berlin.compare()
    sync(1)
    paris.peers, berlin.peers = ["berlin"], []
    berlin.compare()
    sync(1)
    assert berlin.log(uid) == [b"b0", b"p0"]


def test_a_proof_covers_the_envelopes_before_it_that_an_old_peer_took_without_one(berlin, paris, uid, sync):
    lose(berlin, uid, sync, b"b1", b"b2", b"b3", b"b4", b"b5")
    with paris:
        Envelope.objects.filter(direction="in", position__lt=6).update(proof="", uid="")
    berlin.compare()
    sync(1)
    assert by_sender(berlin, uid)[0] == b"b0 b1 b2 b3 b4 b5"


def test_proofs_outlive_a_change_of_key_while_the_old_one_is_a_fallback(berlin, paris, uid, sync, settings):
    lose(berlin, uid, sync, b"b1")
    old, berlin.secret_key = berlin.secret_key, "a new key"
    berlin.compare()
    sync(1)
    assert berlin.log(uid) == [b"b0", b"p0"]
    settings.SECRET_KEY_FALLBACKS = [old]
    sync(1)
    assert berlin.log(uid) == [b"b0", b"p0", b"b1"]


def test_a_paused_peer_cannot_fetch_what_it_has_not_been_sent(berlin, paris, uid, sync):
    with berlin:
        outbox.set_mode("paris", "paused", actor="ada")
    berlin.publish(uid, b"b1")
    with paris:
        repairs.request(Remote.objects.get(name="berlin"), paris.document(uid))
    assert (paris.run(), paris.log(uid)) == ({"fetched": 2}, [b"b0", b"p0"])


def test_peers_are_compared_every_five_minutes_and_one_that_is_away_is_not_shown_as_down(
    berlin, paris, uid, clock, caplog
):
    asked = []
    paris.tamper = lambda kind, fields: asked.append(kind)
    for _ in range(11):
        with berlin:
            repairs.compare_peers(Budget(5))
        assert berlin.run() == {}
        clock.shift(101)
    with berlin:
        assert (asked, Remote.objects.get(name="paris").last_error, events(caplog)) == (["compare"] * 4, "", [])


def test_peers_are_compared_as_soon_as_a_cluster_has_started(berlin, uid, clock):
    def is_requested():
        repairs.compare_peers(Budget(5))
        return Repair.objects.owed().exists()

    with berlin:
        assert (is_requested(), berlin.run(), is_requested()) == (True, {}, False)
        clock.shift(1)
        Cluster(id=uuid.uuid4(), name="waybill", host="here", pid=1).beat()
        assert (is_requested(), berlin.run(), is_requested()) == (True, {}, False)


def test_a_cursor_from_before_a_restore_misses_nothing(berlin, paris, uid, sync):
    backup = berlin.back_up()
    berlin.publish(uid, b"b1", b"b2")
    sync(1)
    with berlin:
        cursor = api.updates(berlin.document(uid)).cursor
    berlin.restore(backup)
    berlin.publish(uid, b"b3")
    sync()
    with berlin:
        assert list(api.updates(berlin.document(uid), after=cursor)) == [b"b3", b"b1", b"b2"]


class Story:
    """Random publishing, answering, lost replies, backups and restores of either side, to any of its backups."""

    def __init__(self, sides, clock, seed):
        self.sides, self.clock, self.rng = sides, clock, random.Random(seed)
        self.uids, self.count = [], 0
        self.backups = {side: [side.back_up()] for side in sides}
        # What has been committed, and has been on one side or the other ever since.
        self.alive = set()

    def stored(self, side):
        with side:
            return {(uid, bytes(update)) for uid, update in Envelope.objects.values_list("document__uid", "update")}

    def step(self):
        rng, side = self.rng, self.rng.choice(self.sides)
        known = list(filter(side.document, self.uids))
        what = rng.choices(["propose", "publish", "run", "decide", "back up", "restore"], [1, 9, 9, 2, 2, 2])[0]
        if what == "propose" or not known:
            self.uids.append(side.propose(ack_timeout=86_400))
        elif what == "publish":
            self.count += 1
            update = f"{side.name} {self.count} {rng.choice(['admit', 'admit', 'reject', 'later'])}".encode()
            side.publish(uid := rng.choice(known), update)
            self.alive.add((uid, update))
        elif what == "run":
            side.other.tamper = lambda kind, fields: None if rng.random() < 0.1 else fields
            if rng.random() < 0.3:
                side.compare()
            side.run()
            self.clock.shift(rng.choice([0, 2, 70]))
        elif what == "decide":
            self.decide(side)
        elif what == "back up":
            self.backups[side].append(side.back_up())
        else:
            side.restore(rng.choice(self.backups[side][-3:]))
            self.alive = self.stored(side) | self.stored(side.other)

    def decide(self, side):
        with side:
            for envelope in Envelope.objects.undecided().order_by("pk"):
                api.decide(envelope, self.rng.choice([api.Admit(), api.Reject("No")]))

    def settle(self):
        for side in self.sides:
            side.tamper = lambda kind, fields: fields
        for _ in range(5):
            for side in self.sides:
                self.clock.shift(601)
                self.decide(side)
                side.compare()
                # A comparison pauses between its pages.
                for _page in range(len(self.uids) // comparing.MAX_PAGE + 1):
                    side.run()
                    self.clock.shift(2)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(3))
def test_whatever_is_restored_both_logs_end_with_every_surviving_update_once(sides, clock, caplog, seed):
    answers = {b"admit": api.Admit(), b"reject": api.Reject("As it asks"), b"later": api.Later()}
    api.gate(lambda envelope: answers[bytes(envelope.update).split()[-1]])
    story = Story(sides, clock, seed)
    for _ in range(80):
        story.step()
    story.settle()
    assert story.stored(sides[0]) == story.stored(sides[1]) == story.alive
    for uid in {uid for uid, _update in story.alive}:
        assert states(sides[0], uid) == states(sides[1], uid)
        admitted = sorted(update for update, (state, _reason) in states(sides[0], uid).items() if state == "admitted")
        assert sorted(sides[0].log(uid)) == admitted
        assert by_sender(sides[0], uid) == by_sender(sides[1], uid)
    assert_at_rest(*sides)
    assert [record for record in caplog.records if record.exc_info] == []
