import json
from pathlib import Path

import environ

from outbox.conf import Q_CLUSTER, SQLITE_OPTIONS
from tests.soak.project import HOME, INBOX_SECRET

SOAK = json.loads(Path("soak.json").read_text())

SECRET_KEY = "for the soak only"
ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "tests.soak.project.application"
INSTALLED_APPS = ["django_q", "outbox", "outbox.files", "outbox.documents", "escrow", "capabilities"]
INSTALLED_APPS += ["outbox.webhooks", "tests.soak.project"]
SQLITE = {"ENGINE": "django.db.backends.sqlite3", "NAME": Path("db.sqlite3").resolve(), "OPTIONS": SQLITE_OPTIONS}
DATABASES = {"default": environ.Env.db_url_config(SOAK["database"]) if SOAK["database"] else SQLITE}
if SOAK["database"]:
    DATABASES["default"] |= {"CONN_HEALTH_CHECKS": True, "OPTIONS": {"pool": {"max_size": 24, "timeout": 10}}}
DATABASES["default"]["ATOMIC_REQUESTS"] = True
Q_CLUSTER = {**Q_CLUSTER, "workers": 2, "timeout": 30, "retry": 40}
OUTBOX = {"NODE": SOAK["node"], "REMOTES": SOAK["remotes"], "STAGING_DIR": str(Path("staging").resolve())}
OUTBOX["ENDPOINT_NETWORKS"] = ["127.0.0.1"]
if SOAK["node"] == HOME:
    BILLING = {"SCHEME": "standard", "SECRETS": [INBOX_SECRET], "HANDLER": "tests.soak.work.inbox.handle"}
    OUTBOX["SOURCES"] = {"billing": BILLING | {"TIMEOUT": 2, "RETRY": {"BASE": 0.2, "CAP": 2, "ATTEMPTS": 100}}}
    # Nobody reviews crossings here, and in a long run the cash-outs may outgrow any limit.
    ESCROW = {"REMOTES": ["casino"], "MAX_EXPOSURE": None}
    CAPABILITIES = {
        "SIGNING_KEY": "z3u2VVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVV",
        "REGISTRY": "registry",
        "REGISTRY_DID": "did:web:registry.example",
    }
