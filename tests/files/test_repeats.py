"""A request that got no answer may still take effect, whatever the remote says to its repeat."""

import shutil
from unittest import mock

import pytest

from outbox.files import api
from outbox.files.backends import renaming
from outbox.files.backends.base import TRASH, Failed, Full, Offline
from outbox.files.backends.folder import Folder
from outbox.files.models import PendingOp
from tests import clocks
from tests.files.support import conflicts, drains, owed, synced, the_op, trashed, view

clock = clocks.clock

HOUR = 3601
REFUSALS = {"locked": Failed("HTTP 423"), "full": Full("HTTP 507"), "busy": Offline("HTTP 503")}


@pytest.fixture(autouse=True)
def _trash_folder(remote):
    remote.mkdir(TRASH)


def send_without_answer():
    """The step that would change the remote is reached, and times out."""
    late = mock.Mock(side_effect=Offline("HTTP 504", in_doubt=True))
    with mock.patch.multiple(renaming, rename=late, replace=late), mock.patch.object(Folder, "mkdir", late):
        drains(1)


def unanswered(tap, method, refusal=REFUSALS["locked"]):
    """Send the operation that is owed, get no answer, and have its repeats refused."""
    send_without_answer()
    tap.refuse(method, refusal)
    drains()
    return the_op()


def land(op, remote):
    """What the first request does in the end."""
    if op.blob:
        remote.write(op.target, b"late")
    elif op.kind == "mkdir":
        remote.mkdir(op.target)
    else:
        (remote.root / op.source).rename(remote.root / op.target)


STORIES = {
    "create": ("put", ("write", "b", b"late"), ("trash", "b"), {"a": b"a"}),
    "revision": ("put", ("write", "a", b"late"), ("write", "a", b"newest"), {"a": b"newest"}),
    "mkdir": ("mkdir", ("mkdir", "b"), ("rename", "b", "c"), {"a": b"a", "c": None}),
    "rename": ("move", ("rename", "a", "b"), ("rename", "b", "c"), {"c": b"a"}),
    "rename and edit": ("move", ("rename", "a", "b"), ("write", "b", b"edited"), {"b": b"edited"}),
    "trash": ("move", ("trash", "a"), ("write", "a", b"new"), {"a": b"new"}),
}


@pytest.mark.parametrize("refusal", REFUSALS)
@pytest.mark.parametrize("story", STORIES)
def test_a_refused_repeat_leaves_the_first_request_in_doubt(cloud, remote, tap, story, refusal):
    method, first, second, expected = STORIES[story]
    synced(cloud, a=b"a")
    getattr(cloud, first[0])(*first[1:])
    op = unanswered(tap, method, REFUSALS[refusal])
    getattr(cloud, second[0])(*second[1:])
    api.retry(PendingOp.objects.owed(), actor="ann")
    drains(2)
    assert list(PendingOp.objects.started()) == [op]
    land(op, remote)
    tap.stop_refusing()
    drains()
    assert (remote.tree(), view(cloud), owed(), conflicts()) == (expected, expected, [], [])


def test_a_worker_that_cannot_read_the_blob_leaves_the_first_request_in_doubt(cloud, remote, tap, staging, tmp_path):
    cloud.write("a", b"late")
    send_without_answer()
    (blob,) = staging.iterdir()
    blob.rename(tmp_path / "elsewhere")
    drains(1)
    cloud.trash("a")
    remote.write("a", b"late")
    drains()
    assert (remote.tree(), owed()) == ({}, [])


@pytest.mark.parametrize("refusal", [REFUSALS["locked"], Offline("HTTP 504", in_doubt=True)])
def test_a_change_that_never_succeeds_can_be_taken_back_an_hour_after_its_last_request(
    cloud, remote, tap, clock, refusal
):
    synced(cloud, a=b"a")
    cloud.rename("a", "bad")
    unanswered(tap, "move", refusal)
    tap.refuse("move", refusal, "bad")
    cloud.rename("bad", "good")
    for _ in range(16):
        assert remote.tree() == {"a": b"a"}
        clock.shift(200)
        drains(1)
    clock.shift(HOUR)
    drains(2)
    assert (remote.tree(), owed()) == ({"good": b"a"}, [])


@pytest.mark.parametrize("change", [("rename", "old", "new"), ("trash", "old")])
@pytest.mark.parametrize("top", ["file", "folder"])
def test_a_move_that_is_still_copying_is_neither_done_nor_a_conflict(cloud, remote, tap, change, top):
    synced(cloud, **{"old": b"whole"} if top == "file" else {"old__a": b"whole", "old__b": b"b"})
    getattr(cloud, change[0])(*change[1:])
    op, expected = unanswered(tap, "move"), view(cloud)
    source, target = remote.root / op.source, remote.root / op.target
    stages = [lambda: remote.write(op.target, b"who"), lambda: shutil.copy2(source, target)]
    if top == "folder":
        stages = [
            lambda: remote.write(f"{op.target}/a", b"who"),
            lambda: shutil.copytree(source, target, dirs_exist_ok=True),
            lambda: remote.remove("old/a"),
        ]
    for stage in stages:
        stage()
        drains(1)
        assert (list(PendingOp.objects.started()), conflicts()) == ([op], [])
    remote.remove("old")
    drains(1)
    assert (remote.tree(), view(cloud), owed(), conflicts()) == (expected, expected, [], [])
    assert change[0] == "rename" or b"whole" in trashed(remote)


@pytest.mark.parametrize("path", ["new", "revised"])
def test_an_upload_that_is_still_being_put_in_place_is_no_conflict(cloud, remote, tap, path):
    synced(cloud, revised=b"old")
    cloud.write(path, b"whole")
    unanswered(tap, "put")
    # A server removes the old file first, and may then copy the new one in.
    (remote.root / path).unlink(missing_ok=True)
    for content in (b"", b"who", b"whole"):
        drains(1)
        remote.write(path, content)
    drains(1)
    assert (remote.tree()[path], owed(), conflicts()) == (b"whole", [], [])


@pytest.mark.parametrize(("theirs", "wait"), [(b"plainly theirs", 0), (b"who", HOUR)])
@pytest.mark.parametrize("method", ["put", "move"])
def test_a_strangers_file_is_a_conflict_once_it_cannot_be_our_own_work(cloud, remote, tap, clock, method, theirs, wait):
    synced(cloud, a=b"whole")
    cloud.write("b", b"whole") if method == "put" else cloud.rename("a", "b")
    unanswered(tap, method)
    tap.stop_refusing()
    remote.write("b", theirs)
    clock.shift(wait)
    drains(2)
    assert (remote.tree()["b"], owed(), conflicts()) == (theirs, [], [("taken", "b")])


def test_retry_does_not_send_a_revision_during_its_debounce(cloud, remote):
    synced(cloud, a=b"old")
    cloud.write("a", b"half of a save")
    due_at = the_op().due_at
    assert (api.retry(PendingOp.objects.owed(), actor="ann"), the_op().due_at) == (0, due_at)
