"""Random changes, drains, outages and crashes, against a plain model."""

import contextlib
import itertools
import os
import random

import pytest

from outbox.files import api, signals, testing, tree
from outbox.files.backends.base import TRASH, Failed, Offline
from outbox.files.models import Conflict, Node, PendingOp
from outbox.files.reader import Reader
from tests.files.support import CHANGES, blobs, committing, read, run_once, trashed, view
from tests.support.helpers import shared_out

pytestmark = pytest.mark.thorough

# Two differ only in letter case, and must stay two on these servers.
NAMES = ["a", "A", "c.txt"]
# More with, say, FILES_SEEDS=500.
SEEDS = int(os.environ.get("FILES_SEEDS", 10))


def beneath(path, top):
    return f"{path}/".startswith(f"{top}/")


class World:
    """A caller and a drain. While a step is in flight, the caller may act and anything may go wrong."""

    def __init__(self, seed, drive, tap, clock):
        self.random, self.drive, self.clock = random.Random(seed), drive, clock
        self.serial = itertools.count()
        self.calm, self.depth, self.down = True, 0, False
        self.log = []
        tap.watch = self.on_call

    def path(self):
        return "/".join(self.random.choices(NAMES, k=self.random.choice([1, 1, 2, 2, 3])))

    def content(self, whose="ours"):
        # All of one size, so that only a version or the bytes can tell two apart.
        return f"{whose:6}{next(self.serial):06}".encode()

    def on_call(self, when, method, paths):
        if self.down:
            raise Offline("Connection refused")
        if self.calm or method not in CHANGES:
            return
        self.log.append((when, method, *paths))
        luck = self.random.random()
        if luck < 0.2:
            self.calmly(self.act)
        elif luck < 0.24:
            self.log.append("timeout")
            raise Offline("Timed out", in_doubt=True)
        elif luck < 0.27 and when == "before":
            self.log.append("refusal")
            raise Failed("HTTP 500")
        elif luck < 0.33 and when == "after" and not self.depth:
            # This worker is as good as dead: its lease runs out, and another takes over.
            self.log.append("crash")
            self.depth += 1
            self.calmly(self.act)
            self.clock.shift(26)
            self.calmly(run_once)
            self.depth -= 1

    def calmly(self, action):
        was, self.calm = self.calm, True
        try:
            return action()
        finally:
            self.calm = was

    def run(self, steps):
        self.drive.listdir()
        for _ in range(steps):
            luck = self.random.random()
            if luck < 0.78:
                self.act()
            elif luck < 0.82:
                self.down = not self.down
            else:
                self.log.append("drain")
                self.clock.shift(self.random.choice([0, 3, 9]))
                self.calm = False
                run_once()
                self.calm = True
        self.down = False
        for _ in range(20):
            testing.drain()
            if not self.drive.pending():
                break
            # A request that got no answer is in doubt for an hour.
            self.clock.shift(1000)
        assert list(PendingOp.objects.owed().values_list("kind", "path", "waits_for", "last_error")) == []

    def call(self, method, *arguments):
        self.log.append((method, *arguments))
        with committing():
            return getattr(self.drive, method)(*arguments)


class Alone(World):
    """Nobody else writes, so the model says what every call and every read must come to."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.model = {}

    def act(self):
        self.random.choice([self.write] * 4 + [self.rename] * 3 + [self.mkdir, self.swap, self.trash, self.look])()

    def known(self):
        return self.random.choice(sorted(self.model) or ["a"])

    def parents(self, path):
        return [path[:at] for at, letter in enumerate(path) if letter == "/"]

    def expect(self, allowed, method, *arguments):
        if allowed:
            self.call(method, *arguments)
        else:
            with pytest.raises(api.FileError):
                self.call(method, *arguments)
        return allowed

    def is_clear_above(self, path):
        return all(self.model.get(parent) is None for parent in self.parents(path))

    def write(self):
        path, content = self.random.choice([self.path, self.known])(), self.content()
        if self.expect(self.is_clear_above(path) and self.model.get(path, b"") is not None, "write", path, content):
            self.model |= dict.fromkeys(self.parents(path)) | {path: content}

    def mkdir(self):
        path = self.path()
        if self.expect(self.is_clear_above(path) and self.model.get(path) is None, "mkdir", path):
            self.model |= dict.fromkeys([*self.parents(path), path])

    def rename(self, old=None, new=None):
        old, new = old or self.known(), new or self.random.choice([self.path, self.path, self.known])()
        if old == new:
            return
        replaces = new not in self.model or None not in (self.model.get(old), self.model[new])
        allowed = old in self.model and not beneath(new, old) and self.is_clear_above(new) and replaces
        if self.expect(allowed, "rename", old, new):
            moved = {new + path[len(old) :]: self.model.pop(path) for path in list(self.model) if beneath(path, old)}
            self.model |= dict.fromkeys(self.parents(new)) | moved

    def swap(self):
        one, other = self.known(), self.known()
        if not beneath(one, other) and not beneath(other, one):
            for old, new in ((one, "spare"), (other, one), ("spare", other)):
                self.rename(old, new)

    def trash(self):
        top = self.known()
        if self.expect(top in self.model, "trash", top):
            self.model = {path: data for path, data in self.model.items() if not beneath(path, top)}

    def look(self):
        path = self.path()
        self.log.append(("look", path))
        assert self.drive.exists(path) == (path in self.model)
        if not self.down:
            assert view(self.drive) == self.model


class Shared(World):
    """Someone else writes too. No bytes may vanish but those that their own author's side has let go of."""

    def __init__(self, store, *arguments):
        super().__init__(*arguments)
        self.store = store
        # Ours by node; theirs; and what they have destroyed themselves.
        self.ours, self.theirs, self.destroyed = {}, set(), set()

    def act(self):
        try:
            self.random.choice(
                [self.write] * 3 + [self.rename, self.rename, self.trash] + [self.stranger] * 3 + [self.settle]
            )()
        except api.FileError:
            self.log.append("refused")
        live = set(Node.objects.filter(removed_at=None).values_list("pk", flat=True))
        self.ours = {pk: content for pk, content in self.ours.items() if pk in live}

    def known(self):
        return self.random.choice(sorted(node.path for node in Node.objects.filter(removed_at=None)))

    def write(self):
        content = self.content()
        self.ours[self.call("write", self.random.choice([self.path, self.known])(), content).pk] = content

    def rename(self):
        old = self.known()
        pk = self.drive.stat(old).pk
        node = self.call("rename", old, self.path())
        if pk in self.ours:
            self.ours[node.pk] = self.ours.pop(pk)

    def trash(self):
        self.call("trash", self.known())

    def settle(self):
        self.log.append("settle")
        with committing():
            api.settle(Conflict.objects.all(), self.random.choice(["both", "ours", "theirs"]), actor="ann")

    def stranger(self):
        before = self.store.tree()
        path = self.random.choice([self.path(), *sorted(before)])
        above = [path[:at] for at, letter in enumerate(path) if letter == "/"]
        self.log.append(("stranger", path))
        if path in before and (before[path] is None or self.random.random() < 0.3):
            self.store.remove(path)
        elif all(before.get(folder) is None for folder in above):
            self.store.write(path, content := self.content("theirs"))
            self.theirs.add(content)
        self.destroyed |= set(before.values()) - set(self.store.tree().values())


class Contested(Shared):
    """Both write to two names, and staff settle. A side goes only as staff saw it, and only while the other exists."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        # By conflict, the bytes of each side when staff last heard of it, and those that they chose to trash.
        self.shown, self.going = {}, {}
        self.checked, self.wrongly_trashed = set(), []

    def path(self):
        return self.random.choice(NAMES[:2])

    def act(self):
        moves = [self.collide, self.save_again, self.edit_a_side, self.delete_a_side, self.look, *[self.settle] * 4]
        with contextlib.suppress(api.FileError):
            self.random.choice(moves)()

    def collide(self):
        self.call("write", path := self.path(), self.content())
        self.edit(path)
        self.clock.shift(3)
        run_once()

    def save_again(self):
        with contextlib.suppress(api.NotFound):
            read(self.drive, path := self.path())
        self.call("write", path, self.content())

    def edit(self, path):
        self.log.append(("stranger writes", path))
        self.store.write(path, self.content("theirs"))

    def edit_a_side(self):
        self.edit(self.random.choice([self.path(), *sorted(self.store.tree())]))

    def delete_a_side(self):
        for path in self.random.sample(sorted(self.store.tree()), min(len(self.store.tree()), 1)):
            self.log.append(("stranger deletes", path))
            self.store.remove(path)

    def look(self):
        self.call("listdir")

    def bytes_of(self, node):
        """What is staged for a node, or else what the remote has where we last put it."""
        if node is None:
            return None
        node = Node.objects.get(pk=node.pk)
        if node.is_owed and not node.removed_at:
            with (
                contextlib.suppress(api.NotFound),
                Reader(node.remote, for_application=False).open([node.name]) as file,
            ):
                return file.read()
        return self.store.tree().get(node.remote_name)

    def sides(self, conflict):
        there = Node.objects.filter(name=conflict.path, removed_at=None).first()
        theirs = self.bytes_of(there) if there else self.store.tree().get(conflict.path)
        return {"ours": self.bytes_of(conflict.ours), "theirs": theirs}

    def hear(self, conflict, **signal):
        self.shown.pop(conflict.pk, None)
        with contextlib.suppress(api.Unavailable):
            self.shown[conflict.pk] = self.sides(conflict)

    def settle(self):
        for conflict in self.random.sample(rows := list(Conflict.objects.needing_attention()), min(len(rows), 1)):
            keep, now = self.random.choice(["both", *["ours", "theirs"] * 3]), self.sides(conflict)
            self.log.append(("settle", conflict.pk, keep))
            try:
                with committing():
                    api.settle(conflict, keep, actor="ann")
            except api.NotSettled:
                return self.hear(conflict)
            other = {"ours": "theirs", "theirs": "ours"}.get(keep)
            self.going[conflict.pk] = now.get(other)
            if now.get(other) not in {None, self.shown.get(conflict.pk, now).get(other)}:
                self.wrongly_trashed.append(conflict.path)
        return None

    def on_call(self, when, method, paths):
        if (when, method) == ("before", "move") and paths[1].startswith(TRASH) and not self.down:
            conflict = PendingOp.objects.get(target=paths[1]).settles
            if conflict and paths[1] not in self.checked:
                self.checked.add(paths[1])
                kept = getattr(conflict, conflict.kept)
                # The drain would take a failed assertion for a fault of its own, and try again.
                if self.store.tree()[paths[0]] != self.going[conflict.pk] or (kept and not self.bytes_of(kept)):
                    self.wrongly_trashed.append(paths[0])
        super().on_call(when, method, paths)


class Respelling(World):
    """On a server that ignores letter case, the caller spells each name anew each time, and never trashes."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.newest = {}

    def spelled(self, path):
        return "".join(self.random.choice([letter, letter.upper()]) for letter in path)

    def act(self):
        file = self.random.choice(["a", "d/b", "d/c", "d/e/f"])
        path = self.random.choice([file, file.rpartition("/")[0] or file])
        with contextlib.suppress(api.NotFound, api.Unavailable, api.AlreadyExists):
            match self.random.choice(["write", "write", "rename", "rename", "exists", "listdir"]):
                case "write":
                    self.call("write", self.spelled(file), content := self.content())
                    self.newest[file] = content
                case "rename":
                    old, new = self.spelled(path), self.spelled(path)
                    # A rename onto a second node that the caller has made would replace that, as it should.
                    if not (
                        there := tree.at(self.drive.stat(old).remote_id, new.split("/"))
                    ) or there == self.drive.stat(old):
                        self.call("rename", old, new)
                case "exists":
                    self.call("exists", self.spelled(path))
                case "listdir":
                    self.call("listdir", self.spelled(file).rpartition("/")[0])


def row_context(world):
    return "\n".join(map(str, world.log))


def check_alone(seed, steps, cloud, remote, staging, tap, clock):
    world = Alone(seed, cloud, tap, clock)
    try:
        world.run(steps)
        assert remote.tree() == world.model == view(cloud)
        assert (Conflict.objects.count(), blobs(staging)) == (0, [])
    except BaseException:
        print(row_context(world))
        raise


def check_shared(seed, steps, cloud, remote, staging, tap, clock):
    world = Shared(remote, seed, cloud, tap, clock)
    try:
        world.run(steps)
        assert set(world.ours.values()) - world.destroyed <= set(remote.tree().values())
        assert world.theirs - world.destroyed <= set(remote.tree(private=True).values())
        assert (view(cloud), blobs(staging)) == (remote.tree(), [])
        assert all(read(cloud, path) == data for path, data in remote.tree().items() if data)
    except BaseException:
        print(row_context(world))
        raise


def check_contested(seed, steps, cloud, remote, staging, tap, clock):
    world = Contested(remote, seed, cloud, tap, clock)
    signals.conflict_found.connect(world.hear)
    try:
        world.run(steps)
        assert (world.wrongly_trashed, view(cloud), blobs(staging)) == ([], remote.tree(), [])
    except BaseException:
        print(row_context(world))
        raise
    finally:
        signals.conflict_found.disconnect(world.hear)


@pytest.mark.parametrize("seed", shared_out(range(SEEDS)))
@pytest.mark.parametrize("check", [check_alone, check_shared, check_contested])
def test_the_remote_ends_as_it_should(cloud, remote, staging, tap, clock, check, seed):
    check(seed, 60, cloud, remote, staging, tap, clock)


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("check", [check_alone, check_shared])
def test_it_does_on_every_server(cloud, store, staging, tap, clock, check):
    check(store.__class__.__name__, 50, cloud, store, staging, tap, clock)


@pytest.mark.only_on("sqlite")
@pytest.mark.slow
@pytest.mark.parametrize("store", ["ignores-case"], indirect=True)
@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_no_spelling_loses_a_file(cloud, store, tap, clock, seed):
    world = Respelling(seed, cloud, tap, clock)
    try:
        world.run(60)
        assert set(world.newest.values()) <= set(store.tree().values())
        assert (view(cloud), trashed(store)) == (store.tree(), [])
        assert Node.objects.filter(removed_at=None).count() == 1 + len(store.tree())
    except BaseException:
        print(row_context(world))
        raise
