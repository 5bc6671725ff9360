"""What both HTTP clients do."""

import errno
import gzip
import os
import socket
import ssl
import threading
import time
import tracemalloc
import warnings
from functools import partial
from ipaddress import ip_network
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outbox.testing import Response
from outbox.transport.client import Client
from outbox.transport.curl import CurlClient
from outbox.transport.endpoint import Endpoint
from outbox.transport.reply import MAX_JSON_BYTES, BadReply, Cause
from tests.support.helpers import race
from tests.support.processes import PATIENCE
from tests.transport.servers import OK, answers, trickles

LOOPBACK = (ip_network("127.0.0.0/8"),)


@pytest.mark.parametrize(
    ("start", "drop"),
    [(b"", b""), (b"HTTP/1.1 200 OK\r\nX-Slow: ", b"x"), (b"", b"HTTP/1.1 100 Continue\r\n\r\n")],
    ids=["silence", "headers", "continues"],
)
def test_the_timeout_bounds_a_reply_that_trickles(post, raw_server, start, drop):
    reply = post(raw_server(trickles(start, drop)), timeout=1)
    assert (reply.status, reply.problem, reply.ok) == (None, "Timed out after 1 s", False)


def test_the_timeout_bounds_a_body_that_trickles_and_the_status_is_kept(post, raw_server):
    ports = [
        raw_server(trickles(b"HTTP/1.1 500 No\r\nContent-Length: 800\r\n\r\n", b"x", times=800)),
        raw_server(trickles(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", b"1\r\nx\r\n", times=800)),
    ]
    # The headers must arrive in time on a loaded machine too, so the timeout is long, and both wait for it together.
    replies = race(*(partial(post, port, timeout=10) for port in ports))
    assert [(reply.status, reply.ok) for reply in replies] == [(500, False), (200, True)]
    assert {reply.problem for reply in replies} == {"Timed out after 10 s"}


WHOLE = b'HTTP/1.1 200 OK\r\nServer: x\r\nContent-Length: 9\r\n\r\n{"id": 7}'


def test_a_reply_that_is_cut_off_at_any_byte_is_never_taken_for_a_whole_one(client, raw_server):
    lengths = iter(range(len(WHOLE) + 1))
    remote = client(raw_server(lambda connection: answers(WHOLE[: next(lengths)])(connection)))
    *cut, whole = [remote.request("GET", "/") for _ in range(len(WHOLE) + 1)]
    assert ([length for length, reply in enumerate(cut) if not reply.cause], whole.json()) == ([], {"id": 7})
    # A status counts only once all of its headers have come.
    assert [reply.status for reply in cut] == [None] * (len(WHOLE) - 9) + [200] * 9


def test_the_timeout_bounds_a_server_that_reads_slowly(post, raw_server):
    def sips(connection):
        while connection.recv(65536):
            time.sleep(0.02)

    assert post(raw_server(sips), b"x" * 64_000_000, timeout=0.5).error == "Timed out after 0.5 s"


def test_the_timeout_bounds_a_handshake_that_trickles(post, raw_server):
    port = raw_server(trickles(b"\x16\x03\x03\x01\x90", b"\0"))
    assert post(f"https://127.0.0.1:{port}", timeout=0.5).error == "Timed out after 0.5 s"


def test_the_timeout_bounds_the_look_up_of_a_name(post, monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: over.wait(30) and [])
    assert post("http://localhost:1", timeout=0.1).error == "Timed out after 0.1 s"
    over.set()


def test_a_redirect_is_a_failure_and_is_not_followed(post, receiver):
    receiver.script(Response(307, headers={"Location": "/there"}))
    assert post(receiver.url).error == "HTTP 307: redirects are not followed"
    assert len(receiver.requests) == 1


def test_a_network_error_has_a_cause(post, raw_server, receiver, monkeypatch):
    assert [post(raw_server(answers(each))).cause for each in (OK, b"", b"nonsense\r\n\r\n")] == [
        None,
        Cause.UNREACHABLE,
        Cause.OTHER,
    ]


def test_a_failed_look_up_has_a_cause(post, monkeypatch):
    for error, cause in [
        (OSError(errno.EHOSTUNREACH, "Keine Route zum Zielrechner"), Cause.UNREACHABLE),
        (TimeoutError(), Cause.UNREACHABLE),
        (socket.gaierror(socket.EAI_NONAME, "Unbekannt"), Cause.UNRESOLVED),
    ]:
        monkeypatch.setattr(socket, "getaddrinfo", Mock(side_effect=error))
        assert post("http://localhost:1").cause is cause


def test_a_refused_connection_says_so(post, receiver):
    receiver.stop()
    assert (post(receiver.url).status, post(receiver.url).error) == (None, "Connection refused")


def test_connections_are_kept_and_cookies_and_netrc_are_not_used(client, raw_server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password mine")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    connections = []

    def talk(connection):
        connections.append(heard := [])
        while request := connection.recv(65536):
            heard.append(request.lower())
            connection.sendall(b"HTTP/1.1 200 OK\r\nSet-Cookie: a=b\r\nContent-Length: 2\r\n\r\nok")

    kept = client(raw_server(talk))
    assert [kept.post("/", b"{}", webhook_id="a").ok for _ in range(3)] == [True] * 3
    [heard] = connections
    assert [b"cookie" in request or b"authorization" in request for request in heard] == [False] * 3


@pytest.mark.parametrize("size", [0, 16_000, 16_384, 1_000_000])
def test_a_body_of_any_size_arrives_whole(post, receiver, size):
    body = bytes(range(256)) * (size // 256) + b"x" * (size % 256)
    assert post(receiver.url, body).ok
    assert receiver.requests[0].body == body


def test_json_is_read_up_to_a_mebibyte(client, receiver):
    receiver.script(Response(body="x" * (MAX_JSON_BYTES - 2)), Response(body="x" * (MAX_JSON_BYTES - 1)))
    assert len(client(receiver.url).request("GET", "/").json()) == MAX_JSON_BYTES - 2
    with pytest.raises(BadReply, match="longer than 1,048,576 bytes"):
        client(receiver.url).request("GET", "/").json()


def test_limits_count_after_decompression_and_a_bomb_is_not_unpacked(client, receiver):
    receiver.script(Response(body=gzip.compress(b"[1]"), headers={"Content-Encoding": "gzip"}))
    assert client(receiver.url).request("GET", "/").json() == [1]
    receiver.default = Response(body=gzip.compress(b" " * 50_000_000), headers={"Content-Encoding": "gzip"})
    tracemalloc.start()
    reply = client(receiver.url).request("GET", "/")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ("longer than" in reply.problem, len(reply.excerpt), peak < 10_000_000) == (True, 4096, True)


@pytest.mark.parametrize("body", [b"", b"{", b"\xff\xfe\x00", b"[" * 200_000], ids=len)
def test_a_reply_that_is_not_json_says_so(client, receiver, body):
    receiver.default = Response(body=body)
    with pytest.raises(BadReply, match="not JSON"):
        client(receiver.url).request("GET", "/").json()


@pytest.mark.parametrize(
    "rest",
    [b"Content-Encoding: gzip\r\n\r\nnot gzip", b"Content-Length: 99\r\n\r\ncut"],
)
def test_a_2xx_is_a_success_whatever_its_body(post, raw_server, rest):
    reply = post(raw_server(answers(b"HTTP/1.1 200 OK\r\n" + rest)))
    assert (reply.ok, reply.error) == (True, "")


def test_a_secret_that_straddles_the_end_of_the_excerpt_is_removed(post, receiver):
    token = "abcdefghijklmnopqrstuvwxyz"
    for padding in range(4060, 4100, 3):
        for echoes in (0, 5):
            receiver.script(Response(400, body=(token * echoes + "." * (padding - 26 * echoes) + token * 3).encode()))
            assert "abcd" not in post(receiver.url, token=token).excerpt


def test_no_bytes_from_a_remote_can_raise_or_be_unstorable(post, raw_server):
    content = []
    port = raw_server(lambda connection: answers(content[-1])(connection))
    starts = [b"", b"HTTP/1.1 ", b"HTTP/1.1 503 ", b"HTTP/1.1 429 x\r\nRetry-After: "]
    starts += [b"HTTP/1.1 200 x\r\n%b" % each for each in (b"Content-Length: ", b"Transfer-Encoding: chunked\r\n\r\n")]

    @given(st.sampled_from(starts), st.lists(st.binary() | st.sampled_from([b"\r\n", b"\0", b"-5", b"9" * 30])))
    def check(start, pieces):
        content.append(start + b"".join(pieces))
        reply = post(port)
        assert b"\0" not in (reply.error + reply.excerpt).encode()
        assert "\n" not in reply.error
        assert reply.status or reply.error
        assert reply.retry_after is None or 1 <= reply.retry_after <= 3600

    check()


@pytest.fixture
def secure_port(raw_server, certificate, monkeypatch):
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(name, raising=False)

    def talk(connection):
        with certificate[1].wrap_socket(connection, server_side=True) as secure:
            answers(OK)(secure)

    return raw_server(talk)


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"])
def test_tls_is_verified_against_the_usual_bundle(post, secure_port, certificate, monkeypatch, variable):
    assert post(f"https://127.0.0.1:{secure_port}").error.startswith("TLS failed: ")
    monkeypatch.setenv(variable, certificate[0])
    assert post(f"https://127.0.0.1:{secure_port}").ok
    assert "match" in post(f"https://localhost:{secure_port}").error
    monkeypatch.setenv(variable, "missing.pem")
    assert post(f"https://127.0.0.1:{secure_port}").error == "The CA bundle missing.pem does not exist"


def test_the_usual_proxy_variables_work(post, receiver, raw_server, monkeypatch):
    port = raw_server(answers(OK))
    monkeypatch.setenv("HTTP_PROXY", receiver.url.replace("//", "//me:mine@"))
    assert post(port).ok
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert post(port).ok
    [request] = receiver.requests
    assert (request.path, request.headers["Proxy-Authorization"]) == (
        f"http://127.0.0.1:{port}/hook",
        "Basic bWU6bWluZQ==",
    )


def test_tls_goes_through_a_proxys_tunnel(post, raw_server, certificate, monkeypatch):
    asked = []

    def tunnel(connection):
        asked.append(connection.recv(65536).split()[:2])
        connection.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
        with certificate[1].wrap_socket(connection, server_side=True) as secure:
            answers(OK)(secure)

    port = raw_server(tunnel)
    monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{port}")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate[0])
    assert post(f"https://127.0.0.1:{port}").error == ""
    assert asked == [[b"CONNECT", b"127.0.0.1:%d" % port]]


@pytest.mark.parametrize("proxied", [False, True])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_the_guard_checks_what_the_name_resolves_to(post, receiver, monkeypatch, host, proxied):
    if proxied:
        monkeypatch.setenv("HTTP_PROXY", receiver.url)
    url = receiver.url.replace("127.0.0.1", host)
    assert "is not a public address" in post(url, guard=()).error
    assert receiver.requests == []
    assert post(url, guard=(*LOOPBACK, ip_network("::1"))).ok


def test_the_connection_goes_to_the_address_that_was_checked(post, receiver, monkeypatch):
    real, answers_in_turn = socket.getaddrinfo, ["127.0.0.2", "127.0.0.1"]

    def rebinding(host, *args, **kwargs):
        return real(answers_in_turn.pop() if host == "localhost" else host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", rebinding)
    assert post(receiver.url.replace("127.0.0.1", "localhost"), guard=(ip_network("127.0.0.1"),)).ok
    assert answers_in_turn == ["127.0.0.2"]


@pytest.mark.parametrize("interim", [b"100 Continue", b"102 Processing", b"103 Early Hints\r\nLink: </a>"])
def test_an_interim_reply_is_not_taken_for_the_answer(client, raw_server, interim):
    def talk(connection):
        answers(b"HTTP/1.1 %b\r\n\r\n" % interim + OK)(connection)
        answers(OK.replace(b"200", b"500"))(connection)

    kept = client(raw_server(talk))
    assert [kept.post("/", b"{}", webhook_id="a").status for _ in range(2)] == [200, 500]


@pytest.mark.parametrize("password", ["hunter#2", "hunter/2"])
def test_a_malformed_proxy_is_blamed_without_its_password(post, receiver, monkeypatch, password):
    monkeypatch.setenv("HTTP_PROXY", receiver.url.replace("//", f"//me:{password}@"))
    assert post(receiver.url).error == "The proxy's URL is malformed; percent-encode its password"


def test_a_guarded_remote_cannot_use_a_connection_that_another_has_opened(post, receiver):
    assert post(receiver.url).ok
    assert "is not a public address" in post(receiver.url, guard=()).error
    assert len(receiver.requests) == 1


@pytest.mark.parametrize("scheme", ["file", "ftp", "gopher"])
def test_no_protocol_but_http_is_spoken(post, raw_server, scheme):
    connections = []
    reply = post(f"{scheme}://127.0.0.1:{raw_server(connections.append)}")
    assert (reply.status, bool(reply.error), connections) == (None, True, [])


@pytest.mark.parametrize(
    ("answer", "kept"),
    [
        (b"Content-Length: 2\r\n\r\nok", True),
        (b"Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n", True),
        (b"Content-Length: 2\r\nConnection: close\r\n\r\nok", False),
        (b"Content-Length: 9000\r\n\r\n" + b"x" * 5000, False),
    ],
    ids=["plain", "chunked", "closing", "unread"],
)
def test_a_connection_carries_another_request_only_after_a_whole_answer(client, raw_server, answer, kept):
    connections = []

    def talk(connection):
        connections.append(connection)
        while connection.recv(65536):
            connection.sendall(b"HTTP/1.1 200 OK\r\n" + answer)

    sender = client(raw_server(talk))
    assert [sender.post("/", b"{}", webhook_id="a").status for _ in range(3)] == [200] * 3
    assert len(connections) == (1 if kept else 3)


@pytest.mark.parametrize("while_idle", [True, False])
def test_a_connection_that_the_server_has_dropped_is_replaced(client, raw_server, while_idle):
    def answer_once(connection):
        answers(OK)(connection)
        if not while_idle:
            connection.recv(65536)

    sender = client(raw_server(answer_once))
    assert [sender.post("/", b"{}", webhook_id="a").status for _ in range(3)] == [200] * 3


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [("GET", "/a b/[é]?q=%zz&r=/", None), ("POST", "", b""), ("PUT", "?x", b"\0{}"), ("PATCH", "/{a}", None)],
)
def test_both_clients_send_the_same_request(receiver, method, path, body):
    endpoint = Endpoint(url=receiver.url + "/base", token="secret", headers=(("X-Key", "remote"), ("X-B", "b")))
    for kind in (Client, CurlClient):
        assert kind(endpoint).request("POST", "/", body=b"earlier").ok
        assert kind(endpoint).request(method, path, body=body, headers={"x-key": "own"}).ok
    one, other = ((each.method, each.path, each.body, dict(each.headers)) for each in receiver.requests[1::2])
    assert (one, receiver.requests[1].headers.get_all("X-Key")) == (other, ["own"])


def test_a_header_cannot_smuggle_another(client, receiver):
    reply = client(receiver.url).request("GET", "/", headers={"X-A": "b\r\nX-C: d"})
    assert (reply.error, receiver.requests) == ("A header of the request contains a line break or a NUL", [])


def test_a_refusal_of_a_large_message_is_read_though_the_server_takes_no_more(client, raw_server):
    is_over = threading.Event()

    def refuse(connection):
        answers(OK.replace(b"200", b"413"))(connection)
        connection.shutdown(socket.SHUT_WR)
        # libcurl reads as it sends, but a reset that comes between its read and its next write hides the answer.
        if isinstance(sender, CurlClient):
            is_over.wait(PATIENCE)

    sender = client(f"http://127.0.0.1:{raw_server(refuse)}")
    reply = sender.post("/hook", bytes(50_000_000), webhook_id="a")
    is_over.set()
    assert reply.status == 413


def test_a_plain_request_is_handed_to_a_secure_proxy_and_not_tunnelled(post, raw_server, certificate, monkeypatch):
    asked = []

    def proxy(connection):
        with certificate[1].wrap_socket(connection, server_side=True) as secure:
            asked.append(secure.recv(65536).split()[:2])
            secure.sendall(OK)

    port = raw_server(proxy)
    monkeypatch.setenv("HTTP_PROXY", f"https://127.0.0.1:{port}")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate[0])
    assert post(port).error == ""
    assert asked == [[b"POST", b"http://127.0.0.1:%d/hook" % port]]


def test_a_remotes_own_certificates_are_used_for_it_alone(post, raw_server, certificate, tmp_path):
    path, context = certificate
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(path)
    pem, key = ((tmp_path / name).read_text() for name in ("cert.pem", "key.pem"))

    def talk(connection):
        with context.wrap_socket(connection, server_side=True) as secure:
            answers(OK)(secure)

    url = f"https://127.0.0.1:{raw_server(talk)}"
    assert post(url, ca_bundle=pem, client_cert=pem, client_key=key).error == ""
    assert post(url, ca_bundle=pem).status is None
    assert post(url, client_cert=pem, client_key=key).error.startswith("TLS failed")


def test_a_child_process_makes_connections_of_its_own(post, receiver):
    assert post(receiver.url).ok
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        os._exit(0 if post(receiver.url, timeout=20).ok else 1)
    assert (os.waitpid(child, 0)[1], post(receiver.url).ok, len(receiver.requests)) == (0, True, 3)
