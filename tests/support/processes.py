"""Real child processes."""

import atexit
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Seconds to wait for what must come. Only a test that fails waits so long, so a loaded machine gets plenty.
PATIENCE = 120
PYTHONPATH = [str(ROOT)]


def find_program(*names):
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin"])
    return next(filter(None, (shutil.which(name, path=path) for name in names)), None)


def free_port():
    """A port that refuses connections until a server is told to use it. On Linux it is reserved for that."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    if sys.platform == "linux":
        atexit.register(holder.close)
    else:
        holder.close()
    return port


def until(condition, timeout=PATIENCE):
    """Poll until another process makes the condition true, and return its value."""
    asked = started = time.monotonic()
    while not (value := condition()):
        assert time.monotonic() < started + timeout, f"still not so after {timeout} s"
        # A costly check, such as loading a page, must leave CPU time for the process that it waits for.
        time.sleep(min(max(2 * (time.monotonic() - asked), 0.05), 0.6))
        asked = time.monotonic()
    return value


def clean_environment(**variables):
    ours = ("WAYBILL_", "DJANGO_", "PETE_", "FEATURE_PETE", "DATABASE_URL")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return inherited | {"PYTHONPATH": os.pathsep.join(PYTHONPATH), "PYTHONUNBUFFERED": "1"} | variables


class Child:
    """A process in a group of its own, with its output in a file."""

    def __init__(self, command, *, cwd, env):
        self.log = Path(cwd) / f"child-{time.monotonic_ns()}.log"
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                command, cwd=cwd, env=env, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
            )

    @property
    def output(self):
        return self.log.read_text()

    def descendants(self):
        """Process ids, each generation oldest first."""
        listing = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True, check=True).stdout
        pairs = [tuple(map(int, line.split())) for line in listing.splitlines()]
        found = [self.process.pid]
        for parent in found:
            found += [pid for pid, ppid in pairs if ppid == parent]
        return found[1:]

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.wait()

    def wait(self):
        return self.process.wait(PATIENCE)

    def kill(self):
        """kill -9 for it and all that it started."""
        strays = self.descendants() if self.process.poll() is None else []
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for pid in strays:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()


def command_of(pid):
    return subprocess.run(["ps", "-ww", "-o", "args=", "-p", str(pid)], capture_output=True, text=True).stdout


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


class Folder:
    """A folder in which manage.py is run. Leaving it kills whatever was started there."""

    def __init__(self, path, manage, **variables):
        self.path = Path(path)
        self.command = [sys.executable, *manage]
        self.env = clean_environment(**variables)
        self.children = []

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for child in self.children:
            child.kill()

    def manage(self, *arguments, check=True, timeout=PATIENCE, **options):
        command = [*self.command, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=self.path, env=self.env, capture_output=True, text=True, timeout=timeout, **options
        )
        assert not (check and done.returncode), done.stderr
        return done

    def start(self, *arguments):
        self.children.append(Child([*self.command, *map(str, arguments)], cwd=self.path, env=self.env))
        return self.children[-1]
