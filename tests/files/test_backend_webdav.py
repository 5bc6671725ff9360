"""What only WebDAV can do wrong. Answers that none of our servers gives come from the gateway."""

import dataclasses
import gzip
import io
import re

import pytest

from outbox.files.backends import backend_for, multistatus
from outbox.files.backends.base import UPLOADS, Failed, Full
from tests.files import fixtures
from tests.files.calls import LARGE, leftovers, put, read
from tests.files.gateway import answer
from tests.files.servers import WEBDAV

pytestmark = pytest.mark.slow
gateway = fixtures.gateway

on_each = pytest.mark.parametrize("store", WEBDAV, indirect=True)
on_one = pytest.mark.parametrize("store", ["wsgidav"], indirect=True)

FOLDER = "<resourcetype><collection/></resourcetype>"


def item(href, properties="<getcontentlength>3</getcontentlength><getetag>v</getetag>"):
    found = f"<propstat><prop>{properties}</prop><status>HTTP/1.1 200 OK</status></propstat>"
    return f"<response><href>{href}</href>{found}</response>"


def listing(*items):
    return f'<multistatus xmlns="DAV:">{"".join(items)}</multistatus>'.encode()


@on_each
def test_a_new_file_takes_four_requests(store, gateway):
    store.mkdir(UPLOADS)
    gateway.backend.put("a", io.BytesIO(b"x"), 1, lambda: gateway.backend.stat("a"))
    assert gateway.methods == ["PUT", "PROPFIND", "PROPFIND", "MOVE"]
    assert "Content-Length: 1\r\n" in gateway.heads[0]


@on_each
def test_a_large_file_is_sent_once_to_a_new_drive(store, gateway):
    put(gateway.backend, "a", LARGE)
    assert gateway.methods.count("PUT") == 1


@on_each
def test_the_url_may_end_in_a_slash_or_not_and_name_a_folder(store):
    store.mkdir("é 1")
    for name, end in [("a", ""), ("b", "/")]:
        url = f"{store.endpoint.url.rstrip('/')}/%C3%A9%201{end}"
        backend = backend_for(dataclasses.replace(store.endpoint, url=url))
        put(backend, name, b"x")
        assert name in {entry.name for entry in backend.listdir("")}
    assert {"é 1/a", "é 1/b"} <= store.tree().keys()


# PHP's own web server hangs up on a body that is longer than was announced.
@pytest.mark.parametrize("store", [name for name in WEBDAV if name != "sabredav"], indirect=True)
def test_an_upload_that_the_server_shortened_never_shows(store, gateway):
    store.mkdir(UPLOADS)
    gateway.rewrite = lambda head: head.replace("Content-Length: 5\r", "Content-Length: 4\r")
    with pytest.raises(Failed, match="kept 4 of the upload's 5 bytes"):
        put(gateway.backend, "a", b"12345")
    assert (store.tree(), leftovers(store)) == ({}, [])


@on_one
def test_a_full_server_refuses_the_upload_itself(store, gateway):
    gateway.intercept = lambda head: answer(507) if head.startswith("PUT") else None
    with pytest.raises(Full) as caught:
        put(gateway.backend, "a", LARGE)
    assert not caught.value.in_doubt


@on_one
def test_a_207_to_a_change_is_a_failure(store, gateway):
    store.write(f"{UPLOADS}/a/b", b"x")
    locked = listing("<response><href>/dav/a/b</href><status>HTTP/1.1 423 Locked</status></response>")
    gateway.intercept = lambda head: None if head.startswith("PROPFIND") else answer(207, locked)
    for call in (lambda: gateway.backend.move("a", "b"), lambda: gateway.backend.delete(f"{UPLOADS}/a")):
        with pytest.raises(Failed, match="HTTP 207") as caught:
            call()
        assert caught.value.in_doubt


@on_one
def test_an_href_may_be_spelled_in_any_way(gateway):
    spellings = {
        "https://elsewhere.example:8443/dav/f/whole%20url": "whole url",
        "relative": "relative",
        "./dotted/": "dotted",
        "../f/around": "around",
        "/dav/%66/%c3%a9": "é",
        "/DAV//f/raw é #?;+&amp; ": "raw é #?;+& ",
        "\n    /dav/f/indented\n  ": "indented",
        "/dav/f/100%": "100%",
    }
    unusable = ["/dav/f/a%2Fb", "/dav/f/%ff", "/dav/f/%00", "/dav/f/%2e%2e"]
    body = listing(*map(item, [*spellings, *unusable]), item("/dav/f", FOLDER))
    gateway.intercept = lambda head: answer(207, gzip.compress(body), Content_Encoding="gzip")
    assert [entry.name for entry in gateway.backend.listdir("f")] == list(spellings.values())


@on_one
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "iso-8859-1"])
def test_a_listing_may_be_in_any_encoding(gateway, encoding):
    names = ["é" * 100 + str(number) for number in range(500)]
    body = listing(*(item(f"/dav/{name}") for name in names)).decode()
    gateway.intercept = lambda head: answer(207, f'<?xml version="1.0" encoding="{encoding}"?>{body}'.encode(encoding))
    assert [entry.name for entry in gateway.backend.listdir("")] == names


@on_one
def test_a_version_is_spelled_alike_and_is_never_empty(gateway):
    def version(etag, size=3, second=1):
        time = f"<getlastmodified>Thu, 01 Jan 2026 00:00:0{second} GMT</getlastmodified>"
        body = listing(item("/dav/a", f"<getetag>{etag}</getetag><getcontentlength>{size}</getcontentlength>{time}"))
        gateway.intercept = lambda head: answer(207, body)
        return gateway.backend.stat("a").version

    assert version('W/"1-a"') == version(' "1-a" ') == version("1-a") == "1-a"
    assert len({"", version(""), version("", size=4), version("", second=2)}) == 4
    assert len(version("x" * 5000)) == 64


@on_one
def test_a_folder_of_100_000_entries(gateway):
    body = listing(item("/dav/", FOLDER), *(item(f"/dav/{number}") for number in range(100_000)))
    gateway.intercept = lambda head: answer(207, body)
    assert len(gateway.backend.listdir("")) == 100_000


@on_one
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "well-formed"),
        (listing(item("/dav/", FOLDER), item("/dav/a"))[:-5], "well-formed"),
        (b'<!DOCTYPE a [<!ENTITY b "c">]>' + listing(), "DTD"),
        (b'<?xml version="1.0" encoding="nothing"?>' + listing(), "encoding"),
        (b"<html/>", "not a WebDAV listing"),
        (listing(item("/elsewhere/a")), "another path"),
        (listing(item("/dav/a", "x" * 1_100_000)), "entry of the listing is longer"),
        (listing(*[item("/dav/a", "x" * 500_000)] * 5), "listing is longer than 2,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_listing_is_refused_by_cause(gateway, monkeypatch, body, cause):
    monkeypatch.setattr(multistatus, "MAX_BYTES", 2_000_000)
    gateway.intercept = lambda head: answer(207, body)
    with pytest.raises(Failed, match=cause):
        gateway.backend.listdir("")


@on_one
def test_a_download_is_the_stored_bytes_however_it_is_labelled(store, gateway):
    text = b"compress me " * 1000
    packed = gzip.compress(text)
    store.write("text", text)
    store.write("text.gz", packed)
    store.write("short", text[:-1])
    store.write("long", text + b"!")
    gateway.intercept = lambda head: answer(200, packed, Content_Encoding="gzip") if re.match("GET", head) else None
    assert (read(gateway.backend, "text")[1], read(gateway.backend, "text.gz")[1]) == (text, packed)
    for path in ("short", "long"):
        with pytest.raises(Failed, match="bytes that were listed"):
            read(gateway.backend, path)
