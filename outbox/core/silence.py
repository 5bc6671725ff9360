"""Breaking PostgreSQL connections that have gone silent, as after a failover.

A query on such a connection waits for ever. TCP keepalives do not help behind a proxy, which answers them, and a time
limit would also end queries that are only slow. So after a long wait, a new connection asks the server whether it
is still working on the query. If not, the socket is shut down, the query raises OperationalError, and its caller
reconnects as it does after any restart of the database.
"""

import os
import socket
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections

from outbox.core import log

# Seconds that a query waits before the server is asked about it. A pooler may keep it in a queue, so it gets longer.
SUSPECT_AFTER = 8.0
SUSPECT_BEHIND_POOLER = 25.0

_SESSIONS = """SELECT pid, state, extract(epoch FROM now() - state_change)::float, backend_start
    FROM pg_stat_activity WHERE datname = current_database() AND usename = session_user"""


class _Watched:
    def __init__(self, database: Any) -> None:
        raw = database.connection
        self.driver, self.params = database.Database, database.get_connection_params()
        self.waiting_since: float | None = None
        # The server's process, or None behind a pooler, which reports a number of its own.
        self.pid: int | None = None
        # Every exchange with the server goes through this method of psycopg's.
        wait = weakref.WeakMethod(raw.wait)

        def timed(*args: Any, **kwargs: Any) -> Any:
            self.waiting_since = time.monotonic()
            try:
                return wait()(*args, **kwargs)  # type: ignore[misc]
            finally:
                self.waiting_since = None

        raw.wait = timed
        with _lock:
            _watched[raw] = self
        with database.wrap_database_errors:
            pid, self.opened_at = raw.execute("SELECT pg_backend_pid(), now()").fetchone()
        self.pid = pid if pid == raw.info.backend_pid else None

    def is_suspect(self) -> bool:
        since = self.waiting_since
        return since is not None and time.monotonic() - since > (SUSPECT_AFTER if self.pid else SUSPECT_BEHIND_POOLER)

    def is_lost(self, asking: Any, sessions: list[Any]) -> bool:
        if self.pid is None:
            # Any session that has been busy for a while may be ours.
            busy = (not state.startswith("idle") and age > SUSPECT_AFTER for _, state, age, _ in sessions if age)
            return self.is_suspect() and not any(busy)
        for pid, state, age, started_at in sessions:
            if pid == self.pid and started_at <= self.opened_at:
                if not (self.is_suspect() and state.startswith("idle") and age > SUSPECT_AFTER / 2):
                    return False
                # The server has not noticed, and would keep the session's locks.
                asking.execute("SELECT pg_terminate_backend(%s)", [pid])
        return True


_watched: weakref.WeakKeyDictionary[Any, _Watched] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def watch_connections() -> None:
    """Watch each new connection to the default database. Call `break_silent` every few seconds."""
    if connections[DEFAULT_DB_ALIAS].vendor != "postgresql":
        return
    backend: Any = type(connections[DEFAULT_DB_ALIAS])
    initialise = backend.init_connection_state

    def watch_and_initialise(database: Any) -> None:
        # Another alias may stand for several replicas, and the one that is asked would not know another's slow query.
        if database.alias == DEFAULT_DB_ALIAS:
            _Watched(database)
        initialise(database)

    # The signal `connection_created` comes too late: by then Django has waited for a query that sets the time zone.
    backend.init_connection_state = watch_and_initialise


def break_silent() -> None:
    with _lock:
        known = [(raw, each) for raw, each in _watched.items() if not raw.closed]
    if suspect := next((each for _, each in known if each.is_suspect()), None):
        try:
            with suspect.driver.connect(**suspect.params, autocommit=True) as asking:
                sessions = asking.execute(_SESSIONS).fetchall()
                # Connections that are idle now are checked too, or each would cost another wait.
                lost = [raw for raw, each in known if each.is_lost(asking, sessions)]
        except suspect.driver.Error as error:
            log.warning("database.unavailable", error=str(error))
            return
        if lost:
            log.warning("database.unavailable", error="The server no longer answers on an open connection.")
        for raw in lost:
            with suppress(OSError, suspect.driver.Error), socket.socket(fileno=os.dup(raw.fileno())) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)
