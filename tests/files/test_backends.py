"""What every back end must do, on every real server."""

import dataclasses
import io
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from outbox.errors import UnusableRemote
from outbox.files.backends import backend_for
from outbox.files.backends.base import PRIVATE, TRASH, UPLOADS, BadSource, Failed, Offline
from outbox.transport.endpoint import Endpoint
from tests.files.calls import LARGE, every_call, leftovers, put, read
from tests.files.fixtures import store_fixture
from tests.files.servers import PASSWORD, SERVERS, WEBDAV, Nginx

pytestmark = pytest.mark.slow
store = store_fixture(SERVERS)

NAMES = [
    " spaces at both ends ",
    "100% %2F %25 %2e%2e %",
    "#1 + 2 & 3 = <4>, [5] {6} @$!*^`|~:",
    "'single' \"double\"",
    "a;b=c;.txt",
    "trailing dot.",
    "...",
    "😀 日本語 \ufeff\u2028\xa0\x85\uffff",
    "caf\xe9",
    "cafe\u0301",
    "x" * 255,
    "archive.tar.gz",
    "index.html",
]
DAV = set(WEBDAV)
# And who refuses each without asking the server.
AWKWARD = {
    ".DAV": DAV,
    ".davfs.tmp1": DAV,
    ".htaccess": DAV,
    ".sabredav": DAV,
    "..;x": DAV,
    "a\\..\\b": {*DAV, "s3"},
}
# And which servers cannot keep each.
DOUBTFUL = {
    "Why?.txt": {"wsgidav"},
    "?": {"wsgidav"},
    ".a?;b": {"wsgidav"},
    "tab\tand\r\nlines": {"wsgidav", "rclone", "sabredav"},
    "\u201bquoted": {"rclone"},
    " ": set(),
    "back\\slash": {"s3"},
    "old.versions": {"s3"},
    ".uploads": {"s3"},
}


@pytest.fixture
def backend(store):
    return backend_for(store.endpoint)


@pytest.mark.parametrize("content", [b"", b"hello", LARGE], ids=["empty", "small", "large"])
def test_a_file_goes_up_and_comes_back(store, backend, content):
    backend.mkdir("docs")
    entry = put(backend, "docs/a.bin", content)
    assert (entry.name, entry.size, entry.is_folder) == ("a.bin", len(content), False)
    assert store.tree() == {"docs": None, "docs/a.bin": content}
    assert leftovers(store) == []
    got, data = read(backend, "docs/a.bin")
    assert data == content
    for seen in (got, backend.stat("docs/a.bin"), *backend.listdir("docs")):
        assert (seen.name, seen.size, seen.version) == ("a.bin", len(content), entry.version)
        assert abs(seen.modified_at - datetime.now(UTC)) < timedelta(minutes=5)
    assert entry.version
    backend.move("docs/a.bin", "b.bin")
    assert store.tree() == {"docs": None, "b.bin": content}
    assert backend.stat("b.bin").version == entry.version


def test_a_strangers_files_are_seen(store, backend):
    assert backend.listdir("") == []
    assert backend.stat("").is_folder
    store.write("a/b/c.txt", b"deep")
    store.write("a.txt", b"top")
    store.mkdir("a/empty")
    store.mkdir(PRIVATE)
    expected = {name: name != "a.txt" for name in (PRIVATE, "a", "a.txt") if store.lists(name)}
    assert {entry.name: entry.is_folder for entry in backend.listdir("")} == expected
    assert sorted(entry.name for entry in backend.listdir("a")) == ["b", "empty"]
    assert backend.listdir("a/empty") == []
    assert (backend.stat("a/empty").name, backend.stat("a/empty").is_folder) == ("empty", True)
    entry, data = read(backend, "a/b/c.txt")
    assert data == b"deep"
    store.write("a/b/c.txt", b"deeper")
    assert backend.stat("a/b/c.txt").version != entry.version


def test_what_is_not_there_is_none(store, backend):
    store.write("folder/file", b"x")
    for path in ("missing", "fold", "missing/deeper", "folder/file/beneath", "folder/file/far/beneath"):
        assert (backend.stat(path), backend.listdir(path), read(backend, path)) == (None, None, (None, b"")), path
    assert backend.listdir("folder/file") is None
    assert read(backend, "folder") == read(backend, "") == (None, b"")


def test_a_replacement_shows_only_after_ready(store, backend):
    store.write("a", b"old")
    seen = []

    def ready():
        seen.append(store.tree())
        return backend.stat("a")

    entry = backend.put("a", io.BytesIO(b"newer"), 5, ready)
    assert seen == [{"a": b"old"}]
    assert store.tree() == {"a": b"newer"}
    assert backend.stat("a").version == entry.version
    assert leftovers(store) == []


@pytest.mark.parametrize("content", [b"ours", LARGE], ids=["small", "large"])
def test_a_put_never_takes_a_name_that_is_taken(store, backend, content):
    for path, take in [("file", lambda: store.write("file", b"theirs")), ("folder", lambda: store.mkdir("folder"))]:
        with pytest.raises(Failed) as caught:
            backend.put(path, io.BytesIO(content), len(content), take)
        assert not isinstance(caught.value, Offline)
        assert not caught.value.in_doubt
    assert store.tree() == {"file": b"theirs", "folder": None}
    assert leftovers(store) == []


@pytest.mark.parametrize("theirs", [{"a": b"their change"}, {"a": None, "a/kept": b"theirs"}], ids=["file", "folder"])
def test_a_replacement_spares_what_came_after_ready(store, backend, theirs):
    store.write("a", b"old")

    def ready():
        old = backend.stat("a")
        store.remove("a")
        store.write(*list(theirs.items())[-1])
        return old

    with pytest.raises(Failed) as caught:
        backend.put("a", io.BytesIO(b"ours"), 4, ready)
    assert not isinstance(caught.value, Offline)
    assert store.tree() == theirs
    assert leftovers(store) == []


def test_the_callers_errors_stay_the_callers(store, backend):
    def fail(*arguments):
        raise OSError(28, "Our own disk is full")

    store.write("a", b"old")
    with pytest.raises(OSError, match="Our own"):
        backend.put("a", io.BytesIO(LARGE), len(LARGE), fail)
    with pytest.raises(OSError, match="Our own"):
        backend.read("a", fail)
    unreadable = type("Unreadable", (io.BytesIO,), {"read": fail})()
    with pytest.raises(Failed, match="cannot be read: Our own") as caught:
        backend.put("a", unreadable, 3, lambda: backend.stat("a"))
    assert type(caught.value) is BadSource
    assert store.tree() == {"a": b"old"}


@pytest.mark.parametrize(("length", "size"), [(4, 5), (5, 4), (1, 0), (len(LARGE) - 1, len(LARGE))])
def test_a_source_of_the_wrong_size_never_shows(store, backend, length, size):
    store.write("a", b"old")
    with pytest.raises(Failed, match="than expected") as caught:
        backend.put("a", io.BytesIO(LARGE[:length]), size, lambda: backend.stat("a"))
    assert not caught.value.in_doubt
    assert store.tree() == {"a": b"old"}


def test_no_parent_is_made(store, backend):
    store.write("file", b"x")
    store.write("moving", b"y")
    # nginx makes the folders that a file is moved into, as our caller would.
    for parent in ("file",) if isinstance(store, Nginx) else ("missing", "file"):
        for call in (
            lambda path: put(backend, path, b"z"),
            backend.mkdir,
            lambda path: backend.move("moving", path),
        ):
            with pytest.raises(Failed) as caught:
                call(f"{parent}/child")
            assert not isinstance(caught.value, Offline)
    assert store.tree() == {"file": b"x", "moving": b"y"}


def test_mkdir_spares_what_is_there(store, backend):
    store.write("folder/file", b"x")
    for path in ("folder", "folder/file"):
        try:
            backend.mkdir(path)
        except Failed as failure:
            assert not isinstance(failure, Offline)  # noqa: PT017
    assert store.tree() == {"folder": None, "folder/file": b"x"}


def test_a_folder_moves_whole(store, backend):
    store.write("a/b/c", b"1")
    store.write("a/d", b"2")
    store.write("ab", b"3")
    store.mkdir("a/empty")
    store.mkdir("into")
    backend.move("a", "into/A")
    moved = {"": None, "/b": None, "/b/c": b"1", "/d": b"2", "/empty": None}
    assert store.tree() == {"ab": b"3", "into": None} | {f"into/A{path}": data for path, data in moved.items()}
    assert backend.stat("a") is None
    backend.move("ab", "AB")
    assert {entry.name for entry in backend.listdir("")} - {".waybill"} == {"AB", "into"}


def test_a_move_never_overwrites(store, backend):
    for path in ("file", "other", "folder/inner", "full/inner"):
        store.write(path, path.encode())
    store.mkdir("empty")
    before = store.tree()
    moves = [(source, target) for source in ("file", "folder") for target in ("other", "full", "empty")]
    for source, target in [*moves, ("missing", "free"), ("folder", "folder/self"), ("file", "file")]:
        with pytest.raises(Failed) as caught:
            backend.move(source, target)
        assert not isinstance(caught.value, Offline), (source, target)
        assert not caught.value.in_doubt, (source, target)
    for source, target in [("file", "other"), ("folder", "other"), ("folder", "full"), ("file", "file")]:
        with pytest.raises(Failed):
            backend.move(source, target, resume=True)
    assert store.tree() == before


def test_delete_destroys_a_file_or_a_folder_if_it_is_there(store, backend):
    for path in ("file", "file2", "folder/deep/file", "folder2/kept"):
        store.write(f"{TRASH}/{path}", b"x")
    for path in ("file", "folder", "missing", "missing/deeper", "file2/beneath"):
        backend.delete(f"{TRASH}/{path}")
    assert sorted(entry.name for entry in backend.listdir(TRASH)) == ["file2", "folder2"]
    files = {path for path, data in store.tree(private=True).items() if data}
    assert files == {f"{TRASH}/file2", f"{TRASH}/folder2/kept"}


def test_the_sweep_takes_old_uploads_alone(store, backend):
    now, hour = datetime.now(UTC), timedelta(hours=1)
    backend.sweep(now)
    assert store.tree(private=True) == {}
    store.write(f"{TRASH}/kept", b"x")

    def die():
        raise SystemExit

    store.write(f"{UPLOADS}/left", b"half")
    with pytest.raises(SystemExit):
        backend.put("a", io.BytesIO(LARGE), len(LARGE), die)
    left = leftovers(store)
    backend.sweep(now - hour)
    assert leftovers(store) == left
    backend.sweep(now + hour)
    assert leftovers(store) == []
    assert store.tree(private=True)[f"{TRASH}/kept"] == b"x"


def test_names_arrive_exactly_or_are_refused(request, store, backend):
    refused = [name for name, by in AWKWARD.items() if request.node.callspec.params["store"] in by]
    for name in refused:
        for path in (name, f"a/{name}/b"):
            with pytest.raises(ValueError, match=r"^must not"):
                backend.check(path)
    names = [name for name in [*NAMES, *AWKWARD] if name not in refused]
    for name in names:
        backend.check(f"{name}/{name}")
        first = put(backend, name, b"first")
        backend.put(name, io.BytesIO(name.encode()), len(name.encode()), lambda first=first: first)
    assert store.tree() == {name: name.encode() for name in names}
    assert {entry.name for entry in backend.listdir("")} - {PRIVATE} == set(filter(store.lists, names))
    for name in names:
        backend.mkdir("new")
        backend.move(name, f"new/{name}")
        backend.move("new", name)
        assert [entry.name for entry in backend.listdir(name)] == [name] * store.lists(name)
        assert read(backend, f"{name}/{name}")[1] == name.encode()
    assert store.tree() == dict.fromkeys(names) | {f"{name}/{name}": name.encode() for name in names}
    assert leftovers(store) == []


def test_a_doubtful_name_works_wherever_the_server_keeps_it(request, store, backend):
    refused, kept = set(), {}
    for name in DOUBTFUL:
        backend.check(f"{name}/{name}")
        put(backend, "plain", b"first")
        try:
            backend.mkdir(name)
            backend.move("plain", f"{name}/{name}")
            assert not store.lists(name) or name in [entry.name for entry in backend.listdir("")]
            assert read(backend, f"{name}/{name}")[1] == b"first"
            put(backend, f"{name}/{name}", b"second", replacing=backend.stat(f"{name}/{name}"))
            kept |= {name: None, f"{name}/{name}": b"second"}
        except Failed as error:
            refused.add((name, "cannot keep the name" in str(error), error.in_doubt))
            store.remove("plain")
    server = request.node.callspec.params["store"]
    assert refused == {(name, True, False) for name, by in DOUBTFUL.items() if server in by}
    assert (store.tree(), leftovers(store)) == (kept, [])


def test_the_longest_path_that_is_accepted_arrives(store, backend):
    path = "/".join(["n" * 200] * 25)
    while True:
        try:
            backend.check(path)
            break
        except ValueError:
            path = path[:-1].rstrip("/")
    assert 1000 < len(path) < 4096
    store.mkdir(path.rpartition("/")[0])
    put(backend, path, b"x")
    assert read(backend, path)[1] == store.tree()[path] == b"x"


def test_threads_share_a_backend(store, backend):
    files = {f"{number}.bin": random.Random(number).randbytes(number * 3000) for number in range(16)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda path: put(backend, path, files[path]), files))
    assert store.tree() == files


def test_an_outage_is_offline_and_not_in_doubt(store, backend):
    store.write("a", b"old")
    assert backend.stat("a")
    store.stop()
    for call in every_call(backend):
        with pytest.raises(Offline) as caught:
            call()
        assert not caught.value.in_doubt
    store.start()
    put(backend, "b", b"new")
    assert store.tree() == {"a": b"old", "b": b"new"}


def test_a_missing_root_is_offline_and_is_not_made(store):
    url = store.endpoint.url
    url = url.replace("s3://files", "s3://gone") if url.startswith("s3") else f"{url.rstrip('/')}/gone"
    backend = backend_for(dataclasses.replace(store.endpoint, url=url))
    for call in [*every_call(backend), lambda: backend.stat("")]:
        with pytest.raises(Offline):
            call()
    assert store.tree(private=True) == {}


@pytest.mark.parametrize("store", [name for name in SERVERS if name != "folder"], indirect=True)
def test_refused_credentials_are_offline_and_not_repeated(store):
    backend = backend_for(dataclasses.replace(store.endpoint, password=f"not-{PASSWORD}"))
    for call in [*every_call(backend), lambda: put(backend, "large", LARGE)]:
        with pytest.raises(Offline, match=r"HTTP 40[13]") as caught:
            call()
        assert PASSWORD not in str(caught.value)
        assert not caught.value.in_doubt
    assert store.tree(private=True) == {}


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("ftp://127.0.0.1/files", "must start with"),
        ("file://server/share", "no host"),
        ("file://relative", "no host"),
        ("file:///srv/a#b", "%23"),
        ("file:///srv/a%00", "NUL"),
        ("s3://", "name a bucket"),
        ("s3://127.0.0.1:9000/bucket", "endpoint="),
        ("s3://bucket/a/../b", "segment"),
        ("s3://bucket?endpiont=http://127.0.0.1", "only the options"),
        ("s3://bucket?region=a&region=b", "once each"),
        ("s3://bucket?region=a/b", "region"),
        ("s3://bucket?endpoint=127.0.0.1:9000", "starts with https://"),
        ("s3://bucket?endpoint=http://127.0.0.1/%3Fkey=hush", "no query"),
        ("s3://bucket?endpoint=http://key:hush@127.0.0.1", "credentials"),
    ],
)
def test_a_wrong_url_is_refused_by_cause(url, cause):
    with pytest.raises(UnusableRemote, match=cause) as caught:
        backend_for(Endpoint(url=url))
    assert "hush" not in str(caught.value)
