"""Keys in the Multikey form: a multicodec prefix and the key's bytes, in base58btc. A settings file may import this."""

from typing import NamedTuple

import base58
from cryptography.hazmat.primitives.asymmetric import ec, x25519
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

KEY_BYTES = 32
# Decoding base58 is quadratic, and no key or signature is longer than this.
_MAX_CHARACTERS = 128


class Codec(NamedTuple):
    secret: bytes
    public: bytes
    curve: ec.EllipticCurve | None = None


ED25519 = Codec(b"\x80\x26", b"\xed\x01")
X25519 = Codec(b"\x82\x26", b"\xec\x01")
CURVES = {
    "X25519": X25519,
    "P-256": Codec(b"\x86\x26", b"\x80\x24", ec.SECP256R1()),
    "secp256k1": Codec(b"\x81\x26", b"\xe7\x01", ec.SECP256K1()),
}


def encode(data: bytes) -> str:
    return "z" + base58.b58encode(data).decode()


def decode(text: object) -> bytes:
    """Other input than base58btc multibase gives b"" and no error, because an error could quote a secret."""
    if not (isinstance(text, str) and text.startswith("z") and len(text) <= _MAX_CHARACTERS):
        return b""
    try:
        return base58.b58decode(text[1:])
    except ValueError:
        return b""


def new_agreement_key(curve: str) -> str:
    codec = CURVES[curve]
    if codec.curve is None:
        return encode(codec.secret + x25519.X25519PrivateKey.generate().private_bytes_raw())
    return encode(
        codec.secret + ec.generate_private_key(codec.curve).private_numbers().private_value.to_bytes(KEY_BYTES)
    )


class AgreementKey:
    """A secret key for key agreement. Its repr shows only the public key."""

    secret: x25519.X25519PrivateKey | ec.EllipticCurvePrivateKey

    def __init__(self, secret: object) -> None:
        data = decode(secret)
        codec = next((each for each in CURVES.values() if each.secret == data[:2]), None)
        if codec is None or len(data) != 2 + KEY_BYTES:
            raise ValueError(
                "must be an X25519, P-256 or secp256k1 secret key in multibase; "
                "`capabilities keygen --agreement CURVE` makes one"
            )
        if codec.curve is None:
            self.secret = x25519.X25519PrivateKey.from_private_bytes(data[2:])
            public = self.secret.public_key().public_bytes_raw()
        else:
            self.secret = ec.derive_private_key(int.from_bytes(data[2:]), codec.curve)
            public = self.secret.public_key().public_bytes(Encoding.X962, PublicFormat.CompressedPoint)
        self.public = encode(codec.public + public)

    def __repr__(self) -> str:
        return f"<AgreementKey of {self.public}>"


def public_agreement_key(text: object) -> x25519.X25519PublicKey | ec.EllipticCurvePublicKey:
    data = decode(text)
    codec = next((each for each in CURVES.values() if each.public == data[:2]), None)
    if codec is None:
        raise ValueError("it is not a key of a type that we can use")
    if codec.curve is None:
        return x25519.X25519PublicKey.from_public_bytes(data[2:])
    return ec.EllipticCurvePublicKey.from_encoded_point(codec.curve, data[2:])
