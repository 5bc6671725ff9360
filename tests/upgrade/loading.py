"""Loading the fixture into the schema of its own day, without today's models."""

import json
import re

from django.db import connection, transaction
from django.db.migrations.executor import MigrationExecutor

from tests.upgrade.record import FIXTURE


def read(places=None):
    """The fixture's facts, with its rows under "tables". `places` gives the value of each `{placeholder}`."""
    text = re.sub(r"\{([^{}\"]+)\}", lambda found: (places or {}).get(found[1], found[0]), FIXTURE.read_text())
    facts = {"tables": {}}
    for line in (json.loads(line, object_hook=_bytes) for line in text.splitlines()):
        if isinstance(line, list):
            table = next(reversed(facts["tables"].values()))
            table["rows"].append(line)
        elif "table" in line:
            facts["tables"][line["table"]] = {"columns": line["columns"], "rows": []}
        else:
            facts |= line
    return facts


def _bytes(members):
    return members["bytes"].encode("latin-1") if list(members) == ["bytes"] else members


def load(facts):
    """Fill an empty database. Unlike `migrate`, the executor sends no signal that adds rows."""
    MigrationExecutor(connection).migrate([tuple(each) for each in facts["migrations"]])
    is_postgres = connection.vendor == "postgresql"
    with transaction.atomic(), connection.cursor() as cursor:
        for name, table in facts["tables"].items():
            columns, rows = table["columns"], table["rows"]
            if is_postgres:
                # The rows are SQLite's. Given as text, its 0 and 1 are taken as booleans too.
                rows = [[str(value) if type(value) is int else value for value in row] for row in rows]
            names = ", ".join(map(connection.ops.quote_name, columns))
            cursor.executemany(f"INSERT INTO {name} ({names}) VALUES ({', '.join(['%s'] * len(columns))})", rows)
            if is_postgres and "id" in columns:
                cursor.execute(f"SELECT setval(pg_get_serial_sequence('{name}', 'id'), max(id)) FROM {name}")
