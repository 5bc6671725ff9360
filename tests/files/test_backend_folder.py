"""What only a folder can do wrong."""

import ctypes
import errno
import io
import os
import socket
import stat

import pytest

from outbox.files.backends import backend_for, renaming
from outbox.files.backends.base import PRIVATE, TRASH, Failed, Full, Offline
from outbox.transport.endpoint import Endpoint
from tests.files.calls import leftovers, put, read
from tests.files.servers import Folder


@pytest.fixture
def disk():
    with Folder() as disk:
        yield disk


@pytest.fixture
def backend(disk):
    return backend_for(disk.endpoint)


def failing(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture
def no_exclusive_rename(monkeypatch):
    """As on NFS."""

    def refuse(*arguments):
        ctypes.set_errno(errno.EINVAL)
        return -1

    monkeypatch.setattr(renaming, "_exclusive_call", lambda: (refuse, 1))


def test_links_and_special_files_are_left_out(disk, backend, tmp_path, monkeypatch):
    (tmp_path / "secret").write_bytes(b"outside")
    (disk.root / "folder link").symlink_to(tmp_path)
    (disk.root / "file link").symlink_to(tmp_path / "secret")
    (disk.root / "broken link").symlink_to(tmp_path / "nothing")
    os.mkfifo(disk.root / "pipe")
    monkeypatch.chdir(disk.root)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    disk.write("plain", b"inside")
    assert [entry.name for entry in backend.listdir("")] == ["plain"]
    for path in ("folder link", "folder link/secret", "file link", "pipe", "socket"):
        assert (backend.stat(path), backend.listdir(path), read(backend, path)) == (None, None, (None, b""))
    for path in ("folder link/new", "file link", "broken link"):
        for call in (lambda path: put(backend, path, b"x"), backend.mkdir, lambda path: backend.move("plain", path)):
            with pytest.raises(Failed):
                call(path)
    disk.mkdir(f"{TRASH}/old")
    (disk.root / TRASH / "old/link").symlink_to(tmp_path)
    backend.delete(f"{TRASH}/old")
    disk.remove(PRIVATE)
    (disk.root / PRIVATE).symlink_to(tmp_path)
    with pytest.raises(Failed):
        put(backend, "new", b"x")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"secret": b"outside"}


def test_the_root_may_be_a_link_and_is_percent_encoded(disk, tmp_path):
    (tmp_path / "100% é#?").symlink_to(disk.root)
    url = (tmp_path / "100% é#?").as_uri()
    for number, spelling in enumerate([url, f"{url}/", url.replace("file://", "file://localhost")]):
        put(backend_for(Endpoint(url=spelling)), str(number), b"x")
    assert sorted(disk.tree()) == ["0", "1", "2"]


def test_modes_follow_the_umask_and_a_replacement_keeps_its_own(disk, backend):
    before = os.umask(0o027)
    try:
        backend.mkdir("folder")
        put(backend, "file", b"x")
        put(backend, "private", b"x")
        (disk.root / "private").chmod(0o600)
        put(backend, "private", b"y", replacing=backend.stat("private"))
    finally:
        os.umask(before)
    modes = [stat.S_IMODE((disk.root / name).stat().st_mode) for name in ("folder", "file", "private")]
    assert modes == [0o750, 0o640, 0o600]


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="Python has extended attributes on Linux alone")
def test_a_replacement_keeps_extended_attributes_and_the_owner(disk, backend):
    disk.write("a", b"old")
    path = disk.root / "a"
    os.setxattr(path, "user.tag", b"keep me")
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), max([os.getegid(), *os.getgroups()]))
    os.chown(path, *owner)
    entry = put(backend, "a", b"new", replacing=backend.stat("a"))
    assert (os.getxattr(path, "user.tag"), path.stat().st_uid, path.stat().st_gid) == (b"keep me", *owner)
    assert (disk.tree(), entry) == ({"a": b"new"}, backend.stat("a"))


def test_a_failure_after_a_change_is_in_doubt(disk, backend, monkeypatch):
    disk.write("a", b"x")
    monkeypatch.setattr(os, "fsync", lambda file: stat.S_ISDIR(os.fstat(file).st_mode) and failing(errno.ENOSPC)())
    for call in (lambda: put(backend, "b", b"y"), lambda: backend.mkdir("c"), lambda: backend.move("a", "d")):
        with pytest.raises(Full) as caught:
            call()
        assert caught.value.in_doubt
    assert disk.tree() == {"b": b"y", "c": None, "d": b"x"}


@pytest.mark.parametrize("number", [errno.EIO, errno.ETIMEDOUT, errno.ENOTCONN])
def test_a_lost_file_server_leaves_only_a_change_in_doubt(backend, monkeypatch, number):
    monkeypatch.setattr(os, "mkdir", failing(number))
    monkeypatch.setattr(renaming, "names", failing(number))
    for call, in_doubt in [(lambda: backend.mkdir("a"), True), (lambda: backend.listdir(""), False)]:
        with pytest.raises(Failed) as caught:
            call()
        assert caught.value.in_doubt == in_doubt


def test_a_file_is_synced_before_it_shows_and_its_folder_after(disk, backend, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, list(disk.tree()))))
    put(backend, "a", b"x")
    assert synced[0] == ((disk.root / "a").stat().st_ino, [])
    assert synced[-1] == (disk.root.stat().st_ino, ["a"])


@pytest.mark.parametrize(
    ("number", "kind"), [(errno.ENOSPC, Full), (errno.EDQUOT, Full), (errno.ESTALE, Offline), (errno.EACCES, Failed)]
)
def test_a_disk_that_fails_damages_nothing(disk, backend, monkeypatch, number, kind):
    disk.write("a", b"old")
    monkeypatch.setattr(os, "fsync", failing(number))
    with pytest.raises(Failed, match=os.strerror(number)) as caught:
        put(backend, "a", b"new", replacing=backend.stat("a"))
    assert type(caught.value) is kind
    assert (disk.tree(), leftovers(disk)) == ({"a": b"old"}, [])


@pytest.mark.parametrize("way", ["exclusive rename", "hard link"])
def test_a_name_taken_at_the_last_instant_is_not_overwritten(request, disk, backend, monkeypatch, way):
    if way == "hard link":
        request.getfixturevalue("no_exclusive_rename")
    disk.write("ours", b"ours")
    look = renaming.Place.status

    def look_and_lose(place):
        found = look(place)
        if place.name in {"put", "moved"}:
            disk.write(place.name, b"theirs")
        return found

    monkeypatch.setattr(renaming.Place, "status", look_and_lose)
    for call in (lambda: put(backend, "put", b"ours"), lambda: backend.move("ours", "moved")):
        with pytest.raises(Failed, match="exists"):
            call()
    assert disk.tree() == {"ours": b"ours", "put": b"theirs", "moved": b"theirs"}


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_plain_file_system_will_do(disk, backend, no_exclusive_rename, monkeypatch, hard_links):
    if not hard_links:
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    disk.write("folder/theirs", b"theirs")
    entry = put(backend, "a", b"ours")
    backend.move("a", "folder/b")
    backend.move("folder", "moved")
    with pytest.raises(Failed, match="exists"):
        backend.move("moved/b", "moved/theirs")
    assert disk.tree() == {"moved": None, "moved/b": b"ours", "moved/theirs": b"theirs"}
    assert (backend.stat("moved/b").version, leftovers(disk)) == (entry.version, [])


def test_a_move_cut_off_between_link_and_unlink_is_resumed(disk, backend):
    disk.write("a", b"x")
    os.link(disk.root / "a", disk.root / "A")
    with pytest.raises(Failed):
        backend.move("a", "A")
    backend.move("a", "A", resume=True)
    assert disk.tree() == {"A": b"x"}


def test_a_file_rewritten_during_a_read_is_not_passed_off_as_whole(disk, backend):
    disk.write("a", bytes(1_000_000))
    with pytest.raises(Failed, match="changed while"):
        backend.read("a", lambda block: disk.write("a", b"short"))


def test_a_source_is_read_from_where_it_stands(disk, backend):
    source = io.BytesIO(b"skip this")
    source.seek(5)
    backend.put("a", source, 4, lambda: None)
    assert disk.tree() == {"a": b"this"}
