"""Our DIDComm against the specification's vectors, SICPA's library and Veramo's mediator."""

import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
from joserfc import jwk

from capabilities import api
from capabilities.didcomm import dids, envelopes, fake_dids, identity
from capabilities.didcomm.envelopes import ENVELOPE, FORWARD, PICKUP, Unusable
from capabilities.testing import assert_converged
from outbox.testing import Response
from tests.capabilities.helpers import acknowledged, compare, disable, enable, project
from tests.support.processes import ROOT

VECTORS = ROOT.parent / "shared/vectors/didcomm-v2.1/vectors.json"
PACKAGES = Path(os.environ.get("DIDCOMM_NODE_MODULES", "missing"))


@pytest.mark.skipif(not VECTORS.is_file(), reason=f"Outside test files are not in {VECTORS.parent}")
def test_the_published_vectors_decrypt():
    vectors = json.loads(VECTORS.read_text())
    alice = dids.party_of(vectors["sender_did_document"])
    bob = dids.Party(
        did="did:example:bob", keys={each["kid"]: jwk.import_key(each) for each in vectors["recipient_secrets"]}
    )
    usable = [each for each in vectors["encrypted"] if envelopes.header_of(each)["enc"] != "XC20P"]
    assert len(usable) == 4
    for envelope in usable:
        message, is_authentic = envelopes.decrypt(envelope, bob.keys, alice.keys)
        assert is_authentic == (envelopes.header_of(envelope)["alg"] == envelopes.AUTHCRYPT)
        if is_authentic:
            message = envelopes.unpack(envelope, bob, alice)
        else:
            with pytest.raises(Unusable, match="anonymous"):
                envelopes.unpack(envelope, bob, alice)
        assert (message["id"], message["body"]) == (vectors["plaintext"]["id"], vectors["plaintext"]["body"])


def test_a_damaged_envelope_is_refused_and_nothing_else_is_raised():
    alice, bob = fake_dids.party("alice"), fake_dids.party("bob")
    envelope = envelopes.pack("note", {}, alice, bob)
    header, values = envelopes.header_of(envelope), [None, 5, "", "é", "AAAA", [], [5], {}, {"kty": "OKP"}]
    headers = [header | {name: value} for name in ("alg", "enc", "epk", "apu", "zip", "crit") for value in values]
    damaged = [envelope | {name: value} for name in envelope for value in values]
    damaged += [envelope | {"protected": envelopes.b64(json.dumps(each).encode())} for each in headers]
    for each in [*damaged, *values]:
        with pytest.raises(Unusable):
            envelopes.unpack(each, bob, alice)


@pytest.fixture(scope="module")
def node():
    """`node(name, *arguments)` calls a function of peer.cjs."""
    if not (shutil.which("node") and (PACKAGES / "didcomm-node").is_dir()):
        pytest.skip(
            "This needs node, and DIDCOMM_NODE_MODULES set to a folder with the npm packages that .ci/run names"
        )
    command, lock = ["node", Path(__file__).with_name("peer.cjs")], threading.Lock()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"NODE_PATH": str(PACKAGES)}, **pipes) as process:

        def call(*arguments):
            with lock:
                print(json.dumps(arguments), file=process.stdin, flush=True)
                answer = json.loads(process.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer["result"]

        yield call


def introduce(node, party, *, secret, **more):
    node("know", party.did, {name: key.as_dict(private=secret) for name, key in party.keys.items()} | more)


def plain(kind, body, sender, recipient, **headers):
    return {"id": "1", "type": kind, "from": sender.did, "to": [recipient.did], "body": body, **headers}


@pytest.mark.slow
@pytest.mark.parametrize("curve", ["X25519", "P-256"])
def test_sicpas_library_reads_what_we_pack_and_we_read_what_it_packs(node, curve):
    ours, theirs, body = (
        fake_dids.party("us", curve=curve),
        fake_dids.party("them", curve=curve),
        {"text": "é" * 50_000},
    )
    introduce(node, ours, secret=False)
    signing_key = jwk.OKPKey.generate_key("Ed25519").as_dict(private=True)
    introduce(node, theirs, secret=True, **{f"{theirs.did}#signing": signing_key})
    read = node("unpack", envelopes.pack(ENVELOPE, body, ours, theirs, thid="a"))
    assert (read["message"]["body"], read["message"]["thid"], read["metadata"]["authenticated"]) == (body, "a", True)
    assert [read["metadata"]["encrypted_from_kid"]] == list(ours.keys)
    message, hidden = plain(ENVELOPE, body, theirs, ours), {"enc_alg_anon": "A256cbcHs512EcdhEsA256kw"}
    for options in ({}, {"sign": True}, {"protect_sender": True, **hidden}):
        assert envelopes.unpack(node("pack", message, options), ours, theirs)["body"] == body
    with pytest.raises(Unusable, match="anonymous"):
        envelopes.unpack(node("pack", message, {"anonymous": True, "sign": True, **hidden}), ours, theirs)


@pytest.mark.slow
@pytest.mark.only_on("sqlite")
def test_decisions_pass_through_veramos_mediator_to_a_registry_that_uses_sicpas_library(node, connect, declare):
    route, ours = connect("plain"), identity.party()
    registry, mediator = route.agent.party, route.mediator.party
    declare("registry", TIMEOUT=120)
    for party in (ours, registry, mediator):
        introduce(node, party, secret=party is not ours)

    def tell_mediator(kind, body, **headers):
        envelope = node("pack", plain(kind, body, registry, mediator, return_route="all", **headers))
        answer = node("mediate", json.dumps(envelope))
        return answer and node("unpack", answer)["message"]

    def serve(request):
        with serving:
            answer = node("mediate", request.body.decode())
            for each in tell_mediator(f"{PICKUP}delivery-request", {"limit": 10}).get("attachments", ()):
                document = route.registry.respond(node("unpack", each["data"]["json"])["message"]["body"]).body
                reply = node("pack", plain(ENVELOPE, document, registry, ours, thid=document["threadId"]))
                tell_mediator(FORWARD, {"next": ours.did}, attachments=[{"data": {"json": reply}}])
                tell_mediator(f"{PICKUP}messages-received", {"message_id_list": [each["id"]]})
        return Response(body=answer or {})

    serving, route.receiver.default = threading.Lock(), serve
    for decide in (enable, disable, enable):
        decide()
        assert project() == {"projected": 1}
    route.registry.forget()
    api.check_drift(actor="ada")
    assert (compare()["drifted"], project()) == (1, {"projected": 1})
    acknowledged()
    assert_converged(route.registry)
    assert node("queued") == 0
