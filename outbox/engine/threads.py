"""Threads for one pass."""

import contextvars
import queue
import threading
from collections.abc import Callable

from django.db import connections


class Threads:
    """Unlike a ThreadPoolExecutor, each thread closes its database connection when it ends."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def grow_to(self, count: int) -> None:
        while len(self._threads) < count:
            context = contextvars.copy_context()
            thread = threading.Thread(target=context.run, args=[self._work], name="waybill-work", daemon=True)
            thread.start()
            self._threads.append(thread)

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def close(self) -> None:
        for _ in self._threads:
            self._tasks.put(None)

    def _work(self) -> None:
        try:
            for task in iter(self._tasks.get, None):
                task()
        finally:
            connections.close_all()
