"""What one measure on one database works with. Leaving it ends every process and drops every database."""

import contextlib
import functools
import shutil
import sys
import tempfile

from tests.benchmarks import report
from tests.benchmarks.arrivals import Receiver
from tests.support.processes import Folder
from tests.support.project import Project

SETTINGS = "INSTALLED_APPS += {apps!r}\nDATABASES['default']['CONN_MAX_AGE'] = 600\n"


@functools.cache
def _migrated(database, apps):
    url = database.create()
    with tempfile.TemporaryDirectory() as folder:
        Project(folder, url).migrate({}, SETTINGS.format(apps=apps))
    return url


class Rig(contextlib.ExitStack):
    def __init__(self, database, options):
        super().__init__()
        self.database, self.options = database, options
        self.on_postgres = database.name == "PostgreSQL"
        self.row = functools.partial(report.row, database.name)

    def part(self):
        """A rig for what must end before the measure does."""
        return Rig(self.database, self.options)

    def scaled(self, count, *, least=20):
        return max(round(count * self.options.scale), least)

    def folder(self):
        path = tempfile.mkdtemp(prefix="waybill-bench-")
        self.callback(shutil.rmtree, path)
        return path

    def new_database(self):
        url = self.database.create()
        self.callback(self.database.drop, url)
        return url

    def program(self, module):
        """Runs a module as the main one of a process."""
        return self.enter_context(Folder(self.folder(), ["-m", module]))

    def receiver(self, delay, ports=1):
        return Receiver(self.program("tests.benchmarks.receiver"), delay, ports)

    def project(self, remotes, settings="", *, apps=()):
        url = self.new_database()
        self.database.copy(_migrated(self.database, apps), url)
        project = self.enter_context(Project(self.folder(), url))
        project.migrate(remotes, SETTINGS.format(apps=apps) + settings)
        return project

    def in_turns(self, trials):
        """Run each trial once and then each again, so that a change in the machine's speed falls on all alike."""
        results = {name: [] for name in trials}
        for _ in range(self.options.runs):
            for name, trial in trials.items():
                results[name].append(trial())
                self.say(f"{name}: {results[name][-1]}")
        return results

    def say(self, text):
        if self.options.verbose:
            print(f"  {text}", file=sys.stderr, flush=True)
