"""Rows by the million: SQL copies one that was made through the API, so the copies follow the schema."""

import time
from dataclasses import dataclass, field

from django.db import connection, models

# The n-th copy of a row has the id FIRST + n, so `ID` also points a foreign key at the n-th copy of another.
FIRST = 1_000_000_000
ID = f"{FIRST} + n"
TEXT = "'copy-' || n"


@dataclass
class Copy:
    row: models.Model
    # SQL in terms of `n`, for the columns that must differ. Times and UUIDs need none.
    columns: dict[str, str] = field(default_factory=dict)
    # Whether its list is searched for the text of one copy.
    searched: bool = False


def insert(copy, first, last):
    """Add the copies numbered `first` to `last`, with their times spread over the last hour."""
    meta, seconds = copy.row._meta, f"{time.time() - 3500:.0f} + 3500 * (n - {first}) / {last - first + 1}"
    if connection.vendor == "postgresql":
        numbers = f"generate_series({first}::bigint, {last}) n"
        moment, uuid = f"to_timestamp({seconds})", "lpad(to_hex(n), 32, '0')::uuid"
    else:
        numbers = (
            f"(WITH RECURSIVE s(n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM s WHERE n < {last}) SELECT n FROM s)"
        )
        moment, uuid = f"datetime({seconds}, 'unixepoch')", "printf('%032x', n)"
    values = {}
    for each in meta.concrete_fields:
        values[each.column] = f't."{each.column}"'
        if isinstance(each, models.DateTimeField):
            values[each.column] = f'CASE WHEN t."{each.column}" IS NOT NULL THEN {moment} END'
        elif isinstance(each, models.UUIDField):
            values[each.column] = uuid
    values |= {meta.pk.column: ID} | copy.columns
    columns = ", ".join(f'"{column}"' for column in values)
    source = f"{meta.db_table} t CROSS JOIN {numbers} WHERE t.{meta.pk.column} = {copy.row.pk}"
    with connection.cursor() as cursor:
        cursor.execute(f"INSERT INTO {meta.db_table} ({columns}) SELECT {', '.join(values.values())} FROM {source}")
