import re

from django.test import TestCase

from outbox.core.budget import Budget
from outbox.files import kinds, testing
from outbox.files.backends.base import Offline
from outbox.files.models import Conflict, PendingOp

CHANGES = {"put", "mkdir", "move"}


class Tap:
    """Notes each call of a real back end, and runs a test's code before or after one."""

    def __init__(self):
        self.calls = []
        self._once = []
        self.stop_refusing()

    def before(self, method, action):
        self._once.append(("before", method, action))

    def after(self, method, action):
        """The action runs after the remote has made the change, and before the back end returns."""
        self._once.append(("after", method, action))

    def refuse(self, method, error, path=None):
        """Every time, until `stop_refusing`."""

        def watch(when, called, paths):
            if called == method and path in {None, *paths}:
                raise error

        self.watch = watch

    def stop_refusing(self):
        self.watch = lambda when, method, paths: None

    def changes(self):
        return [call for call in self.calls if call[0] in CHANGES and ".waybill" not in call[1]]

    def around(self, backend):
        return _Tapped(self, backend)

    def notice(self, when, method, paths):
        for entry in self._once:
            if entry[:2] == (when, method):
                self._once.remove(entry)
                entry[2]()
                break
        self.watch(when, method, paths)


class _Tapped:
    def __init__(self, tap, backend):
        self.tap, self.backend, self.coarse_versions = tap, backend, backend.coarse_versions

    def __getattr__(self, method):
        def call(*arguments, **options):
            paths = [each for each in arguments if isinstance(each, str)]
            self.tap.calls.append((method, *paths))
            self.tap.notice("before", method, paths)
            answer = getattr(self.backend, method)(*arguments, **options)
            self.tap.notice("after", method, paths)
            return answer

        return call


def raising(error):
    def action():
        raise error

    return action


lose_the_answer = raising(Offline("Timed out after 15 s", in_doubt=True))


def committing():
    """In a test's transaction, run what waits for a commit."""
    return TestCase.captureOnCommitCallbacks(execute=True)


def run_once():
    """One run of the drain. Unlike `testing.drain`, it leaves what is not due."""
    with committing():
        return kinds.drain(Budget(30))


def drains(count=4):
    for _ in range(count):
        testing.drain()


def synced(drive, **files):
    """Put files on the remote through the drive. `__` in a name is a slash."""
    drive.listdir()
    for path, content in files.items():
        drive.write(path.replace("__", "/"), content)
    run_once()
    assert not drive.pending()


def read(drive, path):
    with drive.open(path) as file:
        return file.read()


def view(drive, folder=""):
    """All that a caller sees, in the form of a store's `tree()`."""
    found = {}
    for node in drive.scandir(folder):
        path = f"{folder}/{node.name}".lstrip("/")
        found |= {path: None} | view(drive, path) if node.is_folder else {path: read(drive, path)}
    return found


def plain(tree):
    """With the seconds of conflict names left out."""
    return {re.sub(r"\(sync-conflict \d{10}\)", "(!)", path): data for path, data in tree.items()}


def owed():
    return [(op.kind, op.node.path) for op in PendingOp.objects.owed().order_by("pk")]


def the_op(**lookups):
    return PendingOp.objects.owed().get(**lookups)


def conflicts():
    return [(each.cause, each.path) for each in Conflict.objects.order_by("pk")]


def trashed(store):
    """The content of each file in the remote's trash."""
    private = store.tree(private=True)
    return sorted(data for path, data in private.items() if path.startswith(".waybill/trash/") and data is not None)


def blobs(staging):
    return sorted(path.read_bytes() for path in staging.iterdir()) if staging.exists() else []
