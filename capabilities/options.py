"""The `CAPABILITIES` setting."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated, Any

from django.core.exceptions import ImproperlyConfigured

from capabilities.keys import AgreementKey
from capabilities.proofs import PURPOSES, SigningKey
from capabilities.transport import DidcommTransport, HttpsTransport, Transport
from outbox.core.schema import Cleaner, Schema, class_with, setting, setting_name
from outbox.remotes.config import remote_name

# A did:peer contains its services, and so the whole DID of its mediator.
MAX_DID_LENGTH = 4000
NEEDS_EXTRA = "needs the extra `didcomm`: pip install 'django-waybill[didcomm]'"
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


def _purpose(value: Any) -> str:
    if value not in PURPOSES:
        raise ValueError(f"must be {' or '.join(map(repr, PURPOSES))}")
    return str(value)


def has_didcomm() -> bool:
    return all(map(find_spec, ("did_peer_2", "did_webvh", "joserfc", "nacl")))


@dataclass(frozen=True, kw_only=True)
class Options(Schema):
    did: Annotated[str, _did] = ""
    signing_key: Annotated[SigningKey | None, SigningKey] = None
    key_id: Annotated[str, _key_id] = ""
    registry: Annotated[str, remote_name] = ""
    registry_did: Annotated[str, _did] = ""
    transport: Annotated[type[Transport], class_with("exchange")] = HttpsTransport
    proof_purpose: Annotated[str, _purpose] = ""
    agreement_key: Annotated[AgreementKey | None, AgreementKey] = None
    # It stays empty for a did:key, whose ids follow from the keys.
    agreement_key_id: Annotated[str, _key_id] = ""

    def __post_init__(self) -> None:
        """Derive the DID from the key, the keys' ids from the DID and the purpose from the transport, unless given."""
        did = self.did or (self.signing_key.did if self.signing_key else "")
        key_id = self.key_id or "#" + (did.removeprefix("did:key:") if did.startswith("did:key:") else "key-1")
        agreement_key_id = self.agreement_key_id or ("" if did.startswith("did:key:") else "#key-2")
        object.__setattr__(self, "did", did)
        for name, value in (("key_id", key_id), ("agreement_key_id", agreement_key_id)):
            object.__setattr__(self, name, did and (did + value if value.startswith("#") else value))
        purpose = self.proof_purpose or ("authentication" if self.uses_didcomm else "assertionMethod")
        object.__setattr__(self, "proof_purpose", purpose)

    @property
    def uses_didcomm(self) -> bool:
        return issubclass(self.transport, DidcommTransport)

    @property
    def transport_title(self) -> str:
        return str(vars(self.transport).get("title", self.transport.__name__))

    @property
    def required_signing_key(self) -> SigningKey:
        if self.signing_key is None:
            name = setting_name("CAPABILITIES", "SIGNING_KEY")
            raise ImproperlyConfigured(f"{name} is not set. `capabilities keygen` makes one.")
        return self.signing_key

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if self.registry and not self.signing_key:
            yield "signing_key", "is required once 'REGISTRY' is set. `capabilities keygen` makes one"
        if self.registry and not self.registry_did:
            yield "registry_did", "is required once 'REGISTRY' is set. It is the registry's own DID"
        if self.signing_key and self.did.startswith("did:key:") and self.did != self.signing_key.did:
            yield "did", f"is not the did:key of 'SIGNING_KEY', which is {self.signing_key.did}"
        elif self.key_id.partition("#")[0] != self.did:
            yield "key_id", f"must be a key of our own DID, {self.did}"
        if self.agreement_key and self.did.startswith("did:key:"):
            yield (
                "agreement_key",
                "needs a 'DID' that lists it, which a did:key cannot. `capabilities keygen` prints one",
            )
        if self.agreement_key_id and self.agreement_key_id.partition("#")[0] != self.did:
            yield "agreement_key_id", f"must be a key of our own DID, {self.did}"
        if self.uses_didcomm and self.did and self.agreement_key_id == self.key_id:
            yield "agreement_key_id", "must be set to another id than 'KEY_ID'"
        if self.uses_didcomm and not has_didcomm():
            yield "transport", NEEDS_EXTRA


options, read = setting("CAPABILITIES", Options)
