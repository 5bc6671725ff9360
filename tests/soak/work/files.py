"""Files that are written, replaced, renamed and trashed on a real WebDAV server, where a stranger has some too."""

import re
from collections import Counter
from posixpath import dirname

from outbox.core.budget import Budget
from outbox.files import api, cleanup, staging, sweeping
from outbox.files.backends.base import PRIVATE, UPLOADS
from outbox.files.models import PendingOp
from tests.soak.project import journal
from tests.soak.work.base import Violation, Work, differences, digest

FOLDER = "a folder"
# Few names, so that they are used again while earlier work on them is in doubt.
FILE_NAMES, FOLDER_NAMES = ("a.txt", "b.txt", "c é.txt"), ("x", "y")
# Each desk moves on to a new folder after so many changes, and the old one must stay as the faults left it.
DESKS, CHANGES_IN_A_FOLDER = ("left", "right"), 16
THEIRS = {f"shared/{number}.txt": f"the stranger's {number}".encode() for number in range(100)}


class Files(Work):
    name = "files"
    jobs = ("files.drain",)
    fault_rate = 0.2
    # In a long queue most changes are folded into each other, and never reach the remote.
    pace, backlog = 0.2, 16
    excused = (api.Unavailable, api.StagingError)

    def some_folder(self, rng):
        """The name of one of the folders in use, and all that is in it."""
        prefix = f"{rng.choice(DESKS)} desk "
        asked = [each for each in journal.read(self.name) if each["path"].startswith(prefix)]
        number = len(asked) // CHANGES_IN_A_FOLDER
        return f"{prefix}{number}", tree_after(asked[number * CHANGES_IN_A_FOLDER :])

    def ask(self, rng):
        cloud, (top, tree) = api.drive("cloud"), self.some_folder(rng)
        if not tree:
            return self.change("mkdir", top)
        folder = rng.choice([path for path in tree if tree[path] == FOLDER])
        # Rather one that the remote has, or a rename would mostly be folded into its upload.
        some = rng.choices([path for path in tree if path != top] or [top], k=3)
        old = next((path for path in some if cloud.stat(path).is_on_remote), some[0])
        file, subfolder = f"{folder}/{rng.choice(FILE_NAMES)}", f"{folder}/{rng.choice(FOLDER_NAMES)}"
        new, luck = subfolder if tree[old] == FOLDER else file, rng.random()
        content = rng.randbytes(rng.choice([100, 100, rng.randrange(200_000)]))
        if luck < 0.3 and "/" in old and tree.get(new) != FOLDER and not is_within(new, old):
            return self.change("rename", old, new)
        if 0.3 <= luck < 0.42 and "/" in old:
            return self.change("trash", old)
        if 0.42 <= luck < 0.55 and subfolder not in tree:
            return self.change("mkdir", subfolder)
        if luck > 0.9:
            # As an editor saves.
            cloud.write(f"{file}.tmp", content)
            cloud.rename(f"{file}.tmp", file)
            return journal.note(self.name, verb="write", path=file, value=digest(content))
        if luck > 0.86:
            # Over a file that the application has never seen.
            written = {each["path"] for each in journal.read(self.name)}
            file = next((path for path in THEIRS if path not in written), file)
        return self.change("write", file, content)

    def change(self, verb, path, *value):
        getattr(api.drive("cloud"), verb)(path, *value)
        journal.note(self.name, verb=verb, path=path, value=digest(*value) if verb == "write" else "".join(value))

    def between(self, rng, *, quiet):
        # The sweep races with live work. The rest of the hourly job waits, since it also wakes blocked operations.
        sweeping.sweep()
        if quiet and not PendingOp.objects.owed().exists():
            cleanup.tidy(Budget(10))
        elif not quiet and rng.random() < 0.15:
            self.read_back(rng)

    def read_back(self, rng):
        cloud, tree = api.drive("cloud"), self.some_folder(rng)[1]
        for path in rng.sample(list(tree), min(len(tree), 1)):
            if tree[path] == FOLDER:
                found, wanted = cloud.listdir(path), sorted(p[len(path) + 1 :] for p in tree if dirname(p) == path)
            else:
                with cloud.open(path) as file:
                    found, wanted = digest(file.read()), tree[path]
            assert found == wanted, f"{path} reads as {found}, not {wanted}"

    def owed(self):
        return [PendingOp.objects.owed()]

    def stored(self):
        done = Counter(PendingOp.objects.filter(state="done").values_list("kind", flat=True))
        return {"blobs": [blob.name for blob in staging.folder().glob("*")], "done": done}

    def serve(self, soak):
        # Here, since it brings boto3, which every restarted cluster would wait for.
        from tests.files.servers import WsgiDAV

        self.store = store = soak.stack.enter_context(WsgiDAV())
        for path, content in THEIRS.items():
            store.write(path, content)
        soak.add_remote("cloud", lambda: store.port, self, path=store.prefix, **store.settings)

    def lateness(self, request):
        # WebDAV has no way to keep a rename or a mkdir from landing after its repeat and later changes too.
        return 3 if UPLOADS.encode() in request.partition(b"\r\n")[0] else 0

    def heard(self):
        return {path: FOLDER if data is None else digest(data) for path, data in self.store.tree(private=True).items()}

    def check(self, asked, stored, heard):
        wanted = {"shared": FOLDER} | {path: digest(content) for path, content in THEIRS.items()}
        for path, content in tree_after(asked).items():
            wanted[path.replace(".txt", " (sync-conflict).txt") if path in THEIRS else path] = content
        found = {}
        for path, content in heard.items():
            if dirname(path) == UPLOADS:
                yield Violation("blob leaked", f"{path} is left on the remote")
            elif not is_within(path, PRIVATE):
                undated = re.sub(r"(?<=sync-conflict) \d+", "", path)
                found[path if undated in found else undated] = content
        yield from (Violation("files differ", line) for line in differences(wanted, found))
        yield from (Violation("blob leaked", f"{name} is left in the staging folder") for name in stored["blobs"])

    def count(self, asked, stored, heard):
        done = {f"{kind} done": stored["done"].get(kind, 0) for kind in PendingOp.Kind.values}
        return {"changes": len(asked), "rollbacks": stored["undone"], **done}


def is_within(path, top):
    return f"{path}/".startswith(f"{top}/")


def tree_after(changes):
    """What a disk would hold: by path, a digest or FOLDER."""
    tree = {}
    for change in changes:
        verb, top, value = change["verb"], change["path"], change["value"]
        if verb in {"write", "mkdir"}:
            tree[top] = value or FOLDER
            continue
        taken = {path: tree.pop(path) for path in list(tree) if is_within(path, top)}
        if verb == "rename":
            tree |= {value + path.removeprefix(top): content for path, content in taken.items()}
    return tree
