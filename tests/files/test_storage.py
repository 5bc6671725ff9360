import html
import re

import pytest
from django.core.exceptions import SuspiciousFileOperation
from django.core.files.base import ContentFile
from django.core.files.storage import storages
from django.core.files.uploadedfile import SimpleUploadedFile

from outbox.files import testing
from outbox.files.storage import WriteBehindStorage
from tests.files.support import trashed
from tests.host.models import Invoice
from tests.support.pages import page


@pytest.mark.parametrize("store", ["wsgidav"], indirect=True)
def test_a_file_field_uploads_through_the_admin_while_the_remote_is_down(cloud, store, client, root):
    store.stop()
    upload = SimpleUploadedFile("März bill.html", b"<script>alert(1)</script>")
    assert client.post("/admin/host/invoice/add/", {"scan": upload}).status_code == 302
    invoice = Invoice.objects.get()
    assert re.fullmatch(r"scans/März_bill_[0-9a-f]{12}\.html", invoice.scan.name)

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


def test_names_are_unique_without_the_remote_and_never_held(cloud, remote, tap):
    storage = WriteBehindStorage("cloud")
    saved = [storage.save(name, ContentFile(b"x")) for name in ("a.txt", "a.txt", "work.tmp/a.part", "~$a")]
    assert (len(set(saved)), tap.calls) == (4, [])
    testing.drain()
    assert sorted(remote.tree()) == sorted([*saved, "work.tmp"])


def test_a_name_fits_its_field():
    storage = WriteBehindStorage("cloud")
    name = storage.get_available_name("scans/" + "x" * 200 + ".pdf", max_length=100)
    assert (len(name), name[-4:]) == (100, ".pdf")
    for name, limit in (("scans/a.pdf", 15), ("../a.pdf", 100)):
        with pytest.raises(SuspiciousFileOperation):
            storage.get_available_name(name, max_length=limit)


def test_it_is_a_whole_storage(cloud, remote, settings):
    options = {"remote": "cloud", "base_url": "/media"}
    settings.STORAGES = {"scans": {"BACKEND": "outbox.files.storage.WriteBehindStorage", "OPTIONS": options}}
    storage = storages["scans"]
    name = storage.save("a b/é.txt", ContentFile("héllo".encode()))
    for _ in ("staged", "on the remote"):
        with storage.open(name) as file:
            assert (file.size, b"".join(file.chunks())) == (6, "héllo".encode())
        with file.open("r") as again:
            assert again.read() == "héllo"
        assert (storage.exists(name), storage.size(name)) == (True, 6)
        assert (storage.listdir(""), storage.listdir("a b")) == ((["a b"], []), ([], [name[4:]]))
        assert storage.get_modified_time(name) == cloud.stat(name).modified_at
        testing.drain()
    assert storage.url(name).startswith("/media/a%20b/%C3%A9_")
    with pytest.raises(ValueError, match="only to read"):
        storage.open(name, "wb")
    storage.delete(name)
    storage.delete(name)
    testing.drain()
    assert (storage.exists(name), trashed(remote)) == (False, ["héllo".encode()])
