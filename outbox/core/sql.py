"""Plain SQL for the statements of every turn, which the ORM takes several times longer to build than to run."""

import functools
import json
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime, tzinfo
from typing import Any, TypeVar

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import Model
from django.db.models.base import ModelState

M = TypeVar("M", bound=Model)

# Rows in one statement, which keeps its parameters within every limit.
_BATCH = 512


def _as_text(value: bytes | datetime) -> str:
    return f"\\x{value.hex()}" if isinstance(value, bytes) else value.isoformat()


# A SQL_ASCII database accepts any bytes, but refuses JSON escapes for them.
_JSON = json.JSONEncoder(ensure_ascii=False, default=_as_text)


def marks(count: int) -> str:
    return f"({', '.join(['%s'] * count)})"


def quoted(columns: Iterable[str]) -> str:
    return ", ".join(f'"{column}"' for column in columns)


def _adapted(connection: Any, values: Iterable[object]) -> list[object]:
    adapt = connection.ops.adapt_datetimefield_value
    return [
        adapt(value) if isinstance(value, datetime) else json.dumps(value) if isinstance(value, dict) else value
        for value in values
    ]


def run(statement: str, params: Iterable[object] = ()) -> list[tuple[Any, ...]]:
    """The rows that a statement returns, as the driver gives them.

    Parameters are text, bytes, numbers, booleans, datetimes, dicts or None.
    """
    with _cursor(statement, params) as cursor:
        return list(cursor.fetchall()) if cursor.description else []


def do(statement: str, params: Iterable[object] = ()) -> int:
    """Like `run`, for a statement that changes rows. Returns how many."""
    with _cursor(statement, params) as cursor:
        return int(cursor.rowcount)


@contextmanager
def _cursor(statement: str, params: Iterable[object]) -> Iterator[Any]:
    connection = connections[DEFAULT_DB_ALIAS]
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.adapters.register_loader("timestamptz", _time_loader(connection.timezone))
        cursor.execute(statement, _adapted(connection, params))  # type: ignore[arg-type]
        yield cursor


@functools.cache
def _time_loader(zone: tzinfo | None) -> Any:
    """It gives the same times as Django's loader, which takes ten times as long to parse them."""
    from psycopg.adapt import Loader

    class TimeLoader(Loader):
        def load(self, data: Any) -> datetime:
            value = datetime.fromisoformat(str(data, "ascii"))
            return value.astimezone(zone) if zone else value.replace(tzinfo=None)

    return TimeLoader


def moment(value: str | datetime | None) -> datetime | None:
    """A time from `run`, as the ORM would give it."""
    if value is None or (isinstance(value, datetime) and value.tzinfo):
        return value
    connection: Any = connections[DEFAULT_DB_ALIAS]
    if connection.vendor == "sqlite":
        value = connection.ops.convert_datetimefield_value(value, None, connection)
    return value if isinstance(value, datetime) else None


def locking(*, skip_locked: bool = False) -> str:
    """The end of a SELECT that locks its rows. SQLite's write transaction has the whole database already."""
    if connections[DEFAULT_DB_ALIAS].vendor == "sqlite":
        return ""
    # A plain FOR UPDATE would also wait for anyone who is writing a foreign key to the row.
    return " FOR NO KEY UPDATE" + " SKIP LOCKED" * skip_locked


def is_true(column: str) -> str:
    """SQLite uses a partial index only for a condition that is spelled like its own, and Django has two spellings."""
    return f"{column} AND {column} = 1" if connections[DEFAULT_DB_ALIAS].vendor == "sqlite" else column


def advisory_lock(kind: str, number: int) -> None:
    """Take a lock that needs no row, until the open write transaction ends. SQLite needs none."""
    if connections[DEFAULT_DB_ALIAS].vendor == "postgresql":
        run("SELECT pg_advisory_xact_lock(%s::int, %s::int)", [zlib.crc32(kind.encode()) >> 1, number % 2**31])


def select(model: type[M], clauses: str, params: Sequence[Any]) -> list[M]:
    """The rows that the clauses pick, from WHERE on."""
    return instances(model, run(f"SELECT {columns(model)} FROM {model._meta.db_table} {clauses}", params))


@functools.cache
def columns(model: type[Model]) -> str:
    return quoted(field.attname for field in model._meta.concrete_fields)


def instances(model: type[M], found: Iterable[Sequence[Any]]) -> list[M]:
    """Instances from what `run` returns for a model's `columns`."""
    connection: Any = connections[DEFAULT_DB_ALIAS]
    names, converted = _reading(model, connection.vendor)
    rows = [dict(zip(names, row, strict=True)) for row in found]
    for field in converted if rows else ():
        name, column = field.attname, field.cached_col
        for convert in _converters(field):
            for row in rows:
                if row[name] is not None:
                    row[name] = convert(row[name], column, connection)
    return [saved(instance(model, row)) for row in rows]


def take(model: type[M], clauses: str, params: Sequence[Any], *, wait: bool = False) -> list[M]:
    """Like `select`, and lock the rows. Rows that are already locked are skipped, unless `wait` is set."""
    return select(model, clauses + locking(skip_locked=not wait), params)


@functools.cache
def _reading(model: type[Model], vendor: str) -> tuple[list[str], list[Any]]:
    fields = model._meta.concrete_fields
    return [field.attname for field in fields], list(filter(_converters, fields))


def _converters(field: Any) -> Any:
    connection: Any = connections[DEFAULT_DB_ALIAS]
    return connection.ops.get_db_converters(field.cached_col) + field.get_db_converters(connection)


def instance(model: type[M], values: Mapping[str, object]) -> M:
    """A row from the values of all its columns, in a tenth of the constructor's time."""
    row = model.__new__(model)
    vars(row).update(values, _state=ModelState())
    return row


def saved(row: M, **values: object) -> M:
    """Tell an instance that its row is in the database, with these values."""
    vars(row).update(values)
    row._state.adding, row._state.db = False, DEFAULT_DB_ALIAS
    return row


def among(pks: Collection[object]) -> tuple[str, Sequence[object]]:
    """What follows IN, and its parameters. Numbers are written out: that is quicker, and there may be any number."""
    if all(type(pk) is int for pk in pks):
        return f"({', '.join(map(str, pks)) or 'NULL'})", ()
    return marks(len(pks)), list(pks)


def update(model: type[Model], pks: Sequence[object], changes: Mapping[str, object]) -> None:
    """Set columns to plain values, as `run` takes them."""
    meta, assignments = model._meta, ", ".join(f'"{column}" = %s' for column in changes)
    for start in range(0, len(pks), _BATCH):
        listed, params = among(pks[start : start + _BATCH])
        do(f"UPDATE {meta.db_table} SET {assignments} WHERE {meta.pk.column} IN {listed}", [*changes.values(), *params])


def insert(
    model: type[Model], shared: Mapping[str, object], rows: Sequence[Mapping[str, object]], *, then: str = ""
) -> list[tuple[Any, ...]]:
    """Add rows that have `shared` in common. Their own values are plain, and in one order.

    `then` ends the statement: ON CONFLICT or, on PostgreSQL, RETURNING.
    """
    connection, table = connections[DEFAULT_DB_ALIAS], model._meta.db_table
    into = f"INSERT INTO {table} ({quoted([*shared, *rows[0]])})"
    if connection.vendor == "postgresql":
        # One parameter for all: the driver parses a statement with many anew each time.
        source = f"SELECT {'%s, ' * len(shared)}{quoted(rows[0])} FROM json_populate_recordset(NULL::{table}, %s)"
        return run(f"{into} {source} {then}", [*shared.values(), _JSON.encode(rows)])
    common = _adapted(connection, shared.values())
    with connection.cursor() as cursor:
        values: Any = [common + _adapted(connection, row.values()) for row in rows]
        cursor.executemany(f"{into} VALUES {marks(len(values[0]))} {then}", values)
    return []


def limit_waits(seconds: float = 0.1) -> None:
    """Keep PostgreSQL to ordered index scans and short waits, for the rest of the transaction.

    A backlog arrives while the statistics still say that the queue is empty. The planner would then
    read and sort the whole of it for each claim. A long wait for a lock raises OperationalError.
    """
    if connections[DEFAULT_DB_ALIAS].vendor == "postgresql":
        values = dict.fromkeys(("enable_seqscan", "enable_bitmapscan", "enable_sort", "jit"), "off")
        values["lock_timeout"] = f"{seconds * 1000:.0f}ms"
        do("SELECT " + ", ".join(f"set_config('{name}', '{value}', true)" for name, value in values.items()))


# Set on the dispatcher's own thread, where waiting for one remote's lock would hold up every other remote.
impatient: ContextVar[bool] = ContextVar("impatient", default=False)
