"""Resolving DIDs, and publishing ours."""

import json
import ssl
import tracemalloc
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from did_webvh.askar import AskarSigningKey
from did_webvh.history import update_document_state
from did_webvh.provision import provision_did

from capabilities import keys
from capabilities.didcomm import dids, fake_dids, identity, resolver
from capabilities.didcomm.progress import Failed, Progress
from capabilities.options import options
from outbox import api as outbox
from outbox.testing import Receiver, Response
from outbox.transport import fakes
from tests.support.helpers import command

KEY = keys.AgreementKey(keys.new_agreement_key("X25519"))


def resolve(did):
    return resolver.resolve(did, Progress(15))


@pytest.fixture
def web(configure, tmp_path, monkeypatch):
    """An HTTPS server on loopback, which serves `web.files`. `web.host` is its name in a DID."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=Test")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (path := tmp_path / "server.pem").write_bytes(certificate.public_bytes(pem) + key.private_bytes(pem, *plain))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(path))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)

    class Secure(fakes._Server):
        def server_activate(self):
            self.socket = context.wrap_socket(self.socket, server_side=True)
            super().server_activate()

    server = Receiver(
        lambda request: Response(body=server.files[request.path]) if request.path in server.files else 404
    )
    with monkeypatch.context() as patch:
        patch.setattr(fakes, "_Server", Secure)
        server.start()
    server.files, server.host = {}, f"localhost%3A{server.url.rpartition(':')[2]}"
    with server:
        yield server


def test_a_did_key_has_the_agreement_key_of_the_specifications_example():
    did = "did:key:z6MkhaXgBZDvotDkL5257faiztiGiC2QtKLGpbnnEGta2doK"
    assert list(resolve(did).keys) == [f"{did}#z6LSj72tK8brWgZja8NLRwPigth2T9QRiG1uH9oKZuKjdh9p"]


def test_our_derived_key_is_the_one_that_others_derive_from_our_did(configure):
    assert identity.document() == dids.local_document(options().did)


@pytest.mark.parametrize(("path", "url"), [("", "/.well-known/did.json"), (":a:b%20c", "/a/b%20c/did.json")])
def test_a_did_web_is_fetched_and_kept_for_five_minutes(web, clock, path, url):
    did = f"did:web:{web.host}{path}"
    web.files[url] = b"\xef\xbb\xbf" + json.dumps(dids.document(did, agreement={"a": KEY.public})).encode()
    assert [list(resolve(did).keys) for _ in range(2)] == [[f"{did}#a"]] * 2
    assert len(web.requests) == 1
    web.files[url] = dids.document(did, agreement={"b": KEY.public})
    clock.shift(301)
    assert list(resolve(did).keys) == [f"{did}#b"]


@pytest.mark.parametrize(
    ("served", "said"),
    [
        (None, "did.json: HTTP 404"),
        (b"<html>", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b" " * 200_000, "longer than 131,072 bytes"),
        ([], "not that DID's"),
        ({"id": "did:web:other.example"}, "not that DID's"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_document_is_refused_by_cause(web, served, said):
    web.files = {} if served is None else {"/.well-known/did.json": served}
    with pytest.raises(Failed, match=said):
        resolve(f"did:web:{web.host}")


def test_the_address_of_a_did_is_guarded(web, settings):
    settings.OUTBOX = {}
    for did in (f"did:web:{web.host}", f"did:webvh:Qm:{web.host}"):
        with pytest.raises(Failed, match="not a public address"):
            resolve(did)
    assert web.requests == []


@pytest.mark.parametrize(
    "did",
    [
        *["did:web:a%40localhost", "did:web:localhost%2Fa", "did:web:localhost:%2E%2E", "did:web:localhost::a"],
        *["did:web:localhost:a%2F..%2Fb", "did:web:localhost%3A99999", "did:webvh:Qm", "did:key:z6Mk", "did:key:"],
        *["did:peer:2", "did:peer:2.Sa", "did:peer:2.SW10", "did:peer:2.SNQ", "did:peer:4zQm"],
    ],
)
def test_a_malformed_did_is_refused_without_a_request(configure, did):
    progress = Progress(0)
    with pytest.raises(Failed) as raised:
        resolver.resolve(did, progress)
    assert raised.value.permanent


def test_keys_and_services_are_read_in_each_form_that_is_published():
    did, jwk = "did:web:a.example", dids.wrap(KEY.secret).as_dict(private=False)
    other = keys.AgreementKey(keys.new_agreement_key("P-256"))
    methods = {
        "#jwk": {"publicKeyJwk": jwk},
        f"{did}#p256": {"publicKeyJwk": dids.wrap(other.secret).as_dict(private=False)},
        "#old": {"type": "X25519KeyAgreementKey2019", "publicKeyBase58": keys.encode(keys.decode(KEY.public)[2:])[1:]},
        "#signing": {"publicKeyJwk": jwk | {"crv": "Ed25519"}},
        "#broken": {"publicKeyJwk": {"kty": "EC", "crv": [], "x": 5, "y": None}},
        "#short": {"publicKeyMultibase": KEY.public[:-5]},
        "did:web:b.example#theirs": {"publicKeyJwk": jwk},
    }
    endpoints = [
        {"uri": "wss://a.example"},
        {"uri": "https://v1.example", "accept": ["didcomm/aip2"]},
        "https://a.example",
    ]
    party = dids.party_of(
        {
            "id": did,
            "verificationMethod": [None, *({"id": name, **method} for name, method in methods.items())],
            "keyAgreement": [*methods, "#missing", 5, {"id": "#inline", "publicKeyMultibase": other.public}],
            "service": [
                None,
                {"type": "TSPTransport", "serviceEndpoint": "https://tsp.example"},
                {"type": ["DIDCommMessaging"], "serviceEndpoint": endpoints, "routingKeys": ["did:key:a#b"]},
                {"id": f"{did}#auth", "type": "Authentication", "serviceEndpoint": "https://a.example/authenticate"},
            ],
        }
    )
    assert list(party.keys) == [f"{did}#{name}" for name in ("jwk", "p256", "old", "inline")]
    assert (party.endpoint, party.mediators) == ("https://a.example", ["did:key:a"])
    assert party.login == "https://a.example/authenticate"


def test_a_service_with_many_endpoints_and_routing_keys_takes_no_more_memory_than_its_size():
    service = {"type": dids.SERVICE, "serviceEndpoint": ["did:a:b"] * 500, "routingKeys": ["did:a:b"] * 1000}
    tracemalloc.start()
    try:
        party = dids.party_of({"id": "did:web:a.example", "service": service})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (party.mediators, peak < 1_000_000) == (["did:a:b"], True)


def test_a_did_that_is_too_long_is_refused():
    with pytest.raises(Failed, match="longer than 4,000 characters"):
        resolve("did:peer:2" + f".E{KEY.public}" * 100)


def test_a_did_webvh_is_its_latest_entry_if_the_whole_log_verifies(web, monkeypatch):
    # The library wants a name with a dot in it, and only this one is certain to be loopback.
    monkeypatch.setattr("did_webvh.domain_path.DomainPath.validate", lambda self: None)
    key, stranger, start = AskarSigningKey.generate("ed25519"), AskarSigningKey.generate("ed25519"), datetime.now(UTC)
    document = dids.document(f"did:webvh:{{SCID}}:{web.host}", agreement={"old": KEY.public})
    first = provision_did(document, params={"updateKeys": [key.multikey]}, timestamp=start - timedelta(hours=1))
    first.proofs.append(first.create_proof(key, timestamp=first.timestamp))
    did = first.document_id
    rotated = dids.document(did, agreement={"new": KEY.public})

    def serve(*lines):
        resolver.forget()
        web.files["/.well-known/did.jsonl"] = "\r\n".join([*lines, "", ""]).encode()

    def entry(signer, **params):
        return update_document_state(first, signer, rotated, params or None).history_json()

    serve(first.history_json(), entry(key))
    assert list(resolve(did).keys) == [f"{did}#new"]
    for lines, said in [
        ([first.history_json(), entry(stranger)], "does not verify"),
        ([first.history_json(), entry(key).replace("#new", "#bad")], "does not verify"),
        ([first.history_json().replace("#old", "#bad")], "does not verify"),
        ([first.history_json(), entry(key, deactivated=True)], "deactivated"),
        (["[]"], "its log"),
        ([], "its log"),
    ]:
        serve(*lines)
        with pytest.raises(Failed, match=said):
            resolve(did)


@pytest.mark.only_on("sqlite")
def test_the_printed_document_is_what_test_wants_published(web, connect, configure):
    made = json.loads(command("capabilities", "keygen", "--agreement", "P-256"))
    configure(**made | {"DID": f"did:web:{web.host}"})
    route = connect(curve="P-256")
    route.registry.keys[options().key_id] = options().signing_key.public
    printed = command("capabilities", "did-document")
    assert not any(secret in printed for secret in made.values())

    def test(published):
        web.files = {"/.well-known/did.json": published} if published else {}
        check = outbox.check_remote("registry", actor="ada")
        return check.ok, check.text

    document, elsewhere = json.loads(printed), [fake_dids.service("did:web:mediator.example")]
    assert test(document)[0]
    for changes, said in [
        ({"keyAgreement": []}, "as #key-2 under keyAgreement"),
        ({"authentication": []}, "as #key-1 under authentication"),
    ]:
        ok, text = test(document | changes)
        assert (ok, said in text) == (False, True)
    assert "names a DIDComm service" in test(document | {"service": elsewhere})[1]
    assert "Our own DID document could not be checked" in test(None)[1]
