import io
import os

import pytest
from django.core.management import CommandError

from outbox.files import testing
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
