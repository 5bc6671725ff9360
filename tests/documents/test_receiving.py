"""The endpoints, in a host with CSRF, LoginRequiredMiddleware and ATOMIC_REQUESTS."""

import json
import random
import re
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from django.db import connection
from django.test import Client
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from outbox import api as outbox
from outbox.documents import api, judging, protocol, signals, wire
from outbox.documents.models import Document, Envelope
from outbox.testing import drain
from outbox.transport import signing
from tests.documents.support import Stranger, deliver, everything, publish
from tests.support.helpers import fresh, in_background, race
from tests.support.processes import ROOT

ADMITTED = (200, {"answer": "admitted"})
ALL_ADMITTED = (200, {"answers": [ADMITTED[1]]})


@pytest.fixture
def them(paris, monkeypatch):
    # However loaded the machine, a parcel is answered whole.
    monkeypatch.setattr(judging, "GATE_SECONDS", 600)
    return Stranger(Client(enforce_csrf_checks=True), "paris", paris.secret)


def refusal(response):
    status, fields = response if isinstance(response, tuple) else (response.status_code, response.json())
    assert fields["message"]
    return status, fields["error"]


def test_an_envelope_is_judged_once_committed_announced_and_then_acknowledged(them, heard):
    judged, visible = [], []

    @api.gate
    def gate(envelope):
        judged.append((envelope.sender, envelope.update))
        return api.Reject("é" * 300) if envelope.update == b"bad" else api.Admit()

    def look(envelope, **kwargs):
        with in_background(lambda: fresh(envelope).state) as state:
            visible.append(state.result(30))

    admitted, uid = heard(signals.envelope_admitted), them.propose()
    signals.envelope_admitted.connect(look)
    for _ in range(2):
        _, reply = them.post("envelopes", document=uid, envelopes=them.chain(uid, b"one", b"bad", b"three"))
        assert reply == {"answers": [ADMITTED[1], {"answer": "rejected", "reason": "é" * 200}, ADMITTED[1]]}
    signals.envelope_admitted.disconnect(look)
    assert judged == [("paris", b"one"), ("paris", b"bad"), ("paris", b"three")]
    assert (len(admitted), visible, Envelope.objects.owed().count()) == (2, ["admitted"] * 2, 0)
    assert list(api.updates(Document.objects.get(uid=uid))) == [b"one", b"three"]


def test_the_largest_update_passes_whatever_the_hosts_upload_limit(them, settings):
    uid, update = them.propose(), random.Random(1).randbytes(protocol.MAX_UPDATE_BYTES)
    first, second = them.chain(uid, update, update)
    assert them.send(first) == ["admitted"]
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE = 1000
    assert them.send(second) == ["admitted"]
    assert list(api.updates(Document.objects.get())) == [update, update]


def test_bad_requests_get_a_clear_4xx_and_store_nothing(them, paris, rome, declare):
    declare("unsigned", URL=paris.receiver.url)
    uid, romes = them.propose(), rome.propose("Rome's")
    first, second, third = them.chain(uid, b"one", b"two", b"three")
    them.send(first)
    sealed, them.session = them.session, str(uuid.uuid4())
    assert them.post("seal", session=sealed) == (200, {})
    (sent,) = publish(romes, 1)
    rome.gate = api.Later()
    deliver()
    unsent = api.publish(Document.objects.get(uid=uid), b"unsent")
    rome_wrote = Stranger(None, "rome", "").envelope(uid, 2, first["hash"], b"two")
    body, now = them.body("envelopes", **second), datetime.now(UTC)
    good, before = them.headers(body), everything()

    def with_headers(headers, content=body):
        return them.raw("envelopes", content, {name: value for name, value in headers.items() if value})

    def signed(content):
        return with_headers(them.headers(content), content)

    def changed(**fields):
        return them.post("envelopes", **second | fields)

    def answer(envelope, **fields):
        which = {"document": str(envelope.document.uid), "position": 1, "hash": envelope.hash, "answer": "admitted"}
        return them.post("answer", **which | fields)

    outcomes = {
        (401, "unauthorized"): [
            with_headers(good | {"webhook-signature": None}),
            with_headers(good | {"webhook-signature": "v1,é"}),
            with_headers(good | {"webhook-timestamp": "soon"}),
            with_headers(good, body + b" "),
            with_headers(Stranger(None, "paris", rome.secret).headers(body)),
            with_headers(Stranger(None, "rome", rome.secret).headers(body)),
            with_headers(good | {"Waybill-From": "nobody"}),
            with_headers(good | {"Waybill-From": "unsigned"}),
            changed(to="munich"),
        ],
        (401, "stale"): [with_headers(them.headers(body, at=now + timedelta(minutes=each))) for each in (-6, 10)],
        (404, "wrong_node"): [with_headers(good | {"Waybill-To": "munich"})],
        (405, "method"): [them.client.get("/documents/v1/hello")],
        (413, "too_large"): [
            with_headers(good, bytes(wire.MAX_BODY_BYTES + 1)),
            them.send(them.envelope(uid, 2, first["hash"], bytes(protocol.MAX_UPDATE_BYTES + 1))),
        ],
        (400, "malformed"): [
            with_headers({}),
            *map(signed, (b"", b"[]", b"{", b"[" * 100_000, b'{"position": ' + b"9" * 5000 + b"}")),
            *(changed(position=each) for each in (0, True, 2.0, "2", 2**64)),
            *(changed(update=each) for each in ("not base64", None, "é")),
            changed(document="1"),
            *(changed(envelopes=each) for each in ([], {}, [1], [second] * 101, [second, second], [second, first])),
            changed(session=None),
            changed(hash=second["hash"].upper()),
            changed(type="seal"),
            *(them.post("proposal", document=str(uuid.uuid4()), title=each) for each in ("", "a\0", "\ud800", 5)),
            answer(unsent, answer="later"),
            answer(unsent, answer="rejected", reason="a" * 201),
        ],
        (400, "bad_hash"): [changed(update="AAAA"), changed(position=3), them.send(rome_wrote)],
        (409, "gap"): [them.send(third), them.send(second, them.envelope(uid, 4, third["hash"], b"four"))],
        (409, "fork"): [
            them.send(second, them.envelope(uid, 3, first["hash"], b"three")),
            them.send(them.envelope(uid, 1, "", b"another")),
            them.send(them.envelope(uid, 2, "0" * 64, b"two")),
            them.send(them.envelope(uid, 2, "", b"two")),
        ],
        (409, "sealed"): [changed(session=sealed)],
        (404, "unknown_document"): [
            them.send(them.envelope(uuid.uuid4(), 1, "", b"one")),
            them.send(them.envelope(romes.uid, 1, "", b"one")),
            answer(sent),
        ],
        (404, "unknown_envelope"): [answer(unsent), answer(unsent, hash=first["hash"])],
        (409, "conflict"): [
            them.post("proposal", document=str(romes.uid), title=romes.title),
            them.post("proposal", document=uid, title="Another"),
        ],
    }
    assert {key: set(map(refusal, found)) for key, found in outcomes.items()} == {key: {key} for key in outcomes}
    assert everything() == before
    assert not any("webhook-signature" in response for response in outcomes[401, "unauthorized"][:-1])
    assert with_headers(good).json() == {"answers": [ADMITTED[1]]}


def test_what_we_signed_ourselves_is_never_taken_for_the_peers(document, paris, them):
    paris.gate = api.Later()
    api.gate(lambda envelope: api.Later())
    api.decide(paris.publish(document, b"theirs"), api.Admit())
    publish(document, 1)
    # An application that passes its users' JSON on to the same remote.
    outbox.emit("paris", "/v1/proposal", json.loads(them.body("proposal", document=str(uuid.uuid4()), title="Forged")))
    drain()
    before = everything()
    assert {each.path[4:] for each in paris.receiver.requests} == set(wire.TYPES.values()) - {"compare", "fetch"}
    for request in paris.receiver.requests:
        signature = {name: value for name, value in request.headers.items() if name.startswith("webhook-")}
        for sender, recipient in (("berlin", "paris"), ("paris", "berlin"), ("berlin", "berlin")):
            headers = signature | {"Waybill-From": sender, "Waybill-To": recipient}
            response = them.raw(request.path[4:], request.body, headers)
            assert (response.status_code in {401, 404}, "webhook-signature" in response) == (True, False)
    assert everything() == before


def test_a_replayed_request_changes_nothing(them, document, paris, clock):
    paris.gate = api.Later()
    (ours,) = publish(document, 1)
    deliver()
    uid = str(uuid.uuid4())
    bodies = {
        "proposal": them.body("proposal", document=uid, title="Theirs"),
        "envelopes": them.body("envelopes", **them.envelope(uid, 1, "", b"one")),
        "answer": them.body("answer", document=str(document.uid), position=1, hash=ours.hash, answer="rejected"),
    }
    requests = [(kind, body, them.headers(body)) for kind, body in bodies.items()]

    def replay():
        return [(response.status_code, response.json()) for response in (them.raw(*each) for each in requests)]

    def log():
        return {model: rows for model, rows in everything().items() if model.__name__ != "Presence"}

    first, before = replay(), log()
    assert (first, replay(), log()) == ([ADMITTED, ALL_ADMITTED, (200, {})], first, before)
    contradiction = them.post("answer", document=str(document.uid), position=1, hash=ours.hash, answer="admitted")
    assert (refusal(contradiction), fresh(ours).state) == ((409, "contradiction"), "rejected")
    clock.shift(301)
    assert set(map(refusal, replay())) == {(401, "stale")}


def test_copies_that_race_are_judged_once(them, paris):
    judged, uid = [], str(uuid.uuid4())
    api.gate(lambda envelope: judged.append("envelopes") or api.Admit())
    api.proposal_hook(lambda document: judged.append("proposal") or api.Admit())
    for kind, fields in (("proposal", {"document": uid, "title": "A"}), ("envelopes", them.envelope(uid, 1, "", b""))):
        copies = [Stranger(Client(), "paris", paris.secret) for _ in range(3)]
        assert race(*(lambda c=c, k=kind, f=fields: c.post(k, **f) for c in copies)) in (
            [ADMITTED] * 3,
            [ALL_ADMITTED] * 3,
        )
    assert judged == ["proposal", "envelopes"]


def test_the_hook_judges_a_proposal_once(them):
    asked = []

    @api.proposal_hook
    def hook(document):
        asked.append((document.peer.name, document.title))
        document.ack_timeout = 3600
        api.publish(document, b"Welcome")
        return api.Reject("No spam") if document.title == "Spam" else api.Admit()

    spam, declined = str(uuid.uuid4()), (200, {"answer": "rejected", "reason": "No spam"})
    assert [them.post("proposal", document=spam, title="Spam") for _ in range(2)] == [declined] * 2
    assert refusal(them.send(them.envelope(spam, 1, "", b"one"))) == (409, "closed")
    accepted = Document.objects.get(uid=them.propose("News"))
    assert (asked, accepted.ack_timeout) == ([("paris", "Spam"), ("paris", "News")], 3600)
    assert deliver() == {"attempted": 1, "delivered": 1}
    with pytest.raises(api.InvalidDocument, match="already the proposal hook"):
        api.proposal_hook(lambda document: api.Admit())


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: None, lambda: connection.cursor().execute("nonsense")])
def test_a_gate_that_fails_stores_nothing_and_is_asked_again(them, fault):
    uid, faults = them.propose(), [fault]

    @api.gate
    def gate(envelope):
        api.publish(envelope.document, b"reply")
        return faults.pop()() if faults else api.Admit()

    before, envelope = everything(), them.envelope(uid, 1, "", b"one")
    assert (refusal(them.send(envelope)), everything()) == ((503, "failed"), before)
    assert them.send(envelope) == ["admitted"]
    assert list(api.updates(Document.objects.get())) == [b"one", b"reply"]


def test_a_parcel_is_answered_as_far_as_it_can_be(them, monkeypatch):
    @api.gate
    def gate(envelope):
        if envelope.update == b"close":
            api.close(envelope.document, actor="gate", reason="Enough")
        return None if envelope.update == b"fault" else api.Admit()

    faulty = them.chain(them.propose(), b"one", b"fault", b"three")
    assert (them.send(*faulty), refusal(them.send(*faulty[1:]))) == (["admitted"], (503, "failed"))
    closing = them.chain(them.propose(), b"close", b"two")
    assert [them.send(*closing) for _ in range(2)] == [["admitted"]] * 2
    assert (refusal(them.send(closing[1])), Envelope.objects.count()) == ((409, "closed"), 2)
    monkeypatch.setattr(judging, "GATE_SECONDS", 0)
    slow = them.chain(them.propose(), b"one", b"two", b"three")
    assert (them.send(*slow), them.send(*slow[1:])) == (["admitted"], ["admitted"])


def test_a_duplicate_of_an_envelope_that_was_put_off_gets_the_answer_once_there_is_one(them):
    api.gate(lambda envelope: api.Later())
    envelope = them.envelope(them.propose(), 1, "", b"one")
    assert [them.send(envelope) for _ in range(2)] == [["later"]] * 2
    api.decide(Envelope.objects.get(), api.Admit())
    assert them.send(envelope) == ["admitted"]


def test_either_secret_is_good_while_they_are_rotated(them, paris, document, declare):
    declare("paris", SIGNING_SECRETS=[signing.new_secret(), paris.secret])
    publish(document, 1)
    assert (them.post("hello"), deliver()["delivered"]) == ((200, {}), 1)


def test_the_manuals_example_is_what_we_take(paris, declare, clock, client):
    text = (ROOT / "docs" / "documents.md").read_text()
    head, body = re.search(r"```http\nPOST (.*?)\n\n(.*?)\n```", text, re.S).groups()
    headers = dict(line.split(": ") for line in head.splitlines()[1:])
    declare("paris", SIGNING_SECRETS=re.findall(r"the secret `(whsec_\S+)`", text))
    paris.secret = re.search(r"the secret `(whsec_\S+)`", text)[1]
    clock.move_to(int(headers["webhook-timestamp"]))
    paris.send(protocol.Proposal(session=uuid.uuid4(), document=uuid.UUID(json.loads(body)["document"]), title="A"))
    response = client.post(head.split()[0], body, content_type=headers.pop("Content-Type"), headers=headers)
    assert (response.status_code, response.json()) == ALL_ADMITTED


TEXT = st.text(st.characters(codec=None), max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(TEXT, values, max_size=3),
    max_leaves=4,
)
FIELDS = ["type", "from", "to", "session", "document", "title", "position", "previous", "hash", "update", "envelopes"]
FIELDS += ["id", "proof", "after", "sender", "newest"]


@pytest.mark.thorough
def test_no_body_or_header_makes_the_receiver_fail(them, document, paris):
    paris.gate = api.Later()
    (ours,) = publish(document, 1)
    deliver()
    valid = them.envelope(document.uid, 1, "", b"one") | {"title": "A", "answer": "rejected", "reason": "No"}
    valid |= {"after": 0, "sender": "paris"}
    statuses = set()

    @hypothesis_settings(max_examples=300)
    @given(
        kind=st.sampled_from(sorted(wire.TYPES.values())),
        content=st.binary() | st.dictionaries(st.sampled_from([*FIELDS, "answer", "reason"]), JSON | TEXT, max_size=2),
        spoilt=st.none() | st.tuples(st.integers(0, 4), st.text(st.characters(max_codepoint=255), max_size=20)),
    )
    def check(kind, content, spoilt):
        own = {"answer": {"hash": ours.hash}, "proposal": {"document": str(uuid.uuid4())}}.get(kind, {})
        them.session = str(uuid.uuid4())
        body = content if isinstance(content, bytes) else them.body(kind, **valid | own | content)
        headers = them.headers(b"") | signing.webhook_headers("doc_1", body, [paris.secret])
        if spoilt:
            headers[list(headers)[spoilt[0]]] = spoilt[1]
        statuses.add(status := them.raw(kind, body, headers).status_code)
        assert status < 500

    check()
    assert {200, 400, 401} <= statuses


def test_a_remote_that_is_not_among_the_peers_is_a_stranger(them, settings):
    uid = them.propose()
    envelopes, before = them.chain(uid, b"one"), everything()
    settings.OUTBOX = settings.OUTBOX | {"PEERS": ["rome"]}
    assert refusal(them.post("envelopes", document=uid, envelopes=envelopes)) == (401, "unauthorized")
    assert everything() == before
    settings.OUTBOX = settings.OUTBOX | {"PEERS": ["rome", " paris "]}
    assert them.post("envelopes", document=uid, envelopes=envelopes) == ALL_ADMITTED
