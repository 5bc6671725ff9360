"""The standalone site. docs/settings.md lists its variables."""

import secrets
from pathlib import Path
from typing import Any

import django
from django.http.request import split_domain_port

from outbox.conf import Q_CLUSTER as Q_CLUSTER
from outbox.conf import SQLITE_OPTIONS
from outbox.core import schema
from outbox.site.environment import Environment, variable_names
from outbox.site.identity import capabilities_setting
from outbox.site.stored import stored_secret

_env = Environment(Path(".env"))
_values = _env.values
_pete = _env.pete()
schema.variable_names.update(variable_names(pete=bool(_pete)))

WAYBILL_DEMO = _values.waybill_demo
WAYBILL_HOST = _values.waybill_host
WAYBILL_PORT = _values.waybill_port
WAYBILL_DATA_DIR = _env.private_folder(_values.waybill_data_dir.resolve())
if WAYBILL_DEMO:
    WAYBILL_DATA_DIR = _env.private_folder(WAYBILL_DATA_DIR / "demo")

DEBUG = False
SECRET_KEY = _values.waybill_secret_key or stored_secret(
    WAYBILL_DATA_DIR / "secret_key", lambda: secrets.token_urlsafe(48)
)
SECRET_KEY_FALLBACKS = _values.waybill_secret_key_fallbacks
_url = _values.waybill_url
_hosts = _values.waybill_allowed_hosts
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]", WAYBILL_HOST, *_hosts]
if _url:
    ALLOWED_HOSTS.append(split_domain_port(_url.netloc)[0])
# Behind a TLS proxy, a form's origin is https although the request reaches us as plain HTTP.
CSRF_TRUSTED_ORIGINS = [f"https://{host}" for host in _hosts if host[0] not in ".*"] + ([_url.geturl()] if _url else [])
# Browsers share cookies between ports, so with one name the demo would log its user out of the real site.
SESSION_COOKIE_NAME = "waybill_demo" if WAYBILL_DEMO else "waybill"

# The demo is always plain HTTP on this machine.
_tls = bool(_url and _url.scheme == "https" and not WAYBILL_DEMO)
WAYBILL_PROXIES = _values.waybill_proxies
# outbox.site.proxy drops this header unless a proxy sent it.
SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_HSTS_INCLUDE_SUBDOMAINS = _tls
SECURE_SSL_HOST = _url.netloc if _url and _tls else None
SECURE_HSTS_SECONDS = 365 * 86_400 if _tls else 0
# Probes and scrapers may come straight to the port.
SECURE_REDIRECT_EXEMPT = [r"^outbox/(health|metrics)/?$"]
# HSTS preloading affects the whole domain and is hard to undo, so it is left to the domain's owner.
SILENCED_SYSTEM_CHECKS = ["security.W021"]

_admins = _values.waybill_admins
ADMINS = _admins if django.VERSION >= (6,) else [("", address) for address in _admins]
SERVER_EMAIL = DEFAULT_FROM_EMAIL = next(iter(_values.waybill_email_from + _admins), "waybill@localhost")
EMAIL_SUBJECT_PREFIX = "[Waybill] "
_smtp = _values.waybill_email_url | {"timeout": 10}
if django.VERSION >= (6, 1):
    MAILERS = {"default": {"BACKEND": "django.core.mail.backends.smtp.EmailBackend", "OPTIONS": _smtp}}
else:
    _older = {"username": "host_user", "password": "host_password"}
    globals().update({f"EMAIL_{_older.get(key, key).upper()}": value for key, value in _smtp.items()})

_sqlite = {"ENGINE": "django.db.backends.sqlite3", "NAME": WAYBILL_DATA_DIR / "waybill.sqlite3"}
_database = _values.database_url or _sqlite
if _database["ENGINE"] == _sqlite["ENGINE"]:
    _database["OPTIONS"] = SQLITE_OPTIONS
DATABASES = {"default": {"CONN_MAX_AGE": 600, "CONN_HEALTH_CHECKS": True, **_database}}

OUTBOX: dict[str, Any] = {
    "REMOTES": _values.waybill_remotes | _pete,
    "PEERS": _values.waybill_peers or None,
    "STAGING_DIR": WAYBILL_DATA_DIR / "staging",
    **_env.outbox,
}
if WAYBILL_DEMO:
    OUTBOX.setdefault("ALERT_DELAY", 2)
    # The sample customers' endpoints are on the fake remote.
    OUTBOX.setdefault("ENDPOINT_NETWORKS", ["127.0.0.1"])
if _url:
    OUTBOX["ADMIN_URL"] = f"{_url.geturl()}/admin/"
CAPABILITIES = capabilities_setting(_values.waybill_capabilities, WAYBILL_DATA_DIR, demo=WAYBILL_DEMO)
ESCROW = _values.waybill_escrow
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
    "outbox.webhooks",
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
# Static files are served from the apps' own folders, so `collectstatic` is not needed.
WHITENOISE_USE_FINDERS = True

TIME_ZONE = _values.waybill_time_zone

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(message)s"}},
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["console"], "level": "WARNING"},
    "loggers": {
        "waybill": {"level": _values.waybill_log_level},
        # Django would mail each error to ADMINS, with its request; anyone could cause one with a wrong Host.
        "django": {"handlers": []},
        "django.request": {"level": "ERROR"},
        "waitress.queue": {"level": "ERROR"},
    },
}

WAYBILL_ERRORS = _env.errors
WAYBILL_WARNINGS = _env.warnings
