"""Learning of a commit in another process: LISTEN on PostgreSQL, `data_version` on SQLite.

This only saves time. Every listener also polls, so a lost notification only delays work.
"""

import contextlib
import time
from typing import Any

from django.db import DEFAULT_DB_ALIAS, Error, connections, transaction

CHANNEL = "waybill"
# Seconds between polls of a quiet database, and of one that never stops changing.
QUICKEST = 0.008
SLOWEST = 0.064
# Seconds between queries on a connection that only listens, which would never notice that it has been lost.
PING_EVERY = 10.0


def notify() -> None:
    """Tell listeners of a commit. It is sent afterwards: a NOTIFY inside would serialise all commits."""
    connection = transaction.get_connection()
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute(f"NOTIFY {CHANNEL}")


class Listener:
    """Holds a connection of its own. Use it from one thread."""

    def __init__(self, poll_every: float = QUICKEST) -> None:
        """`poll_every` is the seconds between polls of SQLite."""
        self._poll_every, self._ping_at = poll_every, time.monotonic() + PING_EVERY
        self._database: Any = connections.create_connection(DEFAULT_DB_ALIAS)
        self._version: int | None = None
        self._pause = 0.0
        # Whether a notification has reached this connection. Behind a pooler, LISTEN succeeds but none arrives.
        self.is_proven = False

    def wait(self, seconds: float) -> bool:
        """Return True as soon as something may have been committed, or False after `seconds`."""
        try:
            with self._database.wrap_database_errors:
                if self._database.connection is None:
                    self._open()
                    return True
                time.sleep(self._pause)
                heard = self._heard(0)
                # If a notification is always waiting, the database is busy, so wake less often than it commits.
                self._pause = min(self._pause * 2 or QUICKEST, SLOWEST) if heard else 0.0
                return heard or self._heard(seconds)
        except Error:
            self.close()
            time.sleep(seconds)
            return False

    def close(self) -> None:
        self.is_proven = False
        if self._database.vendor == "postgresql" and self._database.connection is not None:
            # The connection may be going back to a pool.
            with contextlib.suppress(Error), self._database.cursor() as cursor:
                cursor.execute(f"UNLISTEN {CHANNEL}")
        with contextlib.suppress(Error):
            self._database.close()

    def _open(self) -> None:
        with self._database.cursor() as cursor:
            if self._database.vendor == "sqlite":
                self._version_changed()
                self.is_proven = True
            else:
                cursor.execute(f"LISTEN {CHANNEL}")

    def _heard(self, seconds: float) -> bool:
        if self._database.vendor == "postgresql":
            if time.monotonic() > self._ping_at:
                self._ping_at = time.monotonic() + PING_EVERY
                self._database.connection.execute("SELECT 1")
            heard = bool(list(self._database.connection.notifies(timeout=seconds, stop_after=1)))
            self.is_proven |= heard
            return heard
        deadline = time.monotonic() + seconds
        while not self._version_changed():
            if time.monotonic() >= deadline:
                return False
            time.sleep(self._poll_every)
        # Pause before the next poll, however soon the caller returns.
        self._pause = self._pause or QUICKEST
        return True

    def _version_changed(self) -> bool:
        before = self._version
        self._version = self._database.connection.execute("PRAGMA data_version").fetchone()[0]
        return self._version != before
