"""Inserting one row in plain SQL, which takes a quarter of the ORM's time."""

import functools
from typing import TypeVar
from uuid import UUID

from django.db import connection
from django.db.models import Model

from outbox.core import sql

M = TypeVar("M", bound=Model)


def insert(row: M) -> M:
    """Save a new row whose values are all plain, as `sql.run` takes them, or UUIDs."""
    statement, names = _inserting(type(row))
    values = [value.hex if isinstance(value, UUID) else value for value in map(vars(row).get, names)]
    if connection.vendor == "postgresql":
        return sql.saved(row, id=sql.run(f"{statement} RETURNING id", values)[0][0])
    sql.do(statement, values)
    return sql.saved(row, id=sql.run("SELECT last_insert_rowid()")[0][0])


@functools.cache
def _inserting(model: type[Model]) -> tuple[str, list[str]]:
    names = [field.attname for field in model._meta.concrete_fields if not field.primary_key]
    return f"INSERT INTO {model._meta.db_table} ({sql.quoted(names)}) VALUES {sql.marks(len(names))}", names
