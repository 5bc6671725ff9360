"""procrastinate, with an asynchronous task for each message: a synchronous one would cost it a thread's hand-over."""

import procrastinate
import psycopg

from tests.benchmarks import bodies
from tests.benchmarks.senders import pacing
from tests.benchmarks.senders.asynchronous import AsyncPeer, main, posting
from tests.benchmarks.senders.base import IN_FLIGHT


def _setting(processes, in_flight=IN_FLIGHT, pool=4, delete_jobs="successful"):
    return {"processes": processes, "concurrency": in_flight // processes, "pool": pool, "delete_jobs": delete_jobs}


class Peer(AsyncPeer):
    COUNTS = {0: 2_000, 0.05: 2_000}
    # A worker fetches one job at a time, so it does best with several processes. Its logging is left
    # unconfigured, which is off. It may delete a finished job, though Waybill keeps the row and logs the attempt.
    BEST = {0: _setting(4), 0.05: _setting(4)}
    CANDIDATES = {
        0: [
            _setting(1),
            _setting(2),
            _setting(4),
            _setting(2, 8),
            _setting(2, pool=8),
            _setting(2, delete_jobs="never"),
        ],
        0.05: [_setting(1), _setting(2), _setting(4), _setting(2, pool=8), _setting(2, delete_jobs="never")],
    }

    @property
    def label(self):
        return f"procrastinate, {self.processes} processes of {self.tuning['concurrency']} jobs"

    def trickle(self):
        return self.program.start(*self.call("trickle"))


def _app(database, pool=1):
    return procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=database, min_size=pool, max_size=pool))


async def install(database):
    async with _app(database).open_async() as app:
        await app.schema_manager.apply_schema_async()


async def enqueue(database, count):
    async with _app(database).open_async() as app:
        await app.configure_task("post").batch_defer_async(*({"text": bodies.text(n)} for n in range(count)))


def trickle(database):
    app = procrastinate.App(connector=procrastinate.SyncPsycopgConnector(conninfo=database))
    with psycopg.connect(database, autocommit=True) as connection:
        task = app.configure_task("post", connection=connection)
        pacing.commit_on_cue(connection.transaction, lambda n: task.defer(text=bodies.text(n)))


async def work(database, url, concurrency, pool, delete_jobs):
    async with _app(database, pool).open_async() as app, posting(url, concurrency) as post:

        @app.task(name="post")
        async def _(text):
            await post(text.encode())

        await app.run_worker_async(concurrency=concurrency, delete_jobs=delete_jobs)


if __name__ == "__main__":
    main(install, enqueue, trickle, work)
