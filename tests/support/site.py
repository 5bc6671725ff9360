"""The standalone site, run through manage.py."""

import json
import re

from tests.support.databases import copy_template, query
from tests.support.processes import ROOT, Folder, until


class Site(Folder):
    def __init__(self, path, **variables):
        super().__init__(path, [ROOT / "manage.py"], **variables)

    def migrated(self, *folders):
        """Start with migrated databases in these folders of the data folder."""
        for folder in folders:
            copy_template("site", self.path / "waybill-data" / folder / "waybill.sqlite3", _migrate)
        return self

    def up(self, *arguments):
        """Start it on a free port. The child gets `url`, and `password` if one was shown."""
        child = self.start("up", "--port", 0, *arguments)
        until(lambda: "Ctrl-C stops it" in child.output or child.process.poll() is not None)
        assert child.process.poll() is None, child.output
        child.url = re.search(r"http://[^/]+", child.output)[0]
        child.password = "".join(re.findall(r"with the password (\S+)", child.output))
        return child

    def query(self, sql):
        return query(self.env.get("DATABASE_URL", f"sqlite:///{self.path}/waybill-data/waybill.sqlite3"), sql)

    def setting(self, expression):
        code = f"import json; from django.conf import settings; print(json.dumps(settings.{expression}, default=str))"
        return json.loads(self.manage("shell", "-v", 0, "-c", code).stdout)


def _migrate(folder):
    Site(folder).manage("migrate")
    return folder / "waybill-data/waybill.sqlite3"
