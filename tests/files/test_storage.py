"""What is particular to our storage. test_storage_contract.py has what it shares with Django's."""

import html
import re
import socket
from contextlib import ExitStack

import pytest
from django.contrib import admin
from django.contrib.staticfiles.storage import ManifestFilesMixin, staticfiles_storage
from django.core import checks
from django.core.exceptions import ImproperlyConfigured, SuspiciousFileOperation
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection, transaction
from django.urls import path

from outbox.core import sql
from outbox.files import api, reader, testing
from outbox.files.backends.base import Failed
from outbox.files.models import Conflict
from outbox.files.storage import WriteBehindStorage
from outbox.models import Remote
from tests.files.support import committing, conflicts, drains, plain, trashed
from tests.files.test_spellings import ignoring_case
from tests.files.test_storage_contract import get, put
from tests.host.models import Invoice
from tests.support.helpers import command, in_background, race
from tests.support.pages import page
from tests.support.processes import PATIENCE, free_port


@pytest.fixture
def storage(cloud):
    return WriteBehindStorage("cloud")


@pytest.mark.parametrize("store", ["wsgidav"], indirect=True)
def test_a_file_field_uploads_through_the_admin_while_the_remote_is_down(cloud, store, client, root):
    store.stop()
    upload = SimpleUploadedFile("März bill.html", b"<script>alert(1)</script>")
    assert client.post("/admin/host/invoice/add/", {"scan": upload}).status_code == 302
    invoice = Invoice.objects.get()
    assert invoice.scan.name == "scans/März_bill.html"

    def served():
        link = re.search(r'Currently: <a href="([^"]+)"', page(client, f"/admin/host/invoice/{invoice.pk}/change/"))
        response = client.get(html.unescape(link[1]))
        assert response["Content-Disposition"].startswith("attachment")
        assert response["Content-Type"] == "application/octet-stream"
        return response.getvalue()

    assert served() == b"<script>alert(1)</script>"
    store.start()
    testing.drain()
    assert store.tree()[invoice.scan.name] == served() == b"<script>alert(1)</script>"


def test_a_name_that_a_stranger_holds_is_not_taken(storage, remote):
    remote.write("a.txt", b"theirs")
    name = put(storage, "a.txt", b"ours")
    testing.drain()
    assert (remote.tree(), conflicts()) == ({"a.txt": b"theirs", name: b"ours"}, [])
    assert put(WriteBehindStorage("cloud", allow_overwrite=True), "a.txt", b"replaced") == "a.txt"
    testing.drain()
    assert (remote.tree()["a.txt"], conflicts()) == (b"replaced", [])


def saved_offline(storage, remote, name, theirs):
    remote.write(theirs, b"theirs")
    remote.stop()
    assert (storage.exists(name), put(storage, name, b"ours")) == (False, name)
    remote.start()
    testing.drain()
    testing.drain()
    return Conflict.objects.get()


@pytest.mark.parametrize(
    ("theirs", "ours"), [("in/a.txt", "in/a (!).txt"), ("in/a.txt/b", "in/a (!).txt"), ("in", "in (!)/a.txt")]
)
def test_a_name_that_was_saved_offline_opens_our_bytes_for_good(storage, remote, clock, theirs, ours):
    conflict = saved_offline(storage, remote, "in/a.txt", theirs)
    assert (get(storage, "in/a.txt"), plain(remote.tree())[ours]) == (b"ours", b"ours")
    api.settle(conflict, "both", actor="ada")
    clock.shift(400 * 86_400)
    command("outbox", "prune")
    assert (get(storage, "in/a.txt"), storage.size("in/a.txt"), storage.exists("in/a.txt")) == (b"ours", 4, True)
    assert (storage.listdir(""), storage.listdir("in")) == ((["in"], []), ([], ["a.txt"]))
    with storage.open("in/a.txt", "ab") as file:
        file.write(b" and more")
    testing.drain()
    assert get(storage, put(storage, "in/a.txt", b"another")) == b"another"
    storage.delete("in/a.txt")
    testing.drain()
    assert (remote.tree()[theirs], trashed(remote)) == (b"theirs", [b"ours and more"])


def test_a_saved_name_does_not_follow_our_copy_out_of_its_folder(storage, cloud, remote):
    ours = saved_offline(storage, remote, "public/a.txt", "public/a.txt").ours
    cloud.rename(ours.path, f"private/{ours.name}")
    assert get(storage, "public/a.txt") == b"theirs"


@pytest.mark.parametrize("keep", ["ours", "theirs"])
def test_staff_decide_what_the_name_opens_by_keeping_one_side(storage, remote, keep):
    api.settle(saved_offline(storage, remote, "a.txt", "a.txt"), keep, actor="ada")
    for _ in ("at once", "after the drain"):
        assert (get(storage, "a.txt"), storage.listdir("")) == (keep.encode(), ([], ["a.txt"]))
        testing.drain()


def test_an_overwrite_that_meets_a_strangers_change_keeps_both(cloud, remote):
    storage = WriteBehindStorage("cloud", allow_overwrite=True)
    put(storage, "a")
    testing.drain()
    put(storage, "a", b"ours")
    remote.write("a", b"theirs")
    testing.drain()
    assert (get(storage, "a"), plain(remote.tree())) == (b"ours", {"a": b"theirs", "a (!)": b"ours"})


@pytest.mark.parametrize("in_database", [False, True])
def test_racing_saves_of_one_name_never_overwrite_each_other(transactional_db, storage, remote, settings, in_database):
    settings.OUTBOX = settings.OUTBOX | ({"STAGING_DIR": None} if in_database else {})
    contents = [b"%d" % number for number in range(6)]
    saving = transaction.atomic(lambda content: put(storage, "new/a long name.txt", content, max_length=20))
    names = race(*(lambda content=content: saving(content) for content in contents))
    assert ("new/a long name.txt" in names, max(map(len, names))) == (True, 20)
    for _ in range(3):
        testing.drain()
    assert (remote.tree(), conflicts()) == ({"new": None} | dict(zip(names, contents, strict=True)), [])


@pytest.mark.only_on("postgres")
@pytest.mark.parametrize("name", ["new/a.txt", "new/other.txt"])
def test_a_save_waits_for_no_open_transaction(transactional_db, storage, remote, settings, name):
    settings.OUTBOX = settings.OUTBOX | {"STAGING_DIR": None}

    @transaction.atomic
    def second():
        connection.cursor().execute("SET LOCAL lock_timeout = '1h'")
        return put(storage, name, b"second"), sql.run("SHOW lock_timeout")

    with ExitStack() as afterwards, transaction.atomic():
        assert put(storage, "new/a.txt", b"first") == "new/a.txt"
        saved, timeout = afterwards.enter_context(in_background(second)).result(PATIENCE)
    assert (saved == name, timeout) == (name != "new/a.txt", [("1h",)])
    for _ in range(3):
        assert (get(storage, "new/a.txt"), get(storage, saved)) == (b"first", b"second")
        testing.drain()
    assert (remote.tree(), conflicts()) == ({"new": None, "new/a.txt": b"first", saved: b"second"}, [])


@ignoring_case
def test_a_save_replaces_no_other_spelling_of_its_name(storage, store):
    put(storage, "in/a.txt", b"first")
    drains()
    store.stop()
    saved = {name: name.encode() for name in ("in/A.txt", "IN/a.TXT")}
    assert [put(storage, *each) for each in saved.items()] == list(saved)
    store.start()
    drains(8)
    assert {name: get(storage, name) for name in ("in/a.txt", *saved)} == {"in/a.txt": b"first"} | saved


def test_a_drive_that_hangs_delays_only_the_first_call_of_a_transaction(db, staging, declare, monkeypatch, tap):
    monkeypatch.setattr(reader, "BRIEF_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        declare("hanging", URL=f"http://127.0.0.1:{silent.getsockname()[1]}/", TIMEOUT=300)
        storage = WriteBehindStorage("hanging")
        with committing():
            for name in "abc":
                assert (storage.exists(name), put(storage, name), get(storage, name)) == (False, name, b"x")
    assert (tap.calls, Remote.objects.get(name="hanging").is_down) == ([("stat", "a")], False)


def test_a_name_is_shortened_to_what_a_drive_can_hold(storage):
    name = put(storage, f"{'語' * 90}.pdf", max_length=100)
    assert (bool(re.fullmatch(r"語{79}_\w{7}\.pdf", name)), get(storage, name)) == (True, b"x")
    with pytest.raises(SuspiciousFileOperation):
        put(storage, f"a.{'x' * 300}")


def test_a_name_is_shortened_only_for_a_drive_that_cannot_hold_it(storage, declare):
    declare("next", URL=f"http://127.0.0.1:{free_port()}/remote.php/dav/files/ann/")
    name = f"{'a' * 251}.pdf"
    assert put(storage, name) == name
    assert re.fullmatch(r"a{238}_\w{7}\.pdf", put(WriteBehindStorage("next"), name))


def test_a_file_that_the_drive_refuses_is_not_opened_from_the_cache(storage, tap):
    put(storage, "a")
    testing.drain()
    tap.refuse("read", Failed("HTTP 403"))
    with pytest.raises(api.Unavailable, match="HTTP 403"):
        get(storage, "a")


def test_a_file_that_is_never_closed_is_reported(storage, caplog):
    storage.open("a", "wb").write(b"half")
    assert ("files.not_closed" in caplog.text, storage.exists("a")) == (True, False)


def test_a_block_that_raises_leaves_the_old_content(storage):
    put(storage, "a", b"old")
    with pytest.raises(ZeroDivisionError), storage.open("a", "wb") as file:
        file.write(b"half") / 0
    assert get(storage, "a") == b"old"


def test_a_field_is_written_through_its_file(cloud):
    invoice = Invoice.objects.create(scan=SimpleUploadedFile("a.txt", b"old"))
    for each in (invoice, Invoice.objects.get()):
        with each.scan.open("ab") as file:
            file.write(b"+")
    assert Invoice.objects.get().scan.read() == b"old++"


@pytest.mark.parametrize(
    "option",
    [{"remote": ""}, {"public": "False"}, {"expires": 0}, {"expires": None}, {"redirect": "cdn"}, {"location": "../a"}],
)
def test_a_mistaken_option_is_named(option):
    with pytest.raises(ImproperlyConfigured, match=f"option '{next(iter(option))}'"):
        WriteBehindStorage(**{"remote": "cloud"} | option).exists("a")


class AdminOnly:
    urlpatterns = [path("admin/", admin.site.urls)]


def test_without_the_view_a_check_says_so_and_staff_can_still_download(storage, settings, client, root):
    settings.ROOT_URLCONF = AdminOnly
    (problem,) = checks.run_checks(tags=["outbox"])
    assert (problem.id, "outbox.files.urls" in problem.hint) == ("outbox_files.W001", True)
    assert client.get(storage.url(put(storage, "a"))).getvalue() == b"x"


class Manifest(ManifestFilesMixin, WriteBehindStorage):
    pass


def test_collectstatic_keeps_every_name_and_copies_only_once(cloud, remote, settings, tmp_path, client):
    (source := tmp_path / "assets").mkdir()
    (source / "site.css").write_text("a { background: url(dot.png) }")
    (source / "dot.png").write_bytes(b"dot")
    settings.STATICFILES_DIRS = [source]
    settings.STATICFILES_FINDERS = ["django.contrib.staticfiles.finders.FileSystemFinder"]
    options = {"remote": "cloud", "location": "static", "public": True, "trusted": True}
    settings.STORAGES = {"staticfiles": {"BACKEND": f"{__name__}.Manifest", "OPTIONS": options}}
    for said in ("2 static files copied", "0 static files copied"):
        assert said in command("collectstatic", "--noinput")
        for _ in range(3):
            testing.drain()
    assert (len(remote.tree()), remote.tree()["static/dot.png"], conflicts()) == (6, b"dot", [])
    sheet = client.get(staticfiles_storage.url("site.css"))
    assert sheet["Content-Type"] == "text/css; charset=utf-8"
    assert client.get("/files/cloud/static/" + re.search('"(.*)"', sheet.getvalue().decode())[1]).getvalue() == b"dot"
