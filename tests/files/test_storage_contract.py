"""One suite for Django's own storage and ours, before the upload, after it, and while the drive is down."""

import io
import pickle
import re
from pathlib import Path

import pytest
from django.core.exceptions import SuspiciousFileOperation
from django.core.files.base import ContentFile
from django.core.files.storage import FileSystemStorage
from django.core.files.uploadedfile import TemporaryUploadedFile
from django.utils import timezone

from outbox.files import testing
from outbox.files.storage import WriteBehindStorage


class Uploading(WriteBehindStorage):
    def files(self):
        testing.drain()
        return super().files()


@pytest.fixture(params=["FileSystemStorage", "staged", "uploaded", "down"])
def make(request, cloud, remote, tmp_path, settings):
    if request.param == "FileSystemStorage":
        return lambda **options: FileSystemStorage(tmp_path / "media", base_url="/media/", **options)
    if request.param == "down":
        settings.OUTBOX = settings.OUTBOX | {"STAGING_DIR": None}
        cloud.listdir()
        remote.stop()
    kind = Uploading if request.param == "uploaded" else WriteBehindStorage
    return lambda **options: kind("cloud", location="site/media", base_url="/media/", **options)


@pytest.fixture
def storage(make):
    return make()


def put(storage, name, content=b"x", **options):
    return storage.save(name, ContentFile(content), **options)


def get(storage, name, mode="rb"):
    with storage.open(name, mode) as file:
        return file.read()


def test_a_free_name_is_kept_and_a_taken_one_gets_a_suffix(storage):
    for name in ("a b/é.txt", "work.tmp/a.part", ".hidden"):
        assert (storage.exists(name), put(storage, name), storage.exists(name)) == (False, name, True)
    first, second = (put(storage, Path("in/b.tar.gz"), content) for content in (b"1", b"2"))
    assert (first, bool(re.fullmatch(r"in/b_\w{7}\.tar\.gz", second))) == ("in/b.tar.gz", True)
    assert (get(storage, first), get(storage, second)) == (b"1", b"2")
    assert re.fullmatch(r"in_\w{7}", put(storage, "in"))
    assert (put(storage, "./c//d"), put(storage, "e\\f")) == ("c/d", "e/f")


def test_overwriting_keeps_the_name(make):
    storage = make(allow_overwrite=True)
    assert [put(storage, "a.txt", content) for content in (b"first", b"2")] == ["a.txt"] * 2
    assert (get(storage, "a.txt"), storage.listdir("")) == (b"2", ([], ["a.txt"]))
    assert put(storage, "abcdefgh.txt", max_length=8) == "abcd.txt"


def test_max_length_counts_characters(storage):
    name = f"日本/{'語' * 20}.pdf"
    assert put(storage, name, max_length=27) == name
    assert re.fullmatch(r"日本/語{12}_\w{7}\.pdf", put(storage, name, max_length=27))
    with pytest.raises(SuspiciousFileOperation):
        put(storage, "scans/abcdefgh.pdf", max_length=15)


def test_any_content_is_saved(storage):
    with TemporaryUploadedFile("big.bin", "", 3, None) as upload:
        upload.write(b"big")
        upload.flush()
        contents = [upload, io.BytesIO(b"raw"), io.StringIO("é"), ContentFile(b"")]
        names = [storage.save("f", content) for content in contents]
    assert [get(storage, name) for name in names] == [b"big", b"raw", "é".encode(), b""]
    assert storage.save(None, ContentFile(b"", name="named")) == "named"


def test_no_name_leads_outside(storage):
    calls = [storage.open, storage.exists, storage.delete, storage.size, storage.listdir, storage.get_modified_time]
    for name in ("../x", "a/../../x", "/etc/passwd"):
        for call in (*calls, lambda name: put(storage, name), lambda name: storage.open(name, "wb")):
            with pytest.raises(SuspiciousFileOperation):
                call(name)
    put(storage, "a/b")
    assert (storage.exists("a/../a/b"), storage.exists("nul\0"), storage.exists("x" * 300)) == (True, False, False)


def test_only_a_file_or_an_empty_folder_is_deleted(storage):
    put(storage, "folder/a")
    with pytest.raises(OSError, match="not empty"):
        storage.delete("folder")
    with pytest.raises(ValueError, match="must be given"):
        storage.delete("")
    for name in ("folder/a", "folder/a", "folder"):
        assert storage.exists("folder")
        storage.delete(name)
    assert (storage.listdir(""), put(storage, "folder/a")) == (([], []), "folder/a")


def test_it_describes_its_files(storage):
    put(storage, "a/b/c.txt", b"hello")
    put(storage, "a/d e#?.txt")
    assert (storage.listdir(Path("a")), storage.size(Path("a/b/c.txt"))) == ((["b"], ["d e#?.txt"]), 5)
    for time in (storage.get_modified_time, storage.get_created_time, storage.get_accessed_time):
        assert abs((timezone.now() - time("a/b/c.txt")).total_seconds()) < 600
    assert (storage.url(Path("a/d e#?.txt")), storage.url("/a")) == ("/media/a/d%20e%23%3F.txt", "/media/a")
    for call in (storage.open, storage.size, storage.listdir, storage.get_modified_time):
        with pytest.raises(FileNotFoundError):
            call("a/missing")
    for mode in ("rb", "wb"):
        with pytest.raises(IsADirectoryError):
            storage.open("a", mode)
    assert get(pickle.loads(pickle.dumps(storage)), "a/b/c.txt") == b"hello"


@pytest.mark.parametrize("old", [b"", b"old "])
def test_two_appends_are_both_kept(storage, old):
    put(storage, "log" if old else "another", old)
    with storage.open("log", "ab") as second, storage.open("log", "ab") as first:
        first.write(b"first ")
        second.write(b"second")
    assert get(storage, "log") == old + b"first second"


def test_files_open_in_every_mode(storage):
    put(storage, "a", b"long and old")
    for mode, data, expected in [("wb", b"new", b"new"), ("a", "é", b"new\xc3\xa9"), ("r+b", b"N", b"New\xc3\xa9")]:
        with storage.open("a", mode) as file:
            file.write(data)
        assert get(storage, "a") == expected
    for mode in ("w+", "x+", "a+"):
        with storage.open(mode, mode) as file:
            file.writelines(["1\n", "2\n"])
            file.seek(0)
            assert list(file) == ["1\n", "2\n"]
        assert get(storage, mode, "rt") == "1\n2\n"
    with storage.open("a") as file, pytest.raises(io.UnsupportedOperation):
        file.write(b"lost")
    for name, mode, error in [("a", "xb", FileExistsError), ("b", "r+", FileNotFoundError), ("a", "rw", ValueError)]:
        with pytest.raises(error):
            storage.open(name, mode)


def test_a_file_knows_its_size_and_opens_again(storage):
    with storage.open(put(storage, "a", "héllo".encode())) as file:
        assert (file.read(1), file.size, file.read(2), b"".join(file.chunks(2))) == (
            b"h",
            6,
            b"\xc3\xa9",
            b"h\xc3\xa9llo",
        )
    with file.open("r") as again:
        assert again.read() == "héllo"
