"""Remotes that take two spellings for one name: they ignore letter case, or normalise Unicode."""

from importlib import import_module
from types import SimpleNamespace
from unicodedata import normalize
from unittest import mock

import pytest
from django.apps import apps
from django.db import connection

from outbox.files import api, discovery
from outbox.files.backends.base import Entry, Failed, Offline
from outbox.files.backends.dav import Server
from outbox.files.backends.webdav import WebDAV
from outbox.files.models import Conflict, Node, PendingOp
from tests.files.fixtures import ONCE
from tests.files.support import conflicts, drains, lose_the_answer, owed, plain, read, run_once, synced, trashed, view
from tests.files.test_repeats import send_without_answer

# By store: how it stores a name, and another spelling of it.
NAMES = {"IgnoringCase": ("café", "Café"), "Normalising": ("café", normalize("NFD", "café"))}


def on(*stores):
    return lambda test: ONCE(pytest.mark.slow(pytest.mark.parametrize("store", stores, indirect=True)(test)))


folding, ignoring_case = on("ignores-case", "normalises"), on("ignores-case")


@pytest.fixture
def names(store):
    return NAMES[type(store).__name__]


def ends_as(cloud, store, tree, trash=()):
    drains()
    assert (store.tree(), trashed(store), owed(), conflicts()) == (tree, list(trash), [], [])
    assert view(cloud) == tree


@folding
def test_a_file_is_one_node_under_every_spelling(cloud, store, names):
    name, other = names
    store.write(f"{name}/{name}", b"theirs")
    node = cloud.stat(f"{other}/{other}")
    assert (node.path, cloud.stat(f"{name}/{name}")) == (f"{name}/{name}", node)
    assert (cloud.exists(other), cloud.listdir(other), read(cloud, f"{name}/{other}")) == (True, [name], b"theirs")
    assert Node.objects.count() == 3
    store.stop()
    assert cloud.exists(f"{other}/{other}")


@folding
def test_finding_one_file_does_not_let_a_write_replace_its_neighbours(cloud, store, names):
    store.write(names[0], b"theirs")
    store.write("neighbour", b"theirs")
    assert cloud.exists(names[1])
    cloud.write("neighbour", b"ours")
    drains()
    assert store.tree()["neighbour"] == b"theirs"


@ignoring_case
def test_looking_up_many_files_lists_their_folder_once(cloud, store, tap):
    for number in range(5):
        store.write(f"file {number}", b"x")
    assert all(cloud.exists(f"file {number}") for number in range(5))
    assert [call[0] for call in tap.calls if call[0] != "stat"] == ["listdir"]


@folding
@pytest.mark.parametrize("looks", [True, False])
@pytest.mark.parametrize("inside", ["", "/x"])
def test_a_rename_to_another_spelling_keeps_the_file(cloud, store, names, looks, inside):
    name, other = names
    synced(cloud, **{name + inside: b"only copy"})
    assert not looks or cloud.exists(other)
    cloud.rename(name, other)
    kept = normalize("NFC", other)
    ends_as(cloud, store, {kept: None} | {kept + inside: b"only copy"})


@ignoring_case
@pytest.mark.parametrize("stranger", [False, True])
def test_a_rename_that_is_cut_off_between_two_spellings_is_finished(cloud, store, monkeypatch, stranger):
    synced(cloud, notes=b"only copy")
    cloud.rename("notes", "Notes")
    move = WebDAV._plain_move

    def refuse_the_last_step(backend, source, target, **options):
        if target == "Notes":
            raise Failed("HTTP 423")
        return move(backend, source, target, **options)

    with monkeypatch.context() as patch:
        patch.setattr(WebDAV, "_plain_move", refuse_the_last_step)
        drains()
        assert view(cloud) == {"Notes": b"only copy"} != store.tree()
    if stranger:
        store.write("NOTES", b"theirs")
        drains()
        assert plain(store.tree()) == {"NOTES": b"theirs", "Notes (!)": b"only copy"}
    else:
        ends_as(cloud, store, {"Notes": b"only copy"})


@ignoring_case
def test_a_repeated_rename_to_another_spelling_knows_its_work(cloud, store, tap):
    synced(cloud, notes=b"only copy")
    cloud.rename("notes", "Notes")
    tap.after("move", lose_the_answer)
    ends_as(cloud, store, {"Notes": b"only copy"})


@folding
@pytest.mark.parametrize("looks", [True, False])
@pytest.mark.parametrize("content", [b"new", b"old"])
def test_a_write_under_another_spelling_is_a_revision(cloud, store, names, looks, content):
    name, other = names
    synced(cloud, **{name: b"old", f"{name} dir/{name}": b"old"})
    for path in (other, f"{other} dir/{other}", f"{other} dir/sub/added"):
        assert not looks or cloud.exists(path) == ("added" not in path)
        cloud.write(path, content)
    files = dict.fromkeys([name, f"{name} dir/{name}", f"{name} dir/sub/added"], content)
    ends_as(cloud, store, files | dict.fromkeys([f"{name} dir", f"{name} dir/sub"]))


@folding
def test_a_listing_joins_a_new_folder_to_the_one_that_it_turns_out_to_be(cloud, store, names):
    name, other = names
    synced(cloud, **{f"{name}/a": b"a", f"{name}/b": b"old"})
    cloud.write(f"{other}/b", b"new")
    assert (cloud.listdir(other), cloud.listdir(), read(cloud, f"{name}/b")) == (["a", "b"], [name], b"new")
    ends_as(cloud, store, {name: None, f"{name}/a": b"a", f"{name}/b": b"new"})


@folding
def test_a_trash_or_a_replacement_under_another_spelling_finds_the_file(cloud, store, names):
    name, other = names
    synced(cloud, **{f"{name} 1": b"trashed", f"{name} 2": b"replaced", f"{name} 3": b"made again", "new": b"new"})
    cloud.trash(f"{other} 1")
    cloud.rename("new", f"{other} 2")
    cloud.trash(f"{name} 3")
    cloud.write(f"{other} 3", b"again")
    kept = normalize("NFC", other)
    ends_as(cloud, store, {f"{kept} 2": b"new", f"{kept} 3": b"again"}, [b"made again", b"replaced", b"trashed"])


@folding
@pytest.mark.parametrize("keep", ["ours", "theirs"])
def test_two_queued_files_that_collide_are_both_kept_until_staff_choose(cloud, store, names, keep):
    name, other = names
    cloud.write(f"{name}/{name}", b"first")
    cloud.write(f"{other}/{other}", b"second")
    drains()
    assert plain(store.tree()) == {name: None, f"{name}/{name}": b"first"} | {
        normalize("NFC", f"{name}/{other} (!)"): b"second"
    }
    api.settle(Conflict.objects.get(), keep, actor="ann")
    drains()
    assert (list(store.tree().values()), owed()) == ([None, b"second" if keep == "ours" else b"first"], [])


@folding
@pytest.mark.parametrize("lists", [True, False])
def test_a_strangers_file_under_another_spelling_is_a_conflict(cloud, store, names, lists):
    name, other = names
    cloud.write(other, b"ours")
    store.write(name, b"theirs")
    assert not lists or cloud.listdir()
    drains()
    assert (store.tree()[name], Conflict.objects.get().theirs.name, view(cloud)) == (b"theirs", name, store.tree())


@on("normalises")
@pytest.mark.parametrize("lists", [True, False])
def test_a_file_that_the_server_stores_under_another_name_is_still_ours(cloud, store, names, lists):
    name, other = names
    synced(cloud, **{other: b"old", f"folder/{other}": b"trashed"})
    node = cloud.stat(other)
    assert not lists or (cloud.listdir(), cloud.listdir("folder")) == ([name, "folder"], [name])
    cloud.write(other, b"new")
    cloud.trash("folder")
    ends_as(cloud, store, {name: b"new"}, [b"trashed"])
    assert cloud.stat(name) == cloud.stat(other) == node


@ignoring_case
@pytest.mark.parametrize("look", ["listdir", "read"])
def test_seeing_a_file_after_a_write_does_not_let_the_write_replace_it(cloud, store, look):
    store.write("other", b"x")
    store.write("notes", b"theirs")
    assert cloud.exists("other")
    cloud.write("Notes", b"ours")
    assert cloud.listdir() if look == "listdir" else read(cloud, "notes")
    drains()
    assert plain(store.tree()) == {"notes": b"theirs", "Notes (!)": b"ours", "other": b"x"}


@on("normalises")
def test_a_lookup_under_another_spelling_does_not_let_a_queued_revision_replace_an_edit(cloud, store, names):
    name, other = names
    synced(cloud, **{other: b"base"})
    cloud.write(other, b"ours")
    cloud.rename(other, "moved")
    store.write(name, b"their edit")
    cloud.exists(name)
    drains()
    assert sorted(store.tree().values()) == [b"ours", b"their edit"]


@on("normalises")
@pytest.mark.parametrize("method", ["move", "put"])
def test_a_lookup_under_another_spelling_does_not_make_a_file_conflict_with_itself(cloud, store, names, tap, method):
    name, other = names
    synced(cloud, a=b"only copy")
    if method == "move":
        cloud.rename("a", other)
    else:
        cloud.write(other, b"new")
    tap.after(method, lose_the_answer)
    run_once()
    assert PendingOp.objects.started().exists()
    cloud.exists(name)
    drains()
    assert (conflicts(), owed(), name in store.tree()) == ([], [], True)


def test_a_rename_during_a_listing_does_not_merge_spellings_that_the_server_tells_apart(cloud, remote, tap):
    synced(cloud, a=b"base")
    cloud.rename("a", "A")
    send_without_answer()
    tap.after("listdir", drains)
    assert cloud.listdir() == ["A"]
    cloud.write("A", b"next")
    ends_as(cloud, remote, {"A": b"next"})


@ignoring_case
def test_a_dot_file_that_is_stored_under_another_spelling_is_trashed_with_its_folder(cloud, store):
    synced(cloud, **{"d/.Env": b"ours"})
    store.remove("d/.Env")
    store.write("d/.env", b"ours")
    cloud.trash("d")
    ends_as(cloud, store, {}, [b"ours"])


def duplicate(node, name, folder=None):
    """A second row for one file, as earlier releases stored after a look under another spelling."""
    entry = Entry(name=name, is_folder=node.is_folder, size=node.size, version=node.base_version)
    row = discovery.new_node(folder or node.parent, name, entry, for_application=True)
    row.save()
    Node.objects.update(remote_key="")
    import_module("outbox.files.migrations.0005_spellings").fill_keys(apps, SimpleNamespace(connection=connection))
    return row


@ignoring_case
@pytest.mark.parametrize("lists", [True, False])
@pytest.mark.parametrize(
    ("change", "tree", "trash"),
    [
        (("rename", "notes", "Notes"), {"Notes": b"only copy"}, []),
        (("rename", "Notes", "notes"), {"notes": b"only copy"}, []),
        (("rename", "Notes", "moved"), {"moved": b"only copy"}, []),
        (("write", "Notes", b"new"), {"notes": b"new"}, []),
        (("trash", "Notes"), {}, [b"only copy"]),
        (("listdir",), {"notes": b"only copy"}, []),
    ],
)
def test_duplicate_rows_do_no_harm(cloud, store, change, tree, trash, lists):
    synced(cloud, notes=b"only copy")
    duplicate(cloud.stat("notes"), "Notes")
    getattr(cloud, change[0])(*change[1:])
    if lists:
        cloud.listdir()
    drains()
    assert Node.objects.filter(removed_at=None).count() == 1 + len(tree)
    ends_as(cloud, store, tree, trash)


@ignoring_case
def test_a_move_between_duplicate_folders_keeps_the_file(cloud, store):
    synced(cloud, docs__x=b"only copy")
    duplicate(cloud.stat("docs/x"), "x", duplicate(cloud.stat("docs"), "Docs"))
    cloud.rename("docs/x", "Docs/x")
    ends_as(cloud, store, {"docs": None, "docs/x": b"only copy"})


def test_two_spellings_are_two_files_where_the_server_tells_them_apart(cloud, store):
    nfd = normalize("NFD", "é")
    synced(cloud, a=b"1", A=b"2", é=b"3", d__x=b"4", gone=b"5")
    store.write("Theirs", b"6")
    assert [cloud.exists(path) for path in (nfd, "D", "theirs", "Theirs")] == [False, False, False, True]
    for path, content in ((nfd, b"7"), ("D/x", b"8"), ("theirs", b"9"), ("GONE", b"10")):
        cloud.write(path, content)
    for move in ("a t", "A a", "t A"):
        cloud.rename(*move.split())
    cloud.trash("gone")
    files = {"a": b"2", "A": b"1", "é": b"3", nfd: b"7", "d/x": b"4", "D/x": b"8", "Theirs": b"6", "theirs": b"9"}
    ends_as(cloud, store, files | {"GONE": b"10", "d": None, "D": None}, [b"5"])
    cloud.trash("A")
    drains()
    assert (store.tree()["a"], "A" in store.tree()) == (b"2", False)


@ignoring_case
def test_many_clashes_in_a_folder_share_one_listing(cloud, store, tap):
    for number in range(4):
        store.write(f"file {number}", b"theirs")
        cloud.write(f"File {number}", b"ours")
    drains(2)
    assert sorted(each.theirs.name for each in Conflict.objects.all()) == [f"file {number}" for number in range(4)]
    assert [call for call in tap.calls if call[0] in {"listdir", "stored_name"}] == [("listdir", "")]


@ignoring_case
def test_a_request_that_may_yet_land_is_not_merged_with_another_spelling(cloud, store, clock):
    cloud.write("A", b"ours")
    with mock.patch.object(Server, "move", side_effect=Offline("HTTP 504", in_doubt=True)):
        run_once()
    store.write("a", b"theirs")
    discovery.new_node(cloud.stat(""), "a", Entry(name="a", size=6, version="v"), for_application=False).save()
    drains(2)
    assert (owed(), PendingOp.objects.started().count(), conflicts()) == ([("create", "A")], 1, [])
    clock.shift(3601)
    drains()
    assert (sorted(store.tree().values()), owed()) == ([b"ours", b"theirs"], [])
