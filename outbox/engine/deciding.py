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
# Seconds to wait for one. The row is then released, so that it does not start long after a pause.
PATIENCE = 0.5


class Transaction:
    """On SQLite it really begins only at its first write or `select_for_update`, and so behaves as on PostgreSQL.

    SQLite has one write lock. Taken at once, it would hold up everyone for as long as the code runs. A deferred
    transaction is no better: once it has read, its first write fails if anyone else has written meanwhile.
    """

    def __init__(self, *, has_begun: bool) -> None:
        self._connection: Any = transaction.get_connection()
        self._has_begun = has_begun

    @property
    def is_empty(self) -> bool:
        """Whether there is certainly nothing to commit."""
        return not (self._has_begun or self._connection.run_on_commit or self._connection.needs_rollback)

    def begin(self) -> None:
        if not self._has_begun and self._connection.vendor == "sqlite":
            with self._connection.wrap_database_errors:
                self._connection.connection.execute("BEGIN IMMEDIATE")
        self._has_begun = True

    def __call__(self, execute: Callable[..., Any], statement: object, *rest: Any) -> Any:
        # On PostgreSQL even a SELECT can write.
        if self._connection.vendor != "sqlite" or str(statement).lstrip("( \n")[:6].upper() != "SELECT":
            self.begin()
        return execute(statement, *rest)


class _Features:
    """Django asks about `select_for_update` only as it compiles such a query, which on SQLite leaves no other trace."""

    def __init__(self, real: Any, begin: Callable[[], None]) -> None:
        self._real, self._begin = real, begin

    def __getattr__(self, name: str) -> Any:
        if name == "has_select_for_update":
            self._begin()
        return getattr(self._real, name)


class Transactions:
    """For the threads of one run."""

    def __init__(self) -> None:
        self._pool: ConnectionPool | None = None
        self._limits: defaultdict[int, threading.Semaphore] = defaultdict(lambda: threading.Semaphore(PER_REMOTE))
        self._lock = threading.Lock()

    @contextmanager
    def open(self, remote: int) -> Iterator[Transaction]:
        if db.is_private():
            with transaction.atomic():
                yield Transaction(has_begun=True)
            return
        with self._lock:
            self._pool = self._pool or ConnectionPool(CONNECTIONS, patience=PATIENCE)
            limit = self._limits[remote]
        with limit, borrow(self._pool), _opened() as opened:
            yield opened

    def close(self) -> None:
        if self._pool:
            self._pool.close()


@contextmanager
def _opened() -> Iterator[Transaction]:
    connection: Any = transaction.get_connection()
    # The database may have been restarted since the connection was last used.
    db.reconnect()
    connection.ensure_connection()
    opened, features = Transaction(has_begun=False), connection.features
    if is_sqlite := connection.vendor == "sqlite":
        connection.transaction_mode = None
    with transaction.atomic():
        if is_sqlite:
            connection.connection.execute("COMMIT")
            connection.features = _Features(features, opened.begin)
        try:
            with connection.execute_wrapper(opened):
                yield opened
        finally:
            connection.features = features
        # A hook of the application's that raises must not stop ours, or make a commit look like a failure.
        connection.run_on_commit = [(ids, _named(hook), True) for ids, hook, _ in connection.run_on_commit]


def _named(hook: Callable[[], object]) -> Callable[[], object]:
    """Django logs a failed hook by its name, which a partial does not have."""
    return lambda: hook()
