"""The schema of the standalone site's environment variables."""

import contextlib
import json
import re
import zoneinfo
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from importlib.util import find_spec
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import SplitResult, urlsplit

import environ
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.core.validators import validate_email

from outbox.core.parsing import local_path, trimmed, words
from outbox.core.schema import Cleaner, Schema, number

# WAYBILL_<key> is passed on as OUTBOX[<key>], and validated there.
OUTBOX_KEYS = (
    "ALERT_AGE",
    "ALERT_DELAY",
    "ALERT_PATH",
    "ALERT_REMOTE",
    "ALLOWED_NETWORKS",
    "ENDPOINT_NETWORKS",
    "MAX_ENDPOINTS",
    "FILE_CACHE_BYTES",
    "FILE_CACHE_DIR",
    "KEY_RETENTION_DAYS",
    "MAX_FILE_BYTES",
    "MAX_PAYLOAD_BYTES",
    "METRICS_TOKEN",
    "NODE",
    "RETENTION_DAYS",
    "STAGING_DIR",
)
TRUE, FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")

port_number = number(int, 0, 65535)


def host_address(text: str) -> str:
    host = trimmed(text).removeprefix("[").removesuffix("]")
    # An empty address is refused, because it would listen on every interface.
    if not re.fullmatch(r"[\w.:%-]{1,255}", host, re.ASCII) or host.count(":") == 1:
        raise ValueError(f"must be an address such as 127.0.0.1, with no scheme or port, not {text!r}")
    return host


def _flag(text: str) -> bool:
    if text.lower() not in TRUE + FALSE:
        raise ValueError(f"must be true or false, not {text!r}")
    return text.lower() in TRUE


def _one_of(choices: Callable[[], Collection[str]], example: str) -> Cleaner:
    def clean(text: str) -> str:
        if chosen := {choice.lower(): choice for choice in choices()}.get(text.lower()):
            return chosen
        raise ValueError(f"cannot be {text!r}. Use {example}")

    return clean


_time_zone = _one_of(zoneinfo.available_timezones, "a name like Europe/Berlin")
_log_level = _one_of(lambda: ("DEBUG", "INFO", "WARNING", "ERROR"), "DEBUG, INFO, WARNING or ERROR")


def _json_object(text: str) -> dict[str, Any]:
    try:
        # Decimals stay as text, because an amount of money must not pass through a float.
        value = json.loads(text, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError("must be a JSON object")
    return value


def _host_names(text: str) -> list[str]:
    if wrong := [host for host in words(text) if re.search(r"/|:\d+$", host)]:
        raise ValueError(f"must list host names with no scheme or port, not {wrong[0]!r}")
    return words(text)


def _networks(text: str) -> list[str]:
    try:
        return [str(ip_network(word)) for word in words(text)]
    except ValueError as error:
        raise ValueError(f"must list addresses, or networks such as 10.0.0.0/8: {error}") from None


def _mail_addresses(text: str) -> list[str]:
    for word in words(text):
        try:
            validate_email(word)
        except ValidationError:
            raise ValueError(f"must list mail addresses with no names, not {word!r}") from None
    return words(text)


def _site_url(text: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(text.lower().rstrip("/").removesuffix("/admin"))
        is_origin = url.geturl() == f"{url.scheme}://{url.netloc}" and "@" not in url.netloc and url.port != 0
        if url.scheme in {"http", "https"} and url.hostname and is_origin:
            return url
    raise ValueError("must be like https://waybill.example, with no path")


def _smtp(url: str) -> dict[str, Any]:
    """Return the options of Django's SMTP back end."""
    with contextlib.suppress(ValueError):
        if re.match(r"smtp(\+tls|\+ssl)?://", url) and (found := environ.Env.email_url_config(url))["EMAIL_HOST"]:
            tls, ssl = bool(found.get("EMAIL_USE_TLS")), bool(found.get("EMAIL_USE_SSL"))
            return {
                "host": found["EMAIL_HOST"],
                "port": found["EMAIL_PORT"] or (465 if ssl else 587 if tls else 25),
                "username": found["EMAIL_HOST_USER"] or "",
                "password": found["EMAIL_HOST_PASSWORD"] or "",
                "use_tls": tls,
                "use_ssl": ssl,
            }
    raise ValueError("must be smtp://, smtp+tls:// or smtp+ssl://, then [user:password@]host[:port]")


def _database(url: str) -> dict[str, Any]:
    """A mistake here stops the site at once, because the default would put work in the wrong database."""
    if not re.match(r"(postgres(ql)?|sqlite)://", url):
        raise ImproperlyConfigured("DATABASE_URL must start with postgresql:// or sqlite://.")
    try:
        database = dict(environ.Env.db_url_config(url))
    except ValueError:
        raise ImproperlyConfigured("DATABASE_URL is malformed. Percent-encode its password.") from None
    if database["NAME"] == ":memory:":
        raise ImproperlyConfigured("DATABASE_URL names no file. Write sqlite:////path/to/file, with four slashes.")
    if url.startswith("sqlite"):
        return database
    if not find_spec("psycopg"):
        raise ImproperlyConfigured("DATABASE_URL needs psycopg 3. Install Waybill with its `postgres` extra.")
    if not (name := database["NAME"].rstrip("/")):
        raise ImproperlyConfigured("DATABASE_URL names no database. Write postgresql://user:password@host/name.")
    return database | {"NAME": name}


@dataclass(frozen=True, kw_only=True, repr=False)
class Variables(Schema):
    other_keys = tuple(f"WAYBILL_{key}" for key in OUTBOX_KEYS)

    database_url: Annotated[dict[str, Any] | None, _database] = None
    feature_pete_news: Annotated[bool, _flag] = False
    pete_ingest_token: Annotated[str, str] = ""
    pete_ingest_url: Annotated[str, str] = ""
    waybill_admins: Annotated[list[str], _mail_addresses] = field(default_factory=list)
    waybill_allowed_hosts: Annotated[list[str], _host_names] = field(default_factory=list)
    waybill_capabilities: Annotated[dict[str, Any], _json_object] = field(default_factory=dict)
    waybill_data_dir: Annotated[Path, local_path] = Path("waybill-data")
    waybill_demo: Annotated[bool, _flag] = False
    waybill_email_from: Annotated[list[str], _mail_addresses] = field(default_factory=list)
    waybill_email_url: Annotated[dict[str, Any], _smtp] = field(default_factory=lambda: _smtp("smtp://localhost"))
    waybill_escrow: Annotated[dict[str, Any], _json_object] = field(default_factory=dict)
    waybill_host: Annotated[str, host_address] = "127.0.0.1"
    waybill_log_level: Annotated[str, _log_level] = "INFO"
    waybill_peers: Annotated[list[str], words] = field(default_factory=list)
    waybill_port: Annotated[int, port_number] = 8000
    waybill_proxies: Annotated[list[str], _networks] = field(default_factory=lambda: ["127.0.0.0/8", "::1"])
    waybill_remotes: Annotated[dict[str, Any], _json_object] = field(default_factory=dict)
    waybill_secret_key: Annotated[str, str] = ""
    waybill_secret_key_fallbacks: Annotated[list[str], words] = field(default_factory=list)
    waybill_time_zone: Annotated[str, _time_zone] = "UTC"
    waybill_url: Annotated[SplitResult | None, _site_url] = None
