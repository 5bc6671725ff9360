"""Streamed uploads and downloads."""

import io
import threading
import time
from unittest.mock import Mock

import pytest

from outbox.transport.client import Client, NotSent
from outbox.transport.endpoint import Endpoint
from outbox.transport.network_errors import NETWORK_ERRORS
from tests.support.processes import PATIENCE, free_port
from tests.transport.servers import answers, trickles


def client(where, **options):
    return Client(Endpoint(url=f"http://127.0.0.1:{where}" if isinstance(where, int) else where, **options))


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.1 200 OK\r\n\r\n"], ids=["head", "body"])
def test_a_deadline_bounds_a_transfer_that_trickles(raw_server, start):
    slow = client(raw_server(trickles(start, b"x", end=b"\r\n\r\n")), timeout=5)
    with pytest.raises(NETWORK_ERRORS) as raised, slow.transfer("GET", "/", deadline=time.monotonic() + 0.3) as reply:
        reply.raw.read()
    assert slow.describe(raised.value).startswith("Timed out")


def test_a_transfer_is_bounded_by_silence_and_not_by_size(raw_server, receiver, monkeypatch):
    port = raw_server(answers(b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * 2_250_000))
    with monkeypatch.context() as patch, client(port).transfer("GET", "/big") as response:
        # The body is read an hour after the request began.
        patch.setattr("outbox.transport.sockets.time", Mock(monotonic=lambda: time.monotonic() + 3600))
        assert sum(map(len, response.iter_content(65536))) == 2_250_000
    silent = client(raw_server(trickles(b"HTTP/1.1 200 OK\r\n\r\n", b"")), timeout=0.2)
    with pytest.raises(NETWORK_ERRORS) as caught, silent.transfer("GET", "/") as response:
        response.raw.read()
    assert silent.describe(caught.value) == "Timed out after 0.2 s"
    with client(receiver.url).transfer("PUT", "/up", body=io.BytesIO(b"y" * 3_000_000)) as response:
        assert (response.status_code, receiver.requests[0].body) == (200, b"y" * 3_000_000)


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
            heard.wait(PATIENCE)
            while connection.recv(1 << 20):
                pass

    # If the server stays open, the upload waits out this timeout. A loaded machine must answer within it.
    uploader = client(raw_server(refuse), timeout=10)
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
