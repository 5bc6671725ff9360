"""The application's open transactions on PostgreSQL, beside each other and beside the drain."""

import contextlib
import hashlib
import itertools
import os
import random

import pytest
from django.core.files.base import ContentFile
from django.db import OperationalError, connection, connections, transaction

from outbox.core.budget import Budget
from outbox.files import api, kinds
from outbox.files.models import Node, PendingOp
from outbox.files.reader import Reader
from outbox.files.storage import WriteBehindStorage
from outbox.files.tree import RemoteTree
from outbox.remotes.lookup import get_remote
from tests.files.support import conflicts, owed, plain, read, synced, trashed, view
from tests.support.helpers import in_background, race
from tests.support.processes import until

pytestmark = pytest.mark.only_on("postgres")
SEEDS = int(os.environ.get("FILES_SEEDS", 2))


class Request:
    """An open transaction on its own connection, which `with` switches to. A wait for a lock raises."""

    def __init__(self):
        self.connection = connections.create_connection("default")
        self.begin()

    def begin(self):
        self.atomic = transaction.atomic()
        with self:
            self.atomic.__enter__()
            connection.cursor().execute("SET LOCAL lock_timeout = '20ms'")

    def __enter__(self):
        self.usual, connections["default"] = connections["default"], self.connection

    def __exit__(self, *exc_info):
        connections["default"] = self.usual

    def end(self, *, commit=True):
        with self:
            transaction.set_rollback(not commit)
            self.atomic.__exit__(None, None, None)
        self.begin()


@pytest.fixture
def requests(transactional_db, cloud):
    cloud.pending()
    opened = [Request() for _ in range(3)]
    yield opened
    for each in opened:
        each.connection.close()


@pytest.fixture
def drain(clock):
    """Unlike `testing.drain`, this does not write to rows that a request may have locked."""

    def drain(count=2):
        for _ in range(count):
            clock.shift(3)
            kinds.drain(Budget(30))

    return drain


def waits():
    return pytest.raises(OperationalError, match="lock timeout")


def check_settled(cloud, remote):
    assert list(PendingOp.objects.owed().values_list("kind", "path", "waits_for", "last_error")) == []
    # The view may itself find a stranger's folder, which is then provisional.
    assert not Node.objects.filter(is_provisional=True)
    assert view(cloud) == remote.tree()
    assert Node.objects.filter(removed_at=None).count() == 1 + len(remote.tree())


@pytest.mark.parametrize("folder", ["never used", "new", "known", "only on the remote"])
@pytest.mark.parametrize("commit", [True, False])
def test_new_files_in_one_folder_wait_for_nothing(requests, drain, cloud, remote, folder, commit):
    expected = {"a": None, "a/b": None, "a/b/1": b"1", "a/b/2": b"2"}
    if folder == "known":
        synced(cloud, a__b__old=b"old")
    elif folder == "only on the remote":
        remote.write("a/b/old", b"old")
    elif folder == "new":
        cloud.listdir()
    expected |= remote.tree()
    for number, request in enumerate(requests):
        with request:
            assert not cloud.exists(f"a/b/{number}")
            cloud.write(f"a/b/{number}", f"{number}")
    for request in requests[1:]:
        request.end()
    with requests[0]:
        assert view(cloud) == expected | {"a/b/0": b"0"}
    drain()
    assert remote.tree() == expected
    requests[0].end(commit=commit)
    expected |= {"a/b/0": b"0"} if commit else {}
    assert view(cloud) == expected
    drain()
    assert (remote.tree(), conflicts(), owed()) == (expected, [], [])
    assert Node.objects.filter(removed_at=None).count() == 1 + len(expected)


def test_every_change_to_another_file_goes_on(requests, drain, cloud, remote):
    synced(cloud, **{f"d__{name}{number}": b"old" for name in "abc" for number in (0, 1)})
    for number, request in enumerate(requests[:2]):
        with request:
            cloud.write(f"d/a{number}", read(cloud, f"d/a{number}") + b"er")
            cloud.rename(f"d/b{number}", f"d/new/b{number}")
            cloud.trash(f"d/c{number}")
            cloud.mkdir("d/empty")
            cloud.listdir("d")
    requests[1].end()
    drain()
    files = {path: data for path, data in remote.tree().items() if data}
    assert files == {"d/a0": b"old", "d/b0": b"old", "d/c0": b"old", "d/a1": b"older", "d/new/b1": b"old"}


def test_a_file_and_another_lock_in_opposite_orders_do_not_deadlock(transactional_db, cloud):
    cloud.pending()

    def lock():
        connection.cursor().execute("SELECT pg_advisory_xact_lock(1)")

    def file_first():
        with transaction.atomic():
            until(lambda: count("granted AND objid = 1"))
            cloud.write("new/a", b"1")
            lock()

    def lock_first():
        with transaction.atomic():
            lock()
            until(lambda: count("NOT granted"))
            cloud.write("new/b", b"2")

    race(file_first, lock_first)
    assert cloud.listdir("new") == ["a", "b"]


def count(condition):
    with connection.cursor() as cursor:
        ours = "pid IN (SELECT pid FROM pg_stat_activity WHERE datname = current_database())"
        cursor.execute("SELECT pg_stat_clear_snapshot()")
        cursor.execute(f"SELECT count(*) FROM pg_locks WHERE {condition} AND {ours}")
        return cursor.fetchone()[0]


def test_the_same_path_waits_even_in_a_folder_that_both_create(requests, drain, cloud, remote):
    with requests[0]:
        cloud.write("new/a", b"first")
    with in_background(lambda: cloud.write("new/a", b"second")):
        until(lambda: count("NOT granted"))
        requests[0].end()
    drain()
    assert (remote.tree(), conflicts()) == ({"new": None, "new/a": b"second"}, [])


@pytest.mark.parametrize("change", [lambda cloud: cloud.trash("d"), lambda cloud: cloud.rename("d", "e")])
def test_a_folder_and_a_file_in_it_wait_for_each_other(requests, cloud, change):
    synced(cloud, d__deep__a=b"1")
    with requests[0]:
        cloud.write("d/deep/b", b"2")
    with requests[1], waits():
        change(cloud)
    requests[0].end()
    with requests[1]:
        change(cloud)
    with requests[0], waits():
        cloud.write("d/deep/c", b"3")


def test_a_save_does_not_replace_a_file_that_arrives_with_its_folder(requests, drain, cloud, remote):
    cloud.mkdir("d")
    cloud.write("next/a", b"first")
    with requests[0]:
        cloud.trash("d")
        cloud.rename("next", "d")
    with in_background(lambda: WriteBehindStorage("cloud").save("d/a", ContentFile(b"second"))) as saving:
        until(lambda: count("NOT granted"))
        requests[0].end()
    drain()
    assert (remote.tree()["d/a"], remote.tree()[saving.result()]) == (b"first", b"second")


def test_a_large_import_does_not_run_out_of_locks(requests, cloud):
    with requests[0]:
        cloud.write("0/a", b"")
        before = count("true")
        for number in range(1, 20):
            cloud.write(f"{number}/a", b"")
        # The staging folder takes one for each minute.
        assert count("true") <= before + 10


@pytest.mark.parametrize("commit", [True, False])
def test_a_file_that_is_locked_during_its_upload_frees_its_place(requests, drain, cloud, remote, tap, declare, commit):
    declare("cloud", CONCURRENCY=1)
    cloud.write("a", b"1")
    cloud.write("b", b"2")
    requests[0].connection.inc_thread_sharing()

    def save_again():
        with requests[0]:
            cloud.write("a", b"newer")

    tap.after("put", save_again)
    drain()
    assert (remote.tree(), owed()) == ({"a": b"1", "b": b"2"}, [("create", "a")])
    requests[0].end(commit=commit)
    drain()
    assert (remote.tree(), owed(), conflicts()) == ({"a": b"newer" if commit else b"1", "b": b"2"}, [], [])


def test_a_waiting_file_that_was_locked_is_unblocked_after_the_rollback(requests, drain, cloud, remote):
    cloud.write("d.tmp/a", b"1")
    cloud.write("d.tmp/b", b"2")
    drain()
    with requests[0]:
        cloud.write("d.tmp/a", b"never")
    api.release(PendingOp.objects.all(), actor="ann")
    drain()
    assert remote.tree() == {"d.tmp": None, "d.tmp/b": b"2"}
    requests[0].end(commit=False)
    drain()
    assert remote.tree() == {"d.tmp": None, "d.tmp/a": b"1", "d.tmp/b": b"2"}


def test_a_locked_file_whose_operation_has_just_changed_holds_up_no_other(requests, cloud, remote):
    synced(cloud, a=b"1")
    cloud.rename("a", "b")
    cloud.rename("b", "c")
    with requests[0]:
        cloud.write("c", b"2")
    cloud.write("other", b"3")
    with in_background(lambda: kinds.drain(Budget(30))):
        try:
            until(lambda: "other" in remote.tree())
        finally:
            requests[0].end()


def test_a_file_and_a_folder_of_one_name_are_both_kept(requests, drain, cloud, remote):
    with requests[0]:
        cloud.write("a", b"file")
    with requests[1]:
        cloud.write("a/b", b"inside")
    for request in requests:
        request.end()
    drain()
    assert plain(remote.tree()) == {"a": b"file", "a (!)": None, "a (!)/b": b"inside"}
    assert conflicts() == [("taken", "a")]


def test_a_file_is_revised_in_a_folder_that_another_request_took_for_new(requests, drain, cloud, remote):
    remote.write("d/old", b"old")
    with requests[0]:
        cloud.write("d/new", b"new")
    with requests[1]:
        cloud.write("d/old", read(cloud, "d/old") + b"er")
    for request in requests:
        request.end()
    drain()
    assert (remote.tree(), conflicts()) == ({"d": None, "d/new": b"new", "d/old": b"older"}, [])


def meet(cloud, remote, state):
    """Put `d/a` and `d/b` on the remote, with content that has not been read yet."""
    for name in "ab":
        remote.write(f"d/{name}", b"old" if state == "changed" else b"theirs")
    cloud.listdir()
    if state != "unknown":
        cloud.listdir("d")
    for name in "ab" if state == "changed" else "":
        remote.write(f"d/{name}", b"theirs")


@pytest.mark.parametrize("state", ["unknown", "listed", "changed"])
@pytest.mark.parametrize("commit", [True, False])
def test_first_reads_lock_no_file(requests, drain, cloud, remote, state, commit):
    meet(cloud, remote, state)
    drain()
    for names in ("ab", "ba"):
        for request, name in zip(requests, names, strict=False):
            with request:
                assert read(cloud, f"d/{name}") == b"theirs"
                assert cloud.stat(f"d/{name}").size == 6
    for request, name in zip(requests, "ab", strict=False):
        with request:
            assert [(node.name, node.size) for node in cloud.scandir("d")] == [("a", 6), ("b", 6)]
            cloud.write(f"d/{name}", b"ours")
    requests[1].end()
    drain()
    assert remote.tree() == {"d": None, "d/a": b"theirs", "d/b": b"ours"}
    requests[0].end(commit=commit)
    drain()
    assert (remote.tree()["d/a"], conflicts()) == (b"ours" if commit else b"theirs", [])
    check_settled(cloud, remote)


@pytest.mark.parametrize("state", ["unknown", "changed"])
@pytest.mark.parametrize("commit", [True, False])
def test_what_a_committed_request_has_read_may_be_replaced(requests, drain, cloud, remote, state, commit):
    meet(cloud, remote, state)
    with requests[0]:
        read(cloud, "d/a")
    # A visitor's read gives no baseline, and its node is confirmed first.
    with requests[1]:
        Reader(get_remote("cloud"), for_application=False).listdir(["d"])
    requests[1].end()
    drain()
    requests[0].end(commit=commit)
    drain()
    cloud.write("d/a", b"ours")
    drain()
    assert bool(conflicts()) == (not commit)


def test_a_commit_hook_may_replace_what_was_read_after_it_was_added(requests, drain, cloud, remote):
    meet(cloud, remote, "changed")
    with requests[0]:
        read(cloud, "d/a")
        transaction.on_commit(lambda: cloud.write("d/b", b"ours"))
        read(cloud, "d/b")
    requests[0].end()
    drain()
    assert (remote.tree()["d/b"], conflicts()) == (b"ours", [])


def test_reads_do_not_hold_up_the_drain(requests, drain, cloud, remote):
    meet(cloud, remote, "changed")
    cloud.rename("d/a", "d/renamed")
    remote.write("e/theirs", b"theirs")
    cloud.write("e/ours", b"ours")
    with requests[0]:
        seen = view(cloud)
    drain()
    assert (remote.tree(), owed()) == (seen, [])
    requests[0].end()
    drain()
    check_settled(cloud, remote)


def test_a_file_that_two_requests_found_is_moved_by_one_and_written_by_the_other(requests, drain, cloud, remote):
    meet(cloud, remote, "unknown")
    drain()
    for request in requests[:2]:
        with request:
            read(cloud, "d/a")
    with requests[1]:
        cloud.rename("d/a", "d/moved")
    requests[1].end()
    with requests[0]:
        cloud.write("d/a", b"ours")
    requests[0].end()
    drain()
    assert (remote.tree(), conflicts()) == ({"d": None, "d/a": b"ours", "d/b": b"theirs", "d/moved": b"theirs"}, [])
    check_settled(cloud, remote)


@pytest.mark.parametrize(
    ("known", "old", "new"), [("d", "d/a", "d/old"), ("x", "d/a", "d/old"), ("", "d/a", "d/old"), ("x", "d", "e")]
)
def test_a_file_that_is_listed_while_it_is_replaced_keeps_its_backup(requests, drain, cloud, remote, known, old, new):
    remote.write("d/a", b"theirs")
    if known:
        cloud.exists(known)
    drain()
    with requests[0]:
        read(cloud, "d/a")
        cloud.rename(old, new)
    cloud.listdir("d")
    drain()
    with requests[0]:
        cloud.write("d/a", b"ours")
    requests[0].end()
    drain(4)
    files = {path: data for path, data in remote.tree().items() if data}
    assert (files, conflicts()) == ({"d/a": b"ours", "d/a".replace(old, new): b"theirs"}, [])
    check_settled(cloud, remote)


def act(cloud, steps):
    for step in steps.split(", "):
        method, *arguments = step.split()
        if method == "write":
            cloud.exists(arguments[0])
        getattr(cloud, method)(*arguments)


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize(
    ("one", "other", "expected", "causes"),
    [
        ("rename d e", "listdir d", {"e/a": b"A", "e/s/b": b"B"}, []),
        ("trash d", "listdir d/s", {}, []),
        ("rename d e", "write d/s/new N", {"e/a": b"A", "e/s/b": b"B", "d/s/new": b"N"}, []),
        ("rename d e", "rename d/s/b b", {"e/a": b"A", "b": b"B"}, []),
        ("rename d e", "trash d/s", {"e/a": b"A"}, []),
        ("trash d", "rename d/s s", {"s/b": b"B"}, []),
        ("trash d", "write d/a N", {"d/a": b"N"}, []),
        ("rename d e, rename e/a a", "write d/a N", {"a": b"A", "d/a": b"N", "e/s/b": b"B"}, []),
        ("rename d e, trash e/a", "rename d/a a", {"a": b"A", "e/s/b": b"B"}, ["spared"]),
        ("rename d e, trash e/a", "trash d/a", {"e/s/b": b"B"}, []),
    ],
)
def test_changes_to_a_folder_that_two_requests_found(
    requests, drain, cloud, remote, order, one, other, expected, causes
):
    remote.write("d/a", b"A")
    remote.write("d/s/b", b"B")
    cloud.exists("x")
    drain(1)
    for request, steps in zip(requests, [one, other] if order == "first" else [other, one], strict=False):
        with request:
            act(cloud, steps)
    for request in requests:
        request.end()
    drain(3)
    assert {path: data for path, data in remote.tree().items() if data} == expected
    assert ("d" in remote.tree()) == any(path.startswith("d/") for path in expected)
    assert [cause for cause, _ in conflicts()] == causes
    assert {b"A", b"B"} <= {*expected.values(), *trashed(remote)}
    check_settled(cloud, remote)


@pytest.mark.parametrize(("change", "expected"), [("rename d e", {"e": None, "e/a": b"A"}), ("trash d", {})])
def test_a_folder_is_listed_while_the_request_that_found_it_moves_it(requests, drain, cloud, remote, change, expected):
    remote.write("d/a", b"A")
    with requests[0]:
        act(cloud, change)
    assert cloud.listdir("d") == ["a"]
    drain()
    requests[0].end()
    drain()
    assert (remote.tree(), conflicts()) == (expected, [])
    check_settled(cloud, remote)


@pytest.mark.parametrize(
    ("one", "other", "drains", "expected", "conflict"),
    [
        ("rename d e, rename e/a x", "rename d/a y", 0, {"x": b"A"}, ("lost", "y")),
        ("rename d e", "rename d/a y", 2, {"e/a": b"A"}, ("lost", "y")),
        ("rename d e", "trash d/a", 2, {"e/a": b"A"}, ("spared", "d/a")),
        ("write e/new N", "rename d e", 2, {"e/new": b"N", "e (!)/a": b"A"}, ("taken", "e")),
    ],
)
def test_a_change_that_another_request_has_made_impossible_is_a_conflict(
    requests, drain, cloud, remote, one, other, drains, expected, conflict
):
    remote.write("d/a", b"A")
    cloud.exists("x")
    drain(1)
    for request, steps in zip(requests, [one, other], strict=False):
        with request:
            act(cloud, steps)
    requests[0].end()
    drain(drains)
    requests[1].end()
    drain(3)
    assert {path: data for path, data in plain(remote.tree()).items() if data} == expected
    assert (conflicts(), owed()) == ([conflict], [])


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("rename d e", "mkdir d", {"d", "e", "e/s"}),
        ("rename d e", "mkdir d/s", {"d", "d/s", "e", "e/s"}),
        ("trash d", "mkdir d", {"d"}),
        ("mkdir new, rename d e, rename new d", "exists e", {"d", "e", "e/s"}),
    ],
)
def test_a_folder_is_listed_while_an_empty_one_replaces_it(requests, drain, cloud, remote, before, after, expected):
    remote.write("d/s/b", b"B")
    cloud.exists("x")
    drain(1)
    with requests[0]:
        act(cloud, before)
    cloud.listdir("d")
    drain(1)
    with requests[0]:
        act(cloud, after)
    requests[0].end()
    drain(3)
    assert (remote.tree().keys() - {"e/s/b"}, conflicts()) == (expected, [])
    check_settled(cloud, remote)


def test_a_folder_that_is_gone_is_kept_for_an_open_write_in_it(requests, drain, cloud, remote):
    # There are several, so that the outcome does not depend on the nodes' keys.
    folders = [f"d{number}" for number in range(8)]
    synced(cloud, **{f"{folder}__{name}": b"old" for folder in folders for name in "ab"})
    for folder in folders:
        remote.remove(folder)
        with requests[0]:
            cloud.write(f"{folder}/new", b"new")
    cloud.listdir()
    requests[0].end()
    assert [read(cloud, f"{folder}/new") for folder in folders] == [b"new"] * 8
    drain()
    assert {path for path, data in remote.tree().items() if data} == {f"{folder}/new" for folder in folders}


ignoring_case = pytest.mark.parametrize("store", ["ignores-case"], indirect=True)


@pytest.mark.slow
@ignoring_case
@pytest.mark.parametrize("commit", [True, False])
def test_files_in_a_folder_under_a_new_spelling_wait_for_nothing(requests, drain, cloud, store, commit):
    synced(cloud, photos__old=b"old")
    cloud.write("photos/unsent", b"unsent")
    for request, name in zip(requests, "ab", strict=False):
        with request:
            assert not cloud.exists(f"Photos/{name}")
            cloud.write(f"Photos/{name}", name)
            assert cloud.listdir("Photos") == [name, "old", "unsent"]
    requests[1].end()
    drain()
    assert store.tree()["photos/b"] == b"b"
    requests[0].end(commit=commit)
    drain()
    assert ("photos/a" in store.tree(), conflicts()) == (commit, [])
    check_settled(cloud, store)


@pytest.mark.slow
@ignoring_case
def test_a_lookup_that_needs_a_listing_locks_no_other_file(requests, cloud, store):
    synced(cloud, gone=b"old", respelled=b"old")
    store.remove("gone")
    (store.root / "respelled").rename(store.root / "Respelled")
    store.write("new", b"theirs")
    with requests[0]:
        assert read(cloud, "new") == b"theirs"
    with requests[1]:
        for name in ("gone", "respelled"):
            cloud.write(name, b"ours")
            assert read(cloud, name) == b"ours"


def test_a_baseline_that_a_crash_has_lost_costs_a_conflict_and_no_content(requests, drain, cloud, remote):
    meet(cloud, remote, "changed")
    with requests[0]:
        read(cloud, "d/a")
        connection.run_on_commit.clear()
    requests[0].end()
    cloud.write("d/a", b"ours")
    drain()
    assert plain(remote.tree()) == {"d": None, "d/a": b"theirs", "d/a (!)": b"ours", "d/b": b"theirs"}


def test_a_listing_that_is_rolled_back_to_a_savepoint_leaves_its_folder_unknown(requests, cloud, remote):
    meet(cloud, remote, "unknown")
    with requests[0], transaction.atomic():
        cloud.listdir("d")
        assert cloud.stat("d").listed
        transaction.set_rollback(True)
    with requests[0]:
        assert not cloud.stat("d").listed
    requests[0].end()
    assert not cloud.stat("d").listed


class Story:
    """Three requests act in turn, and commit or roll back. The drain runs while they are open."""

    def __init__(self, seed, requests, cloud, drain):
        self.random, self.requests, self.cloud, self.drain = random.Random(seed), requests, cloud, drain
        self.serial = itertools.count()

    def folder(self):
        return "".join(f"{name}/" for name in self.random.choices("ab", k=self.random.choice([0, 1, 1, 2])))

    def content(self):
        return f"{next(self.serial):06}".encode()

    def run(self, steps):
        for _ in range(steps):
            luck, number = self.random.random(), self.random.randrange(3)
            if luck < 0.62:
                with self.requests[number]:
                    self.act(number)
            elif luck < 0.88:
                self.end(number, commit=luck < 0.83)
            else:
                print("drain")
                self.drain(1)
        for number in range(3):
            self.end(number, commit=True)
        self.drain(4)

    def end(self, number, *, commit):
        print(number, "commit" if commit else "rollback")
        self.requests[number].end(commit=commit)

    def call(self, number, method, *arguments):
        print(number, method, *arguments)
        return getattr(self.cloud, method)(*arguments)


class Unrelated(Story):
    """Each request has its own files, in folders that all share. None may ever wait."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.committed, self.open = [{}, {}, {}], [{}, {}, {}]

    def act(self, number):
        files, path = self.open[number], f"{self.folder()}{self.random.choice('xy')}{number}"
        old, luck = self.random.choice(sorted(files) or [None]), self.random.random()
        assert self.call(number, "exists", path) == (path in files)
        if luck < 0.6 or not old:
            self.call(number, "write", path, content := self.content())
            files[path] = content
        elif luck < 0.85:
            self.call(number, "rename", old, path)
            files[path] = files.pop(old)
        else:
            self.call(number, "trash", old)
            del files[old]
        assert {path: read(self.cloud, path) for path in files} == files

    def end(self, number, *, commit):
        super().end(number, commit=commit)
        self.committed[number] = dict((self.open if commit else self.committed)[number])
        self.open[number] = dict(self.committed[number])


class Related(Story):
    """All use the same names, for files and folders. Only bytes that a request has replaced or trashed may go."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.written, self.let_go = [set() for _ in range(4)], [set() for _ in range(4)]
        self.replaced, self.origins = [set() for _ in range(4)], {}

    def act(self, number):
        old, new = (self.folder() + self.random.choice("abx") for _ in range(2))
        method = self.random.choice(["write"] * 5 + ["rename"] * 3 + ["trash", "mkdir", "exists", "listdir", "open"])
        with contextlib.suppress(api.FileError, OperationalError), transaction.atomic():
            before = self.live()
            self.note_origins()
            if method == "write":
                self.call(number, method, new, content := self.content())
                self.written[number].add(content)
            elif method == "open":
                self.call(number, method, old).close()
            else:
                self.call(number, method, *([old, new] if method == "rename" else [old]))
            if method in {"write", "rename", "trash"}:
                self.let_go[number] |= before - self.live()
                revised = PendingOp.objects.owed().filter(kind="revision").values_list("node", flat=True)
                self.replaced[number] |= {self.origins.get(pk) for pk in revised}

    def note_origins(self):
        """Note where each file that we did not create began, by undoing the renames that the drain has made."""
        for node in Node.objects.filter(is_folder=False, remote_parent__isnull=False).exclude(ops__kind="create"):
            if node.pk not in self.origins:
                path = RemoteTree().path(node.pk)
                for op in PendingOp.objects.filter(kind="rename", state="done").order_by("-finished_at", "-pk"):
                    if f"{path}/".startswith(f"{op.target}/"):
                        path = op.source + path.removeprefix(op.target)
                self.origins[node.pk] = path

    def live(self):
        """The digest of the newest bytes of each file that this request sees."""
        uploads = PendingOp.objects.filter(node__removed_at=None).exclude(blob="").exclude(state="dropped")
        return set(dict(uploads.order_by("pk").values_list("node", "sha256")).values())

    def end(self, number, *, commit):
        super().end(number, commit=commit)
        for sets in (self.written, self.let_go, self.replaced):
            sets[3] |= sets[number] if commit else set()
            sets[number] = set()


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(SEEDS))
def test_unrelated_requests_never_wait_and_all_that_they_commit_arrives(requests, drain, cloud, remote, seed):
    story = Unrelated(seed, requests, cloud, drain)
    story.run(50)
    files = {path: data for path, data in remote.tree().items() if data}
    assert (files, conflicts(), owed()) == (story.committed[0] | story.committed[1] | story.committed[2], [], [])
    check_settled(cloud, remote)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(SEEDS))
def test_related_requests_lose_nothing(requests, drain, cloud, remote, seed):
    theirs = {"x": b"theirs 0", "a/x": b"theirs 1", "a/b/x": b"theirs 2"} if seed % 2 else {}
    for path, data in theirs.items():
        remote.write(path, data)
    story = Related(seed, requests, cloud, drain)
    story.run(70)
    kept = {data for data in story.written[3] if hashlib.sha256(data).hexdigest() not in story.let_go[3]}
    assert kept <= set(remote.tree().values())
    # A file that was on the remote may be in the trash, but is gone only if a request has saved over it.
    assert {data for path, data in theirs.items() if path not in story.replaced[3]} <= {
        *remote.tree().values(),
        *trashed(remote),
    }
    check_settled(cloud, remote)
