"""What an operator says about a remote, checked alike whether it comes from settings, a command or the admin."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from django.conf import settings
from django.utils.crypto import salted_hmac
from django.views.decorators.debug import sensitive_variables

from outbox.cleaning import BOM, DAY, Cleaner, number, text, trimmed, words
from outbox.core.backoff import RetryPolicy
from outbox.errors import InvalidRemote
from outbox.transport import signing, urls

SECRET_FIELDS = ("token", "password", "signing_secrets")
MAX_NAME_LENGTH = 64


@dataclass(frozen=True, kw_only=True)
class RemoteConfig:
    url: str = field(repr=False)
    username: str = ""
    token: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    signing_secrets: tuple[str, ...] = field(default=(), repr=False)
    timeout: float = 15.0
    concurrency: int = 16
    rate_limit: float | None = None
    retry_base: float = 30.0
    retry_cap: float = 3600.0
    retry_attempts: int = 8

    @property
    def retry_policy(self) -> RetryPolicy:
        return RetryPolicy(base=self.retry_base, cap=self.retry_cap, jitter=0.1, attempts=self.retry_attempts)


def _token(value: Any) -> str:
    token = trimmed(text(value))
    if not re.fullmatch(r"[!-~]*", token):
        raise ValueError("must be printable ASCII with no spaces; leave out the word 'Bearer'")
    return token


def _username(value: Any) -> str:
    username = trimmed(text(value))
    if ":" in username or not username.isprintable() or len(username) > 255:
        raise ValueError("must be at most 255 printable characters, with no colon")
    return username


def _password(value: Any) -> str:
    # Spaces may belong to a password; a pasted line ending does not.
    password = text(value).strip(f"\r\n{BOM}")
    if not password.isprintable():
        raise ValueError("must not hold control characters")
    return password


def _signing_secrets(value: Any) -> tuple[str, ...]:
    entries = value if isinstance(value, list | tuple) else [value]
    secrets = tuple(secret for entry in entries for secret in words(text(entry)))
    for secret in secrets:
        signing.key_of(secret)
    return secrets


CLEANERS: dict[str, Cleaner] = {
    "url": lambda value: urls.clean_url(trimmed(text(value))),
    "username": _username,
    "token": _token,
    "password": _password,
    "signing_secrets": _signing_secrets,
    "timeout": number(float, 0.01, 300),
    "concurrency": number(int, 1, 256),
    "rate_limit": number(float, 0.001, 1_000_000),
    "retry_base": number(float, 0.001, 30 * DAY),
    "retry_cap": number(float, 0.001, 30 * DAY),
    "retry_attempts": number(int, 1, 10_000),
}
PLAIN_FIELDS = tuple(name for name in CLEANERS if name not in SECRET_FIELDS)


def check_name(name: object) -> None:
    if (
        not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII))
        or len(name) > MAX_NAME_LENGTH
    ):
        rule = f"up to {MAX_NAME_LENGTH} letters, digits, '.', '-' or '_', starting with a letter or digit"
        raise InvalidRemote("name", f"must be {rule}, not {name!r}")


@sensitive_variables()
def parse(values: Mapping[str, Any]) -> RemoteConfig:
    """Check the values, by field name. One that is None or empty takes its default."""
    cleaned = {}
    for name, value in values.items():
        if name not in CLEANERS:
            raise InvalidRemote(name, f"is not a setting of a remote; choose from {', '.join(CLEANERS)}")
        try:
            if value is not None and value != "":
                cleaned[name] = CLEANERS[name](value)
        except ValueError as error:
            raise InvalidRemote(name, str(error)) from None
    if "url" not in cleaned:
        raise InvalidRemote("url", "is required")
    config = RemoteConfig(**cleaned)
    if config.token and config.username:
        raise InvalidRemote("token", "cannot be used together with a username; give one or the other")
    if config.password and not config.username:
        raise InvalidRemote("password", "needs a username")
    if config.retry_cap < config.retry_base:
        raise InvalidRemote("retry_cap", f"must be at least the first wait, {config.retry_base:g} s")
    return config


@sensitive_variables()
def fingerprints(config: RemoteConfig) -> list[str]:
    """Keyed hashes by which a declared remote is recognised under another name. The first is the one to store."""
    whole = [config.url, config.username, config.token, config.password, config.signing_secrets]
    keys = (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS)
    return [salted_hmac("waybill remote", json.dumps(whole), key, algorithm="sha256").hexdigest() for key in keys]
