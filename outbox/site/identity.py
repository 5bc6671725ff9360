"""The standalone site's `CAPABILITIES` setting. It is imported while the settings load."""

from pathlib import Path
from typing import Any

from capabilities.proofs import new_secret_key
from outbox.site.environment import Environment
from outbox.site.stored import stored_secret

DEMO = {"REGISTRY": "practice", "REGISTRY_DID": "did:web:registry.example"}


def capabilities_setting(env: Environment, folder: Path, *, demo: bool) -> dict[str, Any]:
    """Unless a key is given, it is the one in the data folder, and our DID is its did:key by default."""
    given: dict[str, Any] = DEMO if demo else env.json_object("WAYBILL_CAPABILITIES")
    return given | {"SIGNING_KEY": given.get("SIGNING_KEY") or stored_secret(folder / "signing_key", new_secret_key)}
