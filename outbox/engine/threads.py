"""Threads for one run of a job."""

import contextvars
import queue
import threading
from collections.abc import Callable

from django.db import connections

from outbox.core.connections import ConnectionPool

# The most database connections that the threads of one run hold between them.
CONNECTIONS = 4


class Threads:
    """Unlike a ThreadPoolExecutor, each thread closes its database connection when it ends."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._pool: ConnectionPool | None = None

    def grow_to(self, count: int) -> None:
        self._pool = self._pool or ConnectionPool(CONNECTIONS)
        while len(self._threads) < count:
            context = contextvars.copy_context()
            thread = threading.Thread(
                target=context.run, args=[self._work, self._pool], name="waybill-work", daemon=True
            )
            thread.start()
            self._threads.append(thread)

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def close(self) -> None:
        for _ in self._threads:
            self._tasks.put(None)
        if self._pool:
            self._pool.close()

    def _work(self, pool: ConnectionPool) -> None:
        pool.serve_this_thread()
        try:
            for task in iter(self._tasks.get, None):
                task()
        finally:
            connections.close_all()
