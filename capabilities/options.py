"""The `CAPABILITIES` setting, read when it is first needed."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Any

from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.module_loading import import_string
from django.views.decorators.debug import sensitive_variables

from capabilities.proofs import SigningKey
from capabilities.transport import HttpsTransport, Transport
from outbox import remote_config
from outbox.errors import InvalidRemote
from outbox.options import Cleaner, cleaned, sound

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
        text = value.strip() if isinstance(value, str) else ""
        if len(text) <= MAX_DID_LENGTH and re.fullmatch(pattern, text):
            return text
        # Anything else may be the secret key, put in the wrong place.
        given = f", not {text[:100]!r}" if re.match(r"did:(?!key:)|https?:", text, re.IGNORECASE) else ""
        raise ValueError(f"must be {example}{given}")

    return clean


def _registry(value: Any) -> str:
    name = value.strip() if isinstance(value, str) else value
    try:
        remote_config.check_name(name)
    except InvalidRemote:
        raise ValueError("must be the name of a remote; its URL and token belong in OUTBOX['REMOTES']") from None
    return str(name)


def _transport(value: Any) -> Any:
    try:
        found = import_string(value.strip())
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        raise ValueError(f"must be the dotted path of a class: {error}") from None
    if not (isinstance(found, type) and callable(getattr(found, "exchange", None))):
        raise ValueError(f"must name a class with the method `exchange`, and {value!r} is not one")
    return found


def _optional(clean: Cleaner) -> Cleaner:
    """An unset variable of the environment arrives as None or as ""."""
    return lambda value: None if value is None or value == "" else clean(value)


_did = _matching(_DID, "a DID such as 'did:web:club.example'")
_CLEANERS: dict[str, Cleaner] = {
    "DID": _optional(_did),
    "SIGNING_KEY": _optional(SigningKey),
    "KEY_ID": _optional(_matching(rf"(?:{_DID})?#[!$-~]+", "a DID with a fragment, or a fragment such as '#key-2'")),
    "REGISTRY": _optional(_registry),
    "REGISTRY_DID": _optional(_did),
    "TRANSPORT": _optional(_transport),
}


@sensitive_variables()
def read() -> tuple[Options, list[str]]:
    """The options that are sound, and a sentence on each that is not."""
    problems: list[str] = []
    values = cleaned("CAPABILITIES", _CLEANERS, problems)
    given = Options(**{name: value for name, value in values.items() if value is not None})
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


@functools.cache
def options() -> Options:
    return sound(read())


@receiver(setting_changed)
def _forget(setting: str, **kwargs: Any) -> None:
    if setting == "CAPABILITIES":
        options.cache_clear()
