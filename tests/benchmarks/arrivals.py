"""Asking a receiver's process what has come, and judging it."""

import contextlib
import http.client
import json
import math
import time
from collections import Counter

from tests.support.processes import PATIENCE, until


class Arrivals:
    def __init__(self, taken):
        self.times, self.numbers, self.signed = zip(*taken["arrivals"], strict=True)
        self.peak_in_flight = taken["peak"]
        assert None not in self.numbers, "a body was not the 500 bytes that were owed"
        repeats = [number for number, times in Counter(self.numbers).items() if times > 1]
        assert not repeats, f"{len(repeats)} messages arrived more than once"

    def rate(self, count):
        """Messages a second over the middle four fifths of the first `count`: no side pays for starting or ending."""
        first, last = count // 10, count - 1 - count // 10
        return (last - first) / (self.times[last] - self.times[first])


class Receiver:
    def __init__(self, folder, delay, ports):
        child = folder.start(delay, ports)
        ports = until(lambda: child.output.endswith("\n") and child.output).split()
        self.urls = [f"http://127.0.0.1:{port}" for port in ports]
        self.port, self.url = int(ports[0]), self.urls[0]

    def _ask(self, path):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET", path)
            return json.load(connection.getresponse())

    def wait_for(self, count, senders, *, seconds=math.inf):
        """Until `count` have come, or for `seconds` from the first. Returns how many have."""
        seen, seen_at, end = 0, time.monotonic(), math.inf
        while (arrived := self._ask("/count")) < count and (now := time.monotonic()) < end:
            if arrived > seen:
                seen, seen_at, end = arrived, now, min(end, now + seconds)
            if now > seen_at + PATIENCE or any(child.process.poll() for child in senders):
                said = "".join(child.output[-2000:] for child in senders)
                raise AssertionError(f"only {arrived:,} of {count:,} messages arrived\n{said}")
            time.sleep(0.1)
        return arrived

    def take(self):
        return Arrivals(self._ask("/take"))

    def forget(self):
        """Drop what has come, unjudged, and return how much it was."""
        return len(self._ask("/take")["arrivals"])
