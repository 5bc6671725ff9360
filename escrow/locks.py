"""PostgreSQL's locks, as escrow uses them. On SQLite a write transaction has the whole database.

Lock order: accounts by name, the wallet's rows, a guid, then its crossing. A worker takes them in other orders too, so
it waits only briefly, and tries again later.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import OperationalError, connection

from outbox.core import sql
from outbox.core.english import gettext_noop

BUSY = gettext_noop("Another transaction has locked its account")
_LOCK_NOT_AVAILABLE, _DEADLOCK_DETECTED = "55P03", "40P01"
_PARTS = zlib.crc32(b"escrow parts") >> 2


def guid(kind: str, text: str) -> None:
    """Two remotes that are one service could otherwise decide the same crossing or order side by side."""
    sql.advisory_lock(f"escrow {kind}", zlib.crc32(text.encode()))


def free_part(account_id: int) -> int:
    """Lock the first part of a system account that no other transaction has, and return its number. It never waits."""
    if connection.vendor != "postgresql":
        return 0
    [(number,)] = sql.run(
        """WITH RECURSIVE parts(n) AS (
            SELECT 0 UNION ALL SELECT n + 1 FROM parts WHERE NOT pg_try_advisory_xact_lock(%s::int, n)
        ) SELECT max(n) FROM parts""",
        [(_PARTS + account_id) % 2**31],
    )
    return int(number)


@contextmanager
def timeout(seconds: float) -> Iterator[None]:
    """Limit each wait for a lock, within the open transaction. After an error, its rollback ends the limit."""
    if connection.vendor != "postgresql":
        yield
        return
    [(usual, _)] = sql.run(
        "SELECT current_setting('lock_timeout'), set_config('lock_timeout', %s, true)", [f"{seconds * 1000:.0f}"]
    )
    yield
    sql.do("SELECT set_config('lock_timeout', %s, true)", [usual])


def is_busy(error: object) -> bool:
    """Whether an exception says only that another transaction had a lock."""
    diagnosis = getattr(error.__cause__, "diag", None) if isinstance(error, OperationalError) else None
    return diagnosis is not None and diagnosis.sqlstate in {_LOCK_NOT_AVAILABLE, _DEADLOCK_DETECTED}
