"""Transactions, and what may happen only once they commit."""

import functools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.db import DEFAULT_DB_ALIAS, Error, InterfaceError, OperationalError, connections, transaction
from django.dispatch import Signal

from outbox.engine import log

# The database is locked, restarting or out of reach: the same statement may work in a moment.
UNAVAILABLE = (OperationalError, InterfaceError)
# Seconds that an outcome waits for the database. After that its lease runs out, as after a crash.
PATIENCE = 120.0

_thread = threading.local()


def in_transaction() -> bool:
    return bool(transaction.get_connection().in_atomic_block)


def is_private() -> bool:
    """Whether other threads cannot share what this one sees: in a transaction, or a test's in-memory SQLite."""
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


class ConnectionPool:
    """The few connections that a run's threads share, so that their number does not grow with the remotes'."""

    def __init__(self, size: int) -> None:
        self._all: list[Any] = [connections.create_connection(DEFAULT_DB_ALIAS) for _ in range(size)]
        # The one that was used last goes first, so that no more are opened than are needed at once.
        self.free: queue.LifoQueue[Any] = queue.LifoQueue()
        for each in self._all:
            each.inc_thread_sharing()
            self.free.put(each)

    def serve_this_thread(self) -> None:
        _thread.pool = self

    def close(self) -> None:
        for each in self._all:
            with suppress(Error):
                each.close()


@contextmanager
def borrow() -> Iterator[None]:
    """On a thread of the dispatcher's, use one of its shared connections. Make no request while holding it."""
    if (pool := getattr(_thread, "pool", None)) is None:
        yield
        return
    own, borrowed = connections[DEFAULT_DB_ALIAS], pool.free.get()
    connections[DEFAULT_DB_ALIAS], _thread.pool = borrowed, None
    try:
        yield
    finally:
        if borrowed.errors_occurred:
            borrowed.errors_occurred = False
            reconnect()
        connections[DEFAULT_DB_ALIAS], _thread.pool = own, pool
        pool.free.put(borrowed)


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


def announce(signal: Signal, sender: type, **arguments: Any) -> None:
    """Send a signal after the commit. A receiver that raises is logged, and breaks nothing."""
    if signal.has_listeners(sender):
        transaction.on_commit(lambda: _send(functools.partial(_signal, signal, sender, arguments)))


def _signal(signal: Signal, sender: type, arguments: dict[str, Any]) -> None:
    try:
        signal.send_robust(sender, **arguments)
    except Exception:
        # Django mails a receiver's error to ADMINS, and under MAILERS that raises if the mail server is down.
        log.exception("signal.failed")


def _send(announcement: Callable[[], object]) -> None:
    if (held := getattr(_thread, "announcements", None)) is None:
        announcement()
    else:
        held.append(announcement)


@contextmanager
def holding_announcements(held: deque[Callable[[], object]]) -> Iterator[None]:
    """Collect what this thread announces, for the caller to send when it has the time."""
    outer, _thread.announcements = getattr(_thread, "announcements", None), held
    try:
        yield
    finally:
        _thread.announcements = outer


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
