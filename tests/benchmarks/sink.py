"""A receiver that costs little: it answers 200 to every POST and notes when it came.

`GET /count` gives the number of arrivals, and `GET /arrivals` hands them over and forgets them.
"""

import asyncio
import json
import sys
import time

arrivals = []


class Sink(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.buffer = transport, b""

    def data_received(self, data):
        self.buffer += data
        head, found, rest = self.buffer.partition(b"\r\n\r\n")
        length = int(head.lower().partition(b"content-length:")[2].partition(b"\r\n")[0] or 0) if found else 0
        if not found or len(rest) < length:
            return
        self.buffer, answer = rest[length:], b""
        if head.startswith(b"POST"):
            arrivals.append((time.time(), rest[:length]))
        elif head.startswith(b"GET /count"):
            answer = b"%d" % len(arrivals)
        else:
            answer = json.dumps([[at, json.loads(body)["n"]] for at, body in arrivals]).encode()
            arrivals.clear()
        self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(answer), answer))


async def main():
    await asyncio.get_running_loop().create_server(Sink, "127.0.0.1", int(sys.argv[1]), backlog=512)
    print("listening", flush=True)
    await asyncio.sleep(3600)


if __name__ == "__main__":
    asyncio.run(main())
