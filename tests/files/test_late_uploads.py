"""The last step of an upload may land long after its repeat: a gateway delayed it, or its worker was frozen."""

import socket

import pytest

from outbox.files import api
from outbox.files.backends import renaming
from outbox.files.backends.base import UPLOADS, Failed, Offline
from outbox.files.backends.common import temporary_path
from outbox.files.backends.folder import Folder
from tests.files.fixtures import ONCE, gateway  # noqa: F401
from tests.files.gateway import answer
from tests.files.servers import WEBDAV, Rclone, SabreDAV
from tests.files.support import conflicts, drains, run_once, synced

# Where a late replacement can be stopped.
STOPPING = [*(name for name in WEBDAV if name != "rclone"), "like-nextcloud"]


@ONCE
@pytest.mark.slow
@pytest.mark.parametrize(
    ("store", "before", "after"),
    [
        *((name, {}, {}) for name in WEBDAV),
        *((name, {"a.txt": b"first"}, {"a.txt": b"the newest"}) for name in STOPPING),
        *((name, {"a.txt": b"first"}, {}) for name in STOPPING),
        # Nothing can stop a late replacement there, but it must not take the file away.
        ("rclone", {"a.txt": b"first"}, {"a.txt": b"old"}),
    ],
    indirect=["store"],
)
def test_a_move_that_lands_late_undoes_nothing(db, staging, declare, store, gateway, before, after):  # noqa: F811
    declare("cloud", **store.settings | {"URL": gateway.endpoint.url})
    cloud, held = api.drive("cloud"), []
    synced(cloud, **before)

    def hold(head):
        # rclone fails every condition, so there it is the plain MOVE which follows that counts.
        is_vain = isinstance(store, Rclone) and ("\nIf:" in head or head.count(UPLOADS) > 1)
        is_vain |= isinstance(store, SabreDAV) and "no-lock" in head
        if head.startswith("MOVE") and not held and not is_vain:
            held.append(head)
            return answer(504)
        return None

    gateway.intercept = hold
    cloud.write("a.txt", b"old")
    drains()
    assert store.tree() == {"a.txt": b"old"}
    if after:
        cloud.write("a.txt", after["a.txt"])
    else:
        cloud.trash("a.txt")
    drains()

    with socket.create_connection(("127.0.0.1", store.port)) as late:
        late.sendall(held[0].encode("latin-1"))
        assert late.recv(4) == b"HTTP"
    assert (store.tree(), conflicts()) == (after, [])


def test_a_worker_that_is_frozen_before_its_last_step_undoes_no_later_write(cloud, remote, clock, monkeypatch):
    synced(cloud, **{"a.txt": b"first"})
    replace = renaming.replace

    def freeze(*places):
        monkeypatch.setattr(renaming, "replace", replace)
        clock.shift(60)
        run_once()
        cloud.write("a.txt", b"the newest")
        drains()
        replace(*places)

    monkeypatch.setattr(renaming, "replace", freeze)
    cloud.write("a.txt", b"old")
    drains()
    assert (remote.tree(), conflicts(), bool(cloud.pending())) == ({"a.txt": b"the newest"}, [], False)


def test_a_worker_that_was_cancelled_brings_no_trashed_folder_back(cloud, remote, clock, monkeypatch):
    synced(cloud, folder__b=b"b")
    put = Folder.put

    def freeze(backend, *arguments):
        monkeypatch.setattr(Folder, "put", put)
        clock.shift(60)
        run_once()
        cloud.trash("folder")
        drains()
        raise Failed("There is nothing to move")

    monkeypatch.setattr(Folder, "put", freeze)
    cloud.write("folder/a", b"a")
    drains()
    assert (remote.tree(), bool(cloud.pending())) == ({}, False)


def test_a_worker_that_has_lost_its_lease_cancels_no_later_upload(cloud, remote, clock, monkeypatch):
    cancel_uploads, later = Folder.cancel_uploads, temporary_path("a")

    def die(*arguments):
        raise Offline("No reply", in_doubt=True)

    def freeze(backend, *arguments):
        monkeypatch.setattr(Folder, "cancel_uploads", cancel_uploads)
        clock.shift(60)
        run_once()
        remote.write(later, b"a later write, on its way")
        cancel_uploads(backend, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(renaming, "rename", die)
        cloud.write("a", b"a")
        run_once()
    monkeypatch.setattr(Folder, "cancel_uploads", freeze)
    drains()
    assert (remote.tree(), later in remote.tree(private=True)) == ({"a": b"a"}, True)
