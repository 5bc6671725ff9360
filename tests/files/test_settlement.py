"""Settling a conflict whose sides may have changed since it was found."""

from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.db import connection

from outbox.api import rename_remote, save_remote
from outbox.files import api, testing
from outbox.files.models import Conflict, PendingOp
from outbox.models import AuditEntry
from tests.files.support import drains, lose_the_answer, owed, plain, read, run_once, synced, trashed, view
from tests.support.pages import act, confirm, page, row_url

CONFLICTS = "/office/outbox_files/conflict/"


def make_conflict(cloud, remote, path="a"):
    cloud.write(path, b"ours")
    remote.write(path, b"they")
    testing.drain()
    # With its copy loaded now, under the name that it has before anything is settled.
    return Conflict.objects.select_related("ours").get(path=path)


@pytest.fixture
def conflict(cloud, remote):
    return make_conflict(cloud, remote)


def settle(keep):
    return api.settle(Conflict.objects.filter(path="a").order_by("pk").first(), keep, actor="ann")


def save_again(cloud, remote, conflict):
    read(cloud, "a")
    cloud.write("a", b"next")
    testing.drain()


# What happens, what staff are told, the side that they can still keep, and what that leaves. All sizes are equal.
MOVES = {
    "ours deleted": (lambda c, remote, row: remote.remove(row.ours.path), "Our copy is gone", "theirs", b"they"),
    "theirs deleted": (lambda c, remote, row: remote.remove("a"), "Theirs is gone", "ours", b"ours"),
    "ours edited": (lambda c, remote, row: remote.write(row.ours.path, b"edit"), "Our copy has", "ours", b"edit"),
    "theirs edited": (lambda c, remote, row: remote.write("a", b"edit"), "Theirs has changed", "ours", b"ours"),
    "saved again": (save_again, "later save by the application", "theirs", b"next"),
}


@pytest.mark.parametrize("keep", ["ours", "theirs"])
@pytest.mark.parametrize("move", MOVES)
def test_a_conflict_that_has_changed_stays_open_and_can_then_be_finished(cloud, remote, conflict, move, keep):
    happen, told, then, left = MOVES[move]
    happen(cloud, remote, conflict)
    before = remote.tree()
    with pytest.raises(api.FileError, match=told):
        settle(keep)
    drains(2)
    assert (remote.tree(), trashed(remote), Conflict.objects.get().kept) == (before, [], "")
    assert settle(then) == 1
    drains(2)
    assert (remote.tree(), view(cloud), Conflict.objects.get().kept) == ({"a": left}, {"a": left}, then)


@pytest.mark.parametrize(("move", "keep"), [("ours deleted", "ours"), ("theirs deleted", "theirs")])
def test_a_side_that_is_gone_can_never_be_kept(cloud, remote, conflict, move, keep):
    MOVES[move][0](cloud, remote, conflict)
    for _ in range(2):
        with pytest.raises(api.FileError, match="is gone"):
            settle(keep)
    assert (settle("both"), owed(), len(remote.tree())) == (1, [], 1)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("move", "keep"),
    [
        ("ours deleted", "ours"),
        ("theirs deleted", "theirs"),
        *((move, keep) for move in ("ours edited", "theirs edited") for keep in ("ours", "theirs")),
    ],
)
def test_a_change_between_the_choice_and_the_drain_opens_it_again(cloud, remote, conflict, move, keep, listed):
    happen, told, then, left = MOVES[move]
    copy = conflict.ours.path
    settle(keep)
    happen(cloud, remote, conflict)
    before = remote.tree()
    if listed:
        cloud.listdir()
    drains(2)
    row = Conflict.objects.get()
    assert (remote.tree(), view(cloud), trashed(remote), owed()) == (before, before, [], [])
    assert (row.kept, row.ours.name, told in row.change) == ("", copy, True)
    assert [entry.action for entry in AuditEntry.objects.about(row).order_by("pk")] == [f"kept {keep}", "reopened"]
    with pytest.raises(api.FileError, match=told):
        settle(then)
    settle(then)
    drains(2)
    assert remote.tree() == {"a": left}


@pytest.mark.parametrize("move", ["ours deleted", "saved again"])
def test_the_upgrade_protects_a_conflict_that_is_open_or_half_settled(cloud, remote, conflict, move):
    if move == "ours deleted":
        settle("ours")
    MOVES[move][0](cloud, remote, conflict)
    before = remote.tree()
    Conflict.objects.update(folder=None, ours_shown=None, theirs_shown=None)
    PendingOp.objects.update(settles=None)
    migration = import_module("outbox.files.migrations.0004_record_conflict_sides")
    migration.record_sides(apps, SimpleNamespace(connection=connection))
    drains(2)
    with pytest.raises(api.FileError, match=MOVES[move][1]):
        settle("ours")
    assert (remote.tree(), owed()) == (before, [])


def test_every_server_shows_an_edit_of_the_same_size(cloud, store):
    make_conflict(cloud, store)
    store.write("a", b"edit")
    with pytest.raises(api.FileError, match="Theirs has changed"):
        settle("ours")
    settle("ours")
    drains(2)
    assert (store.tree(), trashed(store), Conflict.objects.get().kept) == ({"a": b"ours"}, [b"edit"], "ours")


def test_an_older_conflict_does_not_roll_back_a_newer_one(cloud, remote, conflict):
    cloud.write("a", b"next")
    testing.drain()
    api.settle(Conflict.objects.latest("pk"), "ours", actor="ann")
    drains(2)
    with pytest.raises(api.FileError, match="later save by the application"):
        settle("ours")
    drains(2)
    assert plain(remote.tree()) == {"a": b"next", "a (!)": b"ours"}


def test_the_application_may_go_on_writing_after_the_choice(cloud, remote, conflict, tap):
    settle("ours")
    cloud.write("a", b"next")
    tap.after("move", lose_the_answer)
    drains()
    assert (remote.tree(), trashed(remote), Conflict.objects.get().kept) == ({"a": b"next"}, [b"they"], "ours")


def test_their_deletion_can_be_kept_when_that_was_the_conflict(cloud, remote):
    synced(cloud, a=b"base")
    cloud.write("a", b"ours")
    remote.remove("a")
    testing.drain()
    settle("theirs")
    run_once()
    assert (remote.tree(), trashed(remote)) == ({}, [b"ours"])


@pytest.mark.parametrize(("keep", "left"), [("ours", {"a": None, "a/x": b"ours"}), ("theirs", {"a/y": b"they"})])
@pytest.mark.parametrize("added", [False, True])
def test_a_folder_goes_only_with_the_content_that_was_shown(cloud, remote, keep, left, added):
    synced(cloud, old__x=b"ours")
    cloud.rename("old", "a")
    remote.write("a/y", b"they")
    drains(2)
    if added:
        remote.write("a/new" if keep == "ours" else f"{Conflict.objects.get().ours.path}/new", b"added")
        with pytest.raises(api.FileError, match="has changed"):
            settle(keep)
    settle(keep)
    drains(2)
    assert (remote.tree(), view(cloud)) == ({"a": None} | left,) * 2


def test_our_copy_cannot_be_kept_while_it_is_inside_their_folder(cloud, remote):
    cloud.write("a", b"ours")
    remote.write("a/y", b"they")
    drains(2)
    cloud.rename(Conflict.objects.get().ours.path, "a/mine")
    drains(2)
    for told in ("Theirs has changed", "Our copy is inside theirs"):
        with pytest.raises(api.FileError, match=told):
            settle("ours")
    assert (owed(), view(cloud)) == ([], {"a": None, "a/mine": b"ours", "a/y": b"they"})


@pytest.mark.parametrize("keep", ["ours", "theirs"])
def test_a_side_whose_staged_bytes_are_lost_cannot_be_kept(cloud, remote, conflict, staging, keep):
    path = conflict.ours.path if keep == "ours" else "a"
    read(cloud, path)
    cloud.write(path, b"next")
    with pytest.raises(api.FileError, match="later save by the application"):
        settle(keep)
    for blob in staging.iterdir():
        blob.unlink()
    with pytest.raises(api.FileError, match="cannot read the staged bytes"):
        settle(keep)
    drains(2)
    assert (plain(remote.tree()), Conflict.objects.get().kept) == ({"a": b"they", "a (!)": b"ours"}, "")


def test_the_sides_are_found_after_their_folder_is_renamed(cloud, remote):
    conflict = make_conflict(cloud, remote, "old/a")
    cloud.rename("old", "new")
    api.settle(conflict, "ours", actor="ann")
    drains(2)
    assert remote.tree() == {"new": None, "new/a": b"ours"}


def test_only_keeping_both_works_offline(conflict, remote):
    remote.stop()
    with pytest.raises(api.FileError, match="cloud is unavailable"):
        settle("ours")
    assert (settle("both"), owed()) == (1, [])


def test_a_bulk_settle_does_what_it_can_and_names_the_rest(cloud, remote):
    first, second, _third = (make_conflict(cloud, remote, path) for path in "abc")
    remote.remove(first.ours.path)
    remote.write("b", b"edit")
    with pytest.raises(api.NotSettled, match="1 settled, 2 still open") as raised:
        api.settle(Conflict.objects.all(), "ours", actor="ann")
    assert (raised.value.settled, list(raised.value.reasons)) == (1, [first, second])
    drains(2)
    assert plain(remote.tree()) == {"a": b"they", "b": b"edit", "b (!)": b"ours", "c": b"ours"}


def test_the_admin_reports_each_outcome(cloud, remote, client, root):
    rows = [make_conflict(cloud, remote, path) for path in "ab"]
    asked = act(client, CONFLICTS, "keep_ours", *rows)
    remote.write("b", b"edit")
    said = [str(message) for message in confirm(client, asked).context["messages"]]
    assert said[:2] == ["Kept ours in 1 conflict.", "Left alone: 1 conflict (b). Theirs has changed."]


def test_the_page_shows_what_is_there_now_and_an_older_confirmation_asks_again(cloud, remote, conflict, client, root):
    asked = act(client, CONFLICTS, "keep_ours", conflict)
    save_again(cloud, remote, conflict)
    assert "later save by the application" in page(client, row_url(conflict))
    again = confirm(client, asked)
    assert all(text in again.text for text in ("has changed since you were asked", "later save by the application"))
    assert Conflict.objects.get().kept == ""
    confirm(client, again)
    drains(2)
    assert (remote.tree(), trashed(remote)) == ({"a": b"ours"}, [b"next"])


def test_the_page_does_not_offer_a_side_that_is_gone(remote, conflict, client, root):
    remote.remove(conflict.ours.path)
    text = page(client, row_url(conflict))
    assert [each in text for each in ("Our copy is gone", '"keep_ours"', '"keep_theirs"')] == [True, False, True]
    remote.stop()
    assert "as they were last seen" in page(client, row_url(conflict))


def test_staged_files_and_conflicts_survive_a_rename_of_their_remote(db, remote, staging):
    save_remote("cloud", actor="ann", url=remote.settings["URL"])
    conflict = make_conflict(api.drive("cloud"), remote)
    api.drive("cloud").write("staged", b"only copy")
    rename_remote("cloud", "archive", actor="ann")
    assert (read(api.drive("archive"), "staged"), api.settle(conflict, "ours", actor="ann")) == (b"only copy", 1)
    drains(2)
    assert remote.tree() == {"a": b"ours", "staged": b"only copy"}


@pytest.mark.only_on("sqlite")
@pytest.mark.slow
@pytest.mark.parametrize("store", ["nginx"], indirect=True)
@pytest.mark.parametrize("is_settled", [False, True])
def test_an_edited_file_that_listings_hide_keeps_its_folder_from_the_trash(cloud, store, is_settled):
    synced(cloud, **{"old__x": b"ours", "old__.env": b"ours"})
    cloud.rename("old", "a")
    store.write("a/y", b"they")
    drains(2)
    if is_settled:
        settle("theirs")
    store.write(f"{Conflict.objects.get().ours.path}/.env", b"edited")
    if not is_settled:
        with pytest.raises(api.NotSettled, match="Our copy has changed"):
            settle("theirs")
    drains(2)
    assert (b"edited" in store.tree().values(), Conflict.objects.needing_attention().count()) == (True, 1)
