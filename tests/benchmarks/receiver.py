"""A receiver that costs little. It notes each POST, and answers 200 after a delay.

Its arguments are the delay in seconds, and the number of ports to listen on.

`GET /count` gives the number of arrivals, and `GET /take` hands them over and forgets them.
"""

import asyncio
import json
import resource
import selectors
import sys
import time

from tests.benchmarks import bodies

OK = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b"
EMPTY = OK % (0, b"")


class Log:
    def __init__(self):
        self.arrivals, self.in_flight, self.peak = [], 0, 0

    def take(self):
        rows = [[at, bodies.number_of(body), b"webhook-signature:" in head] for at, head, body in self.arrivals]
        taken = {"arrivals": rows, "peak": self.peak}
        self.arrivals, self.peak = [], 0
        return taken


class Connection(asyncio.BufferedProtocol):
    # Shared, since each read is copied out at once. A plain Protocol allocates 256 KiB for every read.
    space = memoryview(bytearray(65536))

    def __init__(self, log, delay):
        self.log, self.delay, self.unread = log, delay, b""

    def connection_made(self, transport):
        self.transport, self.loop = transport, asyncio.get_running_loop()

    def get_buffer(self, sizehint):
        return self.space

    def buffer_updated(self, nbytes):
        self.unread += self.space[:nbytes]
        head, found, rest = self.unread.partition(b"\r\n\r\n")
        head = head.lower()
        length = int(head.partition(b"content-length:")[2].partition(b"\r\n")[0] or 0) if found else 0
        if found and len(rest) >= length:
            self.unread = rest[length:]
            self.serve(head, rest[:length])

    def serve(self, head, body):
        log = self.log
        if head.startswith(b"get"):
            answer = json.dumps(len(log.arrivals) if head.startswith(b"get /count") else log.take()).encode()
            self.transport.write(OK % (len(answer), answer))
            return
        # A large payload is padded with spaces, which need not be kept.
        log.arrivals.append((time.time(), head, body.rstrip()))
        log.in_flight += 1
        log.peak = max(log.peak, log.in_flight)
        if self.delay:
            self.loop.call_later(self.delay, self.answer)
        else:
            self.answer()

    def answer(self):
        self.log.in_flight -= 1
        if not self.transport.is_closing():
            self.transport.write(EMPTY)


async def main(delay, ports):
    log, loop = Log(), asyncio.get_running_loop()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    servers = [
        await loop.create_server(lambda: Connection(log, delay), "127.0.0.1", 0, backlog=512) for _ in range(ports)
    ]
    print(*(server.sockets[0].getsockname()[1] for server in servers), flush=True)
    await servers[0].serve_forever()


if __name__ == "__main__":
    delay, ports = float(sys.argv[1]), int(sys.argv[2])
    # epoll rounds each wait up to a millisecond or two. select() does not, but it takes only 1,024 sockets.
    selector = selectors.SelectSelector() if delay and ports == 1 else selectors.DefaultSelector()
    asyncio.SelectorEventLoop(selector).run_until_complete(main(delay, ports))
