"""The DIDs of the fake registry and the fake mediator. A settings file may import this."""

import hashlib
from typing import Any

import did_peer_2

from capabilities import keys
from capabilities.didcomm import dids


def party(name: str, *services: dict[str, Any], curve: str = "X25519") -> dids.Party:
    """A did:peer:2 with its secret key. The key follows from the name, so every process gets the same DID."""
    key = keys.AgreementKey(keys.encode(keys.CURVES[curve].secret + hashlib.sha256(name.encode()).digest()))
    did = did_peer_2.generate([did_peer_2.KeySpec.key_agreement(key.public)], services)
    return dids.Party(did=did, keys={f"{did}#key-1": dids.wrap(key.secret)})


def service(uri: str) -> dict[str, Any]:
    return {"type": dids.SERVICE, "serviceEndpoint": {"uri": uri, "accept": ["didcomm/v2"]}}


def mediator_party(url: str = "", curve: str = "X25519") -> dids.Party:
    """With a URL it is like Affinidi's. Without one it has no login, and is reached at the remote's URL."""
    login = {"id": "#auth", "type": "Authentication", "serviceEndpoint": f"{url}/authenticate"}
    return party("mediator", *([service(url), login] if url else []), curve=curve)


def registry_party(mediator: dids.Party | None = None, curve: str = "X25519") -> dids.Party:
    return party("registry", *([service(mediator.did)] if mediator else []), curve=curve)
