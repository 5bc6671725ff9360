"""A real HTTP server on loopback that answers as it is told, for tests and the demo."""

import contextlib
import json
import secrets
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from email.message import Message as Headers
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qsl


@dataclass(frozen=True, kw_only=True)
class Request:
    method: str
    path: str
    # Looked up in any letter case.
    headers: Headers
    body: bytes
    # By `time.monotonic()`.
    arrived_at: float

    def json(self) -> Any:
        return json.loads(self.body)

    def form(self) -> dict[str, str]:
        return dict(parse_qsl(self.body.decode(), keep_blank_values=True))


@dataclass(frozen=True)
class Response:
    """`status=None` hangs up without answering. A body that is not bytes is sent as JSON."""

    status: int | None = 200
    body: object = field(default=b"", kw_only=True)
    headers: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    delay: float = field(default=0.0, kw_only=True)


ScriptedResponse = int | Response | Callable[[Request], int | Response]


class PaymentAPI:
    """Answers for a Receiver, in the style of Stripe's API: it takes a form, and charges once for each idempotency key.

    The source `tok_declined` is declined with a 402.
    """

    def __init__(self) -> None:
        # By idempotency key.
        self.charges: dict[str, dict[str, str]] = {}

    def __call__(self, request: Request) -> Response:
        form = request.form()
        if request.headers.get_content_type() != "application/x-www-form-urlencoded" or "amount" not in form:
            return Response(400, body={"error": {"message": "Missing required param: amount."}})
        if form.get("source") == "tok_declined":
            return Response(402, body={"error": {"message": "The card was declined."}})
        charge = form | {"id": f"ch_{secrets.token_hex(8)}"}
        return Response(body=self.charges.setdefault(request.headers["Idempotency-Key"], charge))


class Receiver:
    """Answers from its script, in order, and then with `default`. It remembers the last `keep` requests."""

    def __init__(self, default: ScriptedResponse = 200, *, keep: int | None = None) -> None:
        self.default = default
        self._script: deque[ScriptedResponse] = deque()
        self._requests: deque[Request] = deque(maxlen=keep)
        self._arrival = threading.Condition()
        self._server: _Server | None = None
        self._port = 0
        self._reservation = contextlib.ExitStack()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._port}"

    @property
    def requests(self) -> list[Request]:
        with self._arrival:
            return list(self._requests)

    def script(self, *answers: ScriptedResponse) -> None:
        self._script.extend(answers)

    def wait_for(self, count: int, *, timeout: float = 30.0) -> list[Request]:
        """Return the requests once there are at least `count`."""
        with self._arrival:
            if not self._arrival.wait_for(lambda: len(self._requests) >= count, timeout):
                raise AssertionError(f"{len(self._requests)} of {count} requests arrived in {timeout:g} s.")
        return self.requests

    def start(self) -> Self:
        """Listen on a free port; after `stop()`, on the same one again."""
        if self._server is None:
            self._server = _Server(self._port, self._answer)
            self._reservation.close()
            self._port = self._server.server_address[1]
            threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def stop(self) -> None:
        """Cut every connection and refuse new ones."""
        if self._server is not None:
            self._server.stop()
            self._server = None
            self._reserve_port()

    def _reserve_port(self) -> None:
        """Keep the port bound, so that no other server gets it. Only Linux refuses connections to such a socket."""
        if sys.platform == "linux":
            holder = self._reservation.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            with contextlib.suppress(OSError):
                holder.bind(("127.0.0.1", self._port))

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()
        self._reservation.close()

    def _answer(self, request: Request) -> Response:
        with self._arrival:
            answer = self._script.popleft() if self._script else self.default
            self._requests.append(request)
            self._arrival.notify_all()
        response = answer(request) if callable(answer) else answer
        return Response(response) if isinstance(response, int) else response


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, port: int, answer: Callable[[Request], Response]) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.answer = answer
        self.stopped = threading.Event()
        self.connections: set[socket.socket] = set()

    def process_request(self, request: Any, client_address: Any) -> None:
        self.connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self.connections.discard(request)
        super().shutdown_request(request)

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.stopped.set()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    # Buffered, so that a response leaves in one write.
    wbufsize = -1

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def finish(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().finish()

    def respond(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionResetError
        request = Request(
            method=self.command, path=self.path, headers=self.headers, body=body, arrived_at=time.monotonic()
        )
        response = self.server.answer(request)
        if (response.delay and self.server.stopped.wait(response.delay)) or response.status is None:
            self.close_connection = True
            return
        content = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
        self.send_response_only(response.status)
        for name, value in {"Content-Length": str(len(content)), **response.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = respond

    def log_message(self, format: str, *args: Any) -> None:
        pass
