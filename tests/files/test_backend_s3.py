"""What only S3 can do wrong."""

import contextlib
import dataclasses
import io
import os
import re
import sys
import tracemalloc
from datetime import UTC, datetime, timedelta

import pytest

from outbox.errors import UnusableRemote
from outbox.files.backends import backend_for, objects
from outbox.files.backends.base import Failed, Offline
from tests.files import fixtures
from tests.files.calls import LARGE, leftovers, put, read
from tests.files.gateway import Gateway, answer
from tests.files.servers import PASSWORD, USERNAME

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("store", ["s3"], indirect=True)]
gateway = fixtures.gateway

CONDITION = re.compile(r"(?im)^if-(none-)?match:")


def before(pattern, action):
    """An interceptor that acts once, just before the first such request reaches the server."""
    waiting = [action]
    return lambda head: waiting.pop()() if waiting and re.match(pattern, head) else None


def test_a_folder_with_no_marker_outlasts_its_last_file(store):
    backend = backend_for(store.endpoint)
    store.s3.put_object(Bucket=store.bucket, Key=f"{store.keys}a/b/c", Body=b"x")
    assert backend.stat("a/b").is_folder
    assert [(entry.name, entry.is_folder) for entry in backend.listdir("a")] == [("b", True)]
    backend.move("a", "z")
    backend.move("z/b/c", "c")
    assert store.tree() == {"c": b"x", "z": None, "z/b": None}
    assert backend.stat("a") is None


def test_a_drive_may_be_a_whole_bucket(store):
    backend = backend_for(dataclasses.replace(store.endpoint, url=store.endpoint.url.replace("/the%20drive", "")))
    assert backend.listdir("") == []
    put(backend, "a", b"x")
    assert store.listing("") == ["a"]


@pytest.mark.parametrize("content", [b"ours", LARGE], ids=["small", "large"])
@pytest.mark.parametrize("replacing", [False, True])
def test_a_condition_stops_a_write_that_lost_the_last_race(store, gateway, content, replacing):
    if replacing:
        store.write("a", b"old")
    gateway.intercept = before(r"PUT \S+/a |POST \S+uploadId", lambda: store.write("a", b"theirs"))
    with pytest.raises(Failed, match="HTTP 412") as caught:
        put(gateway.backend, "a", content, replacing=gateway.backend.stat("a"))
    assert not caught.value.in_doubt
    assert (store.tree(), leftovers(store)) == ({"a": b"theirs"}, [])


def test_a_server_that_knows_no_conditions_will_do(store, gateway):
    gateway.intercept = lambda head: answer(501) if CONDITION.search(head) else None
    put(gateway.backend, "a", LARGE[:300_000])
    put(gateway.backend, "b", LARGE)
    gateway.backend.move("a", "c")
    for call in (lambda: put(gateway.backend, "b", b"x"), lambda: gateway.backend.move("c", "b")):
        with pytest.raises(Failed, match="is taken"):
            call()
    assert store.tree() == {"b": LARGE, "c": LARGE[:300_000]}


@pytest.mark.parametrize("moment", [r"PUT \S+/b ", "DELETE"], ids=["copy", "delete"])
def test_a_file_that_changes_during_its_move_is_kept(store, gateway, moment):
    store.write("a", b"old")
    gateway.intercept = before(moment, lambda: store.write("a", b"theirs"))
    with contextlib.nullcontext() if moment == "DELETE" else pytest.raises(Failed):
        gateway.backend.move("a", "b")
    # Once it is copied it has moved, and what they write is a new file.
    assert store.tree() == {"a": b"theirs"} | ({"b": b"old"} if moment == "DELETE" else {})


def test_a_name_taken_during_a_move_is_kept(store, gateway):
    store.write("a", b"ours")
    gateway.intercept = before(r"PUT \S+/b ", lambda: store.write("b", b"theirs"))
    with pytest.raises(Failed, match="HTTP 412"):
        gateway.backend.move("a", "b")
    assert store.tree() == {"a": b"ours", "b": b"theirs"}


@pytest.mark.parametrize("step", range(7))
def test_a_folders_move_is_resumed_from_any_step(store, gateway, step):
    store.write("a/1", b"1")
    store.write("a/sub/2", b"2")
    changes = iter(range(100))

    def lose_one(head):
        return Gateway.LOSE_ANSWER if head.startswith(("PUT", "DELETE")) and next(changes) == step else None

    gateway.intercept = lose_one
    with pytest.raises(Offline) as caught:
        gateway.backend.move("a", "b")
    assert caught.value.in_doubt
    gateway.backend.move("a", "b", resume=True)
    assert store.tree() == {"b": None, "b/1": b"1", "b/sub": None, "b/sub/2": b"2"}
    assert gateway.backend.stat("a") is None


def test_a_copy_in_parts_keeps_its_headers_and_is_known_again(store, gateway, monkeypatch):
    monkeypatch.setattr(objects, "MAX_WHOLE_COPY", objects.PART_SIZE)
    labels = {"ContentType": "video/mp4", "Metadata": {"owner": "them"}}
    store.s3.put_object(Bucket=store.bucket, Key=f"{store.keys}a", Body=LARGE, **labels)
    gateway.intercept = lambda head: answer(503) if head.startswith("DELETE") else None
    with pytest.raises(Offline) as caught:
        gateway.backend.move("a", "b")
    assert caught.value.in_doubt
    assert gateway.backend.stat("a").version != gateway.backend.stat("b").version
    gateway.intercept = lambda head: None
    gateway.backend.move("a", "b", resume=True)
    assert store.tree() == {"b": LARGE}
    head = store.s3.head_object(Bucket=store.bucket, Key=f"{store.keys}b")
    assert (head["ContentType"], list(head["Metadata"].values())) == ("video/mp4", ["them"])


@pytest.mark.parametrize("content", [LARGE[:300_000], LARGE], ids=["small", "large"])
@pytest.mark.parametrize("denied", ["", r"GET \S+\?tagging", r"(?is).*x-amz-tagging:"], ids=["none", "read", "write"])
def test_a_revision_keeps_the_metadata_and_if_it_may_the_tags(store, gateway, content, denied):
    old = {"Bucket": store.bucket, "Key": f"{store.keys}a"}
    metadata = {"owner": "them", "mtime": "1700000000", "md5chksum": "of the old bytes"}
    store.s3.put_object(**old, Body=b"old", Metadata=metadata, Tagging="team=a%20b%2Bc")
    refusal = answer(403, b"<Error><Code>AccessDenied</Code></Error>")
    gateway.intercept = lambda head: refusal if denied and re.match(denied, head) else None
    put(gateway.backend, "a", content, replacing=gateway.backend.stat("a"))
    kept = {name.lower(): value for name, value in store.s3.head_object(**old)["Metadata"].items()}
    assert (store.tree(), kept) == ({"a": content}, {"owner": "them"})
    assert store.s3.get_object_tagging(**old)["TagSet"] == ([] if denied else [{"Key": "team", "Value": "a b+c"}])


@pytest.mark.parametrize("most", [len(LARGE), len(LARGE) - 1], ids=["in one copy", "too large for one"])
def test_a_move_works_where_a_part_takes_no_condition(store, gateway, monkeypatch, most):
    monkeypatch.setattr(objects, "MAX_SINGLE_COPY", most)
    put(gateway.backend, "a", LARGE)
    refused = re.compile(r"(?is)PUT \S+partNumber.*x-amz-copy-source-if-match")
    gateway.intercept = lambda head: answer(501) if refused.match(head) else None
    gateway.backend.move("a", "b")
    assert (store.tree(), leftovers(store)) == ({"b": LARGE}, [])
    assert any(map(refused.match, gateway.heads))


def test_a_download_asks_for_no_checksum(store, gateway):
    store.write("a", b"x")
    assert read(gateway.backend, "a")[1] == b"x"
    assert "checksum-mode" not in "".join(gateway.heads).lower()


def test_resuming_does_not_take_a_strangers_file_for_the_copy(store):
    for path, content in {"a/1": b"first", "a/2": b"ours", "b/2": b"else"}.items():
        store.write(path, content)
    tree = store.tree()
    for source, target in [("a/2", "b/2"), ("a", "b")]:
        with pytest.raises(Failed, match="is taken") as caught:
            backend_for(store.endpoint).move(source, target, resume=True)
        assert not caught.value.in_doubt
    assert store.tree() == tree


def test_the_sweep_spares_a_strangers_upload(store, gateway):
    theirs = store.s3.create_multipart_upload(Bucket=store.bucket, Key=f"{store.keys}theirs")["UploadId"]
    gateway.intercept = lambda head: answer(503) if "partNumber=2" in head else None
    with pytest.raises(Offline):
        put(gateway.backend, "ours", LARGE)
    assert len(store.uploads()) == 2
    gateway.backend.sweep(datetime.now(UTC) + timedelta(hours=1))
    assert leftovers(store) == [theirs]


def test_no_part_is_kept_in_memory(store):
    backend, source = backend_for(store.endpoint), io.BytesIO(LARGE)
    put(backend, "first", b"boto3 is loaded")
    tracemalloc.start()
    with contextlib.ExitStack() as stack:
        stack.callback(tracemalloc.stop)
        backend.put("a", source, len(LARGE), lambda: None)
        backend.read("a", len)
        peak = tracemalloc.get_traced_memory()[1]
    assert peak < objects.PART_SIZE * 0.75


def test_without_a_username_boto3_finds_the_credentials(store, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    store.write("a", b"x")
    backend = backend_for(dataclasses.replace(store.endpoint, username="", password=""))
    with pytest.raises(Offline, match="no credentials"):
        backend.stat("a")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", USERNAME)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", PASSWORD)
    assert read(backend, "a")[1] == b"x"


def test_a_remote_that_cannot_work_says_why(store, monkeypatch):
    with pytest.raises(UnusableRemote, match="secret as its password"):
        backend_for(dataclasses.replace(store.endpoint, password=""))
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(UnusableRemote, match="needs boto3"):
        backend_for(store.endpoint)
