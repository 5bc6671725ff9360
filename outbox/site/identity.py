"""The standalone site's `CAPABILITIES` setting. It is imported while the settings load."""

from pathlib import Path
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from capabilities.proofs import SigningKey, new_secret_key
from outbox.site.stored import stored_secret

DEMO = {"REGISTRY": "practice", "REGISTRY_DID": "did:web:registry.example"}


def capabilities_setting(given: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Add the signing key from the data folder, unless one is given."""
    return given | {"SIGNING_KEY": given.get("SIGNING_KEY") or _stored_key(folder / "signing_key")}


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
