import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from outbox.transport import exchange
from tests.transport.test_client import OK, answers, client, post


def test_an_answer_reads_the_same_with_and_without_the_fast_path(raw_server, monkeypatch):
    content, plain = [], []
    port = raw_server(lambda connection: answers(content[-1])(connection))
    take_plain = exchange._take_plain
    fields = [
        b"Content-Length: 2",
        b"content-length:2",
        b"Content-Length: 0",
        b"Content-Length: 02",
        b"X-A: b ",
        b"x-a:",
    ]
    fields += [b"Transfer-Encoding: chunked", b"Content-Encoding: gzip", b"Connection: Close", b" folded", b"X: \xe9"]
    statuses = st.sampled_from([b"1.1 200 OK", b"1.1 204 ", b"1.1 304 x", b"1.1 503 No", b"1.0 200 OK"])

    @settings(max_examples=200)
    @given(
        statuses, st.lists(st.sampled_from(fields), max_size=3), st.sampled_from([b"", b"ok", b"2\r\nok\r\n0\r\n\r\n"])
    )
    @example(b"1.1 200 OK", [b"X-A: b ", b"content-length:2", b"x-a:"], b"ok")
    def check(status, lines, body):
        content.append(b"\r\n".join([b"HTTP/" + status, *lines, b"", body]))
        replies = []
        for reader in (lambda *args: take_plain(*args) and not plain.append(1), lambda *args: False):
            monkeypatch.setattr(exchange, "_take_plain", reader)
            reply = client(port).call("/")
            replies.append((reply.status, dict(reply.headers), reply.body, reply.problem))
        assert replies[0] == replies[1]

    check()
    assert plain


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
def test_a_connection_carries_another_request_only_after_a_whole_answer(raw_server, answer, kept):
    connections = []

    def talk(connection):
        connections.append(connection)
        while connection.recv(65536):
            connection.sendall(b"HTTP/1.1 200 OK\r\n" + answer)

    sender = client(raw_server(talk))
    assert [sender.post("/", b"{}", webhook_id="a").status for _ in range(3)] == [200] * 3
    assert len(connections) == (1 if kept else 3)


def test_a_request_is_written_as_a_transfer_is(receiver):
    sender = client(receiver.url + "/base", token="secret")
    for method, path, body in [("GET", "/a b/[é]?q=%zz&r=/", None), ("POST", "", b""), ("PUT", "?x", b"{}")]:
        assert sender.request(method, path, body=body).ok
        with sender.transfer(method, path, body=body):
            ours, theirs = ((each.path, each.body, dict(each.headers)) for each in receiver.requests[-2:])
        assert ours == theirs


def test_a_header_cannot_smuggle_another(receiver):
    reply = client(receiver.url).request("GET", "/", headers={"X-A": "b\r\nX-C: d"})
    assert (reply.error, receiver.requests) == ("A header of the request contains a line break or a NUL", [])


def test_a_refusal_of_a_large_message_is_read_though_the_server_hangs_up(raw_server):
    assert post(raw_server(answers(OK.replace(b"200", b"413"))), bytes(50_000_000)).status == 413


def test_a_plain_request_is_handed_to_a_secure_proxy_and_not_tunnelled(raw_server, certificate, monkeypatch):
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
