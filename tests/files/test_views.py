"""The view that serves a storage's files."""

import asyncio
from pathlib import Path
from urllib.parse import quote, urlsplit

import pytest
import requests
from django.core.files.storage import default_storage, storages
from django.test import AsyncRequestFactory

from outbox.files import testing, views
from outbox.files.storage import WriteBehindStorage
from tests.files.support import committing, conflicts
from tests.files.test_storage import saved_offline
from tests.files.test_storage_contract import put

pytestmark = pytest.mark.urls("tests.files.urls")


@pytest.fixture
def configure(cloud, settings):
    def configure(**aliases):
        backend = "outbox.files.storage.WriteBehindStorage"
        settings.STORAGES = settings.STORAGES | {
            alias: {"BACKEND": backend, "OPTIONS": {"remote": "cloud", **options}} for alias, options in aliases.items()
        }

    return configure


@pytest.fixture
def link(configure):
    """`link(name, content)` saves a file in the default storage, and returns its URL."""
    configure(default={"location": "media", "allow_overwrite": True})
    return lambda name, content=b"0123456789": default_storage.url(put(default_storage, name, content))


def fetched(client, url, **headers):
    response = client.get(url, headers=headers)
    return response.status_code, response.getvalue()


def test_a_link_needs_no_login_and_cannot_be_altered(link, client):
    url, other = link("a.txt"), link("b.txt")
    assert fetched(client, url) == (200, b"0123456789")
    path, _, query = url.partition("?")
    altered = [path, f"{other.partition('?')[0]}?{query}", url.replace("expires=", "expires=9"), f"{url}x", f"{url}:é"]
    for each in (*altered, url.replace("/cloud/", "/other/"), f"{path}?expires=x&signature="):
        assert fetched(client, each) == (403, b"This link is not valid.\n")
    assert client.post(url).status_code == 405


def test_a_link_stays_the_same_for_a_while_and_then_expires(link, client, clock, settings):
    clock.move_to(1_800_000_000)
    url = link("a.txt")
    clock.shift(600)
    assert default_storage.url(Path("a.txt")) == url
    settings.SECRET_KEY, settings.SECRET_KEY_FALLBACKS = "rotated", [settings.SECRET_KEY]
    clock.shift(2400)
    assert fetched(client, url)[0] == 200
    clock.shift(600)
    assert fetched(client, url) == (403, b"This link has expired.\n")


@pytest.mark.parametrize("name", ["Why? 100% #1 & more+.txt", 'é"語\n;.txt', "a%2Fb", "a/b:c"])
def test_any_name_has_a_link(link, client, name):
    assert fetched(client, link(name, b"it")) == (200, b"it")


def test_what_is_missing_is_404_and_what_is_out_of_reach_is_503(link, client, remote):
    link("folder/a")
    gone = link("gone")
    testing.drain()
    remote.remove("media/gone")
    missing = [gone, *map(default_storage.url, ("nothing", "folder", "")), WriteBehindStorage("nobody").url("a")]
    for url in (*missing, "/own/nothing", "/own/../x", "/files/cloud/.waybill/trash", "/files/cloud/a%00"):
        assert client.get(url).status_code == 404
    remote.write("media/theirs", b"theirs")
    assert default_storage.exists("theirs")
    remote.stop()
    response = client.get(default_storage.url("theirs"))
    assert (response.status_code, response["Retry-After"]) == (503, "30")
    assert fetched(client, "/own/folder/a") == (200, b"0123456789")


def test_the_drive_is_asked_at_most_once_a_minute(link, client, remote, tap, clock):
    url = link("a.txt", b"staged")
    tap.calls.clear()
    assert (fetched(client, url), tap.calls) == ((200, b"staged"), [])
    testing.drain()
    tap.calls.clear()
    assert ([fetched(client, url)[1] for _ in range(3)], tap.calls) == ([b"staged"] * 3, [("stat", "media/a.txt")])
    link("a.txt", b"revised")
    for _ in ("staged", "uploaded"):
        assert fetched(client, url)[1] == b"revised"
        testing.drain()
    remote.write("media/a.txt", b"a stranger's")
    clock.shift(61)
    assert fetched(client, url)[1] == b"a stranger's"
    # What a visitor has seen, the application has not.
    link("a.txt", b"ours")
    testing.drain()
    assert (conflicts(), fetched(client, url)[1]) == ([("changed", "media/a.txt")], b"ours")


def test_conditional_requests_hold_across_the_upload(link, client):
    first = client.get(url := link("a.txt"))
    assert (first["Cache-Control"], first["Accept-Ranges"]) == ("private, no-cache", "bytes")
    for _ in ("staged", "uploaded"):
        assert fetched(client, url, if_none_match=first["ETag"]) == (304, b"")
        assert fetched(client, url, if_modified_since=first["Last-Modified"]) == (304, b"")
        assert fetched(client, url, range="bytes=8-", if_range=first["ETag"]) == (206, b"89")
        assert (client.head(url)["Content-Length"], client.head(url).getvalue()) == ("10", b"")
        testing.drain()
    link("a.txt", b"new")
    assert fetched(client, url, if_none_match=first["ETag"]) == (200, b"new")
    assert fetched(client, url, range="bytes=1-", if_range=first["ETag"]) == (200, b"new")
    assert fetched(client, url, if_match=first["ETag"]) == (412, b"")


def test_ranges(link, client, settings):
    settings.MIDDLEWARE = ["django.middleware.gzip.GZipMiddleware", *settings.MIDDLEWARE]
    url = link("a.mp4")
    for asked, given in {"2-4": "2-4", "7-": "7-9", "-2": "8-9", "9-99": "9-9", "-99": "0-9", "0-0": "0-0"}.items():
        response = client.get(url, headers={"Range": f"bytes={asked}", "Accept-Encoding": "gzip"})
        body = b"0123456789"[int(given[0]) : int(given[2]) + 1]
        assert (response.status_code, response["Content-Range"]) == (206, f"bytes {given}/10")
        assert (response.getvalue(), response["Content-Length"]) == (body, str(len(body)))
    for asked in ("10-", "-0", "20-30"):
        response = client.get(url, headers={"Range": f"bytes={asked}"})
        assert (response.status_code, response["Content-Range"]) == (416, "bytes */10")
    for ignored in ("bytes=4-2", "bytes=0-1,3-4", "lines=1-2", "bytes=-", f"bytes={'9' * 5000}-"):
        assert fetched(client, url, range=ignored) == (200, b"0123456789")
    assert fetched(client, link("empty", b""), range="bytes=0-") == (200, b"")


def test_under_asgi_the_body_is_streamed(link):
    link("a", bytes(100_000))
    response = views.serve(AsyncRequestFactory().get("/"), default_storage, "a")

    async def sizes():
        return [len(block) async for block in response]

    assert (response.is_async, asyncio.run(sizes())) == (True, [65_536, 34_464])


def test_nothing_that_was_uploaded_runs_as_this_site(link, client):
    inline = {"a.JPG": "image/jpeg", "a.webp": "image/webp", "a.pdf": "application/pdf", "a.mp4": "video/mp4"}
    code = ["a.html", "a.xhtml", "a.js", "a.mjs", "a.css", "a.xml", "a.png.gz", "a.svgz", "png"]
    attached = dict.fromkeys(code, "application/octet-stream")
    for name, kind in (inline | attached | {"a.svg": "image/svg+xml", "a.zip": "application/zip"}).items():
        response = client.get(link(name))
        expected = ("inline", None) if name in inline else ("attachment", "sandbox")
        assert (response["Content-Type"], response["X-Content-Type-Options"]) == (kind, "nosniff")
        assert (response["Content-Disposition"].split(";")[0], response.get("Content-Security-Policy")) == expected


def test_a_public_storage_opens_only_its_own_files(configure, cloud, client):
    public = {"location": "www", "public": True}
    configure(default=public, inner={"location": "www/private"})
    for path in ("www/a", "www/private/a", "www/PRIVATE/a", "WWW/a", "www2/a", "a"):
        cloud.write(path, b"x")
        assert fetched(client, f"/files/cloud/{path}")[0] == (200 if path == "www/a" else 403)
    assert fetched(client, "/files/cloud/www/../a")[0] == 404
    assert (default_storage.url("a"), fetched(client, storages["inner"].url("a"))[0]) == ("/files/cloud/www/a", 200)
    configure(default=public | {"public": False})
    assert fetched(client, "/files/cloud/www/a")[0] == 403


@pytest.mark.parametrize(
    "store", [pytest.param("s3", marks=[pytest.mark.slow, pytest.mark.only_on("postgres")])], indirect=True
)
def test_a_backslash_leads_nowhere_on_a_server_that_takes_it_for_a_slash(configure, store, cloud, client):
    configure(default={"location": "www", "public": True}, inner={"location": "www/private"})
    for path in ("www/private/a", "secret"):
        cloud.write(path, b"secret")
    testing.drain()
    urls = ("/files/cloud/www/private%5Ca", "/files/cloud/www/..%5Csecret", "/own/..%5Csecret")
    assert [client.get(url).status_code for url in urls] == [403, 403, 404]
    assert not cloud.exists("www/..\\secret")


def test_a_private_folder_stays_private_under_a_conflict_name(configure, remote, client):
    configure(default={"location": "www", "public": True}, inner={"location": "www/private"})
    ours = saved_offline(storages["inner"], remote, "a", "www/private").ours
    assert fetched(client, f"/files/cloud/{quote(ours.path)}/a")[0] == 403
    assert fetched(client, storages["inner"].url("a")) == (200, b"ours")


@pytest.mark.parametrize("trusted", [False, True])
def test_a_public_url_is_not_left_to_choose_the_type_of_a_page(configure, client, trusted):
    configure(default={"location": "media", "redirect": "https://cdn.example/", "trusted": trusted})
    urls = [default_storage.url(put(default_storage, name)) for name in ("a.zip", "a.html", "a.svg", "a")]
    testing.drain()
    assert [client.get(url).status_code for url in urls] == [302] + [302 if trusted else 200] * 3


def test_it_redirects_only_to_what_the_drive_has(configure, client, remote):
    configure(default={"location": "media", "redirect": "https://cdn.example/", "allow_overwrite": True})
    url = default_storage.url("a b.png")
    for content in (b"created", b"revised"):
        put(default_storage, "a b.png", content)
        assert fetched(client, url) == (200, content)
        testing.drain()
        assert client.get(url)["Location"] == "https://cdn.example/media/a%20b.png"
    remote.stop()
    with committing():
        default_storage.exists("other")
    assert fetched(client, url) == (200, b"revised")


@pytest.mark.parametrize(
    "store", [pytest.param("s3", marks=[pytest.mark.slow, pytest.mark.only_on("sqlite")])], indirect=True
)
def test_s3_serves_a_presigned_url_with_the_safe_type(configure, store, client):
    configure(default={"redirect": True})
    url = default_storage.url(put(default_storage, "é a.html", b"<script>"))
    testing.drain()
    direct = client.get(url)["Location"]
    reply = requests.get(direct, timeout=60)
    assert (reply.content, reply.headers["Content-Type"]) == (b"<script>", "application/octet-stream")
    assert reply.headers["Content-Disposition"].startswith("attachment")
    assert "X-Amz-Expires=" in urlsplit(direct).query
