"""pgqueuer on asyncpg and uvloop, as its own command runs it, with its default of durable tables."""

import asyncpg
from pgqueuer import AsyncpgDriver, Queries, QueueManager

from tests.benchmarks import bodies
from tests.benchmarks.senders.asynchronous import AsyncPeer, main, posting
from tests.benchmarks.senders.base import IN_FLIGHT, PROCESSES

SHARE = IN_FLIGHT // PROCESSES


def _setting(held, batch):
    return {"processes": PROCESSES, "held": held, "batch": batch}


class Peer(AsyncPeer):
    COUNTS = {0: 12_000, 0.05: 3_000}
    # Its own limit counts the jobs that a process holds, sent or not, and must be two batches or more. At that limit
    # it waits on the database, so it may hold many more than it sends: aiohttp's pool keeps to the number in flight.
    BEST = {0: _setting(400, 100), 0.05: _setting(128, 32)}
    CANDIDATES = {
        0: [_setting(SHARE, 16), _setting(128, 32), _setting(400, 100), _setting(1000, 250)],
        0.05: [_setting(SHARE, 4), _setting(SHARE, 8), _setting(SHARE, 16), _setting(128, 32), _setting(400, 100)],
    }

    @property
    def label(self):
        return "pgqueuer, {} processes, each holding {held} jobs, batch {batch}".format(self.processes, **self.tuning)


async def _queries(database):
    return Queries(AsyncpgDriver(await asyncpg.connect(database)))


async def install(database):
    await (await _queries(database)).install()


async def enqueue(database, count):
    payloads = [bodies.text(n).encode() for n in range(count)]
    await (await _queries(database)).enqueue(["post"] * count, payloads, [0] * count)


async def work(database, url, held, batch):
    manager = QueueManager(await _queries(database))
    async with posting(url, SHARE) as post:

        @manager.entrypoint("post")
        async def _(job):
            await post(job.payload)

        await manager.run(batch_size=batch, max_concurrent_tasks=held)


if __name__ == "__main__":
    main(install, enqueue, work)
