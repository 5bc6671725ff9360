"""The standalone site's variables, from the environment and from `.env`."""

import contextlib
import difflib
import json
import os
import re
import stat
from importlib.util import find_spec
from ipaddress import ip_network
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, urlsplit

import environ
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.core.validators import validate_email

from outbox import cleaning
from outbox.core.spelling import unknown_key
from outbox.site import dotenv

# The keys of OUTBOX that a variable sets, which is the key with WAYBILL_ before it.
OUTBOX_KEYS = (
    "ALERT_AGE",
    "ALERT_DELAY",
    "ALERT_PATH",
    "ALERT_REMOTE",
    "KEY_RETENTION_DAYS",
    "MAX_PAYLOAD_BYTES",
    "METRICS_TOKEN",
    "RETENTION_DAYS",
)
VARIABLES = (
    "DATABASE_URL",
    "FEATURE_PETE_NEWS",
    "PETE_INGEST_TOKEN",
    "PETE_INGEST_URL",
    "WAYBILL_ADMINS",
    "WAYBILL_ALLOWED_HOSTS",
    "WAYBILL_ALLOWED_NETWORKS",
    "WAYBILL_CAPABILITIES",
    "WAYBILL_DATA_DIR",
    "WAYBILL_DEMO",
    "WAYBILL_EMAIL_FROM",
    "WAYBILL_EMAIL_URL",
    "WAYBILL_ESCROW",
    "WAYBILL_HOST",
    "WAYBILL_LOG_LEVEL",
    "WAYBILL_NODE",
    "WAYBILL_PEERS",
    "WAYBILL_PORT",
    "WAYBILL_PROXIES",
    "WAYBILL_REMOTES",
    "WAYBILL_SECRET_KEY",
    "WAYBILL_SECRET_KEY_FALLBACKS",
    "WAYBILL_STAGING_DIR",
    "WAYBILL_TIME_ZONE",
    "WAYBILL_URL",
    *(f"WAYBILL_{key}" for key in OUTBOX_KEYS),
)
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0", ""), False)


class Environment:
    """A value that cannot be used is noted for the system check, and its default stands in."""

    def __init__(self, file: Path) -> None:
        self.errors: list[str] = []
        self.warnings: list[str] = []
        written = dotenv.read(file, ours=VARIABLES) if file.is_file() else {}
        for name, value in written.items():
            os.environ.setdefault(name, value)
        for name in sorted(os.environ.keys() - set(VARIABLES)):
            if name.upper().startswith("WAYBILL_") or name.upper() in VARIABLES:
                self.errors.append(unknown_key(name, name, VARIABLES))
            elif name in written and difflib.get_close_matches(name.upper(), VARIABLES, cutoff=0.9):
                # It may be another program's, so it stops nothing.
                self.warnings.append(unknown_key(name, name, VARIABLES))

    def text(self, name: str, default: str = "") -> str:
        return _variable(name) or default

    def words(self, name: str) -> list[str]:
        return cleaning.words(self.text(name))

    def cleaned(self, name: str, clean: cleaning.Cleaner, default: str) -> Any:
        try:
            return clean(self.text(name, default))
        except ValueError as error:
            self.errors.append(f"{name} {error}.")
            return clean(default)

    def flag(self, name: str) -> bool:
        value = self.text(name)
        if value.lower() not in _FLAGS:
            self.errors.append(f"{name} must be true or false, not {value!r}.")
        return _FLAGS.get(value.lower(), False)

    def choice(self, name: str, default: str, choices: set[str], example: str) -> str:
        value = self.text(name, default)
        chosen = {choice.lower(): choice for choice in choices}.get(value.lower())
        if chosen is None:
            self.errors.append(f"{name} cannot be {value!r}. Use {example}.")
        return chosen or default

    def json_object(self, name: str) -> dict[str, Any]:
        try:
            # A fraction stays as it was typed, since an amount of money must not pass through a float.
            value = json.loads(self.text(name, "{}"), parse_float=str)
        except (ValueError, RecursionError) as error:
            self.errors.append(f"{name} is not JSON: {error}.")
            return {}
        if not isinstance(value, dict):
            self.errors.append(f"{name} must be a JSON object.")
            return {}
        return value

    def database(self) -> dict[str, Any] | None:
        url = self.text("DATABASE_URL")
        if not url:
            return None
        # Falling back to SQLite here would quietly put work in the wrong database.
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
        if not (find_spec("psycopg") or find_spec("psycopg2")):
            raise ImproperlyConfigured("DATABASE_URL needs psycopg. Install Waybill with its `postgres` extra.")
        if not (name := database["NAME"].rstrip("/")):
            raise ImproperlyConfigured("DATABASE_URL names no database. Write postgresql://user:password@host/name.")
        return database | {"NAME": name}

    def hosts(self, name: str) -> list[str]:
        if wrong := [host for host in self.words(name) if re.search(r"/|:\d+$", host)]:
            self.errors.append(f"{name} takes host names alone, with no scheme or port, not {wrong[0]!r}.")
        return self.words(name)

    def networks(self, name: str, default: list[str]) -> list[str]:
        try:
            return [str(ip_network(word)) for word in self.words(name)] or default
        except ValueError as error:
            self.errors.append(f"{name} must list addresses, or networks such as 10.0.0.0/8: {error}.")
            return default

    def site_url(self, name: str) -> SplitResult | None:
        if not (text := self.text(name)):
            return None
        with contextlib.suppress(ValueError):
            url = urlsplit(text.lower().rstrip("/").removesuffix("/admin"))
            bare = url.geturl() == f"{url.scheme}://{url.netloc}" and "@" not in url.netloc and url.port != 0
            if url.scheme in {"http", "https"} and url.hostname and bare:
                return url
        self.errors.append(f"{name} must be like https://waybill.example, with no path.")
        return None

    def addresses(self, name: str) -> list[str]:
        for word in self.words(name):
            try:
                validate_email(word)
            except ValidationError:
                self.errors.append(f"{name} takes bare mail addresses, not {word!r}.")
                return []
        return self.words(name)

    def email(self, name: str) -> dict[str, Any]:
        """The options of Django's SMTP back end."""
        with contextlib.suppress(ValueError):
            url = self.text(name, "smtp://localhost")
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
        self.errors.append(f"{name} must be smtp://, smtp+tls:// or smtp+ssl://, then [user:password@]host[:port].")
        return {"host": "localhost"}

    def private_folder(self, path: Path) -> Path:
        """Make the folder, or close an existing one to other users."""
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ImproperlyConfigured(f"Cannot make {path}: {error.strerror}. Set WAYBILL_DATA_DIR.") from None
        # A sticky folder, such as /tmp, is shared on purpose and is not ours to close.
        if (mode := path.stat().st_mode) & 0o077 and not mode & stat.S_ISVTX:
            with contextlib.suppress(OSError):
                path.chmod(0o700)
        if path.stat().st_mode & 0o077:
            self.warnings.append(f"Other users can open {path}. Point WAYBILL_DATA_DIR at a folder of this user's own.")
        return path

    def pete(self) -> dict[str, Any]:
        """The remote `pete`, if it is switched on and whole."""
        if not self.flag("FEATURE_PETE_NEWS"):
            return {}
        if missing := [name for name in ("PETE_INGEST_URL", "PETE_INGEST_TOKEN") if not self.text(name)]:
            self.warnings.append(f"FEATURE_PETE_NEWS is on without {' and '.join(missing)}, so Pete stays off.")
            return {}
        return {"pete": {"URL": self.text("PETE_INGEST_URL").rstrip("/"), "TOKEN": self.text("PETE_INGEST_TOKEN")}}


def _variable(name: str) -> str:
    # Not Env.str(), which takes a secret that starts with $ for the name of another variable.
    value = cleaning.trimmed(os.environ.get(name, ""))
    # `docker run --env-file` passes quotes on, where .env and a shell take them off.
    return quoted[2] if (quoted := re.fullmatch(r"""(['"])(.*)\1""", value, re.DOTALL)) else value


port_number = cleaning.number(int, 0, 65535)


def host_address(text: str) -> str:
    host = cleaning.trimmed(text).removeprefix("[").removesuffix("]")
    # An empty one would listen everywhere.
    if not re.fullmatch(r"[\w.:%-]{1,255}", host, re.ASCII) or host.count(":") == 1:
        raise ValueError(f"must be an address such as 127.0.0.1, with no scheme or port, not {text!r}")
    return host


def in_variables(text: str) -> str:
    """A sentence about settings, with the variables that set them named in their place."""
    if _FLAGS.get(_variable("FEATURE_PETE_NEWS").lower()):
        for key in ("URL", "TOKEN"):
            text = text.replace(f"OUTBOX['REMOTES']['pete']['{key}']", f"PETE_INGEST_{key}")
    text = text.replace("OUTBOX['ADMIN_URL']", "WAYBILL_URL")
    text = re.sub(r"\b(ESCROW|CAPABILITIES)(?=\[| must)", r"WAYBILL_\1", text)
    return re.sub(
        r"OUTBOX\['(\w+)'\]", lambda key: name if (name := f"WAYBILL_{key[1]}") in VARIABLES else key[0], text
    )
