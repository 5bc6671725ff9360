"""Each machine's cache of recently written and read files."""

import stat
import tempfile

import pytest

from outbox.files import api, testing
from outbox.files.backends.base import Offline
from outbox.files.contents import LARGE
from tests.files.support import conflicts, read, synced


@pytest.fixture
def folder(cloud, settings, tmp_path):
    settings.OUTBOX = settings.OUTBOX | {"FILE_CACHE_DIR": tmp_path / "cache", "FILE_CACHE_BYTES": 1_000_000}
    return tmp_path / "cache"


def go_offline(tap):
    def watch(*call):
        raise Offline("Connection refused")

    tap.watch = watch


def opens(cloud, path):
    try:
        return read(cloud, path)
    except api.Unavailable:
        return None


def test_what_was_written_or_read_opens_offline(cloud, remote, folder, tap):
    synced(cloud, written=b"ours", changed=b"before")
    for name in ("read", "unread", "changed"):
        remote.write(name, name.encode())
    assert (read(cloud, "read"), read(cloud, "changed"), cloud.exists("unread")) == (b"read", b"changed", True)
    go_offline(tap)
    assert [opens(cloud, name) for name in ("written", "read", "changed", "unread")] == [
        b"ours",
        b"read",
        b"changed",
        None,
    ]


def test_a_revision_from_another_machine_ends_this_ones_copy(cloud, remote, folder, tap, settings, tmp_path):
    synced(cloud, a=b"first")
    assert read(cloud, "a") == b"first"
    settings.OUTBOX = settings.OUTBOX | {"FILE_CACHE_DIR": tmp_path / "other"}
    cloud.write("a", b"second")
    testing.drain()
    settings.OUTBOX = settings.OUTBOX | {"FILE_CACHE_DIR": folder}
    go_offline(tap)
    assert opens(cloud, "a") is None


def test_an_old_copy_does_not_allow_overwriting_newer_content(cloud, remote, folder, tap):
    synced(cloud, a=b"first")
    remote.write("a", b"theirs")
    go_offline(tap)
    cloud.write("a", read(cloud, "a") + b" and more")
    tap.stop_refusing()
    testing.drain()
    assert (remote.tree()["a"], conflicts()) == (b"theirs", [("changed", "a")])


def test_a_large_file_is_downloaded_only_when_its_version_changes(cloud, remote, folder, tap, settings):
    settings.OUTBOX = settings.OUTBOX | {"FILE_CACHE_BYTES": 4 * LARGE}
    synced(cloud, a=bytes(LARGE + 1))
    tap.calls.clear()
    assert (len(read(cloud, "a")), tap.calls) == (LARGE + 1, [("stat", "a")])
    remote.write("a", b"theirs")
    assert read(cloud, "a") == b"theirs"


def test_it_is_bounded_and_drops_what_was_used_longest_ago(cloud, folder, tap, clock):
    folder.mkdir()
    (folder / "not ours").touch()
    for number in range(12):
        synced(cloud, **{str(number): bytes([number]) * 200_000})
        clock.shift(1)
        assert read(cloud, "0")
        clock.shift(1)
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 1_000_000
    synced(cloud, huge=bytes(600_000))
    go_offline(tap)
    assert [bool(opens(cloud, name)) for name in ("0", "1", "11", "huge")] == [True, False, True, False]
    clock.shift(31 * 86_400)
    cloud.write("new", b"new")
    assert (opens(cloud, "0"), (folder / "not ours").exists()) == (None, True)


def test_a_damaged_or_unusable_cache_fails_no_call(cloud, folder, tap, settings):
    synced(cloud, a=b"whole")
    read(cloud, "a")
    for path in folder.iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    go_offline(tap)
    assert opens(cloud, "a") is None
    tap.stop_refusing()
    assert read(cloud, "a") == b"whole"
    settings.OUTBOX = settings.OUTBOX | {"FILE_CACHE_DIR": folder / "waybill-usage/inside"}
    synced(cloud, b=b"uncached")
    assert read(cloud, "b") == b"uncached"


def test_by_default_it_is_a_private_temporary_folder(cloud, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    settings.OUTBOX = settings.OUTBOX | {"FILE_CACHE_DIR": None}
    cloud.write("a", b"private")
    (folder,) = tmp_path.glob("waybill-cache-*")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}
