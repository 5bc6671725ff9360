"""The settings of a remote. They are validated alike whether they come from OUTBOX, a command or the admin."""

import contextlib
import inspect
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

from django.conf import settings
from django.utils.crypto import salted_hmac
from django.utils.module_loading import import_string
from django.views.decorators.debug import sensitive_variables

from outbox.core.backoff import RetryPolicy
from outbox.core.english import gettext_noop
from outbox.core.parsing import BOM, trimmed, words
from outbox.core.schema import DAY, Schema, build, cleaners, number, setting_name, text
from outbox.errors import InvalidRemote
from outbox.remotes import headers, pem
from outbox.transport import signing, urls
from outbox.transport.endpoint import OAuth2

# The credentials that only an http(s) remote can use.
HTTP_FIELDS = ("headers", "oauth2", *pem.FIELDS)
SECRET_FIELDS = ("token", "password", "signing_secrets", *HTTP_FIELDS)
MAX_NAME_LENGTH = 64


def valid_name(name: object) -> str:
    if isinstance(name, str) and len(name) <= MAX_NAME_LENGTH and re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
        return name
    raise ValueError(
        gettext_noop(
            "{subject} must be up to {limit} letters, digits, '.', '-' or '_', starting with a letter or digit, "
            "not {name}.",
            limit=MAX_NAME_LENGTH,
            name=repr(name),
        )
    )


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
        raise ValueError(gettext_noop("{subject} must be printable ASCII with no spaces; leave out the word 'Bearer'."))
    return token


def _username(value: Any) -> str:
    if ":" in (username := text(value)) or not username.isprintable() or len(username) > 255:
        raise ValueError(gettext_noop("{subject} must be at most 255 printable characters, with no colon."))
    return username


def _password(value: Any) -> str:
    # A password may start or end with spaces, so only a pasted line ending is removed.
    password = text(value).strip(f"\r\n{BOM}")
    if not password.isprintable():
        raise ValueError(gettext_noop("{subject} must not contain control characters."))
    return password


def _signing_secrets(value: Any) -> tuple[str, ...]:
    entries = value if isinstance(value, list | tuple) else [value]
    secrets = tuple(secret for entry in entries for secret in words(text(entry)))
    for secret in secrets:
        signing.key_of(secret)
    return secrets


@sensitive_variables()
def _headers(value: Any) -> tuple[tuple[str, str], ...]:
    if isinstance(value, str):
        value = headers.parse(value)
    elif isinstance(value, Mapping):
        # A secret that was read from a file often ends in a line break.
        value = {name: trimmed(each) if isinstance(each, str) else each for name, each in value.items()}
    return tuple(headers.clean(value).items())


def http_url(value: Any) -> str:
    if not urls.is_http(url := remote_url(value)):
        raise ValueError(gettext_noop("{subject} must start with https:// or http://."))
    return url


def _printable(value: Any) -> str:
    if not text(value).isprintable() or len(value) > headers.MAX_LENGTH:
        raise ValueError(
            gettext_noop("{subject} must be at most {limit} printable characters.", limit=f"{headers.MAX_LENGTH:,}")
        )
    return str(value)


def _scope(value: Any) -> str:
    scopes = value if isinstance(value, list | tuple) else [value]
    return _printable(" ".join(word for scope in scopes for word in text(scope).split()))


@dataclass(frozen=True, kw_only=True, repr=False)
class _OAuth2(Schema):
    token_url: Annotated[str, http_url] = ""
    client_id: Annotated[str, _printable] = ""
    client_secret: Annotated[str, _printable] = ""
    scope: Annotated[str, _scope] = ""

    def conflicts(self) -> Iterator[tuple[str, str]]:
        return (
            (name, gettext_noop("{subject} is required."))
            for name, value in vars(self).items()
            if not value and name != "scope"
        )


@sensitive_variables()
def _oauth2(value: Any) -> OAuth2 | None:
    keys = ", ".join(cleaners(_OAuth2)).upper()
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise ValueError(gettext_noop("{subject} must be a dict or a JSON object with the keys {keys}.", keys=keys))
    if unknown := [key for key in value if str(key).lower() not in cleaners(_OAuth2)]:
        raise ValueError(
            gettext_noop(
                "{subject} has the unknown key {unknown}; choose from {keys}.", unknown=f"{unknown[0]!r:.40}", keys=keys
            )
        )
    client, errors = build(_OAuth2, {key.lower(): each for key, each in value.items()})
    if value and errors:
        raise ValueError(
            gettext_noop("{subject} is not valid: its {error}.", error=f"{errors[0][0].upper()} {errors[0][1]}")
        )
    return OAuth2(**vars(client)) if value else None


def _dotted_path(value: Any) -> str:
    if not (isinstance(value, str) and "." in value and all(part.isidentifier() for part in value.split("."))):
        raise ValueError(gettext_noop("{subject} must be the dotted path of a function, such as 'shop.mail.send'."))
    return value


def load_handler(path: str) -> Callable[..., Any]:
    """Import a remote's handler. Raises InvalidRemote."""
    try:
        handler: Callable[..., Any] = import_string(path)
    except Exception as error:
        raise InvalidRemote(
            "handler",
            gettext_noop(
                "{subject} cannot be imported: {type}: {error}.", type=type(error).__name__, error=error
            ).rstrip("."),
        ) from error
    try:
        inspect.signature(handler).bind("message")
    except (TypeError, ValueError):
        raise InvalidRemote(
            "handler", gettext_noop("{subject} must name a function that takes one argument, the message.")
        ) from None
    if inspect.iscoroutinefunction(handler):
        raise InvalidRemote(
            "handler", gettext_noop("{subject} must not be async, because it runs in a transaction; use async_to_sync.")
        )
    return handler


@dataclass(frozen=True, kw_only=True)
class RemoteConfig(Schema):
    groups = ("retry_",)
    untrimmed = ("password",)

    url: Annotated[str, remote_url] = field(default="", repr=False)
    username: Annotated[str, _username] = ""
    token: Annotated[str, bearer_token] = field(default="", repr=False)
    password: Annotated[str, _password] = field(default="", repr=False)
    signing_secrets: Annotated[tuple[str, ...], _signing_secrets] = field(default=(), repr=False)
    headers: Annotated[tuple[tuple[str, str], ...], _headers] = field(default=(), repr=False)
    oauth2: Annotated[OAuth2 | None, _oauth2] = None
    # PEM text or a path, as it was given. `pem.load` returns the text.
    client_cert: Annotated[str, pem.text_or_path] = field(default="", repr=False)
    client_key: Annotated[str, pem.text_or_path] = field(default="", repr=False)
    ca_bundle: Annotated[str, pem.text_or_path] = field(default="", repr=False)
    handler: Annotated[str, _dotted_path] = ""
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
        if self.handler:
            unused = [name for name in ("url", "username", *SECRET_FIELDS) if getattr(self, name)]
            yield from (
                (name, gettext_noop("{subject} cannot be used together with a HANDLER, which makes its own calls."))
                for name in unused
            )
        elif not self.url:
            yield "url", gettext_noop("{subject} is required.")
        elif not urls.is_http(self.url):
            yield from (
                (name, gettext_noop("{subject} needs an http(s) URL.")) for name in HTTP_FIELDS if getattr(self, name)
            )
        if self.oauth2 and (self.token or self.username):
            yield "oauth2", gettext_noop("{subject} cannot be used together with a token or a username; give only one.")
        if headers.has(dict(self.headers), "Authorization") and (self.token or self.username or self.oauth2):
            yield (
                "headers",
                gettext_noop("{subject} cannot include Authorization together with a token, a username or OAuth2."),
            )
        if self.token and self.username:
            yield "token", gettext_noop("{subject} cannot be used together with a username; give one or the other.")
        if self.password and not self.username:
            yield "password", gettext_noop("{subject} needs a username.")
        if self.retry_cap < self.retry_base:
            yield (
                "retry_cap",
                gettext_noop("{subject} must be at least the first wait, {seconds} s.", seconds=f"{self.retry_base:g}"),
            )


# The settings that a stored remote may have. Only a declared remote may name a handler, since that runs code.
CLEANERS = {name: cleaner for name, cleaner in cleaners(RemoteConfig).items() if name != "handler"}
PLAIN_FIELDS = tuple(name for name in CLEANERS if name not in SECRET_FIELDS)


@sensitive_variables()
def parse(values: Mapping[str, Any]) -> RemoteConfig:
    """Validate values that are given by field name, and raise InvalidRemote for the first problem."""
    if "handler" in values:
        raise InvalidRemote(
            "handler",
            gettext_noop("{subject} can be set only in {setting}.", setting=setting_name("OUTBOX", "REMOTES")),
        )
    if unknown := [name for name in values if name not in CLEANERS]:
        raise InvalidRemote(
            unknown[0],
            gettext_noop("{subject} is not a setting of a remote; choose from {names}.", names=", ".join(CLEANERS)),
        )
    config, errors = build(RemoteConfig, values)
    if errors:
        raise InvalidRemote(*errors[0])
    return config


@sensitive_variables()
def secrets_of(config: RemoteConfig) -> dict[str, Any]:
    """The secrets that are set, as JSON values that `parse` accepts."""
    secrets = {name: getattr(config, name) for name in SECRET_FIELDS} | {
        "signing_secrets": list(config.signing_secrets),
        "headers": dict(config.headers),
        "oauth2": config.oauth2 and asdict(config.oauth2),
    }
    return {name: value for name, value in secrets.items() if value}


@sensitive_variables()
def fingerprints(config: RemoteConfig) -> list[str]:
    """Keyed hashes by which a declared remote is recognised under another name. The first is the one to store."""
    whole: list[Any] = [config.url, config.username, config.token, config.password, config.signing_secrets]
    # These are added only if they are set, so that the stored hashes of other remotes still match.
    whole += [[name, value] for name, value in secrets_of(config).items() if name in HTTP_FIELDS]
    whole += [config.handler] if config.handler else []
    keys = (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS)
    return [
        salted_hmac("waybill remote", json.dumps(whole, sort_keys=True), key, algorithm="sha256").hexdigest()
        for key in keys
    ]


class _Hidden(str):
    def __repr__(self) -> str:
        return "'[secret]'"


def _hidden(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _hidden(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_hidden(each) for each in value]
    return _Hidden(os.fsdecode(value)) if isinstance(value, str | bytes) else value


def hide_from_error_reports() -> None:
    """Django's error reports list the settings. They hide TOKEN and CLIENT_KEY by their names, but not these."""
    # The system check reports settings of any other shape.
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        for remote in getattr(settings, "OUTBOX", {})["REMOTES"].values():
            remote.update({key: _hidden(remote[key]) for key in ("URL", "HEADERS", "CLIENT_CERT") if key in remote})
