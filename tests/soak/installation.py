"""One installation of the soak's project: its application's process, and its clusters."""

import contextlib
import json
import os
import re
import signal
import time
from collections import Counter
from urllib.request import ProxyHandler, build_opener

from tests.support.processes import Child, Folder, is_running

# Seconds within which work must resume, and a cluster that has ended must have no process left.
RECOVERY = 60
# The shell survives a SIGTERM to its group.
RESTART_LOOP = 'trap : TERM; while :; do "$@"; echo "qcluster exited with $?"; done'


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

    def silent_for(self):
        """Seconds since one of its clusters last started a run."""
        path = self.path / "last run"
        return time.time() - path.stat().st_mtime if path.exists() else 0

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
    """Plain `qcluster` in a restart loop. Its children each keep a note of what they are doing."""

    def __init__(self, installation, machine=0):
        command = ["sh", "-c", RESTART_LOOP, "sh", *installation.command, "qcluster"]
        self.loop = Child(command, cwd=installation.path, env=installation.env | {"SOAK_MACHINE": str(machine)})
        installation.children.append(self.loop)
        self.notes = installation.path / "workers" / str(self.loop.process.pid)
        # The exit statuses that the soak has caused, and the children that each end left, with its time.
        self.statuses, self.left = [], []
        self.ended = set()

    def owns(self, pid):
        with contextlib.suppress(ProcessLookupError):
            return os.getpgid(pid) == self.loop.process.pid

    def supervisor(self):
        """The id of the main process, once it has a child."""
        running = (int(each.name) for each in self.notes.glob("[0-9]*"))
        return next((pid for pid in running if pid not in self.ended and self.owns(pid)), None)

    def children(self):
        """By process id, what each is doing: a job's name, TASK, PUSHER, or "" if it is idle."""
        found = {}
        for note in sorted(self.notes.glob(f"{self.supervisor()}/[0-9]*")):
            if self.owns(int(note.name)):
                found[int(note.name)] = note.read_text()
            else:
                note.unlink()
        return found

    def signal(self, pid, number):
        """Returns whether that process was still there."""
        with contextlib.suppress(ProcessLookupError):
            if self.owns(pid):
                os.kill(pid, number)
                return True
        return False

    def end(self, number, *, whole):
        """Signal the main process, or the whole cluster. Returns whether it was running."""
        if not (main := self.supervisor()):
            return False
        children = list(self.children())
        self.ended.add(main)
        self.statuses.append(0 if number == signal.SIGTERM else 128 + number)
        self.left.append((time.monotonic(), children))
        if whole and number == signal.SIGTERM:
            os.killpg(self.loop.process.pid, number)
        else:
            for pid in [main, *children] if whole else [main]:
                self.signal(pid, number)
        return True

    def orphans(self):
        """The processes that have outlived their cluster for too long. Each is reported once."""
        while self.left and time.monotonic() > self.left[0][0] + RECOVERY:
            yield from (pid for pid in self.left.pop(0)[1] if self.owns(pid) and is_running(pid))

    def unasked_exits(self):
        exits = map(int, re.findall(r"(?m)^qcluster exited with (\d+)", self.loop.output))
        return Counter(exits) - Counter(self.statuses)
