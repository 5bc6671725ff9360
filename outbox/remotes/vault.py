"""Secrets at rest.

The stored form is `v1:` and a Fernet token of a JSON object. The key is HKDF-SHA256 of `SECRET_KEY`,
with no salt and the info below. Each of `SECRET_KEY_FALLBACKS` also opens it.
"""

import base64
import functools
import json
from collections.abc import Mapping
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from django.conf import settings
from django.utils.encoding import force_bytes
from django.views.decorators.debug import sensitive_variables

from outbox.core.english import gettext_noop
from outbox.core.schema import setting_name
from outbox.errors import UnusableRemote

_VERSION = "v1:"
_INFO = b"waybill secrets v1"


@functools.lru_cache(maxsize=16)
def _fernet(secret_key: str | bytes) -> Fernet:
    key = HKDF(SHA256(), length=32, salt=None, info=_INFO).derive(force_bytes(secret_key))
    return Fernet(base64.urlsafe_b64encode(key))


def _open(sealed: str, secret_key: str | bytes) -> dict[str, Any] | None:
    try:
        return dict(json.loads(_fernet(secret_key).decrypt(sealed.removeprefix(_VERSION).encode())))
    except InvalidToken:
        return None


@sensitive_variables()
def seal(secrets: Mapping[str, Any]) -> str:
    present = {name: value for name, value in secrets.items() if value}
    if not present:
        return ""
    return _VERSION + _fernet(settings.SECRET_KEY).encrypt(json.dumps(present).encode()).decode()


def keys() -> tuple[str | bytes, ...]:
    return (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS)


@sensitive_variables()
def unseal(sealed: str) -> dict[str, Any]:
    if not sealed:
        return {}
    for secret_key in keys():
        if secrets := _open(sealed, secret_key):
            return secrets
    raise UnusableRemote(
        gettext_noop(
            "The remote's secrets were encrypted under another {setting}. Add that key to {fallbacks}, or"
            " enter its URL and secrets again.",
            setting=setting_name("SECRET_KEY"),
            fallbacks=setting_name("SECRET_KEY_FALLBACKS"),
        )
    )


@sensitive_variables()
def reseal(sealed: str) -> str:
    """The same secrets under the current key."""
    return sealed if not sealed or _open(sealed, settings.SECRET_KEY) else seal(unseal(sealed))
