"""The `OUTBOX` setting, read when it is first needed."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from ipaddress import ip_network
from typing import Any, TypeVar

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.views.decorators.debug import sensitive_variables

from outbox import remote_config
from outbox.errors import InvalidRemote
from outbox.remote_config import RemoteConfig, number
from outbox.spelling import unknown_key
from outbox.transport import urls
from outbox.transport.guard import Network

MAX_DAYS = 36_500

T = TypeVar("T")
# Returns the value to use, or raises ValueError with a sentence, or with the rest of one ("must be ...").
Cleaner = Callable[[Any], Any]


@dataclass(frozen=True, kw_only=True)
class Options:
    remotes: Mapping[str, RemoteConfig] = field(default_factory=dict)
    allowed_networks: tuple[Network, ...] = ()
    max_payload_bytes: int = 1024 * 1024
    retention_days: int = 30
    key_retention_days: int = 365
    metrics_token: str = field(default="", repr=False)
    alert_delay: float = 60
    alert_age: float = 3 * 3600
    alert_remote: str = ""
    alert_path: str = ""
    admin_url: str = ""


def _networks(value: Any) -> tuple[Network, ...]:
    try:
        entries = value.replace(",", " ").split() if isinstance(value, str) else value
        return tuple(ip_network(str(entry).strip()) for entry in entries)
    except (TypeError, ValueError) as error:
        raise ValueError(f"must be a list of networks such as '100.64.0.0/10': {error}") from None


def _optional(clean: Callable[[str], str]) -> Cleaner:
    """A cleaner for text, which may be None or empty."""

    def clean_text(value: Any) -> str:
        if not isinstance(value, str | None):
            raise ValueError(f"must be text, not {type(value).__name__}")
        return clean(value.strip()) if value and value.strip() else ""

    return clean_text


def _remote_name(name: str) -> str:
    try:
        remote_config.check_name(name)
    except InvalidRemote:
        raise ValueError("must be the name of a remote") from None
    return name


def _admin_url(url: str) -> str:
    if not urls.is_http(url := urls.clean_url(url)):
        raise ValueError("must start with https:// or http://")
    return url.rstrip("/") + "/"


_CLEANERS: dict[str, Cleaner] = {
    "ALLOWED_NETWORKS": _networks,
    "MAX_PAYLOAD_BYTES": number(int, 1, 256 * 1024 * 1024),
    "RETENTION_DAYS": number(int, 1, MAX_DAYS),
    "KEY_RETENTION_DAYS": number(int, 1, MAX_DAYS),
    "METRICS_TOKEN": _optional(remote_config.CLEANERS["token"]),
    "ALERT_DELAY": number(float, 0, remote_config.DAY),
    "ALERT_AGE": number(float, 1, MAX_DAYS * remote_config.DAY),
    "ALERT_REMOTE": _optional(_remote_name),
    "ALERT_PATH": _optional(urls.clean_path),
    "ADMIN_URL": _optional(_admin_url),
}
# These belong to outbox.files and outbox.documents, and are accepted whether or not those are installed.
_KEYS_OF_OTHER_APPS = ("STAGING_DIR", "NODE", "PEERS", "DOCUMENTS_TRANSPORT")
_RETRY_KEYS = ("BASE", "CAP", "ATTEMPTS")
_REMOTE_KEYS = ("RETRY", *(name.upper() for name in remote_config.CLEANERS if not name.startswith("retry_")))


def section(where: str, value: Any, known: Collection[str] | None, problems: list[str]) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        problems.append(f"{where} must be a dict, not {type(value).__name__}.")
        return {}
    if known is None:
        return dict(value)
    problems += [unknown_key(f"{where}[{key!r}]", key, known) for key in value if key not in known]
    return {key: value[key] for key in known if key in value}


@sensitive_variables()
def cleaned(
    setting: str, cleaners: Mapping[str, Cleaner], problems: list[str], *, others: Collection[str] | None = ()
) -> dict[str, Any]:
    """The sound values of a setting, by their keys in lower case. A sentence on each other one joins `problems`.

    `others` are keys that someone else reads. An app with keys in `OUTBOX` passes None, and outbox judges the rest.
    """
    given = getattr(settings, setting, {})
    if others is None:
        given = section(setting, given, None, [])
    else:
        given = section(setting, given, (*cleaners, *others), problems)
    values = {}
    for key in sorted(cleaners.keys() & given.keys()):
        try:
            values[key.lower()] = cleaners[key](given[key])
        except ValueError as error:
            text = str(error)
            problems.append(f"{setting}[{key!r}]" + (f": {text}" if text[:1].isupper() else f" {text}."))
    return values


def sound(read: tuple[T, list[str]]) -> T:
    """What an app's `read()` gave, unless there is a problem with it."""
    values, problems = read
    if problems:
        raise ImproperlyConfigured(problems[0])
    return values


def _remote(name: str, declared: Any, problems: list[str]) -> RemoteConfig | None:
    where = f"OUTBOX['REMOTES'][{name!r}]"
    values = section(where, declared, _REMOTE_KEYS, problems)
    retry = section(f"{where}['RETRY']", values.pop("RETRY", {}), _RETRY_KEYS, problems)
    values |= {f"RETRY_{key}": value for key, value in retry.items()}
    try:
        remote_config.check_name(name)
        return remote_config.parse({key.lower(): value for key, value in values.items()})
    except InvalidRemote as error:
        key = error.field.upper().replace("RETRY_", "RETRY']['")
        subject = "A name in OUTBOX['REMOTES']" if error.field == "name" else f"{where}['{key}']"
        problems.append(f"{subject} {error.problem}.")
        return None


@sensitive_variables()
def read() -> tuple[Options, list[str]]:
    """The options that are sound, and a sentence on each that is not."""
    problems: list[str] = []
    values = cleaned("OUTBOX", _CLEANERS, problems, others=("REMOTES", *_KEYS_OF_OTHER_APPS))
    given = section("OUTBOX", getattr(settings, "OUTBOX", {}), None, [])
    declared = section("OUTBOX['REMOTES']", given.get("REMOTES", {}), None, problems)
    remotes = {name: config for name, value in declared.items() if (config := _remote(name, value, problems))}
    return Options(remotes=remotes, **values), problems


@functools.cache
def options() -> Options:
    return sound(read())


@receiver(setting_changed)
def _forget(setting: str, **kwargs: Any) -> None:
    if setting == "OUTBOX":
        options.cache_clear()
