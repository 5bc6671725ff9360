"""Database connections for threads."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.db import DEFAULT_DB_ALIAS, Error, OperationalError, connections

from outbox.core import log
from outbox.core.db import UNAVAILABLE, reconnect
from outbox.core.english import gettext_noop

_thread = threading.local()


class ConnectionPool:
    """A few connections that a run's threads share, so that their number does not grow with the number of remotes."""

    def __init__(self, size: int, *, patience: float | None = None) -> None:
        self._patience = patience
        self._all: list[Any] = [connections.create_connection(DEFAULT_DB_ALIAS) for _ in range(size)]
        # The most recently used connection is reused first, so no more are opened than are needed at once.
        self.free: queue.LifoQueue[Any] = queue.LifoQueue()
        for each in self._all:
            each.inc_thread_sharing()
            self.free.put(each)

    def take(self) -> Any:
        try:
            return self.free.get(timeout=self._patience)
        except queue.Empty:
            raise OperationalError(gettext_noop("No connection is free")) from None

    def serve_this_thread(self) -> None:
        _thread.pool = self

    def close(self) -> None:
        for each in self._all:
            with suppress(Error):
                each.close()


@contextmanager
def borrow(pool: ConnectionPool | None = None) -> Iterator[None]:
    """On one of the dispatcher's threads, use a shared connection. Make no HTTP request while holding it."""
    shared = getattr(_thread, "pool", None)
    if (pool := pool or shared) is None:
        yield
        return
    own, borrowed = connections[DEFAULT_DB_ALIAS], pool.take()
    connections[DEFAULT_DB_ALIAS], _thread.pool = borrowed, None
    try:
        yield
    finally:
        if borrowed.errors_occurred:
            borrowed.errors_occurred = False
            reconnect()
        connections[DEFAULT_DB_ALIAS], _thread.pool = own, shared
        pool.free.put(borrowed)


@contextmanager
def meanwhile(action: Callable[[], object], *, every: float) -> Iterator[None]:
    """Repeat `action` on a thread and a connection of its own for as long as the block runs."""
    over = threading.Event()

    def repeat() -> None:
        try:
            while not over.wait(every):
                try:
                    action()
                except UNAVAILABLE as error:
                    log.warning("database.unavailable", error=str(error))
                    reconnect()
        finally:
            connections.close_all()

    thread = threading.Thread(target=repeat, name="waybill-meanwhile", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
