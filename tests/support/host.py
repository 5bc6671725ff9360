"""The database of tests/settings.py. It is migrated once in a round, and each of pytest's workers gets a copy."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.databases import copy_template, locked_template
from tests.support.postgres import Postgres
from tests.support.processes import Folder

SETTINGS = """
import environ
from tests.settings import *

DATABASES["default"].update(environ.Env.db_url_config({url!r}))
if not {url!r}.startswith("sqlite"):
    DATABASES["default"]["OPTIONS"] = {{}}
"""
# As in pytest's own filterwarnings.
STRICT = [f"-Werror::{kind}Warning" for kind in ("Deprecation", "PendingDeprecation", "Runtime")]


def _migrate(url):
    with tempfile.TemporaryDirectory() as path:
        Path(path, "settings.py").write_text(SETTINGS.format(url=url))
        Folder(path, [*STRICT, "-m", "django"], DJANGO_SETTINGS_MODULE="settings").manage("migrate", "--skip-checks")


def copy_sqlite(target):
    def make(folder):
        _migrate(f"sqlite:///{folder}/db.sqlite3")
        return folder / "db.sqlite3"

    copy_template("host", target, make)


class MigratedPostgres(Postgres):
    """A server that starts with the migrated database."""

    database = "test_waybill"

    def make_data(self):
        data = self.folder / "data"
        with locked_template("host-postgres") as template:
            if not template.exists():
                super().make_data()
                self._control("start")
                try:
                    _migrate(self.new_database(self.database))
                finally:
                    self._control("stop")
                shutil.move(data, template)
            shutil.copytree(template, data)
        if self.account:
            subprocess.run(["chown", "-R", "{user}:{group}".format(**self.account), data], check=True)
