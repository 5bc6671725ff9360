import errno
import gzip
import io
import socket
import threading
import time
import tracemalloc
from ipaddress import ip_network
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outbox.testing import Response
from outbox.transport.client import NETWORK_ERRORS, Client, NotSent
from outbox.transport.endpoint import Endpoint
from outbox.transport.reply import MAX_JSON_BYTES, BadReply, Cause
from tests.support.processes import free_port

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
LOOPBACK = (ip_network("127.0.0.0/8"),)


def client(where, **options):
    return Client(Endpoint(url=f"http://127.0.0.1:{where}" if isinstance(where, int) else where, **options))


def post(where, body=b"{}", **options):
    return client(where, **options).post("/hook", body, webhook_id="msg_1")


def answers(content):
    def talk(connection):
        connection.recv(65536)
        connection.sendall(content)

    return talk


def trickles(start, drop, times=400, end=b""):
    def talk(connection):
        answers(start)(connection)
        for _ in range(times):
            time.sleep(0.05)
            connection.sendall(drop)
        connection.sendall(end)

    return talk


@pytest.mark.parametrize(
    ("start", "drop", "status"),
    [
        (b"", b"", None),
        (b"HTTP/1.1 200 OK\r\nX-Slow: ", b"x", None),
        (b"", b"HTTP/1.1 100 Continue\r\n\r\n", None),
        (b"HTTP/1.1 500 No\r\nContent-Length: 400\r\n\r\n", b"x", 500),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", b"1\r\nx\r\n", 200),
    ],
    ids=["silence", "headers", "continues", "body", "chunks"],
)
def test_the_timeout_bounds_a_reply_that_trickles(raw_server, start, drop, status):
    reply = post(raw_server(trickles(start, drop)), timeout=1)
    assert (reply.status, reply.problem, reply.ok) == (status, "Timed out after 1 s", status == 200)


def test_the_timeout_bounds_a_server_that_reads_slowly(raw_server):
    def sips(connection):
        while connection.recv(65536):
            time.sleep(0.02)

    assert post(raw_server(sips), b"x" * 64_000_000, timeout=0.5).error == "Timed out after 0.5 s"


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.1 200 OK\r\n\r\n"], ids=["head", "body"])
def test_a_deadline_bounds_a_transfer_that_trickles(raw_server, start):
    slow = client(raw_server(trickles(start, b"x", end=b"\r\n\r\n")), timeout=5)
    with pytest.raises(NETWORK_ERRORS) as raised, slow.transfer("GET", "/", deadline=time.monotonic() + 0.3) as reply:
        reply.raw.read()
    assert slow.describe(raised.value).startswith("Timed out")


def test_the_timeout_bounds_a_handshake_that_trickles(raw_server):
    port = raw_server(trickles(b"\x16\x03\x03\x01\x90", b"\0"))
    assert post(f"https://127.0.0.1:{port}", timeout=0.5).error == "Timed out after 0.5 s"


def test_the_timeout_bounds_the_look_up_of_a_name(monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: over.wait(30) and [])
    assert post("http://localhost:1", timeout=0.1).error == "Timed out after 0.1 s"
    over.set()


def test_a_redirect_is_a_failure_and_is_not_followed(receiver):
    receiver.script(Response(307, headers={"Location": "/there"}))
    assert post(receiver.url).error == "HTTP 307: redirects are not followed"
    assert len(receiver.requests) == 1


def test_a_network_error_has_a_cause(raw_server, receiver, monkeypatch):
    assert [post(raw_server(answers(each))).cause for each in (OK, b"", b"nonsense\r\n\r\n")] == [
        None,
        Cause.UNREACHABLE,
        Cause.OTHER,
    ]
    for error, cause in [
        (OSError(errno.EHOSTUNREACH, "Keine Route zum Zielrechner"), Cause.UNREACHABLE),
        (TimeoutError(), Cause.UNREACHABLE),
        (socket.gaierror(socket.EAI_NONAME, "Unbekannt"), Cause.UNRESOLVED),
    ]:
        monkeypatch.setattr(socket, "getaddrinfo", Mock(side_effect=error))
        assert post(receiver.url).cause is cause


def test_a_refused_connection_says_so(receiver):
    receiver.stop()
    assert (post(receiver.url).status, post(receiver.url).error) == (None, "Connection refused")


def test_connections_are_kept_and_cookies_and_netrc_are_not_used(raw_server, tmp_path, monkeypatch):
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
def test_a_body_of_any_size_arrives_whole(receiver, size):
    body = bytes(range(256)) * (size // 256) + b"x" * (size % 256)
    assert post(receiver.url, body).ok
    assert receiver.requests[0].body == body


def test_json_is_read_up_to_a_mebibyte(receiver):
    receiver.script(Response(body="x" * (MAX_JSON_BYTES - 2)), Response(body="x" * (MAX_JSON_BYTES - 1)))
    assert len(client(receiver.url).request("GET", "/").json()) == MAX_JSON_BYTES - 2
    with pytest.raises(BadReply, match="longer than 1,048,576 bytes"):
        client(receiver.url).request("GET", "/").json()


def test_limits_count_after_decompression_and_a_bomb_is_not_unpacked(receiver):
    receiver.script(Response(body=gzip.compress(b"[1]"), headers={"Content-Encoding": "gzip"}))
    assert client(receiver.url).request("GET", "/").json() == [1]
    receiver.default = Response(body=gzip.compress(b" " * 50_000_000), headers={"Content-Encoding": "gzip"})
    tracemalloc.start()
    reply = client(receiver.url).request("GET", "/")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ("longer than" in reply.problem, len(reply.excerpt), peak < 10_000_000) == (True, 4096, True)


@pytest.mark.parametrize("body", [b"", b"{", b"\xff\xfe\x00", b"[" * 200_000], ids=len)
def test_a_reply_that_is_not_json_says_so(receiver, body):
    receiver.default = Response(body=body)
    with pytest.raises(BadReply, match="not JSON"):
        client(receiver.url).request("GET", "/").json()


@pytest.mark.parametrize(
    "rest",
    [b"Content-Encoding: gzip\r\n\r\nnot gzip", b"Content-Length: 99\r\n\r\ncut"],
)
def test_a_2xx_is_a_success_whatever_its_body(raw_server, rest):
    reply = post(raw_server(answers(b"HTTP/1.1 200 OK\r\n" + rest)))
    assert (reply.ok, reply.error) == (True, "")


def test_a_secret_that_straddles_the_end_of_the_excerpt_is_removed(receiver):
    token = "abcdefghijklmnopqrstuvwxyz"
    for padding in range(4060, 4100, 3):
        for echoes in (0, 5):
            receiver.script(Response(400, body=(token * echoes + "." * (padding - 26 * echoes) + token * 3).encode()))
            assert "abcd" not in post(receiver.url, token=token).excerpt


def test_no_bytes_from_a_remote_can_raise_or_be_unstorable(raw_server):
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


def test_a_transfer_is_bounded_by_silence_and_not_by_size(raw_server, receiver):
    port = raw_server(trickles(b"HTTP/1.1 200 OK\r\n\r\n", b"x" * 50_000, times=45))
    with client(port, timeout=2).transfer("GET", "/big") as response:
        assert sum(map(len, response.iter_content(65536))) == 2_250_000
    silent = client(raw_server(trickles(b"HTTP/1.1 200 OK\r\n\r\n", b"")), timeout=0.2)
    with pytest.raises(NETWORK_ERRORS) as caught, silent.transfer("GET", "/") as response:
        response.raw.read()
    assert silent.describe(caught.value) == "Timed out after 0.2 s"
    with client(receiver.url).transfer("PUT", "/up", body=io.BytesIO(b"y" * 3_000_000)) as response:
        assert (response.status_code, receiver.requests[0].body) == (200, b"y" * 3_000_000)


@pytest.fixture
def secure_port(raw_server, certificate, monkeypatch):
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(name, raising=False)

    def talk(connection):
        with certificate[1].wrap_socket(connection, server_side=True) as secure:
            answers(OK)(secure)

    return raw_server(talk)


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"])
def test_tls_is_verified_against_the_usual_bundle(secure_port, certificate, monkeypatch, variable):
    assert post(f"https://127.0.0.1:{secure_port}").error.startswith("TLS failed: self")
    monkeypatch.setenv(variable, certificate[0])
    assert post(f"https://127.0.0.1:{secure_port}").ok
    assert "mismatch" in post(f"https://localhost:{secure_port}").error
    monkeypatch.setenv(variable, "missing.pem")
    assert post(f"https://127.0.0.1:{secure_port}").error == "The CA bundle missing.pem does not exist"


def test_the_usual_proxy_variables_work(receiver, raw_server, monkeypatch):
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


def test_tls_goes_through_a_proxys_tunnel(raw_server, certificate, monkeypatch):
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
def test_the_guard_checks_what_the_name_resolves_to(receiver, monkeypatch, host, proxied):
    if proxied:
        monkeypatch.setenv("HTTP_PROXY", receiver.url)
    url = receiver.url.replace("127.0.0.1", host)
    assert "is not a public address" in post(url, guard=()).error
    assert receiver.requests == []
    assert post(url, guard=(*LOOPBACK, ip_network("::1"))).ok


def test_the_connection_goes_to_the_address_that_was_checked(receiver, monkeypatch):
    real, answers_in_turn = socket.getaddrinfo, ["127.0.0.2", "127.0.0.1"]

    def rebinding(host, *args, **kwargs):
        return real(answers_in_turn.pop() if host == "localhost" else host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", rebinding)
    assert post(receiver.url.replace("127.0.0.1", "localhost"), guard=(ip_network("127.0.0.1"),)).ok
    assert answers_in_turn == ["127.0.0.2"]


@pytest.mark.parametrize("interim", [b"100 Continue", b"102 Processing", b"103 Early Hints\r\nLink: </a>"])
def test_an_interim_reply_is_not_taken_for_the_answer(raw_server, interim):
    def talk(connection):
        answers(b"HTTP/1.1 %b\r\n\r\n" % interim + OK)(connection)
        answers(OK.replace(b"200", b"500"))(connection)

    kept = client(raw_server(talk))
    assert [kept.post("/", b"{}", webhook_id="a").status for _ in range(2)] == [200, 500]


@pytest.mark.parametrize("password", ["hunter#2", "hunter/2", "hunter[2"])
def test_a_malformed_proxy_is_blamed_without_its_password(receiver, monkeypatch, password):
    monkeypatch.setenv("HTTP_PROXY", receiver.url.replace("//", f"//me:{password}@"))
    assert post(receiver.url).error == "The proxy's URL is malformed; percent-encode its password"


def test_a_transfer_tells_whether_it_was_sent(raw_server):
    with pytest.raises(NotSent) as caught, client(free_port()).transfer("MOVE", "/a"):
        pass
    assert client(1).describe(caught.value) == "Connection refused"
    hangs_up = client(raw_server(lambda connection: connection.recv(65536)))
    with pytest.raises(NETWORK_ERRORS) as caught, hangs_up.transfer("MOVE", "/a"):
        pass
    assert not isinstance(caught.value, NotSent)


@pytest.mark.parametrize("body", [b"", io.BytesIO()])
def test_an_empty_upload_has_a_length(receiver, body):
    with client(receiver.url).transfer("PUT", "/empty", body=body):
        headers = {name.lower(): value for name, value in receiver.requests[0].headers.items()}
    assert (headers["content-length"], headers.get("transfer-encoding")) == ("0", None)


@pytest.mark.parametrize("closes", [True, False])
def test_a_refusal_in_the_middle_of_an_upload_is_read(raw_server, closes):
    heard, heads = threading.Event(), []

    def refuse(connection):
        heads.append(connection.recv(4))
        connection.sendall(b"HTTP/1.1 507 Full\r\nContent-Length: 0\r\n\r\n")
        if not closes:
            heard.wait(30)
            while connection.recv(1 << 20):
                pass

    uploader = client(raw_server(refuse), timeout=1)
    for method, body in [("PUT", io.BytesIO(bytes(50_000_000))), ("GET", None)]:
        with uploader.transfer(method, "/", body=body) as response:
            assert (response.status_code, response.raw.read()) == (507, b"")
        heard.set()
    # The connection with the unfinished body was not reused.
    assert heads == [b"PUT ", b"GET "]


@pytest.mark.parametrize("repeatable", [True, False])
def test_a_pooled_connection_that_closes_under_a_transfer(raw_server, repeatable):
    requests = []

    def answer_once(connection):
        requests.append(connection.recv(65536))
        connection.sendall(b"HTTP/1.1 204 Done\r\n\r\n")
        connection.recv(65536)

    uploader = client(raw_server(answer_once))

    def put():
        with uploader.transfer("PUT", "/", body=io.BytesIO(b"whole"), repeatable=repeatable) as response:
            return response.status_code, response.raw.read()

    assert put() == (204, b"")
    if repeatable:
        assert put() == (204, b"")
        assert requests[1].endswith(b"\r\n\r\nwhole")
    else:
        with pytest.raises(NETWORK_ERRORS):
            put()
        assert len(requests) == 1
