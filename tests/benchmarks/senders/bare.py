"""Prepared `requests` on threads, with no database, no signing and no log: what HTTP alone allows."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import requests

from tests.benchmarks import bodies
from tests.benchmarks.senders.base import IN_FLIGHT, PROCESSES, Sender


def poster(url):
    """A function that POSTs on one kept connection. The request is prepared once, and no environment is read."""
    session = requests.Session()
    session.trust_env = False
    prepared = requests.Request("POST", url, {"Content-Type": "application/json"}, data=bodies.text(0)).prepare()

    def post(text):
        # Every body is as long as the first.
        prepared.body = text.encode()
        session.send(prepared, timeout=15, allow_redirects=False).raise_for_status()

    return post


class Peer(Sender):
    COUNTS = {0: 6_000, 0.05: 2_500}
    BEST = {0: {}, 0.05: {}}
    label = f"bare `requests`, {PROCESSES} processes of {IN_FLIGHT // PROCESSES} threads"

    def __init__(self, rig, delay):
        super().__init__(rig, delay)
        self.program = rig.program(__name__)

    def enqueue(self, count):
        """The numbers are its only queue."""

    def start(self):
        return [self.program.start(self.receiver.url, first, self.count) for first in range(PROCESSES)]


def work(url, first, count):
    numbers, threads = iter(range(first, count, PROCESSES)), IN_FLIGHT // PROCESSES

    def send(post):
        for number in numbers:
            post(bodies.text(number))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(send, [poster(f"{url}/hook") for _ in range(threads)]))
    # Like any worker, it stays until it is ended.
    signal.pause()


if __name__ == "__main__":
    work(sys.argv[1], *map(int, sys.argv[2:]))
