"""Someone else's Django project, with only django_q and outbox installed."""

import json
import textwrap

from tests.support.databases import copy_postgres_template, copy_template, query
from tests.support.processes import Folder, until

SETTINGS = """
import environ
from outbox.conf import Q_CLUSTER, SQLITE_OPTIONS

SECRET_KEY = "another project"
INSTALLED_APPS = ["django_q", "outbox"]
DATABASES = {{"default": environ.Env.db_url_config({url!r})}}
if {url!r}.startswith("sqlite"):
    DATABASES["default"]["OPTIONS"] = SQLITE_OPTIONS
OUTBOX = {{"REMOTES": {remotes!r}}}
"""
PRELUDE = "import json\nfrom django.db import transaction\nfrom outbox.api import *\nfrom outbox.models import *\n"


class Project(Folder):
    def __init__(self, path, database_url=None):
        super().__init__(path, ["-m", "django"], DJANGO_SETTINGS_MODULE="settings", PYTHONDONTWRITEBYTECODE="1")
        self.url = database_url or f"sqlite:///{self.path}/db.sqlite3"

    def configure(self, remotes, settings=""):
        if self.url.startswith("sqlite") and not (self.path / "db.sqlite3").exists():
            copy_template("project", self.path / "db.sqlite3", lambda folder: Project(folder).migrate({}))
        elif not self.url.startswith("sqlite") and not self.count("pg_tables WHERE schemaname = 'public'"):
            copy_postgres_template("project", self.url, lambda url: Project(self.path, url).migrate({}))
        self.migrate(remotes, settings)

    def migrate(self, remotes, settings=""):
        (self.path / "settings.py").write_text(SETTINGS.format(url=self.url, remotes=remotes) + settings)
        self.manage("migrate")
        return self.path / "db.sqlite3"

    def _shell(self, code):
        return "shell", "-v", "0", "-c", PRELUDE + textwrap.dedent(code)

    def run(self, code, **options):
        """Run Python in the project, and return the JSON that it prints."""
        return json.loads(self.manage(*self._shell(code), **options).stdout or "null")

    def spawn(self, code):
        return self.start(*self._shell(code))

    def cluster(self):
        return self.start("qcluster")

    def query(self, sql):
        return query(self.url, sql)

    def count(self, rows):
        return self.query(f"SELECT count(*) FROM {rows}")[0][0]

    def wait_until_beating(self):
        until(lambda: not self.count("outbox_heartbeat WHERE beat_at IS NULL"))

    def wait_until_nothing_is_owed(self):
        until(lambda: not self.count("outbox_message WHERE finished_at IS NULL"))
