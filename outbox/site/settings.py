"""The standalone site. .env.example lists its variables."""

import zoneinfo
from pathlib import Path
from typing import Any

from outbox.conf import Q_CLUSTER as Q_CLUSTER
from outbox.conf import SQLITE_OPTIONS
from outbox.site.environment import Environment, private_folder, stored_secret_key
from outbox.site.identity import capabilities_setting

_env = Environment(Path(".env"))

WAYBILL_DEMO = _env.flag("WAYBILL_DEMO")
WAYBILL_HOST = _env.text("WAYBILL_HOST", "127.0.0.1")
WAYBILL_PORT = _env.text("WAYBILL_PORT", "8000")
WAYBILL_DATA_DIR = private_folder(Path(_env.text("WAYBILL_DATA_DIR", "waybill-data")).expanduser().resolve())
if WAYBILL_DEMO:
    WAYBILL_DATA_DIR = private_folder(WAYBILL_DATA_DIR / "demo")

DEBUG = False
SECRET_KEY = _env.text("WAYBILL_SECRET_KEY") or stored_secret_key(WAYBILL_DATA_DIR)
SECRET_KEY_FALLBACKS = _env.words("WAYBILL_SECRET_KEY_FALLBACKS")
_hosts = _env.hosts("WAYBILL_ALLOWED_HOSTS")
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]", WAYBILL_HOST, *_hosts]
# Behind a proxy that speaks TLS, forms come from https while we hear plain http.
CSRF_TRUSTED_ORIGINS = [f"https://{host}" for host in _hosts if host[0] not in ".*"]
# A browser shares cookies between ports, so the demo would log its user out of the real site.
SESSION_COOKIE_NAME = "waybill_demo" if WAYBILL_DEMO else "waybill"

# The demo never touches the real database or the real remotes.
_sqlite = {"ENGINE": "django.db.backends.sqlite3", "NAME": WAYBILL_DATA_DIR / "waybill.sqlite3"}
_database = (None if WAYBILL_DEMO else _env.database()) or _sqlite
if _database["ENGINE"] == _sqlite["ENGINE"]:
    _database["OPTIONS"] = SQLITE_OPTIONS
DATABASES = {"default": {"CONN_MAX_AGE": 600, "CONN_HEALTH_CHECKS": True, **_database}}

_pete = {} if WAYBILL_DEMO else _env.pete()
OUTBOX = {
    "REMOTES": {} if WAYBILL_DEMO else _env.json_object("WAYBILL_REMOTES") | _pete,
    "ALLOWED_NETWORKS": _env.words("WAYBILL_ALLOWED_NETWORKS"),
    "STAGING_DIR": (None if WAYBILL_DEMO else _env.text("WAYBILL_STAGING_DIR")) or WAYBILL_DATA_DIR / "staging",
    "NODE": "demo" if WAYBILL_DEMO else _env.text("WAYBILL_NODE") or None,
}
CAPABILITIES = capabilities_setting(_env, WAYBILL_DATA_DIR, demo=WAYBILL_DEMO)
ESCROW: dict[str, Any] = (
    {"REMOTES": ["practice"], "REVIEW_ABOVE": 1000} if WAYBILL_DEMO else _env.json_object("WAYBILL_ESCROW")
)
if _pete and isinstance(ESCROW.setdefault("REMOTES", []), list):
    ESCROW["REMOTES"] += ["pete"]

INSTALLED_APPS = [
    "outbox.site",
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
]
MIDDLEWARE = [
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
        "DIRS": [] if (_package / "templates").is_dir() else [_package.parents[1] / "templates"],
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

_level = _env.choice("WAYBILL_LOG_LEVEL", "INFO", {"INFO", "WARNING", "ERROR"}, "INFO, WARNING or ERROR")
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(message)s"}},
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["console"], "level": "WARNING"},
    "loggers": {
        "waybill": {"level": _level},
        "django.request": {"level": "ERROR"},
        "waitress.queue": {"level": "ERROR"},
    },
}

WAYBILL_ERRORS = _env.errors
WAYBILL_WARNINGS = _env.warnings
