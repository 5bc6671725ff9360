"""The `CAPABILITIES` setting, read when it is first needed."""

import re
from dataclasses import dataclass, replace
from typing import Any

from django.views.decorators.debug import sensitive_variables

from capabilities.proofs import SigningKey
from capabilities.transport import HttpsTransport, Transport
from outbox.cleaning import Cleaner, class_with
from outbox.options import cleaned, remembered, remote_name

MAX_DID_LENGTH = 1000
_ID_CHARACTER = r"(?:[A-Za-z0-9._-]|%[0-9A-Fa-f]{2})"
_DID = rf"did:[a-z0-9]+:(?:{_ID_CHARACTER}|:)*{_ID_CHARACTER}"


@dataclass(frozen=True, kw_only=True)
class Options:
    did: str = ""
    signing_key: SigningKey | None = None
    key_id: str = ""
    registry: str = ""
    registry_did: str = ""
    transport: type[Transport] = HttpsTransport


def _matching(pattern: str, example: str) -> Cleaner:
    def clean(value: Any) -> str:
        text = value if isinstance(value, str) else ""
        if len(text) <= MAX_DID_LENGTH and re.fullmatch(pattern, text):
            return text
        # Anything else may be the secret key, put in the wrong place.
        given = f", not {text[:100]!r}" if re.match(r"did:(?!key:)|https?:", text, re.IGNORECASE) else ""
        raise ValueError(f"must be {example}{given}")

    return clean


_did = _matching(_DID, "a DID such as 'did:web:club.example'")
_CLEANERS: dict[str, Cleaner] = {
    "DID": _did,
    "SIGNING_KEY": SigningKey,
    "KEY_ID": _matching(rf"(?:{_DID})?#[!$-~]+", "a DID with a fragment, or a fragment such as '#key-2'"),
    "REGISTRY": remote_name,
    "REGISTRY_DID": _did,
    "TRANSPORT": class_with("exchange"),
}


@sensitive_variables()
def read() -> tuple[Options, list[str]]:
    """The options that are sound, and a sentence on each that is not."""
    problems: list[str] = []
    given = Options(**cleaned("CAPABILITIES", _CLEANERS, problems))
    did = given.did or (given.signing_key.did if given.signing_key else "")
    fragment = did.removeprefix("did:key:") if did.startswith("did:key:") else "key-1"
    key_id = given.key_id or f"#{fragment}"
    whole = replace(given, did=did, key_id=did and (did + key_id if key_id.startswith("#") else key_id))
    return whole, problems or _conflicts(whole)


def _conflicts(given: Options) -> list[str]:
    problems = [
        f"CAPABILITIES[{name!r}] is required once 'REGISTRY' is set. {hint}"
        for name, value, hint in (
            ("SIGNING_KEY", given.signing_key, "`capabilities keygen` makes one."),
            ("REGISTRY_DID", given.registry_did, "It is the registry's own DID."),
        )
        if given.registry and not value
    ]
    if given.signing_key and given.did.startswith("did:key:") and given.did != given.signing_key.did:
        problems.append(f"CAPABILITIES['DID'] is not the did:key of 'SIGNING_KEY', which is {given.signing_key.did}.")
    elif given.key_id.partition("#")[0] != given.did:
        problems.append(f"CAPABILITIES['KEY_ID'] must be a key of our own DID, {given.did}.")
    return problems


options = remembered("CAPABILITIES", read)
