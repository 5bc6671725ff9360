"""The `OUTBOX` setting, read when it is first needed."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from ipaddress import ip_network
from typing import Any, TypeVar

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.views.decorators.debug import sensitive_variables

from outbox.cleaning import DAY, Cleaner, number, text, trimmed, words
from outbox.core.spelling import unknown_key
from outbox.errors import InvalidRemote
from outbox.remotes.config import CLEANERS, RemoteConfig, check_name, parse
from outbox.transport import urls
from outbox.transport.guard import Network

MAX_DAYS = 36_500

T = TypeVar("T")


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
        entries = words(value) if isinstance(value, str) else value
        return tuple(ip_network(str(entry).strip()) for entry in entries)
    except (TypeError, ValueError) as error:
        raise ValueError(f"must be a list of networks such as '100.64.0.0/10': {error}") from None


def remote_name(value: Any) -> str:
    name = trimmed(value) if isinstance(value, str) else ""
    try:
        check_name(name)
    except InvalidRemote:
        # It is not repeated: a webhook's URL may hold its secret.
        raise ValueError("must be the name of a remote; its URL and token belong in OUTBOX['REMOTES']") from None
    return name


def remote_names(value: Any) -> tuple[str, ...]:
    with contextlib.suppress(ValueError):
        if isinstance(value, list | tuple | set | frozenset):
            return tuple(dict.fromkeys(map(remote_name, value)))
    raise ValueError("must be a list of the names of remotes")


def beneath_url(value: Any) -> str:
    return urls.clean_path(text(value))


def _admin_url(value: Any) -> str:
    if not urls.is_http(url := urls.clean_url(text(value))):
        raise ValueError("must start with https:// or http://")
    if "?" in url:
        raise ValueError("must not have a query")
    return url.rstrip("/") + "/"


_CLEANERS: dict[str, Cleaner] = {
    "ALLOWED_NETWORKS": _networks,
    "MAX_PAYLOAD_BYTES": number(int, 1, 256 * 1024 * 1024),
    "RETENTION_DAYS": number(int, 1, MAX_DAYS),
    "KEY_RETENTION_DAYS": number(int, 1, MAX_DAYS),
    "METRICS_TOKEN": CLEANERS["token"],
    "ALERT_DELAY": number(float, 0, DAY),
    "ALERT_AGE": number(float, 1, MAX_DAYS * DAY),
    "ALERT_REMOTE": remote_name,
    "ALERT_PATH": beneath_url,
    "ADMIN_URL": _admin_url,
}
# These belong to outbox.files and outbox.documents, and are accepted whether or not those are installed.
_KEYS_OF_OTHER_APPS = ("STAGING_DIR", "NODE", "PEERS", "DOCUMENTS_TRANSPORT")
_RETRY_KEYS = ("BASE", "CAP", "ATTEMPTS")
_REMOTE_KEYS = ("RETRY", *(name.upper() for name in CLEANERS if not name.startswith("retry_")))


def _section(where: str, value: Any, known: Collection[str] | None, problems: list[str]) -> dict[str, Any]:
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
        given = _section(setting, given, None, [])
    else:
        given = _section(setting, given, (*cleaners, *others), problems)
    values = {}
    for key in sorted(cleaners.keys() & given.keys()):
        value = trimmed(given[key]) if isinstance(given[key], str) else given[key]
        try:
            # That is how a variable of the environment arrives when it is not set.
            if value is not None and value != "":
                values[key.lower()] = cleaners[key](value)
        except ValueError as error:
            said = str(error)
            problems.append(f"{setting}[{key!r}]" + (f": {said}" if said[:1].isupper() else f" {said}."))
    return values


def remembered(setting: str, read: Callable[[], tuple[T, list[str]]]) -> Callable[[], T]:
    """A function that gives an app's options, and reads them again only if a test changes the setting."""

    @functools.cache
    def options() -> T:
        values, problems = read()
        if problems:
            raise ImproperlyConfigured(problems[0])
        return values

    def forget(**changed: Any) -> None:
        if changed["setting"] == setting:
            options.cache_clear()

    setting_changed.connect(forget, weak=False)
    return options


def _remote(name: str, declared: Any, problems: list[str]) -> RemoteConfig | None:
    where = f"OUTBOX['REMOTES'][{name!r}]"
    values = _section(where, declared, _REMOTE_KEYS, problems)
    retry = _section(f"{where}['RETRY']", values.pop("RETRY", None) or {}, _RETRY_KEYS, problems)
    values |= {f"RETRY_{key}": value for key, value in retry.items()}
    try:
        check_name(name)
        return parse({key.lower(): value for key, value in values.items()})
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
    given = _section("OUTBOX", getattr(settings, "OUTBOX", {}), None, [])
    declared = _section("OUTBOX['REMOTES']", given.get("REMOTES") or {}, None, problems)
    remotes = {name: config for name, value in declared.items() if (config := _remote(name, value, problems))}
    return Options(remotes=remotes, **values), problems


options = remembered("OUTBOX", read)
