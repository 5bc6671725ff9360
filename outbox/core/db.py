"""Transactions, and waiting out a database that is unavailable."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import InterfaceError, OperationalError, transaction

# The database is locked, restarting or out of reach: the same statement may work in a moment.
UNAVAILABLE = (OperationalError, InterfaceError)
# Seconds that an outcome waits for the database. After that its lease runs out, as after a crash.
PATIENCE = 120.0


def in_transaction() -> bool:
    return bool(transaction.get_connection().in_atomic_block)


def is_private() -> bool:
    """Whether this thread's writes are hidden from other threads, as in a transaction or in-memory SQLite."""
    connection: Any = transaction.get_connection()
    return in_transaction() or (connection.vendor == "sqlite" and connection.is_in_memory_db())


@contextmanager
def write_transaction() -> Iterator[None]:
    """A transaction that reads and then writes.

    On SQLite it takes the write lock at once, whatever the host's settings: a deferred transaction
    that has read fails, without waiting, if someone else writes first.
    """
    connection: Any = transaction.get_connection()
    if connection.vendor != "sqlite":
        with transaction.atomic():
            yield
        return
    connection.ensure_connection()
    usual, connection.transaction_mode = connection.transaction_mode, "IMMEDIATE"
    try:
        with transaction.atomic():
            yield
    finally:
        connection.transaction_mode = usual


def close_failed_begins(connection: Any, **kwargs: Any) -> None:
    """A receiver of `connection_created`. Django leaves the cursor of a BEGIN that fails to the garbage collector.

    With Python 3.11's sqlite3, the thread that collects it waits for as long as that connection is waiting for the
    write lock again. If it holds that lock itself, every writer stands still for minutes.
    """
    if connection.vendor == "sqlite" and _close_failed_begin not in connection.execute_wrappers:
        # At the start, because the block of an `execute_wrapper` removes the last.
        connection.execute_wrappers.insert(0, _close_failed_begin)


def _close_failed_begin(execute: Callable[..., Any], statement: str, params: Any, many: bool, context: Any) -> Any:
    try:
        return execute(statement, params, many, context)
    except OperationalError:
        if statement.startswith("BEGIN"):
            context["cursor"].close()
        raise


def reconnect() -> None:
    """Drop a connection that has broken, so that the next query opens a new one."""
    connection = transaction.get_connection()
    if connection.connection is not None and not connection.in_atomic_block and not connection.is_usable():
        connection.close()


def patiently(record: Callable[[], object]) -> None:
    """Record an outcome, trying again while the database is unavailable."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            record()
        except UNAVAILABLE:
            if in_transaction() or time.monotonic() > deadline:
                raise
            reconnect()
            time.sleep(0.2)
        else:
            return


def is_absence(error: Exception) -> bool:
    """Whether a query has just failed because the database is locked or unreachable, and not through its own fault."""
    connection: Any = transaction.get_connection()
    if connection.vendor == "sqlite":
        return "database is locked" in str(error)
    return connection.connection is None or bool(connection.connection.closed)
