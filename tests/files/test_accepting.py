"""What a call queues, and what callers see before the remote has caught up."""

import io
import os
import resource
import signal
from concurrent.futures import wait
from contextlib import ExitStack
from pathlib import PurePosixPath

import pytest
from django.core import checks
from django.core.files.base import ContentFile
from django.db import transaction

from outbox.api import set_mode
from outbox.files import api, testing
from outbox.files.backends.base import Failed
from outbox.files.models import PendingOp
from outbox.files.sweeping import sweep
from tests.files.support import blobs, committing, owed, read, run_once, synced, the_op, trashed, view
from tests.support.helpers import in_background, race, seconds_until


def test_a_write_is_staged_and_queued_with_its_parents_and_uses_no_network(cloud, staging, tap):
    node = cloud.write("/a/b//c.txt", b"hello")
    assert owed() == [("mkdir", "a"), ("mkdir", "a/b"), ("create", "a/b/c.txt")]
    assert (blobs(staging), read(cloud, "a/b/c.txt"), tap.calls) == ([b"hello"], b"hello", [])
    assert node.public_id == f"local~{node.uid}"
    testing.drain()
    node.refresh_from_db()
    assert (node.public_id, node.is_owed, blobs(staging)) == (str(node.uid), False, [])
    assert "local~" not in str(tap.calls)


def test_the_blob_and_its_folder_are_synced_before_the_row_is_written(cloud, staging, monkeypatch):
    staging.mkdir()
    seen, real = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (seen.append((os.fstat(fd).st_ino, len(owed()))), real(fd)))
    cloud.write("a", b"x")
    assert seen == [(next(staging.iterdir()).stat().st_ino, 0), (staging.stat().st_ino, 0)]


def test_content_may_be_bytes_text_a_file_or_chunks(cloud):
    used = ContentFile("é".encode())
    used.read()
    for content in ("é".encode(), "é", io.BytesIO("é".encode()), io.StringIO("é"), iter([b"\xc3", b"\xa9"]), used):
        cloud.write(PurePosixPath("a"), content)
        assert read(cloud, "a") == "é".encode()
    for content in (5, {"total": 42}, {b"unordered"}, PurePosixPath("a")):
        with pytest.raises(TypeError, match="The content must be"):
            cloud.write("a", content)


def test_a_bad_path_is_refused_by_cause_and_nothing_is_written(cloud, staging):
    bad = {
        "../x": r"'\.\.'",
        "a/../../x": r"'\.\.'",
        "": "not the drive itself",
        "/": "not the drive itself",
        "a\0b": "NUL",
        "a\udcff": "Unicode",
        "é" * 128: "255 bytes",
        "abcdefghijklmnopqrst/" * 50: "1,024 bytes",
        "a/" * 65: "64 names deep",
        ".WayBill/trash/x": "reserved for the trash",
        b"a": "must be text",
    }
    for path, cause in bad.items():
        with pytest.raises(api.InvalidPath, match=cause):
            cloud.write(path, b"x")
    assert (owed(), blobs(staging)) == ([], [])


def test_a_call_that_does_not_fit_the_tree_changes_nothing(cloud, staging):
    synced(cloud, file=b"1", folder__inner=b"2")
    refusals = [
        (IsADirectoryError, lambda: cloud.write("folder", b"x")),
        (NotADirectoryError, lambda: cloud.write("file/x", b"x")),
        (FileExistsError, lambda: cloud.mkdir("file")),
        (FileExistsError, lambda: cloud.rename("file", "folder")),
        (FileExistsError, lambda: cloud.rename("folder", "file")),
        (api.InvalidPath, lambda: cloud.rename("folder", "folder/new/folder")),
        (api.InvalidPath, lambda: cloud.rename("folder", "/".join(["x" * 254] * 4))),
        (api.InvalidPath, lambda: cloud.trash("")),
        (FileNotFoundError, lambda: cloud.rename("nothing", "new/x")),
        (FileNotFoundError, lambda: cloud.trash("nothing")),
        (FileNotFoundError, lambda: cloud.open("nothing")),
        (FileNotFoundError, lambda: cloud.listdir("nothing")),
        (IsADirectoryError, lambda: cloud.open("folder")),
        (NotADirectoryError, lambda: cloud.listdir("file")),
    ]
    for error, call in refusals:
        with pytest.raises(error):
            call()
    assert (owed(), blobs(staging)) == ([], [])


def test_every_name_that_is_accepted_arrives_as_it_was_given(cloud, store):
    expected = {}
    for name in (
        " lead",
        "trail ",
        "100%",
        "%2F",
        "a#b",
        "a+b&c;d",
        "é",
        "e\u0301",
        "🗂",
        "dot.",
        "<b>",
    ):
        try:
            cloud.write(f"{name}/{name}", name)
        except api.InvalidPath:
            continue
        expected |= {name: None, f"{name}/{name}": name.encode()}
    testing.drain()
    assert store.tree() == expected == view(cloud)
    assert len(expected) >= 20


def test_files_that_are_on_the_remote_can_be_read_changed_moved_and_trashed(cloud, store):
    for name in "abc":
        store.write(f"docs/{name}", name.encode())
    store.write("old/x/y", b"y")
    assert read(cloud, "docs/a") == b"a"
    cloud.write("docs/a", b"changed")
    cloud.rename("docs/b", "moved/b")
    cloud.trash("docs/c")
    cloud.trash("old")
    expected = {"docs": None, "docs/a": b"changed", "moved": None, "moved/b": b"b"}
    assert view(cloud) == expected
    assert not cloud.exists("docs/c")
    testing.drain()
    assert store.tree() == expected == view(cloud)
    assert trashed(store) == [b"c", b"y"]


def test_a_folder_that_was_never_listed_is_unknown_and_not_empty(cloud, remote):
    remote.write("docs/theirs", b"1")
    remote.stop()
    cloud.write("docs/ours", b"2")
    cloud.mkdir("new/inner")
    for ask in (cloud.listdir, lambda: cloud.exists("docs/theirs"), lambda: cloud.trash("docs/theirs")):
        with pytest.raises(api.Unavailable, match="cloud is unavailable"):
            ask()
    with pytest.raises(api.Unavailable) as raised:
        cloud.listdir("docs")
    assert raised.value.known == ["ours"]
    assert (cloud.exists("docs/ours"), cloud.listdir("new")) == (True, ["inner"])
    remote.start()
    assert cloud.listdir("docs") == ["ours", "theirs"]
    remote.stop()
    assert (cloud.listdir("docs"), cloud.exists("docs/other")) == (["ours", "theirs"], False)
    with pytest.raises(api.Unavailable):
        cloud.open("docs/theirs")


def test_a_listing_follows_the_remote(cloud, remote):
    synced(cloud, a=b"1", b=b"2", folder__c=b"3")
    remote.remove("a")
    remote.remove("folder")
    remote.write("folder", b"now a file")
    remote.write("b", b"longer")
    assert view(cloud) == {"b": b"longer", "folder": b"now a file"}
    assert cloud.stat("b").size == 6


def test_reads_do_not_wait_for_a_drive_that_is_known_to_be_down(cloud, remote, tap):
    synced(cloud, a=b"1")
    remote.stop()
    with committing():
        assert cloud.listdir() == ["a"]
    run_once()
    tap.calls.clear()
    assert (cloud.listdir(), cloud.exists("a"), cloud.exists("b"), tap.calls) == (["a"], True, False, [])
    remote.start()
    assert read(cloud, "a") == b"1"


def test_a_drive_that_is_off_accepts_work_and_is_never_reached(cloud, tap):
    set_mode("cloud", "off", actor="test")
    cloud.write("a", b"1")
    with pytest.raises(api.Unavailable, match="switched off"):
        cloud.listdir()
    testing.drain()
    assert (owed(), tap.calls) == ([("create", "a")], [])


def test_end_states_replace_the_queued_one(cloud, remote, staging, tap):
    synced(cloud, a=b"0")
    with committing():
        for step in "123":
            cloud.write("a", step)
        cloud.rename("a", "b")
        cloud.rename("b", "c")
    assert (owed(), blobs(staging)) == ([("revision", "c"), ("rename", "c")], [b"3"])
    cloud.rename("c", "a")
    assert owed() == [("revision", "a")]
    with committing():
        cloud.trash("a")
    assert (owed(), blobs(staging)) == ([("trash", "a")], [])


def test_a_revision_is_debounced_before_it_is_due(cloud, remote, time_machine):
    synced(cloud, a=b"0")
    time_machine.move_to(cloud.stat("a").modified_at, tick=False)
    cloud.write("a", b"1")
    time_machine.shift(1.9)
    assert not run_once()
    time_machine.shift(0.2)
    assert run_once() == {"synced": 1}


def test_a_queued_create_takes_new_bytes_and_names_and_loses_its_backoff(cloud, remote, staging, tap):
    cloud.write("a", b"1")
    tap.refuse("put", Failed("HTTP 403"))
    run_once()
    first = the_op(attempts=1)
    with committing():
        cloud.write("a", b"2")
    assert seconds_until(the_op(pk=first.pk, attempts=0, last_error="").due_at) <= 0
    cloud.rename("a", "folder/b")
    assert (owed(), blobs(staging)) == ([("create", "folder/b"), ("mkdir", "folder")], [b"2"])


def test_the_remote_never_hears_of_what_was_deleted_while_queued(cloud, remote, staging, tap):
    synced(cloud, real=b"r")
    tap.calls.clear()
    with committing():
        cloud.write("new/deep/a", b"1")
        cloud.rename("real", "new/deep/real")
        cloud.trash("new")
    assert (owed(), blobs(staging)) == ([("trash", "new/deep/real")], [])
    testing.drain()
    assert (remote.tree(), trashed(remote)) == ({}, [b"r"])
    assert "new" not in str(tap.calls)


def test_a_trash_replaces_all_beneath_it_and_what_was_moved_out_survives(cloud, remote):
    synced(cloud, top__a=b"a", top__sub__b=b"b", top__sub__c=b"c", top__d=b"d")
    cloud.write("top/a", b"edited")
    cloud.write("top/sub/new", b"new")
    cloud.trash("top/d")
    cloud.rename("top/sub/b", "b")
    cloud.trash("top")
    assert owed() == [("rename", "b"), ("trash", "top")]
    testing.drain()
    assert (remote.tree(), trashed(remote)) == ({"b": b"b"}, [b"a", b"c", b"d"])


def test_an_editors_save_becomes_a_revision(cloud, remote):
    synced(cloud, doc=b"1")
    cloud.write("doc.tmp", b"2")
    cloud.rename("doc.tmp", "doc")
    assert owed() == [("revision", "doc")]
    testing.drain()
    assert (remote.tree(), trashed(remote)) == ({"doc": b"2"}, [])


def test_transient_names_are_held(cloud):
    ends = ".crdownload .PART .partial .download .tmp .Temp .swp .swx ~"
    for name in [f"a{end}" for end in ends.split()] + [".~lock.a#", "~$a.docx", "a.part.txt", "~a", "tmp"]:
        cloud.write(name, b"x")
    testing.drain()
    assert cloud.pending() == api.Pending(uploads=0, changes=0, held=11, staged_bytes=11)


def test_only_a_finished_name_or_staff_lifts_a_hold(cloud, remote):
    cloud.write("a", b"1")
    cloud.rename("a", "a.part")
    cloud.write("a.part", b"2")
    cloud.rename("a.part", "a.tmp")
    cloud.write("work.tmp/inner", b"3")
    cloud.write("as is.tmp", b"4", hold=False)
    assert api.retry(PendingOp.objects.held(), actor="ann") == 0
    testing.drain()
    assert remote.tree() == {"as is.tmp": b"4"}
    assert cloud.pending() == api.Pending(uploads=1, changes=0, held=2, staged_bytes=2)
    cloud.rename("a.tmp", "done")
    assert api.release(PendingOp.objects.all(), actor="ann") == 1
    cloud.write("work.tmp/inner", b"5")
    cloud.rename("as is.tmp", "real.swp")
    testing.drain()
    assert remote.tree() == {"done": b"2", "work.tmp": None, "work.tmp/inner": b"5", "real.swp": b"4"}


def test_an_app_can_ask_what_is_owed(cloud):
    synced(cloud, a__x=b"1", b__y=b"2", c__z=b"3", d__w=b"4")
    cloud.write("a/x", b"22")
    cloud.trash("b/y")
    cloud.rename("c", "e")
    assert cloud.pending() == api.Pending(uploads=1, changes=2, held=0, staged_bytes=2)
    assert all(map(cloud.owes, ["", "a", "a/x", "b", "b/y", "c", "e/z"]))
    assert not any(map(cloud.owes, ["d", "d/w", "nothing"]))


def test_a_rollback_keeps_the_old_blob_and_the_sweep_takes_the_new(transactional_db, cloud, staging, clock):
    cloud.write("a", b"kept")
    with transaction.atomic():
        cloud.write("a", b"rolled back")
        assert read(cloud, "a") == b"rolled back"
        transaction.set_rollback(True)
    (staging / "someone else's").write_bytes(b"not ours")
    assert sweep() == 0
    clock.shift(3700)
    assert sweep() == 1
    assert (blobs(staging), read(cloud, "a")) == ([b"kept", b"not ours"], b"kept")


def test_the_sweep_leaves_what_an_open_transaction_may_claim(transactional_db, cloud, staging, clock):
    with ExitStack() as afterwards, transaction.atomic():
        cloud.write("a", b"slow")
        clock.shift(3700)
        swept = afterwards.enter_context(in_background(sweep))
        # It gives up on PostgreSQL, and waits for the commit on SQLite.
        wait([swept], 0.5)
    assert (swept.result(), read(cloud, "a")) == (0, b"slow")


def test_a_write_whose_blob_was_swept_fails(cloud, staging, clock):
    def stalling():
        yield b"start"
        clock.shift(3700)
        assert sweep() == 1

    with pytest.raises(api.StagingError, match="idle for so long"):
        cloud.write("a", stalling())
    assert owed() == []


def test_the_sweep_leaves_the_blobs_of_another_database(cloud, staging, clock, settings):
    with transaction.atomic():
        cloud.write("a", b"another site's only copy")
        transaction.set_rollback(True)
    settings.SECRET_KEY = "this site"
    clock.shift(3700)
    assert (sweep(), len(blobs(staging))) == (0, 1)


def test_a_full_disk_or_a_broken_stream_fails_the_call_and_damages_nothing(cloud, staging):
    def broken():
        yield b"half"
        raise ConnectionResetError

    cloud.write("a", b"kept")
    with pytest.raises(ConnectionResetError):
        cloud.write("a", broken())
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def filling():
        # The kernel cuts the write short and then refuses, as on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        yield bytes(5000)

    try:
        with pytest.raises(api.StagingError, match="Cannot write to the staging folder"):
            cloud.write("a", filling())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (blobs(staging), read(cloud, "a")) == ([b"kept"], b"kept")


def test_racing_first_writes_share_their_folder(transactional_db, cloud, remote, staging):
    race(*(lambda n=n: cloud.write(f"new/{n % 3}", b"x") for n in range(6)))
    assert (cloud.listdir(), cloud.listdir("new")) == (["new"], ["0", "1", "2"])
    assert len(blobs(staging)) == 3
    assert run_once() == {"synced": 4}


def test_the_staging_folder_is_checked(cloud, settings, tmp_path):
    (tmp_path / "file").touch()
    for value, cause in (("staging", "absolute path"), (5, "must be a path"), (tmp_path / "file/x", "is not one")):
        settings.OUTBOX = settings.OUTBOX | {"STAGING_DIR": value}
        (problem,) = checks.run_checks(tags=["outbox"])
        assert "STAGING_DIR" in problem.msg
        assert cause in problem.msg
    settings.OUTBOX = settings.OUTBOX | {"STAGING_DIR": None}
    assert checks.run_checks(tags=["outbox"]) == []


def test_the_test_helpers_give_a_drive_in_a_folder(db):
    with testing.local_drive("cloud") as folder:
        for content in (b"1", b"2"):
            api.drive("cloud").write("a/b", content)
            testing.drain()
            assert (folder / "a/b").read_bytes() == content
