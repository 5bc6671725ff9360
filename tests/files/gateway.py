"""A relay on loopback in front of a real server, which can lose a request, its answer, or part of either."""

import contextlib
import re
import socket
import threading


class Gateway:
    """`intercept(head)` sees each request's head. It returns None, bytes to answer with, or one of these."""

    # Close once the server has had the first of the body; once it has answered; or midway through its answer.
    CUT_REQUEST, LOSE_ANSWER, CUT_ANSWER = "cut request", "lose answer", "cut answer"
    CUT_AT = 50_000

    def __init__(self, upstream, *, port=0, tls=None):
        self.tls = tls
        self.upstream = upstream
        self.intercept = lambda head: None
        self.rewrite = lambda head: head
        self.heads = []
        self.listening = socket.create_server(("127.0.0.1", port))
        self.port = self.listening.getsockname()[1]
        self.clients = set()
        self.closed = False
        self.thread = threading.Thread(target=self.accept, daemon=True)
        self.thread.start()

    @property
    def methods(self):
        return [head.split()[0] for head in self.heads]

    def close(self):
        self.closed = True
        socket.create_connection(("127.0.0.1", self.port)).close()
        self.thread.join()
        for client in list(self.clients):
            hang_up(client)

    def accept(self):
        with self.listening:
            while (client := self.listening.accept()[0]) and not self.closed:
                if self.tls:
                    client = self.tls.wrap_socket(client, server_side=True, do_handshake_on_connect=False)
                self.clients.add(client)
                threading.Thread(target=self.serve, args=[client], daemon=True).start()
            client.close()

    def serve(self, client):
        with client, client.makefile("rb") as incoming, contextlib.suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if head := read_head(incoming):
                self.relay(head, incoming, client)
        self.clients.discard(client)

    def relay(self, head, incoming, client):
        self.heads.append(head)
        action = self.intercept(head)
        if re.search(r"(?im)^expect:", head):
            client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        length = int(found[1]) if (found := re.search(r"(?im)^content-length: *(\d+)", head)) else 0
        if isinstance(action, bytes):
            incoming.read(length)
            client.sendall(action)
            return
        # Told to close, the server marks the end of its answer, and tells the client to do the same.
        head = re.sub(r"(?im)^expect:.*\n", "", self.rewrite(head)).removesuffix("\r\n") + "Connection: close\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.upstream)) as server:
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server.sendall(head.encode("latin-1"))
            left = min(length, self.CUT_AT) if action == self.CUT_REQUEST else length
            while left and (block := incoming.read(min(left, 1 << 20))):
                server.sendall(block)
                left -= len(block)
            if left or action == self.CUT_REQUEST:
                server.shutdown(socket.SHUT_WR)
            with server.makefile("rb") as answer:
                if action is None:
                    while block := answer.read1(1 << 20):
                        client.sendall(block)
                else:
                    client.sendall(answer.read()[: self.CUT_AT if action == self.CUT_ANSWER else 0])


def read_head(incoming):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if not (line := incoming.readline()):
            return ""
        head += line
    return head.decode("latin-1")


def hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def answer(status, body=b"", **headers):
    lines = [f"{name.replace('_', '-')}: {value}" for name, value in {"Content_Length": len(body), **headers}.items()]
    return "\r\n".join([f"HTTP/1.1 {status} So", "Connection: close", *lines, "", ""]).encode() + body
