import io
import os

import pytest
from django.core.management import CommandError

from outbox.files import testing
from outbox.files.backends.base import Failed
from outbox.files.management import copying
from tests.files.support import conflicts, owed, trashed
from tests.support.helpers import command


def files(*arguments, out=None):
    return [line.split() for line in command("files", *arguments, out=out).splitlines()]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "photos/2026/empty").mkdir(parents=True)
    (tmp_path / "photos/a.jpg").write_bytes(b"\xef\xbb\xbfa\r\n")
    (tmp_path / "photos/2026/b.jpg").write_bytes(b"b")
    return tmp_path / "photos"


def test_a_tree_is_put_listed_moved_and_removed(cloud, remote, source):
    remote.write("photos/2026/b.jpg", b"to be replaced")
    (source / "c.part").write_bytes(b"c")
    assert files("put", "cloud", source)[0] == ["Queued", "3", "files,", "8", "bytes."]
    assert files("ls", "cloud", "photos/")[1:] == [
        ["-", "-", "2026/"],
        ["6", "create", "a.jpg"],
        ["1", "create", "(held)", "c.part"],
    ]
    assert files("status")[1] == ["cloud", "2", "1", "1", "8", "0", "0", "active"]
    testing.drain()
    assert (remote.tree()["photos/a.jpg"], remote.tree()["photos/2026/b.jpg"]) == (b"\xef\xbb\xbfa\r\n", b"b")
    files("put", "cloud", source / "2026/b.jpg", "into/")
    files("put", "cloud", source / "2026/b.jpg", "as.jpg")
    files("mv", "cloud", "photos/2026", "/")
    files("mv", "cloud", "as.jpg", "2026/c.jpg")
    files("rm", "cloud", "photos")
    testing.drain()
    assert sorted(remote.tree()) == ["2026", "2026/b.jpg", "2026/c.jpg", "2026/empty", "into", "into/b.jpg"]
    assert (len(trashed(remote)), conflicts()) == (1, [])


def test_a_tree_with_one_bad_file_is_refused_whole(cloud, source):
    spoilers = {
        "neither a file nor a folder": os.mkfifo,
        "No such file": lambda path: path.symlink_to("nowhere"),
        "link to a folder": lambda path: path.symlink_to(source),
    }
    for cause, spoil in spoilers.items():
        spoil(source / "zz")
        with pytest.raises(CommandError, match=cause):
            files("put", "cloud", source)
        (source / "zz").unlink()
    (source / os.fsdecode(b"z\xff")).touch()
    with pytest.raises(CommandError, match="valid Unicode"):
        files("put", "cloud", source)
    assert owed() == []


def test_mistakes_are_one_line(cloud, source):
    for arguments, cause in (
        (["put", "nobody", source], "no remote named"),
        (["put", "cloud", source / "nothing"], "No such file"),
        (["put", "cloud", source, "../up"], r"'\.\.'"),
        (["rm", "cloud", "nothing"], "There is no 'nothing'"),
        (["rm", "cloud", "/"], "not the drive itself"),
        (["mv", "cloud", "nothing", "b"], "There is no"),
    ):
        with pytest.raises(CommandError, match=cause):
            files(*arguments)


def test_offline_a_listing_shows_what_is_known_and_says_that_there_may_be_more(cloud, remote):
    remote.stop()
    cloud.write("bell\a", b"1")
    out = io.StringIO()
    with pytest.raises(CommandError, match="There may be more"):
        files("ls", "cloud", out=out)
    assert r"'bell\x07'" in out.getvalue()
    testing.drain()
    assert "down:" in files("status", "cloud")[1]


def test_put_skips_what_is_queued_or_uploaded_unchanged(cloud, remote, source, tap):
    remote.write("photos/2026/b.jpg", b"b")
    assert [line[:2] for line in files("put", "cloud", source)] == [["Queued", "1"], ["Skipped", "1"]]
    assert [line[:2] for line in files("put", "cloud", source)] == [["Queued", "0"], ["Skipped", "2"]]
    testing.drain()
    tap.calls.clear()
    assert (files("put", "cloud", source / "a.jpg", "photos/")[0][1], owed()) == ("0", [])
    assert "read" not in {call[0] for call in tap.calls}
    (source / "2026/b.jpg").write_bytes(b"c")
    files("put", "cloud", source)
    assert owed() == [("revision", "photos/2026/b.jpg")]


def test_put_queues_a_file_again_whose_staged_bytes_are_lost(cloud, remote, source, staging):
    files("put", "cloud", source / "a.jpg")
    next(staging.iterdir()).unlink()
    files("put", "cloud", source / "a.jpg")
    testing.drain()
    assert list(remote.tree()) == ["a.jpg"]


def test_put_queues_more_files_than_one_transaction_takes(cloud, source, monkeypatch):
    monkeypatch.setattr(copying, "BATCH_FILES", 2)
    for number in range(4):
        (source / f"{number}").write_bytes(b"x")
    assert files("put", "cloud", source, "/")[0][1] == "6"
    assert cloud.listdir("photos") == ["0", "1", "2", "2026", "3", "a.jpg"]


def test_get_downloads_a_tree_with_its_queued_changes_and_skips_the_unchanged(cloud, remote, tmp_path, monkeypatch):
    remote.write("d/theirs", b"theirs")
    remote.mkdir("d/empty")
    cloud.write("d/deep/queued", b"ours")
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    assert files("get", "cloud", "d") == [["Downloaded", "2", "files,", "10", "bytes."]]
    found = {str(path.relative_to(here)): path.is_file() and path.read_bytes() for path in here.rglob("*")}
    assert found == {"d": False, "d/empty": False, "d/deep": False, "d/deep/queued": b"ours", "d/theirs": b"theirs"}
    remote.write("d/theirs", b"edited")
    assert [line[:2] for line in files("get", "cloud", "d")] == [["Downloaded", "1"], ["Skipped", "1"]]
    for destination, path in (("as", "as"), ("into/", "into/theirs"), ("d/empty", "d/empty/theirs")):
        files("get", "cloud", "d/theirs", destination)
        assert (here / path).read_bytes() == b"edited"


def test_get_does_not_overwrite_a_skipped_file_under_another_spelling(cloud, tmp_path):
    cloud.write("d/A", b"first")
    cloud.write("d/a", b"second")
    (here := tmp_path / "d").mkdir()
    (here / "A").write_bytes(b"first")
    # As on a disk that ignores letter case, both names lead to one file.
    if not (here / "a").exists():
        (here / "a").hardlink_to(here / "A")
    with pytest.raises(CommandError, match="for one name"):
        files("get", "cloud", "d", here)
    assert (here / "a").read_bytes() == b"first"


def test_get_writes_a_file_to_standard_output(cloud, capfdbinary):
    cloud.write("a", b"\xff\r\n")
    files("get", "cloud", "a", "-")
    assert capfdbinary.readouterr().out == b"\xff\r\n"


def test_a_get_that_fails_leaves_the_old_file_and_gives_the_cause(cloud, remote, tap, tmp_path):
    remote.write("a", b"new")
    (here := tmp_path / "here").mkdir()
    (here / "a").write_bytes(b"old")
    for arguments, cause in (
        (["nothing", here], "There is no"),
        (["a", here / "a/b"], "Cannot write"),
        (["a", ""], "empty"),
    ):
        with pytest.raises(CommandError, match=cause):
            files("get", "cloud", *arguments)
    tap.refuse("read", Failed("HTTP 500"))
    with pytest.raises(CommandError, match="HTTP 500"):
        files("get", "cloud", "a", here)
    assert [(path.name, path.read_bytes()) for path in here.iterdir()] == [("a", b"old")]
