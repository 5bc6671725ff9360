"""The last step of an upload may land long after its repeat: a gateway sat on it, or its worker was frozen."""

import socket

import pytest

from outbox.files import api
from outbox.files.backends import renaming
from tests.files.fixtures import ONCE, gateway  # noqa: F401
from tests.files.gateway import answer
from tests.files.support import conflicts, drains, one_pass, synced


@ONCE
@pytest.mark.slow
@pytest.mark.parametrize(
    ("store", "before", "after"),
    [
        *((name, {}, {}) for name in ("wsgidav", "rclone", "apache")),
        *((name, {"a.txt": b"first"}, {"a.txt": b"the newest"}) for name in ("wsgidav", "apache")),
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
        is_vain = type(store).__name__ == "Rclone" and "\nIf:" in head
        if head.startswith("MOVE") and not held and not is_vain:
            held.append(head)
            return answer(504)
        return None

    gateway.meddle = hold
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
        one_pass()
        cloud.write("a.txt", b"the newest")
        drains()
        replace(*places)

    monkeypatch.setattr(renaming, "replace", freeze)
    cloud.write("a.txt", b"old")
    drains()
    assert (remote.tree(), conflicts(), bool(cloud.pending())) == ({"a.txt": b"the newest"}, [], False)
