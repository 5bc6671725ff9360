"""What procrastinate and pgqueuer share: a database of their own, worker processes, and aiohttp on uvloop."""

import contextlib
import inspect
import json
import sys

import aiohttp
import uvloop

from tests.benchmarks.senders.base import Sender


class AsyncPeer(Sender):
    """Its module has the functions `install`, `enqueue` and `work`, and runs them through `main`."""

    def __init__(self, rig, delay, *, processes, **tuning):
        super().__init__(rig, delay)
        self.processes, self.tuning = processes, tuning
        self.url, self.program = rig.new_database(), rig.program(type(self).__module__)
        self.program.manage(*self.call("install"))

    def call(self, function, **keywords):
        return function, self.url, json.dumps(keywords)

    def enqueue(self, count):
        self.program.manage(*self.call("enqueue", count=count))

    def start(self):
        call = self.call("work", url=f"{self.receiver.url}/hook", **self.tuning)
        return [self.program.start(*call) for _ in range(self.processes)]


@contextlib.asynccontextmanager
async def posting(url, connections):
    """A function that POSTs on kept connections, and waits while all of them are busy."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=connections),
        headers={"Content-Type": "application/json"},
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=15),
        raise_for_status=True,
    ) as session:

        async def post(body):
            async with session.post(url, data=body, allow_redirects=False) as response:
                await response.read()

        yield post


def main(*functions):
    name, database, keywords = sys.argv[1:]
    result = {function.__name__: function for function in functions}[name](database, **json.loads(keywords))
    if inspect.iscoroutine(result):
        uvloop.run(result)
