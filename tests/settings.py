"""A host project: its own user model, its own admin site, ATOMIC_REQUESTS, and a zone with summer time."""

import django

from outbox.conf import Q_CLUSTER, SQLITE_OPTIONS

SECRET_KEY = "for the tests only"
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
    "tests.host",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.auth.middleware.LoginRequiredMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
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
# conftest.py points this at a file, or at PostgreSQL.
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": ":memory:",
        "OPTIONS": SQLITE_OPTIONS,
        "ATOMIC_REQUESTS": True,
    }
}
AUTH_USER_MODEL = "host.Member"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
ROOT_URLCONF = "tests.host.urls"
STATIC_URL = "static/"
TIME_ZONE = "America/St_Johns"
Q_CLUSTER = {**Q_CLUSTER}
if django.VERSION >= (6, 1):
    # As `startproject` has it. The EMAIL_ settings can then not even be read.
    MAILERS = {"default": {"BACKEND": "django.core.mail.backends.console.EmailBackend"}}
