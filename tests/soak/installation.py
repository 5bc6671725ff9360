"""One installation of the soak's project: its application's process, and its clusters."""

import contextlib
import json
import os
import time
from urllib.request import ProxyHandler, build_opener

from tests.support.processes import Folder

# Seconds without a new pass before a cluster that has lost a worker is taken to hang.
SILENCE = 5


class Installation(Folder):
    def __init__(self, path):
        path.mkdir()
        super().__init__(path, ["-m", "django"], DJANGO_SETTINGS_MODULE="tests.soak.project.settings", no_proxy="*")
        self.clusters = []

    def configure(self, **values):
        (self.path / "soak.json").write_text(json.dumps(values))

    def start_application(self, *, migrate=False):
        code = f"from tests.soak.project.application import main; main(migrate={migrate})"
        self.application = self.start("shell", "-v", 0, "-c", code)

    def restart_application(self):
        self.end(self.application)
        (self.path / "port").unlink(missing_ok=True)
        self.start_application()

    def end(self, child):
        """Kill it, and forget it: its id may soon be someone else's."""
        child.kill()
        self.children.remove(child)

    def port(self):
        """None until the application listens."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int((self.path / "port").read_text())

    def is_up(self):
        assert self.application.process.poll() is None, self.application.output
        return bool(self.port())

    def quieten(self):
        (self.path / "quiet").touch()

    def get(self, page):
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{self.port()}/{page}", timeout=120) as reply:
            return json.load(reply)

    def exceptions(self):
        """What its processes have logged that an absent database does not explain."""
        path = self.path / "exceptions"
        return path.read_text().splitlines() if path.exists() else []


class Cluster:
    """A `qcluster`, whose workers each keep a note of what they are doing."""

    def __init__(self, installation):
        self.installation = installation
        self.start()

    def start(self):
        self.child = self.installation.start("qcluster")
        self.notes = self.installation.path / "workers" / str(self.child.process.pid)
        self.lost_a_worker_at = None

    def restart(self):
        self.installation.end(self.child)
        for note in self.notes.glob("*"):
            note.unlink()
        self.start()

    def owns(self, pid):
        with contextlib.suppress(ProcessLookupError):
            return os.getpgid(pid) == self.child.process.pid

    def workers(self):
        """By process id, the job that each is running, or "" if it is idle."""
        notes = {int(note.name): note for note in self.notes.glob("[0-9]*")}
        return {pid: note.read_text() for pid, note in sorted(notes.items()) if self.owns(pid)}

    def signal(self, pid, number):
        """Returns whether that worker was still there."""
        with contextlib.suppress(ProcessLookupError):
            if self.owns(pid):
                os.kill(pid, number)
                return True
        return False

    def bury(self, pid):
        """Returns the job that a killed worker was running."""
        note, self.lost_a_worker_at = self.notes / str(pid), time.time()
        job = note.read_text()
        note.unlink()
        return job

    @property
    def last_pass_at(self):
        with contextlib.suppress(FileNotFoundError):
            return (self.notes / "pass").stat().st_mtime

    @property
    def has_exited(self):
        return self.child.process.poll() is not None

    @property
    def hangs(self):
        """An idle worker may die holding django-q2's queue. Silence with no such excuse is left to be found out."""
        lost_at, passed_at = self.lost_a_worker_at, self.last_pass_at or 0
        return bool(lost_at) and passed_at < lost_at + SILENCE and time.time() - max(passed_at, lost_at) > SILENCE
