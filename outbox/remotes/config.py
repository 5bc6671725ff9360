"""The settings of a remote. They are validated alike whether they come from OUTBOX, a command or the admin."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from django.conf import settings
from django.utils.crypto import salted_hmac
from django.views.decorators.debug import sensitive_variables

from outbox.core.backoff import RetryPolicy
from outbox.core.parsing import BOM, trimmed, words
from outbox.core.schema import DAY, Schema, build, cleaners, number, setting_name, text
from outbox.errors import InvalidRemote
from outbox.transport import signing, urls

SECRET_FIELDS = ("token", "password", "signing_secrets")
MAX_NAME_LENGTH = 64


def valid_name(name: object) -> str:
    if isinstance(name, str) and len(name) <= MAX_NAME_LENGTH and re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
        return name
    rule = f"up to {MAX_NAME_LENGTH} letters, digits, '.', '-' or '_', starting with a letter or digit"
    raise ValueError(f"must be {rule}, not {name!r}")


def check_name(name: object) -> None:
    try:
        valid_name(name)
    except ValueError as error:
        raise InvalidRemote("name", str(error)) from None


def remote_name(value: Any) -> str:
    """Accept a reference to a remote. The error leaves the value out, because it may be a URL with a secret."""
    with contextlib.suppress(ValueError):
        return valid_name(trimmed(text(value)))
    raise ValueError(f"must be the name of a remote; its URL and token belong in {setting_name('OUTBOX', 'REMOTES')}")


def remote_names(value: Any) -> tuple[str, ...]:
    with contextlib.suppress(ValueError):
        if isinstance(value, list | tuple | set | frozenset):
            return tuple(dict.fromkeys(map(remote_name, value)))
    raise ValueError("must be a list of the names of remotes")


def remote_path(value: Any) -> str:
    return urls.clean_path(text(value))


def remote_url(value: Any) -> str:
    return urls.clean_url(text(value))


def bearer_token(value: Any) -> str:
    if not re.fullmatch(r"[!-~]*", token := text(value)):
        raise ValueError("must be printable ASCII with no spaces; leave out the word 'Bearer'")
    return token


def _username(value: Any) -> str:
    if ":" in (username := text(value)) or not username.isprintable() or len(username) > 255:
        raise ValueError("must be at most 255 printable characters, with no colon")
    return username


def _password(value: Any) -> str:
    # A password may start or end with spaces, so only a pasted line ending is removed.
    password = text(value).strip(f"\r\n{BOM}")
    if not password.isprintable():
        raise ValueError("must not contain control characters")
    return password


def _signing_secrets(value: Any) -> tuple[str, ...]:
    entries = value if isinstance(value, list | tuple) else [value]
    secrets = tuple(secret for entry in entries for secret in words(text(entry)))
    for secret in secrets:
        signing.key_of(secret)
    return secrets


@dataclass(frozen=True, kw_only=True)
class RemoteConfig(Schema):
    groups = ("retry_",)
    untrimmed = ("password",)

    url: Annotated[str, remote_url] = field(default="", repr=False)
    username: Annotated[str, _username] = ""
    token: Annotated[str, bearer_token] = field(default="", repr=False)
    password: Annotated[str, _password] = field(default="", repr=False)
    signing_secrets: Annotated[tuple[str, ...], _signing_secrets] = field(default=(), repr=False)
    timeout: Annotated[float, number(float, 0.01, 300)] = 15.0
    concurrency: Annotated[int, number(int, 1, 256)] = 16
    rate_limit: Annotated[float | None, number(float, 0.001, 1_000_000)] = None
    retry_base: Annotated[float, number(float, 0.001, 30 * DAY)] = 30.0
    retry_cap: Annotated[float, number(float, 0.001, 30 * DAY)] = 3600.0
    retry_attempts: Annotated[int, number(int, 1, 10_000)] = 8

    @property
    def retry_policy(self) -> RetryPolicy:
        return RetryPolicy(base=self.retry_base, cap=self.retry_cap, jitter=0.1, attempts=self.retry_attempts)

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if not self.url:
            yield "url", "is required"
        if self.token and self.username:
            yield "token", "cannot be used together with a username; give one or the other"
        if self.password and not self.username:
            yield "password", "needs a username"
        if self.retry_cap < self.retry_base:
            yield "retry_cap", f"must be at least the first wait, {self.retry_base:g} s"


CLEANERS = cleaners(RemoteConfig)
PLAIN_FIELDS = tuple(name for name in CLEANERS if name not in SECRET_FIELDS)


@sensitive_variables()
def parse(values: Mapping[str, Any]) -> RemoteConfig:
    """Validate values that are given by field name, and raise InvalidRemote for the first problem."""
    if unknown := [name for name in values if name not in CLEANERS]:
        raise InvalidRemote(unknown[0], f"is not a setting of a remote; choose from {', '.join(CLEANERS)}")
    config, errors = build(RemoteConfig, values)
    if errors:
        raise InvalidRemote(*errors[0])
    return config


@sensitive_variables()
def fingerprints(config: RemoteConfig) -> list[str]:
    """Keyed hashes by which a declared remote is recognised under another name. The first is the one to store."""
    whole = [config.url, config.username, config.token, config.password, config.signing_secrets]
    keys = (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS)
    return [salted_hmac("waybill remote", json.dumps(whole), key, algorithm="sha256").hexdigest() for key in keys]
