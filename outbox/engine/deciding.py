"""The transaction in which the application's code decides an outcome, and in which that outcome is recorded."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import transaction

from outbox.core import db
from outbox.core.connections import ConnectionPool, borrow

# The application's code may be slow, so it has connections of its own: this many in a run, and for one remote.
CONNECTIONS = 12
PER_REMOTE = 4


class Transactions:
    """For the threads of one run."""

    def __init__(self) -> None:
        self._pool: ConnectionPool | None = None
        self._limits: defaultdict[int, threading.Semaphore] = defaultdict(lambda: threading.Semaphore(PER_REMOTE))
        self._lock = threading.Lock()

    @contextmanager
    def open(self, remote: int) -> Iterator[None]:
        if db.is_private():
            with transaction.atomic():
                yield
            return
        with self._lock:
            self._pool = self._pool or ConnectionPool(CONNECTIONS)
            limit = self._limits[remote]
        with limit, borrow(self._pool), transaction.atomic(), _locking_late():
            yield

    def close(self) -> None:
        if self._pool:
            self._pool.close()


@contextmanager
def _locking_late() -> Iterator[None]:
    """On SQLite, let the transaction that has just been opened really begin at its first write.

    SQLite has one write lock. Taken at once, it would hold up everyone for as long as the code runs. A deferred
    transaction is no better: once it has read, its first write fails if anyone else has written meanwhile.
    """
    connection: Any = transaction.get_connection()
    if connection.vendor != "sqlite":
        yield
        return

    def begin_if_writing(execute: Callable[..., Any], statement: str, *rest: Any) -> Any:
        if not connection.connection.in_transaction and statement.lstrip("( \n")[:6].upper() != "SELECT":
            with connection.wrap_database_errors:
                connection.connection.execute("BEGIN IMMEDIATE")
        return execute(statement, *rest)

    connection.connection.execute("COMMIT")
    with connection.execute_wrapper(begin_if_writing):
        yield
