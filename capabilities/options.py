"""The `CAPABILITIES` setting."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from capabilities.proofs import SigningKey
from capabilities.transport import HttpsTransport, Transport
from outbox.core.schema import Cleaner, Schema, class_with, setting
from outbox.remotes.config import remote_name

MAX_DID_LENGTH = 1000
_ID_CHARACTER = r"(?:[A-Za-z0-9._-]|%[0-9A-Fa-f]{2})"
_DID = rf"did:[a-z0-9]+:(?:{_ID_CHARACTER}|:)*{_ID_CHARACTER}"


def _matching(pattern: str, example: str) -> Cleaner:
    def clean(value: Any) -> str:
        text = value if isinstance(value, str) else ""
        if len(text) <= MAX_DID_LENGTH and re.fullmatch(pattern, text):
            return text
        # Any other value is left out of the error, because it may be the secret key in the wrong place.
        given = f", not {text[:100]!r}" if re.match(r"did:(?!key:)|https?:", text, re.IGNORECASE) else ""
        raise ValueError(f"must be {example}{given}")

    return clean


_did = _matching(_DID, "a DID such as 'did:web:club.example'")
_key_id = _matching(rf"(?:{_DID})?#[!$-~]+", "a DID with a fragment, or a fragment such as '#key-2'")


@dataclass(frozen=True, kw_only=True)
class Options(Schema):
    did: Annotated[str, _did] = ""
    signing_key: Annotated[SigningKey | None, SigningKey] = None
    key_id: Annotated[str, _key_id] = ""
    registry: Annotated[str, remote_name] = ""
    registry_did: Annotated[str, _did] = ""
    transport: Annotated[type[Transport], class_with("exchange")] = HttpsTransport

    def __post_init__(self) -> None:
        """Derive the DID from the key, and the key's id from the DID, where they are not given."""
        did = self.did or (self.signing_key.did if self.signing_key else "")
        key_id = self.key_id or "#" + (did.removeprefix("did:key:") if did.startswith("did:key:") else "key-1")
        object.__setattr__(self, "did", did)
        object.__setattr__(self, "key_id", did and (did + key_id if key_id.startswith("#") else key_id))

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if self.registry and not self.signing_key:
            yield "signing_key", "is required once 'REGISTRY' is set. `capabilities keygen` makes one"
        if self.registry and not self.registry_did:
            yield "registry_did", "is required once 'REGISTRY' is set. It is the registry's own DID"
        if self.signing_key and self.did.startswith("did:key:") and self.did != self.signing_key.did:
            yield "did", f"is not the did:key of 'SIGNING_KEY', which is {self.signing_key.did}"
        elif self.key_id.partition("#")[0] != self.did:
            yield "key_id", f"must be a key of our own DID, {self.did}"


options, read = setting("CAPABILITIES", Options)
