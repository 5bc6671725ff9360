"""Ed25519 keys in multibase, and W3C Data Integrity proofs of the suite eddsa-jcs-2022.

A settings file may import this.
"""

import hashlib
import secrets
from collections.abc import Mapping
from typing import Any

import base58
import rfc8785
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

SUITE = {"type": "DataIntegrityProof", "cryptosuite": "eddsa-jcs-2022", "proofPurpose": "assertionMethod"}
# Multicodec prefixes.
_SECRET = b"\x80\x26"
_PUBLIC = b"\xed\x01"
_KEY_BYTES = 32
# Decoding base58 is quadratic, and nothing of ours is longer than this.
_MAX_CHARACTERS = 128


def _encoded(data: bytes) -> str:
    return "z" + base58.b58encode(data).decode()


def _decoded(text: object) -> bytes:
    """Decode base58btc multibase. Other input gives b"" and no error, because an error could quote a secret."""
    if not (isinstance(text, str) and text.startswith("z") and len(text) <= _MAX_CHARACTERS):
        return b""
    try:
        return base58.b58decode(text[1:])
    except ValueError:
        return b""


def new_secret_key() -> str:
    return _encoded(_SECRET + secrets.token_bytes(_KEY_BYTES))


class SigningKey:
    """An Ed25519 signing key. Its repr shows only the public key."""

    def __init__(self, secret: object) -> None:
        data = _decoded(secret.strip() if isinstance(secret, str) else secret)
        prefix, seed, tail = data[:2], data[2 : 2 + _KEY_BYTES], data[2 + _KEY_BYTES :]
        if prefix == _PUBLIC:
            raise ValueError("is a public key (z6Mk...); give its secret key (z3u2...)")
        if prefix != _SECRET or len(seed) != _KEY_BYTES:
            raise ValueError("must be an Ed25519 secret key in multibase (z3u2...); `capabilities keygen` makes one")
        self._key = Ed25519PrivateKey.from_private_bytes(seed)
        public = self._key.public_key().public_bytes_raw()
        # Some libraries write the public key after the seed.
        if tail not in {b"", public}:
            raise ValueError("is damaged: its two halves are not one key pair")
        self.public = _encoded(_PUBLIC + public)
        self.did = f"did:key:{self.public}"

    def __repr__(self) -> str:
        return f"<SigningKey of {self.public}>"

    def sign(self, document: Mapping[str, Any], *, key_id: str, created: str) -> dict[str, Any]:
        """The document with its proof."""
        proof: dict[str, Any] = {**SUITE, "created": created, "verificationMethod": key_id}
        if "@context" in document:
            proof["@context"] = document["@context"]
        return {**document, "proof": proof | {"proofValue": _encoded(self._key.sign(digest(document, proof)))}}


def digest(document: Mapping[str, Any], proof: Mapping[str, Any]) -> bytes:
    """What is signed: the hash of the proof's options, then that of the document."""
    return b"".join(hashlib.sha256(rfc8785.dumps(dict(part))).digest() for part in (proof, document))


def verifies(signed: Mapping[str, Any], public_key: str) -> bool:
    document, key = dict(signed), _decoded(public_key)
    proof = document.pop("proof", None)
    if not (isinstance(proof, dict) and SUITE.items() <= proof.items() and key.startswith(_PUBLIC)):
        return False
    proof = dict(proof)
    signature = _decoded(proof.pop("proofValue", None))
    try:
        Ed25519PublicKey.from_public_bytes(key[2:]).verify(signature, digest(document, proof))
    except (InvalidSignature, ValueError):
        return False
    return True
