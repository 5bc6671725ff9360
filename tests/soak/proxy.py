"""A keep-alive HTTP proxy on loopback, which spoils some requests before the remote has acted and some after."""

import contextlib
import itertools
import re
import select
import socket
import socketserver
import threading
import time
from collections import Counter

from tests.soak.project import TIMEOUT

# A held request or answer is kept until the client has given up. A refused one becomes a gateway's error.
HARMS = ("dropped", "cut", "delayed", "held", "refused")
FAULTS = [f"{harm} {when}" for when in ("before", "after") for harm in HARMS]
# These change what others see. Any other request is spoiled a quarter as often.
CHANGING = re.compile(rb"MOVE|MKCOL|POST(?! \S*/(hello|seal) )")
LENGTH = re.compile(rb"(?im)^content-length: *(\d+)")
CONNECTION = re.compile(rb"(?im)^connection:.*\n")


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, upstream, rng, *, rate, lateness):
        """`upstream()` is the remote's port, or None. `lateness` is that of a Work."""
        super().__init__(("127.0.0.1", 0), _Connection)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.upstream, self.rng, self.rate, self.lateness = upstream, rng, rate, lateness
        self.faults = itertools.cycle(rng.sample(FAULTS, len(FAULTS)))
        self.counts = Counter()
        self.spoiling = set()
        self.down_until = 0
        self.traps = []
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.1], daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def calm(self):
        self.rate = self.down_until = 0

    def go_down(self, seconds):
        self.down_until = time.monotonic() + seconds

    @contextlib.contextmanager
    def answer_in_hand(self, timeout):
        """Keep the answer to the next change from its client while the block runs. Yields whether one came in time."""
        trap = caught, released = threading.Event(), threading.Event()
        self.traps.append(trap)
        try:
            yield caught.wait(timeout)
        finally:
            self.traps.remove(trap)
            released.set()

    def next_fault(self, request):
        rate = self.rate if CHANGING.match(request) else self.rate / 4
        with self.lock:
            if time.monotonic() < self.down_until:
                fault = "dropped in an outage"
            else:
                fault = next(self.faults) if self.rng.random() < rate else "passed"
            self.counts[fault] += 1
        return fault


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):
            while request := self.read():
                if (fault := self.server.next_fault(request)) != "passed":
                    self.server.spoiling.add(self)
                try:
                    if not self.relay(request, fault):
                        return
                finally:
                    self.server.spoiling.discard(self)

    def read(self):
        """The next request, as the remote is to get it. Its body is short if the client died in sending it."""
        head = b""
        while (line := self.rfile.readline()) != b"\r\n":
            if not line:
                return None
            head += line
        body = self.rfile.read(int(found[1]) if (found := LENGTH.search(head)) else 0)
        return CONNECTION.sub(b"", head) + b"Connection: close\r\n\r\n" + body

    def relay(self, request, fault):
        """Returns whether the connection may be used again."""
        harm, _, when = fault.partition(" ")
        if when != "after":
            if harm == "cut" and not request.endswith(b"\r\n\r\n"):
                self.forward(request[: (request.index(b"\r\n\r\n") + 4 + len(request)) // 2])
            if not self.gets_through(harm, status=503):
                return False
            if harm == "held":
                time.sleep(self.server.rng.uniform(0, self.server.lateness(request)))
        head, gap, body = self.forward(request).partition(b"\r\n\r\n")
        for caught, released in list(self.server.traps) if CHANGING.match(request) else ():
            caught.set()
            released.wait()
        answer = CONNECTION.sub(b"", head + gap) + body
        if when == "after":
            if harm == "cut":
                self.wfile.write(answer[: self.server.rng.randrange(len(answer) + 1)])
            if not self.gets_through(harm, status=502):
                return False
        self.wfile.write(answer)
        return bool(LENGTH.search(head))

    def gets_through(self, harm, *, status):
        if harm == "delayed":
            time.sleep(self.server.rng.uniform(0, TIMEOUT / 2))
        elif harm == "held":
            select.select([self.connection], [], [], TIMEOUT + 1)
        elif harm == "refused":
            self.wfile.write(b"HTTP/1.1 %d Spoiled\r\nConnection: close\r\nContent-Length: 0\r\n\r\n" % status)
        return harm in {"passed", "delayed", "held"}

    def forward(self, request):
        if not (port := self.server.upstream()):
            raise ConnectionRefusedError
        with socket.create_connection(("127.0.0.1", port), timeout=60) as remote, remote.makefile("rb") as answer:
            remote.sendall(request)
            head, _, body = request.partition(b"\r\n\r\n")
            if (found := LENGTH.search(head)) and len(body) < int(found[1]):
                remote.shutdown(socket.SHUT_WR)
            return answer.read()
