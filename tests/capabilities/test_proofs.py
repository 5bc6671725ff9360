import json

import base58
import pytest

from capabilities import proofs
from tests.support.processes import ROOT

VECTORS = ROOT.parent / "shared/vectors/eddsa-jcs-2022"


def multibase(data):
    return "z" + base58.b58encode(data).decode()


@pytest.mark.skipif(not VECTORS.is_dir(), reason=f"Outside test files are not in {VECTORS}")
def test_the_published_vector_comes_out_exactly():
    pair, unsigned, config, signed = (
        json.loads((VECTORS / f"{name}.json").read_text())
        for name in ("keyPair", "unsigned", "proofConfigJCS", "signedJCS")
    )
    key = proofs.SigningKey(pair["privateKeyMultibase"])
    assert key.public == pair["publicKeyMultibase"]
    assert proofs.digest(unsigned, config).hex() == (VECTORS / "combinedHashJCS.txt").read_text().strip()
    assert key.sign(unsigned, key_id=config["verificationMethod"], created=config["created"]) == signed
    assert proofs.verifies(signed, key.public)


def test_a_proof_is_valid_only_for_its_own_document_options_and_key():
    key, other = (proofs.SigningKey(proofs.new_secret_key()) for _ in range(2))
    signed = key.sign({"b": "é\u2028", "a": [1.0, 1e-7]}, key_id="did:web:a#k", created="2026-01-01T00:00:00Z")
    assert proofs.verifies(json.loads(json.dumps(signed, sort_keys=True, indent=1)), key.public)
    assert not proofs.verifies(signed, other.public)
    for change in ({"b": "e"}, {"c": 1}, {"c": float("nan")}, {"proof": None}):
        assert not proofs.verifies(signed | change, key.public)
    for change in ({"created": "2027"}, {"cryptosuite": "other"}, {"proofValue": "z0"}, {"proofValue": 5}):
        assert not proofs.verifies(signed | {"proof": signed["proof"] | change}, key.public)


def test_a_key_may_be_followed_by_its_public_half_and_shows_only_that():
    secret = proofs.new_secret_key()
    key, seed = proofs.SigningKey(f" {secret}\r\n"), base58.b58decode(secret[1:])
    assert (secret[:3], key.did[:12]) == ("z3u", "did:key:z6Mk")
    assert repr(key) == str(key) == f"<SigningKey of {key.public}>"
    assert proofs.SigningKey(multibase(seed + base58.b58decode(key.public[1:])[2:])).public == key.public
    with pytest.raises(ValueError, match="two halves"):
        proofs.SigningKey(multibase(seed + bytes(32)))
