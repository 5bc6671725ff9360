"""What every store has in common, and the simplest of them: a folder."""

import os
import shutil
import socket
import tempfile
from pathlib import Path

from outbox.files.backends.base import PRIVATE
from outbox.transport.endpoint import Endpoint
from tests.support.processes import Child, free_port, until

USERNAME = "waybill"
PASSWORD = "correct-horse-battery-staple"


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Store:
    """A drive whose files lie in `root`. `stop` and `start` make an outage, which keeps the address and the data."""

    # Why it cannot run on this machine, if it cannot.
    missing = ""
    # Under this name the server keeps data of its own in each folder.
    own_name = ""

    def lists(self, name):
        return True

    def __enter__(self):
        self.home = Path(tempfile.mkdtemp(prefix="waybill-store-"))
        self.root = self.home / "the drive"
        self.root.mkdir()
        self.running = False
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self.home)

    @property
    def endpoint(self):
        return Endpoint(**{name.lower(): value for name, value in self.settings.items()})

    def prepare(self):
        pass

    def start(self):
        if not self.running:
            self.come_up()
            self.running = True

    def stop(self):
        if self.running:
            self.running = False
            self.go_down()

    def clear(self):
        for path in list(self.root.iterdir()):
            self.remove(path.name)

    def write(self, path, data):
        self.mkdir(path.rpartition("/")[0])
        (self.root / path).write_bytes(data)

    def mkdir(self, path):
        (self.root / path).mkdir(parents=True, exist_ok=True)

    def remove(self, path):
        found = self.root / path
        if found.is_dir() and not found.is_symlink():
            shutil.rmtree(found)
        else:
            found.unlink()

    def tree(self, private=False):
        """{path: its bytes, or None for a folder}"""
        found = {}
        for folder, folders, files in os.walk(self.root):
            here = Path(folder).relative_to(self.root)
            folders[:], files = ([name for name in names if name != self.own_name] for names in (folders, files))
            if not private and not here.parts and PRIVATE in folders:
                folders.remove(PRIVATE)
            found |= {str(here / name): None for name in folders}
            for name in files:
                try:
                    found[str(here / name)] = Path(folder, name).read_bytes()
                except FileNotFoundError:
                    # It was moved while we looked.
                    continue
        return found


class Folder(Store):
    def prepare(self):
        self.settings = {"URL": self.root.as_uri(), "USERNAME": "", "PASSWORD": ""}
        self.mounted = self.root

    def come_up(self):
        self.root = self.root.rename(self.mounted)

    def go_down(self):
        self.root = self.root.rename(self.home / "unmounted")


class Server(Store):
    """A store with a process of its own."""

    prefix = ""
    child = None

    def __enter__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}{self.prefix}"
        self.settings = {"URL": self.url, "USERNAME": USERNAME, "PASSWORD": PASSWORD}
        return super().__enter__()

    def __exit__(self, *exc_info):
        self.end()
        super().__exit__()

    def launch(self):
        environment = {"PATH": os.environ.get("PATH", os.defpath), "HOME": str(self.home), "LC_ALL": "C.UTF-8"}
        self.child = Child(self.command(), cwd=self.home, env=environment)
        until(lambda: self.child.process.poll() is not None or self.answers())
        assert self.child.process.poll() is None, self.child.output

    def answers(self):
        return listens(self.port)

    def come_up(self):
        self.launch()

    def go_down(self):
        self.end()
        until(lambda: not listens(self.port))

    def end(self):
        child, self.child = self.child, None
        if child:
            child.kill()
