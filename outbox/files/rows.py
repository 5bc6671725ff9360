"""Writing rows in plain SQL, which takes a quarter of the ORM's time."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar
from uuid import UUID

from django.db import connection
from django.db.models import Model

from outbox.core import sql

M = TypeVar("M", bound=Model)


def insert(row: M) -> M:
    """Save a new row whose values are all plain, as `sql.run` takes them, or UUIDs."""
    statement, names = _inserting(type(row))
    values = _values(row, names)
    if connection.vendor == "postgresql":
        return sql.saved(row, id=sql.run(f"{statement} RETURNING id", values)[0][0])
    sql.do(statement, values)
    return sql.saved(row, id=sql.run("SELECT last_insert_rowid()")[0][0])


def insert_many(new: Sequence[Model]) -> None:
    """Like `insert`, for rows of one model in one statement. The instances do not get their keys."""
    model = type(new[0])
    names = _inserting(model)[1]
    columns = dict(zip(names, zip(*(_values(row, names) for row in new), strict=True), strict=True))
    # `sql.insert` needs one column that is not shared.
    own = [name for name, values in columns.items() if len(set(values)) > 1] or names[:1]
    shared = {name: values[0] for name, values in columns.items() if name not in own}
    sql.insert(model, shared, [{name: columns[name][index] for name in own} for index in range(len(new))])


def write_many(changed: Iterable[tuple[Model, Mapping[str, object]]]) -> None:
    """Give locked rows, and their instances, new plain values: one call for all that change the same columns."""
    groups: defaultdict[tuple[str, str], list[Any]] = defaultdict(list)
    adapted = functools.cache(connection.ops.adapt_datetimefield_value)
    for row, changes in changed:
        if changes:
            values = [adapted(value) if isinstance(value, datetime) else value for value in changes.values()]
            groups[row._meta.db_table, ", ".join(f'"{name}" = %s' for name in changes)].append([*values, row.pk])
            vars(row).update(changes)
    for (table, assignments), params in groups.items():
        with connection.cursor() as cursor:
            cursor.executemany(f"UPDATE {table} SET {assignments} WHERE id = %s", params)


def _values(row: Model, names: Sequence[str]) -> list[object]:
    return [value.hex if isinstance(value, UUID) else value for value in map(vars(row).get, names)]


@functools.cache
def _inserting(model: type[Model]) -> tuple[str, list[str]]:
    names = [field.attname for field in model._meta.concrete_fields if not field.primary_key]
    return f"INSERT INTO {model._meta.db_table} ({sql.quoted(names)}) VALUES {sql.marks(len(names))}", names
