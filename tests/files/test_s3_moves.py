"""On S3 a move is many requests, and can be cut off or frozen between any two."""

import pytest

from outbox.files.backends import backend_for
from outbox.files.backends.base import Failed, Full
from outbox.files.backends.objects import Objects
from tests.files.support import conflicts, drains, lose_the_answer, owed, raising, run_once, synced

pytestmark = [pytest.mark.parametrize("store", ["s3"], indirect=True), pytest.mark.only_on("sqlite"), pytest.mark.slow]


def once(monkeypatch, method, action, *, skip=0):
    """Run `action` before one call of a step inside a back end."""
    real, calls = getattr(Objects, method), []

    def call(*arguments, **options):
        calls.append(1)
        if len(calls) == skip + 1:
            action()
        return real(*arguments, **options)

    monkeypatch.setattr(Objects, method, call)


def test_a_worker_frozen_after_an_s3_copy_destroys_nothing(cloud, store, clock, monkeypatch):
    def take_over():
        clock.shift(26)
        run_once()
        assert store.tree() == {"log": b"new", "log.1": b"only copy"}

    synced(cloud, log=b"only copy")
    cloud.rename("log", "log.1")
    cloud.write("log", b"new")
    once(monkeypatch, "_delete_unchanged", take_over)
    run_once()
    assert (store.tree(), owed()) == ({"log": b"new", "log.1": b"only copy"}, [])


def test_a_worker_frozen_in_an_s3_folder_move_takes_no_newer_file(cloud, store, clock, monkeypatch):
    def take_over():
        clock.shift(26)
        run_once()
        cloud.rename("e", "f")
        cloud.write("d/a", b"new")
        run_once()

    synced(cloud, d__a=b"old")
    cloud.rename("d", "e")
    once(monkeypatch, "move", take_over)
    run_once()
    assert {path: data for path, data in store.tree().items() if data} == {"d/a": b"new", "f/a": b"old"}


@pytest.mark.parametrize("error", [Full("HTTP 507"), Failed("HTTP 403")])
def test_a_half_moved_folder_stays_in_doubt_when_its_repeat_is_refused(cloud, store, monkeypatch, error):
    synced(cloud, d__a=b"a", d__b=b"b")
    cloud.rename("d", "e")
    once(monkeypatch, "move", lose_the_answer, skip=1)
    run_once()
    once(monkeypatch, "mark", raising(error))
    drains()
    assert (store.tree(), conflicts()) == ({"e": None, "e/a": b"a", "e/b": b"b"}, [])


def test_a_half_trashed_folder_is_not_done_when_its_repeat_is_refused(cloud, store, monkeypatch):
    synced(cloud, d__a=b"a", d__b=b"b")
    cloud.trash("d")
    once(monkeypatch, "move", lose_the_answer, skip=1)
    run_once()
    once(monkeypatch, "mark", raising(Failed("HTTP 403")))
    drains()
    assert (store.tree(), owed()) == ({}, [])


def test_a_repeated_s3_rename_does_not_merge_into_a_strangers_folder(cloud, store, tap, clock):
    def die():
        clock.shift(26)
        run_once()

    synced(cloud, d__a=b"a", d__b=b"b")
    store.write("e/b", b"theirs")
    cloud.rename("d", "e")
    tap.before("stat", die)
    drains()
    assert (owed(), conflicts()) == ([], [("taken", "e")])


def test_an_s3_rename_that_changes_the_etag_keeps_the_baseline(cloud, store):
    bucket = backend_for(store.endpoint).bucket
    upload = {"Key": bucket.prefix + "a"}
    upload["UploadId"] = bucket.call("create_multipart_upload", **upload)["UploadId"]
    parts = [
        {
            "PartNumber": n,
            "ETag": bucket.call("upload_part", PartNumber=n, Body=bytes([n]) * 5 * 2**20, **upload)["ETag"],
        }
        for n in (1, 2)
    ]
    bucket.call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)
    cloud.listdir()
    cloud.rename("a", "b")
    cloud.write("b", b"ours")
    drains(2)
    assert conflicts() == []
