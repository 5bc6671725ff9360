"""Test on a drive, and names that a drive's server cannot keep."""

import pytest

from outbox.api import check_remote
from outbox.files import api, names
from outbox.files.errors import InvalidPath
from tests.files import fixtures
from tests.files.calls import leftovers
from tests.files.gateway import answer
from tests.files.support import drains, read, the_op

gateway = fixtures.gateway


def on(name):
    return pytest.mark.parametrize(
        "store", [pytest.param(name, marks=[pytest.mark.slow, fixtures.ONCE])], indirect=True
    )


def test_a_new_drive_passes_and_nothing_is_left(cloud, store):
    check = check_remote("cloud", actor="ada")
    assert (check.ok, "test file" in check.text) == (True, True), check.text
    assert (store.tree(), leftovers(store)) == ({}, [])


def test_a_drive_that_is_down_fails(cloud, remote):
    remote.stop()
    check = check_remote("cloud", actor="ada")
    assert (check.ok, "could not read its folder" in check.text) == (False, True)


@on("wsgidav")
@pytest.mark.parametrize(
    ("method", "said"), [("MKCOL", "make a folder"), ("MOVE", "store a file"), ("GET", "return a file")]
)
def test_it_says_which_step_the_server_refuses(db, declare, store, gateway, method, said):
    declare("cloud", **store.settings | {"URL": gateway.endpoint.url})
    gateway.intercept = lambda head: answer(403) if head.startswith(method) else None
    check = check_remote("cloud", actor="ada")
    assert (check.ok, f"could not {said}: HTTP 403" in check.text, leftovers(store)) == (False, True, [])


@on("wsgidav")
def test_a_file_whose_name_the_server_cannot_keep_waits_for_another(cloud, store):
    cloud.write("Why?.txt", b"because")
    drains(1)
    assert "cannot keep the name 'Why?.txt'" in the_op().last_error
    assert (store.tree(), read(cloud, "Why?.txt")) == ({}, b"because")
    cloud.rename("Why?.txt", "Why.txt")
    drains()
    assert store.tree() == {"Why.txt": b"because"}


def test_names_that_nextcloud_refuses_are_refused_at_once(db, staging, declare):
    declare("cloud", URL="http://127.0.0.1:1/remote.php/dav/files/ada")
    cloud = api.drive("cloud")
    for path in ("a.PART", "a.part/b", "é" * 126, "a\\b", "a\nb", " "):
        with pytest.raises(InvalidPath, match="Nextcloud refuses"):
            cloud.write(path, b"x", hold=False)
    # A held file is not uploaded under its name.
    cloud.write("a.part", b"x")
    cloud.rename("a.part", "x" * 250)
    cloud.write(names.in_conflict("x" * 250, 1, is_folder=False), b"x")
    assert cloud.pending().uploads == 2
