"""The standalone site. docs/settings.md lists its variables."""

import secrets
import zoneinfo
from pathlib import Path
from typing import Any

import django
from django.http.request import split_domain_port

from outbox import cleaning
from outbox.conf import Q_CLUSTER as Q_CLUSTER
from outbox.conf import SQLITE_OPTIONS
from outbox.site.environment import OUTBOX_KEYS, Environment, host_address, port_number
from outbox.site.identity import capabilities_setting
from outbox.site.stored import stored_secret

_env = Environment(Path(".env"))

WAYBILL_DEMO = _env.flag("WAYBILL_DEMO")
WAYBILL_HOST = _env.cleaned("WAYBILL_HOST", host_address, "127.0.0.1")
WAYBILL_PORT = _env.cleaned("WAYBILL_PORT", port_number, "8000")
WAYBILL_DATA_DIR = _env.private_folder(cleaning.local_path(_env.text("WAYBILL_DATA_DIR", "waybill-data")).resolve())
if WAYBILL_DEMO:
    WAYBILL_DATA_DIR = _env.private_folder(WAYBILL_DATA_DIR / "demo")

DEBUG = False
SECRET_KEY = _env.text("WAYBILL_SECRET_KEY") or stored_secret(
    WAYBILL_DATA_DIR / "secret_key", lambda: secrets.token_urlsafe(48)
)
SECRET_KEY_FALLBACKS = _env.words("WAYBILL_SECRET_KEY_FALLBACKS")
_url = _env.site_url("WAYBILL_URL")
_hosts = _env.hosts("WAYBILL_ALLOWED_HOSTS")
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]", WAYBILL_HOST, *_hosts]
if _url:
    ALLOWED_HOSTS.append(split_domain_port(_url.netloc)[0])
# Behind a proxy that speaks TLS, forms come from https while we hear plain http.
CSRF_TRUSTED_ORIGINS = [f"https://{host}" for host in _hosts if host[0] not in ".*"] + ([_url.geturl()] if _url else [])
# A browser shares cookies between ports, so the demo would log its user out of the real site.
SESSION_COOKIE_NAME = "waybill_demo" if WAYBILL_DEMO else "waybill"

# The demo is always plain HTTP on this machine.
_tls = bool(_url and _url.scheme == "https" and not WAYBILL_DEMO)
WAYBILL_PROXIES = _env.networks("WAYBILL_PROXIES", ["127.0.0.0/8", "::1"])
# outbox.site.proxy drops this header unless a proxy sent it.
SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_HSTS_INCLUDE_SUBDOMAINS = _tls
SECURE_SSL_HOST = _url.netloc if _url and _tls else None
SECURE_HSTS_SECONDS = 365 * 86_400 if _tls else 0
# Probes and scrapers may come straight to the port.
SECURE_REDIRECT_EXEMPT = [r"^outbox/(health|metrics)/?$"]
# To join the browsers' preload list is for the owner of the whole domain, and hard to undo.
SILENCED_SYSTEM_CHECKS = ["security.W021"]

_admins = _env.addresses("WAYBILL_ADMINS")
ADMINS = _admins if django.VERSION >= (6,) else [("", address) for address in _admins]
SERVER_EMAIL = DEFAULT_FROM_EMAIL = next(iter(_env.addresses("WAYBILL_EMAIL_FROM") + _admins), "waybill@localhost")
EMAIL_SUBJECT_PREFIX = "[Waybill] "
_smtp = _env.email("WAYBILL_EMAIL_URL") | {"timeout": 10}
if django.VERSION >= (6, 1):
    MAILERS = {"default": {"BACKEND": "django.core.mail.backends.smtp.EmailBackend", "OPTIONS": _smtp}}
else:
    _older = {"username": "host_user", "password": "host_password"}
    globals().update({f"EMAIL_{_older.get(key, key).upper()}": value for key, value in _smtp.items()})

# The demo never touches the real database or the real remotes.
_sqlite = {"ENGINE": "django.db.backends.sqlite3", "NAME": WAYBILL_DATA_DIR / "waybill.sqlite3"}
_database = (None if WAYBILL_DEMO else _env.database()) or _sqlite
if _database["ENGINE"] == _sqlite["ENGINE"]:
    _database["OPTIONS"] = SQLITE_OPTIONS
DATABASES = {"default": {"CONN_MAX_AGE": 600, "CONN_HEALTH_CHECKS": True, **_database}}

_pete = {} if WAYBILL_DEMO else _env.pete()
OUTBOX: dict[str, Any] = {
    "REMOTES": {} if WAYBILL_DEMO else _env.json_object("WAYBILL_REMOTES") | _pete,
    "ALLOWED_NETWORKS": _env.words("WAYBILL_ALLOWED_NETWORKS"),
    "STAGING_DIR": (None if WAYBILL_DEMO else _env.text("WAYBILL_STAGING_DIR")) or WAYBILL_DATA_DIR / "staging",
    "NODE": "demo" if WAYBILL_DEMO else _env.text("WAYBILL_NODE") or None,
    "PEERS": None if WAYBILL_DEMO else _env.words("WAYBILL_PEERS") or None,
}
OUTBOX |= {key: _env.text(f"WAYBILL_{key}") for key in OUTBOX_KEYS if _env.text(f"WAYBILL_{key}")}
if WAYBILL_DEMO:
    OUTBOX.setdefault("ALERT_DELAY", 2)
if _url:
    OUTBOX["ADMIN_URL"] = f"{_url.geturl()}/admin/"
CAPABILITIES = capabilities_setting(_env, WAYBILL_DATA_DIR, demo=WAYBILL_DEMO)
ESCROW: dict[str, Any] = (
    {"REMOTES": ["practice"], "REVIEW_ABOVE": 1000} if WAYBILL_DEMO else _env.json_object("WAYBILL_ESCROW")
)
if _pete and isinstance(ESCROW.setdefault("REMOTES", []), list):
    ESCROW["REMOTES"] += ["pete"]

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "django_q",
    "outbox",
    "outbox.files",
    "outbox.documents",
    "escrow",
    "capabilities",
    "outbox.site",
]
MIDDLEWARE = [
    "outbox.site.proxy.behind_proxy",
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
ROOT_URLCONF = "outbox.site.urls"
WSGI_APPLICATION = "outbox.site.wsgi.application"
# In a checkout the site's templates are at the top; a wheel carries them in this package.
_package = Path(__file__).parent
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [_package / "templates" if (_package / "templates").is_dir() else _package.parents[1] / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}Validator"}
    for name in ("UserAttributeSimilarity", "MinimumLength", "CommonPassword", "NumericPassword")
]

STATIC_URL = "/static/"
# Served from the apps' own folders, so there is nothing to collect.
WHITENOISE_USE_FINDERS = True

TIME_ZONE = "UTC"
if _env.text("WAYBILL_TIME_ZONE"):
    TIME_ZONE = _env.choice("WAYBILL_TIME_ZONE", "UTC", zoneinfo.available_timezones(), "a name like Europe/Berlin")

_level = _env.choice(
    "WAYBILL_LOG_LEVEL", "INFO", {"DEBUG", "INFO", "WARNING", "ERROR"}, "DEBUG, INFO, WARNING or ERROR"
)
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(message)s"}},
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["console"], "level": "WARNING"},
    "loggers": {
        "waybill": {"level": _level},
        # Django would mail each error to ADMINS, with its request; anyone could cause one with a wrong Host.
        "django": {"handlers": []},
        "django.request": {"level": "ERROR"},
        "waitress.queue": {"level": "ERROR"},
    },
}

WAYBILL_ERRORS = _env.errors
WAYBILL_WARNINGS = _env.warnings
