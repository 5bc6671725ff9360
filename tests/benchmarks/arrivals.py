"""Asking a receiver's process what has come, and judging it."""

import contextlib
import http.client
import json
import time
from collections import Counter

from tests.support.processes import until

# Seconds with no arrival after which a sender is given up on.
PATIENCE = 90


class Arrivals:
    def __init__(self, taken):
        self.times, self.numbers, self.signed = zip(*taken["arrivals"], strict=True)
        self.peak_in_flight = taken["peak"]
        assert None not in self.numbers, "a body was not the 500 bytes that were owed"
        repeats = [number for number, times in Counter(self.numbers).items() if times > 1]
        assert not repeats, f"{len(repeats)} messages arrived more than once"

    def check_all_of(self, count):
        assert sorted(self.numbers) == list(range(count)), "what arrived is not what was owed"

    def rate(self, count):
        """Messages a second over the middle four fifths of the first `count`: no side pays for starting or ending."""
        first, last = count // 10, count - 1 - count // 10
        return (last - first) / (self.times[last] - self.times[first])


class Receiver:
    def __init__(self, folder, delay):
        child = folder.start(delay)
        self.port = int(until(lambda: child.output.endswith("\n") and child.output))
        self.url = f"http://127.0.0.1:{self.port}"

    def _ask(self, path):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET", path)
            return json.load(connection.getresponse())

    def wait_for(self, count, senders=()):
        seen, seen_at = 0, time.monotonic()
        while (arrived := self._ask("/count")) < count:
            if arrived > seen:
                seen, seen_at = arrived, time.monotonic()
            stalled = time.monotonic() > seen_at + PATIENCE
            if stalled or any(child.process.poll() for child in senders):
                said = "".join(child.output[-2000:] for child in senders)
                raise AssertionError(f"only {arrived:,} of {count:,} messages arrived\n{said}")
            time.sleep(0.1)

    def take(self):
        return Arrivals(self._ask("/take"))

    def forget(self):
        """Drop what has come, unjudged, and return how much it was."""
        return len(self._ask("/take")["arrivals"])
