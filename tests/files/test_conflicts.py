"""A second writer on the remote."""

import os
import time

import pytest

from outbox.api import InvalidArgument
from outbox.files import api, signals, testing
from outbox.files.backends.base import Failed
from outbox.files.models import Conflict, PendingOp
from outbox.files.reader import Reader
from outbox.models import AuditEntry
from outbox.remotes.lookup import get_remote
from tests.files.support import conflicts, drains, lose_the_answer, owed, plain, read, run_once, synced, trashed, view


def test_theirs_stays_and_ours_takes_a_conflict_name(cloud, store, heard):
    found = heard(signals.conflict_found)
    synced(cloud, changed=b"base", lost=b"base", moving=b"ours")
    for path in ("changed", "lost", "taken.tar.gz", ".env", "now a folder", "now a file/x"):
        cloud.write(path, b"ours")
    cloud.rename("moving", "target.txt")
    # Of the same size and within the second, which some servers' versions do not show.
    store.write("changed", b"they")
    store.remove("lost")
    for path in ("taken.tar.gz", ".env", "target.txt", "now a folder/x", "now a file"):
        store.write(path, b"they")
    testing.drain()
    theirs = ["changed", "taken.tar.gz", ".env", "target.txt", "now a folder/x", "now a file"]
    ours = ["changed (!)", "lost (!)", "taken.tar (!).gz", ".env (!)", "target (!).txt", "now a folder (!)"]
    expected = dict.fromkeys(theirs, b"they") | dict.fromkeys([*ours, "now a file (!)/x"], b"ours")
    assert plain(store.tree()) == expected | dict.fromkeys(["now a folder", "now a file (!)"])
    assert view(cloud) == store.tree()
    assert sorted(cause for cause, _ in conflicts()) == ["changed", "lost"] + ["taken"] * 5
    assert len(found) == 7


def test_conflict_names_are_unique_within_a_second_and_fit(cloud, remote, time_machine):
    time_machine.move_to(1_800_000_000, tick=False)
    name = "é" * 125 + ".txt"
    copies = [f"{'é' * 109} (sync-conflict {1_800_000_000 + n}).txt" for n in range(3)]
    remote.write(name, b"theirs")
    remote.write(copies[0], b"also theirs")
    # It has never seen theirs, so its second write does not replace that either.
    for content in (b"1", b"2"):
        cloud.write(name, content)
        testing.drain()
    assert remote.tree() == {name: b"theirs", copies[0]: b"also theirs", copies[1]: b"1", copies[2]: b"2"}
    assert conflicts() == [("taken", name), ("changed", name)]


def test_the_same_bytes_and_an_existing_folder_are_no_conflict(cloud, store):
    synced(cloud, touched=b"same")
    cloud.write("docs/same", b"same")
    cloud.write("touched", b"new")
    for path in ("docs/same", "docs/theirs", "touched"):
        store.write(path, b"same")
    testing.drain()
    assert store.tree() == {"docs": None, "docs/same": b"same", "docs/theirs": b"same", "touched": b"new"}
    assert conflicts() == []


def test_a_chain_of_writes_never_conflicts_with_itself(cloud, store, tap):
    cloud.write("a", b"0")
    for content in (b"1", b"2", b"3"):
        tap.after("put", lambda content=content: cloud.write("a", content))
    for _ in range(4):
        testing.drain()
    assert (store.tree(), conflicts(), owed()) == ({"a": b"3"}, [], [])


def test_only_reading_their_change_lets_a_write_replace_it(cloud, remote):
    synced(cloud, listed=b"base", superseded=b"base", opened=b"base")
    cloud.write("superseded", b"ours")
    for path in ("listed", "superseded", "opened"):
        remote.write(path, b"theirs")
    cloud.listdir()
    assert read(cloud, "opened") == b"theirs"
    for path in ("listed", "superseded", "opened"):
        cloud.write(path, b"ours")
    testing.drain()
    assert (sorted(conflicts()), remote.tree()["opened"]) == (
        [("changed", "listed"), ("changed", "superseded")],
        b"ours",
    )


def test_a_trash_leaves_what_someone_has_changed_since(cloud, store, tap):
    synced(cloud, file=b"base", top__changed=b"base", top__same=b"same", top__sub__x=b"x", seen=b"base")
    store.write("seen", b"listed since")
    cloud.listdir()
    for path in ("file", "top", "seen"):
        cloud.trash(path)
    for path in ("file", "top/changed", "top/new/added"):
        store.write(path, b"they")
    tap.after("move", lose_the_answer)
    testing.drain()
    testing.drain()
    kept = {"file": b"they", "top": None, "top/changed": b"they", "top/new": None, "top/new/added": b"they"}
    assert store.tree() == kept == view(cloud)
    assert trashed(store) == [b"listed since", b"same", b"x"]
    assert sorted(conflicts()) == [("spared", "file"), ("spared", "top/changed"), ("spared", "top/new/added")]


def test_a_trash_of_a_folder_that_could_not_be_listed_goes_by_time(cloud, remote):
    remote.write("top/old", b"old")
    os.utime(remote.root / "top/old", (0, time.time() - 60))
    cloud.listdir()
    remote.stop()
    cloud.trash("top")
    remote.start()
    remote.write("top/new", b"new")
    testing.drain()
    assert (remote.tree(), trashed(remote)) == ({"top": None, "top/new": b"new"}, [b"old"])


def test_folders_that_someone_has_removed_or_displaced_are_made_again(cloud, store):
    synced(cloud, removed__deep__a=b"a", displaced__a=b"a")
    cloud.write("removed/deep/b", b"b")
    cloud.write("displaced/b", b"b")
    store.remove("removed")
    store.remove("displaced")
    store.write("displaced", b"theirs")
    assert cloud.listdir() == ["displaced", "removed"]
    testing.drain()
    files = {path: data for path, data in plain(store.tree()).items() if data}
    assert files == {"removed/deep/b": b"b", "displaced": b"theirs", "displaced (!)/b": b"b"}
    assert view(cloud) == store.tree()


@pytest.fixture
def conflict(cloud, remote):
    synced(cloud, a=b"base")
    cloud.write("a", b"ours")
    remote.write("a", b"theirs")
    testing.drain()
    return Conflict.objects.get()


@pytest.mark.parametrize(
    ("keep", "tree", "trash"),
    [
        ("both", {"a": b"theirs", "a (!)": b"ours"}, []),
        ("ours", {"a": b"ours"}, [b"theirs"]),
        ("theirs", {"a": b"theirs"}, [b"ours"]),
    ],
)
def test_settling_keeps_the_other_side_in_the_trash(conflict, remote, keep, tree, trash):
    assert [api.settle(conflict, keep, actor="ann") for _ in range(2)] == [1, 0]
    run_once()
    assert (plain(remote.tree()), trashed(remote)) == (tree, trash)
    assert (AuditEntry.objects.about(conflict).get().action, Conflict.objects.get().kept) == (f"kept {keep}", keep)


def test_settling_never_destroys_bytes_that_exist_only_here(conflict, cloud):
    cloud.write(conflict.ours.path, b"ours, edited")
    cloud.write("a", b"written since")
    for keep, cause in (("theirs", "not on the remote yet"), ("ours", "written again"), ("mine", "Keep one of")):
        with pytest.raises(InvalidArgument if keep == "mine" else api.FileError, match=cause):
            api.settle(conflict, keep, actor="ann")
    assert (len(owed()), Conflict.objects.needing_attention().count()) == (2, 1)


def test_a_file_that_was_spared_can_be_trashed_after_all(cloud, remote):
    synced(cloud, a=b"base")
    cloud.trash("a")
    remote.write("a", b"theirs")
    run_once()
    api.settle(Conflict.objects.all(), "ours", actor="ann")
    run_once()
    assert (remote.tree(), trashed(remote)) == ({}, [b"theirs"])


def test_a_listing_after_a_conflict_does_not_let_a_write_destroy_theirs(cloud, remote):
    synced(cloud, a=b"base")
    cloud.write("a", b"ours 1")
    remote.write("a", b"theirs")
    testing.drain()
    cloud.listdir()
    cloud.write("a", b"ours 2")
    testing.drain()
    assert (remote.tree()["a"], conflicts()) == (b"theirs", [("changed", "a")] * 2)


def test_what_staff_see_does_not_widen_a_trash(cloud, remote):
    synced(cloud, a=b"base")
    remote.write("a", b"theirs")
    Reader(get_remote("cloud"), for_application=False).listdir([])
    cloud.trash("a")
    testing.drain()
    assert conflicts() == [("spared", "a")]


def test_a_conflict_copy_of_a_long_path_can_be_read(cloud, remote):
    folder = "/".join(["x" * 250] * 4)
    cloud.write(f"{folder}/report.txt", b"ours")
    remote.write(f"{folder}/report.txt", b"theirs")
    testing.drain()
    assert read(cloud, Conflict.objects.get().ours.path) == b"ours"


def test_a_rename_into_a_folder_that_someone_has_removed_or_displaced(cloud, store):
    synced(cloud, a=b"a", b=b"b", removed__x=b"x", displaced__x=b"x")
    cloud.rename("a", "removed/a")
    cloud.rename("b", "displaced/b")
    store.remove("removed")
    store.remove("displaced")
    store.write("displaced", b"theirs")
    drains(3)
    assert list(PendingOp.objects.owed().values_list("path", "last_error")) == []


def test_a_repeated_folder_rename_knows_its_work_when_the_old_name_is_used_again(cloud, remote, tap):
    synced(cloud, inbox__a=b"ours")
    cloud.rename("inbox", "done")
    tap.after("move", lose_the_answer)
    run_once()
    remote.write("inbox/b", b"theirs")
    drains()
    assert (remote.tree(), conflicts()) == ({"done": None, "done/a": b"ours", "inbox": None, "inbox/b": b"theirs"}, [])


@pytest.mark.parametrize(("theirs", "method"), [("a", "read"), ("a/x", "listdir")])
def test_a_strangers_unreadable_file_or_folder_is_a_conflict(cloud, remote, tap, theirs, method):
    cloud.write("a", b"ours")
    remote.write(theirs, b"a stranger's")
    tap.refuse(method, Failed("Permission denied"), "a")
    drains()
    assert (owed(), conflicts(), plain(remote.tree())["a (!)"]) == ([], [("taken", "a")], b"ours")
    with pytest.raises(api.FileError, match="Permission denied"):
        api.settle(Conflict.objects.get(), "ours", actor="ann")
    assert api.settle(Conflict.objects.get(), "both", actor="ann") == 1


def test_trashing_a_folder_spares_an_edited_dot_file(cloud, store):
    synced(cloud, **{"d/.env": b"ours", "d/x": b"x"})
    cloud.trash("d")
    store.write("d/.env", b"their edit")
    drains()
    assert (store.tree(), trashed(store), owed()) == ({"d": None, "d/.env": b"their edit"}, [b"x"], [])


@pytest.mark.parametrize("change", ["create", "revision", "trash"])
def test_a_strangers_unreadable_file_of_our_size_is_a_conflict(cloud, remote, tap, change):
    if change != "create":
        synced(cloud, a=b"old!")
    if change == "trash":
        cloud.trash("a")
    else:
        cloud.write("a", b"ours")
    remote.write("a", b"they")
    tap.refuse("read", Failed("HTTP 403"))
    drains(5)
    assert (remote.tree()["a"], len(conflicts()), owed()) == (b"they", 1, [])
    assert (b"ours" in remote.tree().values()) == (change != "trash")


@pytest.mark.only_on("sqlite")
def test_a_trash_of_a_missing_file_in_a_replaced_folder_is_no_conflict(cloud, remote):
    synced(cloud, d__a=b"1", next__b=b"2")
    cloud.rename("d", "old")
    cloud.rename("next", "d")
    cloud.trash("d/b")
    remote.remove("next/b")
    drains()
    assert (remote.tree(), conflicts()) == ({"d": None, "old": None, "old/a": b"1"}, [])
