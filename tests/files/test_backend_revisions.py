"""A revision on WebDAV keeps what the server has attached to the file, and gives up no other guarantee for it."""

import base64
import dataclasses
import hashlib
import io
import socket
from xml.etree.ElementTree import canonicalize, tostring

import pytest
from defusedxml.ElementTree import fromstring

from outbox.files.backends import backend_for
from outbox.files.backends.base import UPLOADS, Failed, Offline
from outbox.files.backends.dav import XML, Server
from tests.files import fixtures
from tests.files.calls import LARGE, leftovers, put
from tests.files.gateway import Gateway, answer
from tests.files.servers import PASSWORD, USERNAME
from tests.support.processes import until

pytestmark = [pytest.mark.slow, fixtures.ONCE]
gateway = fixtures.gateway


def on(*names):
    return pytest.mark.parametrize("store", names, indirect=True)


TAG = '<tag xmlns="urn:x">keep me</tag>'
NESTED = '<note xmlns="urn:y"><by xmlns="urn:z">Zoë &amp; 日本</by></note>'


def set_properties(store, path, *elements):
    body = f'<propertyupdate xmlns="DAV:"><set><prop>{"".join(elements)}</prop></set></propertyupdate>'
    assert Server(store.endpoint).send("PROPPATCH", path, body.encode(), XML).status == 207


def has_property(store, path, element):
    with Server(store.endpoint).request("PROPFIND", path, None, {"Depth": "0"}) as response:
        found = fromstring(response.raw.read(decode_content=True)).find(f".//{fromstring(element).tag}")
    plain = {"rewrite_prefixes": True, "strip_text": True}
    return found is not None and canonicalize(tostring(found), **plain) == canonicalize(element, **plain)


def multistatus(*groups):
    parts = "".join(
        f"<propstat><prop>{prop}</prop><status>HTTP/1.1 {code} So</status></propstat>" for code, prop in groups
    )
    return answer(207, f'<multistatus xmlns="DAV:"><response><href>a</href>{parts}</response></multistatus>'.encode())


def revise(backend, content=b"newer"):
    return backend.put("a", io.BytesIO(content), len(content), lambda: backend.stat("a"))


@on("apache", "wsgidav")
def test_properties_survive_each_revision(store, gateway):
    store.write("a", b"old")
    set_properties(store, "a", TAG, NESTED)
    for content in (b"second", b""):
        entry = revise(gateway.backend, content)
        assert (store.tree(), leftovers(store)) == ({"a": content}, [])
        assert entry.version == gateway.backend.stat("a").version
        assert (has_property(store, "a", TAG), has_property(store, "a", NESTED)) == (True, True)


@on("apache")
def test_a_file_stays_executable_and_keeps_its_display_name(store, gateway):
    store.write("a", b"old")
    kept = [
        '<executable xmlns="http://apache.org/dav/props/">T</executable>',
        '<displayname xmlns="DAV:">A b</displayname>',
    ]
    set_properties(store, "a", *kept)
    revise(gateway.backend)
    assert all(has_property(store, "a", element) for element in kept)


@on("apache", "wsgidav", "nginx")
def test_a_file_with_no_properties_takes_one_more_request_than_a_new_one(store, gateway):
    store.mkdir(UPLOADS)
    # WsgiDAV remembers the properties that other tests gave to "a".
    store.write("plain", b"old")
    gateway.backend.put("plain", io.BytesIO(b"x"), 1, lambda: gateway.backend.stat("plain"))
    assert gateway.methods == ["PUT", "PROPFIND", "PROPFIND", "PROPFIND", "MOVE"]


@on("apache")
def test_a_property_that_the_server_computes_does_not_cost_the_others(store, gateway):
    store.write("a", b"old")
    set_properties(store, "a", TAG, NESTED)
    refusals = [multistatus((403, '<note xmlns="urn:y"/>'), (424, '<tag xmlns="urn:x"/>'))]
    gateway.intercept = lambda head: refusals.pop() if head.startswith("PROPPATCH") and refusals else None
    revise(gateway.backend)
    assert (store.tree(), has_property(store, "a", TAG)) == ({"a": b"newer"}, True)


@on("apache")
@pytest.mark.parametrize("refusal", [answer(500), multistatus((507, '<tag xmlns="urn:x"/>'))], ids=["500", "507"])
def test_a_revision_waits_while_its_properties_cannot_be_stored(store, gateway, refusal):
    store.write("a", b"old")
    set_properties(store, "a", TAG)
    gateway.intercept = lambda head: refusal if head.startswith("PROPPATCH") else None
    with pytest.raises(Failed, match=r"HTTP 50.*keep the properties of 'a'") as caught:
        revise(gateway.backend)
    assert not caught.value.in_doubt
    assert (store.tree(), has_property(store, "a", TAG), leftovers(store)) == ({"a": b"old"}, True, [])


@on("apache", "wsgidav", "sabredav", "like-nextcloud")
@pytest.mark.parametrize("theirs", [{"a": b"their change"}, {"a": None, "a/kept": b"theirs"}], ids=["file", "folder"])
def test_a_change_just_before_the_last_request_is_spared(store, gateway, theirs):
    store.write("a", b"old")

    def change(head):
        if head.startswith("MOVE") and store.tree() != theirs:
            store.remove("a")
            store.write(*list(theirs.items())[-1])

    gateway.intercept = change
    with pytest.raises(Failed) as caught:
        revise(gateway.backend)
    assert not caught.value.in_doubt
    assert (store.tree(), leftovers(store)) == (theirs, [])


@on("sabredav")
def test_sabredav_gets_a_condition_that_it_can_meet(store, gateway):
    store.write("a", b"old")
    revise(gateway.backend)
    assert all("\r\nIf: " in head for head in gateway.heads if head.startswith("MOVE"))
    assert store.tree() == {"a": b"newer"}


@on("apache", "wsgidav", "nginx", "sabredav")
def test_a_move_that_lands_after_it_was_cancelled_leaves_the_old_file(store, gateway):
    store.write("a", b"old")
    is_vain = lambda head: "no-lock" in head and store.own_name == ".sabredav"  # noqa: E731
    gateway.intercept = lambda head: answer(504) if head.startswith("MOVE") and not is_vain(head) else None
    with pytest.raises(Offline):
        revise(gateway.backend)
    held = gateway.heads[-1]
    gateway.backend.cancel_uploads("a", bool)
    with socket.create_connection(("127.0.0.1", store.port)) as late:
        late.sendall(held.encode("latin-1"))
        assert late.recv(4) == b"HTTP"
    assert store.tree() == {"a": b"old"}


@on("apache", "nginx")
def test_why_a_conditional_put_is_not_used(store):
    """Their PUT is atomic, but it overwrites a change that is made while its body is on the way."""
    store.write("a", b"old")
    backend, login = backend_for(store.endpoint), base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
    # Apache's ETag is weak for a second, and If-Match would refuse it.
    condition = f'If: (["{backend.stat("a").version}"])' if store.own_name else 'If-Match: "another version"'
    head = f"PUT {store.prefix}/a HTTP/1.1\r\nHost: a\r\nAuthorization: Basic {login}\r\n{condition}\r\n"
    with socket.create_connection(("127.0.0.1", store.port)) as slow:
        slow.sendall(f"{head}Content-Length: 4\r\n\r\nou".encode())
        until(lambda: [*store.root.glob(".davfs.tmp*")] or not store.own_name)
        put(backend, "a", b"their change", replacing=backend.stat("a"))
        slow.sendall(b"rs")
        assert slow.recv(12) == b"HTTP/1.1 204"
    assert store.tree() == {"a": b"ours"}


@on("like-nextcloud")
@pytest.mark.parametrize("prefix", ["/remote.php/dav/files/user%4017", "/remote.php/webdav"])
@pytest.mark.parametrize("folder", ["", "é 1"])
def test_nextcloud_writes_a_revision_into_the_file_that_is_there(store, prefix, folder):
    path = f"{folder}/a".lstrip("/")
    store.write(path, b"old")
    url = f"http://127.0.0.1:{store.port}{prefix}/{folder and '%C3%A9%201'}"
    backend = backend_for(dataclasses.replace(store.endpoint, url=url))
    with (store.root / path).open("rb") as same_file:
        entry = revise(backend)
        assert same_file.read() == b"newer"
    assert (entry.name, entry.size, entry.version) == ("a", 5, backend.stat("a").version)
    assert leftovers(store) == []


@on("like-nextcloud")
def test_nextcloud_never_gets_a_put_to_the_real_name(store, gateway):
    store.write("a", b"old")
    gateway.intercept = lambda head: Gateway.CUT_REQUEST if head.startswith("PUT") else None
    with pytest.raises(Offline) as caught:
        revise(gateway.backend, LARGE[:300_000])
    assert (caught.value.in_doubt, store.tree()) == (False, {"a": b"old"})
    assert all("/dav/uploads/" in head.split()[1] for head in gateway.heads if head.startswith("PUT"))


@on("like-nextcloud")
def test_a_lost_answer_from_nextcloud_is_in_doubt(store, gateway):
    store.write("a", b"old")
    gateway.intercept = lambda head: Gateway.LOSE_ANSWER if head.startswith("MOVE") else None
    with pytest.raises(Offline) as caught:
        revise(gateway.backend)
    assert (caught.value.in_doubt, store.tree()) == (True, {"a": b"newer"})


@on("like-nextcloud")
def test_the_entry_from_nextcloud_is_never_that_of_a_later_write(store, gateway):
    store.write("a", b"old")
    gateway.intercept = lambda head: store.write("a", b"later") or answer(204) if head.startswith("MOVE") else None
    assert revise(gateway.backend).version not in {"", hashlib.md5(b"later").hexdigest()}


@on("like-nextcloud")
def test_a_server_with_nextclouds_url_may_have_no_chunked_uploads(store, gateway):
    store.write("a", b"old")
    store.chunks.rmdir()
    revise(gateway.backend)
    assert (store.tree(), leftovers(store)) == ({"a": b"newer"}, [])
