"""The settings of a source: an entry of `OUTBOX["SOURCES"]`."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from django.utils.module_loading import import_string

from outbox.core.parsing import trimmed
from outbox.core.schema import Schema, cleaners, text
from outbox.inbox.schemes import BUILT_IN, Scheme
from outbox.remotes.config import MAX_NAME_LENGTH, RemoteConfig, valid_name
from outbox.transport import signing

# A source's remote is named with this and the source's name.
PREFIX = "inbox."
_REMOTE = cleaners(RemoteConfig)


def source_name(name: object) -> str:
    if len(PREFIX + valid_name(name)) > MAX_NAME_LENGTH:
        raise ValueError(f"must be at most {MAX_NAME_LENGTH - len(PREFIX)} characters, not {name!r}")
    return str(name)


def _scheme(value: Any) -> str:
    if text(value).lower() in BUILT_IN:
        return str(value.lower())
    if "." not in value:
        raise ValueError(f"must be {', '.join(BUILT_IN)}, or the dotted path of a function, not {value!r:.80}")
    return str(value)


def _secrets(value: Any) -> tuple[str, ...]:
    secrets = tuple(trimmed(text(each)) for each in (value if isinstance(value, list | tuple) else [value]))
    if not all(secret and secret.isprintable() for secret in secrets):
        raise ValueError("must each be printable text, and not empty")
    return secrets


@dataclass(frozen=True, kw_only=True)
class Source(Schema):
    groups = ("retry_",)

    scheme: Annotated[str, _scheme] = ""
    secrets: Annotated[tuple[str, ...], _secrets] = field(default=(), repr=False)
    # The rest are the settings of its remote.
    handler: Annotated[str, _REMOTE["handler"]] = ""
    timeout: Annotated[float, _REMOTE["timeout"]] = RemoteConfig.timeout
    concurrency: Annotated[int, _REMOTE["concurrency"]] = RemoteConfig.concurrency
    rate_limit: Annotated[float | None, _REMOTE["rate_limit"]] = None
    retry_base: Annotated[float, _REMOTE["retry_base"]] = RemoteConfig.retry_base
    retry_cap: Annotated[float, _REMOTE["retry_cap"]] = RemoteConfig.retry_cap
    retry_attempts: Annotated[int, _REMOTE["retry_attempts"]] = RemoteConfig.retry_attempts

    @property
    def remote(self) -> RemoteConfig:
        return RemoteConfig(**{name: value for name, value in vars(self).items() if name in _REMOTE})

    def conflicts(self) -> Iterator[tuple[str, str]]:
        yield from ((name, "is required") for name in ("scheme", "secrets", "handler") if not getattr(self, name))
        yield from self.remote.conflicts() if self.handler else ()
        try:
            for secret in self.secrets if self.scheme == "standard" else ():
                signing.key_of(secret)
        except ValueError as error:
            yield "secrets", str(error)

    def load_scheme(self) -> Scheme:
        """Raises ValueError with the text that follows the key's name."""
        try:
            scheme: Scheme = BUILT_IN.get(self.scheme) or import_string(self.scheme)
        except ImportError as error:
            raise ValueError(f"cannot be imported: {error}") from None
        try:
            inspect.signature(scheme).bind("request", "body", "secrets")
        except (TypeError, ValueError):
            raise ValueError("must name a function that takes the request, its body and the secrets") from None
        return scheme
