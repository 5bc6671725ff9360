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
        self._idle = threading.Semaphore(0)
        self._context = contextvars.copy_context()
        self._lock = threading.Lock()
        self._pool: ConnectionPool | None = None

    def submit(self, task: Callable[[], None]) -> None:
        """Run a task at once, on a new thread if none is idle. Any thread may call this."""
        if not self._idle.acquire(blocking=False):
            with self._lock:
                self._pool = self._pool or ConnectionPool(CONNECTIONS)
                run = self._context.copy().run
                thread = threading.Thread(target=run, args=[self._work, self._pool], name="waybill-work", daemon=True)
                thread.start()
                self._threads.append(thread)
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
                self._idle.release()
        finally:
            connections.close_all()
