"""Ed25519 keys in multibase, and W3C Data Integrity proofs of the suite eddsa-jcs-2022.

A settings file may import this.
"""

import hashlib
import secrets
from collections.abc import Mapping
from typing import Any

import rfc8785
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from capabilities.keys import ED25519, KEY_BYTES, decode, encode

SUITE = {"type": "DataIntegrityProof", "cryptosuite": "eddsa-jcs-2022"}
PURPOSES = ("assertionMethod", "authentication")


def new_secret_key() -> str:
    return encode(ED25519.secret + secrets.token_bytes(KEY_BYTES))


class SigningKey:
    """An Ed25519 signing key. Its repr shows only the public key."""

    def __init__(self, secret: object) -> None:
        data = decode(secret.strip() if isinstance(secret, str) else secret)
        prefix, seed, tail = data[:2], data[2 : 2 + KEY_BYTES], data[2 + KEY_BYTES :]
        if prefix == ED25519.public:
            raise ValueError("is a public key (z6Mk...); give its secret key (z3u2...)")
        if prefix != ED25519.secret or len(seed) != KEY_BYTES:
            raise ValueError("must be an Ed25519 secret key in multibase (z3u2...); `capabilities keygen` makes one")
        self.secret = Ed25519PrivateKey.from_private_bytes(seed)
        public = self.secret.public_key().public_bytes_raw()
        # Some libraries write the public key after the seed.
        if tail not in {b"", public}:
            raise ValueError("is damaged: its two halves are not one key pair")
        self.public = encode(ED25519.public + public)
        self.did = f"did:key:{self.public}"

    def __repr__(self) -> str:
        return f"<SigningKey of {self.public}>"

    def sign(
        self, document: Mapping[str, Any], *, key_id: str, created: str, purpose: str = PURPOSES[0]
    ) -> dict[str, Any]:
        """The document with its proof."""
        proof: dict[str, Any] = {**SUITE, "proofPurpose": purpose, "created": created, "verificationMethod": key_id}
        if "@context" in document:
            proof["@context"] = document["@context"]
        return {**document, "proof": proof | {"proofValue": encode(self.secret.sign(digest(document, proof)))}}


def digest(document: Mapping[str, Any], proof: Mapping[str, Any]) -> bytes:
    """What is signed: the hash of the proof's options, then that of the document."""
    return b"".join(hashlib.sha256(rfc8785.dumps(dict(part))).digest() for part in (proof, document))


def verifies(signed: Mapping[str, Any], public_key: str) -> bool:
    document, key = dict(signed), decode(public_key)
    proof = document.pop("proof", None)
    if not (isinstance(proof, dict) and SUITE.items() <= proof.items() and key.startswith(ED25519.public)):
        return False
    proof = dict(proof)
    signature = decode(proof.pop("proofValue", None))
    try:
        Ed25519PublicKey.from_public_bytes(key[2:]).verify(signature, digest(document, proof))
    except (InvalidSignature, ValueError):
        return False
    return True
