"""DID documents: reading their keys and services, and building the documents of did:key and did:peer:2."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import base58
import did_peer_2
from cryptography.hazmat.primitives.asymmetric import x25519
from joserfc.errors import JoseError
from joserfc.jwk import ECKey, OKPKey
from nacl import bindings, exceptions

from capabilities import keys
from capabilities.proofs import SigningKey
from outbox.core.english import gettext_noop

Key = ECKey | OKPKey
SERVICE = "DIDCommMessaging"


@dataclass(frozen=True, kw_only=True)
class Party:
    """What DIDComm needs of a DID's document. Our own keys are secret ones, and all others are public."""

    did: str
    # Its key-agreement keys, by their whole ids.
    keys: Mapping[str, Key]
    # An http(s) URL or a mediator's DID. Empty if it names neither.
    endpoint: str = ""
    # The DIDs of the mediators that messages to that endpoint must be forwarded through.
    routing: tuple[str, ...] = ()
    # The URL at which an Affinidi mediator authenticates its clients.
    login: str = ""

    @property
    def mediators(self) -> list[str]:
        return list(dict.fromkeys([*([self.endpoint] if self.endpoint.startswith("did:") else []), *self.routing]))


def did_of(url: str) -> str:
    return url.partition("#")[0]


def wrap(key: Any) -> Key:
    """A key of the cryptography package, as joserfc takes it."""
    is_x25519 = isinstance(key, x25519.X25519PrivateKey | x25519.X25519PublicKey)
    return OKPKey.import_key(key) if is_x25519 else ECKey.import_key(key)


def derived_key(signing_key: SigningKey) -> keys.AgreementKey:
    """The X25519 key that did:key derives from an Ed25519 key."""
    pair = bindings.crypto_sign_seed_keypair(signing_key.secret.private_bytes_raw())[1]
    return keys.AgreementKey(keys.encode(keys.X25519.secret + bindings.crypto_sign_ed25519_sk_to_curve25519(pair)))


def local_document(did: str) -> dict[str, Any] | None:
    """The document of a did:key or a did:peer:2, or None for another method. A malformed DID raises ValueError."""
    if did.startswith("did:peer:2"):
        try:
            return dict(did_peer_2.resolve(did))
        except (AttributeError, TypeError, RecursionError):
            raise ValueError(gettext_noop("it has a malformed service")) from None
    if not did.startswith("did:key:"):
        return None
    public = did.removeprefix("did:key:")
    data = keys.decode(public)
    if not data.startswith(keys.ED25519.public):
        keys.public_agreement_key(public)
        return document(did, agreement={public: public})
    try:
        agreement = keys.encode(keys.X25519.public + bindings.crypto_sign_ed25519_pk_to_curve25519(data[2:]))
    except exceptions.CryptoError:
        raise ValueError(gettext_noop("it is not a valid Ed25519 key")) from None
    return document(did, signing={public: public}, agreement={agreement: agreement})


def document(did: str, *, signing: Mapping[str, str] = {}, agreement: Mapping[str, str] = {}) -> dict[str, Any]:
    """A DID document with these public keys, which are given by the fragments of their ids."""
    return {
        "@context": ["https://www.w3.org/ns/did/v1", "https://w3id.org/security/multikey/v1"],
        "id": did,
        "verificationMethod": [
            {"id": f"{did}#{name}", "type": "Multikey", "controller": did, "publicKeyMultibase": public}
            for name, public in {**signing, **agreement}.items()
        ],
        "authentication": [f"{did}#{name}" for name in signing],
        "assertionMethod": [f"{did}#{name}" for name in signing],
        "keyAgreement": [f"{did}#{name}" for name in agreement],
    }


def party_of(document: Mapping[str, Any]) -> Party:
    """Read a DID document. Keys and services that we cannot use are left out."""
    found = {name: _agreement_key(method) for name, method in methods(document, "keyAgreement").items()}
    services = [service for service in _listed(document.get("service")) if isinstance(service, dict)]
    endpoints = (each for service in services if SERVICE in _listed(service.get("type")) for each in _uris(service))
    logins = (uri for service in services if str(service.get("id")).endswith("#auth") for uri, _ in _uris(service))
    uri, routing = next(endpoints, ("", ()))
    return Party(
        did=document["id"],
        keys={name: key for name, key in found.items() if key},
        endpoint=uri,
        routing=routing,
        login=next(logins, ""),
    )


def methods(document: Mapping[str, Any], relationship: str) -> dict[str, dict[str, Any]]:
    """The verification methods under a relationship such as `keyAgreement`, by their whole ids."""

    def whole_id(entry: Any) -> str:
        name = str(entry.get("id") if isinstance(entry, dict) else entry)
        return document["id"] + name if name.startswith("#") else name

    known = {whole_id(entry): entry for entry in _listed(document.get("verificationMethod"))}
    listed = {whole_id(entry): entry for entry in _listed(document.get(relationship))}
    found = {name: entry if isinstance(entry, dict) else known.get(name) for name, entry in listed.items()}
    return {name: each for name, each in found.items() if isinstance(each, dict) and did_of(name) == document["id"]}


def _agreement_key(method: Mapping[str, Any]) -> Key | None:
    try:
        match method:
            case {"publicKeyJwk": {"kty": "OKP", "crv": "X25519", "x": x}}:
                return OKPKey.import_key({"kty": "OKP", "crv": "X25519", "x": x})
            case {"publicKeyJwk": {"kty": "EC", "crv": curve, "x": x, "y": y}}:
                return ECKey.import_key({"kty": "EC", "crv": curve, "x": x, "y": y})
            case {"publicKeyMultibase": public}:
                return wrap(keys.public_agreement_key(public))
            case {"type": "X25519KeyAgreementKey2019", "publicKeyBase58": str(public)} if len(public) < 50:
                return wrap(x25519.X25519PublicKey.from_public_bytes(base58.b58decode(public)))
    except (JoseError, KeyError, TypeError, ValueError):
        pass
    return None


def _uris(service: dict[str, Any]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each endpoint of a service that we can reach, with the DIDs of its routing keys."""
    # Before DIDComm v2.1 the endpoint was a bare URI, and its other members were on the service.
    takes_bare = _accepts_v2(service)
    for each in _listed(service.get("serviceEndpoint")):
        if isinstance(each, dict):
            endpoint, uri, is_accepted = each, str(each.get("uri")), _accepts_v2(each)
        else:
            endpoint, uri, is_accepted = service, str(each), takes_bare
        if is_accepted and uri.lower().startswith(("https://", "http://", "did:")):
            yield did_of(uri), tuple(did_of(str(key)) for key in _listed(endpoint.get("routingKeys")))


def _accepts_v2(endpoint: Mapping[str, Any]) -> bool:
    return "didcomm/v2" in _listed(endpoint.get("accept") or "didcomm/v2")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
