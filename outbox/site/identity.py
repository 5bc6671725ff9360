"""The standalone site's `CAPABILITIES` setting. It is imported while the settings load."""

import contextlib
from pathlib import Path
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from capabilities.proofs import SigningKey, new_secret_key
from outbox.site.stored import stored_secret

DEMO = {"REGISTRY": "practice", "REGISTRY_DID": "did:web:registry.example"}
DIDCOMM = "capabilities.transport.DidcommTransport"


def capabilities_setting(given: dict[str, Any], folder: Path, *, demo: bool = False) -> dict[str, Any]:
    """Add the signing key from the data folder, unless one is given."""
    if demo:
        given = _demo_setting(over_didcomm=given.get("TRANSPORT") == DIDCOMM)
    return given | {"SIGNING_KEY": given.get("SIGNING_KEY") or _stored_key(folder / "signing_key")}


def _demo_setting(*, over_didcomm: bool) -> dict[str, Any]:
    """The demo takes nothing else from the real setting, so that it never reaches the real registry."""
    if not over_didcomm:
        return DEMO
    # Without the extra, the system check says how to install it.
    with contextlib.suppress(ImportError):
        from capabilities.didcomm.fake_dids import mediator_party, registry_party

        return DEMO | {"TRANSPORT": DIDCOMM, "REGISTRY_DID": registry_party(mediator_party()).did}
    return DEMO | {"TRANSPORT": DIDCOMM}


def _stored_key(path: Path) -> str:
    secret = stored_secret(path, new_secret_key)
    try:
        SigningKey(secret)
    except ValueError:
        # Name the file here. The system check would name a variable that the user never set.
        raise ImproperlyConfigured(
            f"{path} must contain one Ed25519 secret key (z3u2...) and nothing else. "
            "Restore it, or remove it to have a new one made, which a registry must then be told to trust."
        ) from None
    return secret
