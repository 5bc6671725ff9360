"""Every server behind a network or a proxy that fails."""

import dataclasses
import re
import socket

import pytest

from outbox.files.backends import backend_for
from outbox.files.backends.base import TRASH, Failed, Full, Offline
from tests.files import fixtures
from tests.files.calls import LARGE, every_call, leftovers, put, read
from tests.files.gateway import Gateway, answer
from tests.files.servers import PASSWORD, SERVERS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("store", [name for name in SERVERS if name != "folder"], indirect=True),
]
gateway = fixtures.gateway

# The request that makes the file "a" show.
LAST_STEP = re.compile(r"MOVE |PUT \S+/a |POST \S+/a\?uploadId")
SIZES = pytest.mark.parametrize("content", [LARGE[:300_000], LARGE], ids=["small", "large"])


@SIZES
def test_an_upload_that_is_cut_off_leaves_the_old_file_whole(store, gateway, content):
    store.write("a", b"old")
    gateway.intercept = lambda head: Gateway.CUT_REQUEST if re.search(r"(?i)content-length: \d{6}", head) else None
    for path, old in [("a", gateway.backend.stat("a")), ("new", None)]:
        with pytest.raises(Offline):
            put(gateway.backend, path, content, replacing=old)
    assert store.tree() == {"a": b"old"}


@SIZES
def test_a_lost_answer_to_the_last_step_is_in_doubt(store, gateway, content):
    gateway.intercept = lambda head: Gateway.LOSE_ANSWER if LAST_STEP.match(head) else None
    with pytest.raises(Offline) as caught:
        put(gateway.backend, "a", content)
    assert caught.value.in_doubt
    assert store.tree() == {"a": content}
    assert len(list(filter(LAST_STEP.match, gateway.heads))) == 1


def test_only_a_change_can_be_in_doubt(store, gateway):
    store.write("a", b"x")
    store.write(f"{TRASH}/e", b"x")
    backend = gateway.backend
    gateway.intercept = lambda head: None if head.startswith(("PROPFIND", "GET", "HEAD")) else Gateway.LOSE_ANSWER
    for call in (lambda: backend.mkdir("c"), lambda: backend.move("a", "d"), lambda: backend.delete(f"{TRASH}/e")):
        with pytest.raises(Offline) as caught:
            call()
        assert caught.value.in_doubt
    gateway.intercept = lambda head: Gateway.LOSE_ANSWER
    for call in every_call(backend)[:5]:
        with pytest.raises(Offline) as caught:
            call()
        assert not caught.value.in_doubt


@pytest.mark.parametrize(
    ("status", "kind", "in_doubt"),
    [(507, Full, False), (429, Offline, False), (503, Offline, True), (504, Offline, True), (413, Failed, False)],
)
def test_what_a_status_means(store, gateway, status, kind, in_doubt):
    echo = f"<Error><Code>No</Code><Message>Not\nwith {PASSWORD}</Message></Error>".encode()
    gateway.intercept = lambda head: answer(status, echo) if LAST_STEP.match(head) else None
    with pytest.raises(kind, match=f"HTTP {status}") as caught:
        put(gateway.backend, "a", b"x")
    assert (isinstance(caught.value, Offline), caught.value.in_doubt) == (kind is Offline, in_doubt)
    assert not re.search(f"\n|{PASSWORD}", str(caught.value))
    assert store.tree() == {}
    assert kind is Offline or leftovers(store) == []


def test_an_upload_is_left_alone_while_its_last_step_is_in_doubt(store, gateway):
    gateway.intercept = lambda head: answer(500) if LAST_STEP.match(head) else None
    with pytest.raises(Failed, match="HTTP 500") as caught:
        put(gateway.backend, "a", LARGE)
    assert caught.value.in_doubt
    assert LAST_STEP.match(gateway.heads[-1])


def test_an_outage_after_a_servers_error_leaves_the_change_in_doubt(store, gateway):
    store.write("a", b"x")
    store.write(f"{TRASH}/e", b"x")

    def fail_from_the_first_change(head):
        if any(not each.startswith(("PROPFIND", "GET", "HEAD")) for each in gateway.heads):
            return answer(502 if head.startswith(("PROPFIND", "GET", "HEAD")) else 500)
        return None

    gateway.intercept = fail_from_the_first_change
    for call in every_call(gateway.backend)[5:8]:
        gateway.heads.clear()
        with pytest.raises(Failed) as caught:
            call()
        assert caught.value.in_doubt


def test_a_download_that_is_cut_off_fails(store, gateway):
    store.write("a", LARGE[:300_000])
    gateway.intercept = lambda head: Gateway.CUT_ANSWER if re.match(r"GET \S*/a ", head) else None
    with pytest.raises(Failed):
        read(gateway.backend, "a")


@pytest.mark.parametrize("status", [200, 302, 404])
def test_a_proxys_page_is_neither_success_nor_absence(store, gateway, status):
    page = b"<html><body><h1>Please sign in</h1></body></html>"
    gateway.intercept = lambda head: answer(status, page, Content_Type="text/html", Location="/login/")
    for call in every_call(gateway.backend):
        with pytest.raises(Offline):
            call()
    assert not any("/login" in head for head in gateway.heads)
    assert len(gateway.heads) < 30


def test_a_proxy_that_swallows_changes_is_found_out(store, gateway):
    store.write("a", b"old")
    store.write(f"{TRASH}/e", b"x")
    gateway.intercept = lambda head: None if head.startswith(("PROPFIND", "GET", "HEAD")) else answer(200, b"<html/>")
    for call in every_call(gateway.backend)[4:8]:
        with pytest.raises(Failed):
            call()


def test_silence_is_given_the_remotes_timeout(store):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = store.endpoint.url.replace(f":{store.port}", f":{silent.getsockname()[1]}")
        with pytest.raises(Offline, match=r"Timed out after 0\.1 s"):
            backend_for(dataclasses.replace(store.endpoint, url=url, timeout=0.1)).stat("a")
