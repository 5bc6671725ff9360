"""The clock that leases, due times and backoffs are judged by.

On PostgreSQL that is the server's, so that machines agree however their own clocks are set. Each process keeps the
difference between the two, and measures it again at most once a second. SQLite has only this machine's clock.
"""

import math
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.core import mail
from django.core.exceptions import SynchronousOnlyOperation
from django.db import DEFAULT_DB_ALIAS, Error, connections
from django.utils import timezone

MEASURE_EVERY = 1.0

# Seconds that the database's clock is ahead of the local one, and the local Unix time of that measurement.
_ahead = 0.0
_measured_at = -math.inf


def now() -> datetime:
    local = timezone.now()
    # A step of the local clock, in either direction, also causes a new measurement.
    if not 0 <= local.timestamp() - _measured_at < MEASURE_EVERY:
        _measure()
        local = timezone.now()
    return datetime.fromtimestamp(local.timestamp() + _ahead, local.tzinfo) if _ahead else local


def _measure() -> None:
    global _ahead, _measured_at
    database: Any = connections[DEFAULT_DB_ALIAS]
    # Django's test environment sets `mail.outbox`. Tests move the clock, and the database's would not follow.
    if database.vendor != "postgresql" or hasattr(mail, "outbox"):
        _ahead, _measured_at = 0.0, timezone.now().timestamp()
        return
    with suppress(Error, SynchronousOnlyOperation), database.wrap_database_errors:
        if _measured_at == -math.inf:
            # Only the first reading may connect. Later, a thread with no connection uses the known difference.
            _measured_at = 0.0
            database.ensure_connection()
        # The driver is used directly, so that this counts as no query of the caller's.
        raw = database.connection
        if raw is not None and raw.info.transaction_status.name in {"IDLE", "INTRANS"}:
            before = timezone.now().timestamp()
            theirs = float(raw.execute("SELECT extract(epoch FROM clock_timestamp())").fetchone()[0])
            _measured_at = after = timezone.now().timestamp()
            # The server answered at some moment in between. Change the difference only as far as that demands.
            _ahead = min(max(_ahead, theirs - after), theirs - before)
