"""Blobs that are staged in the database. Each is written once, in the caller's transaction, a chunk at a time."""

import itertools
from collections.abc import Iterator, Sequence
from typing import IO

from django.db import connection

from outbox.core import sql
from outbox.core.connections import borrow
from outbox.files.models import StagedChunk

# Small, because `dumpdata` holds 2,000 rows in memory.
SIZE = 128 * 1024
# The start of such a blob's name. One on disk starts with a hexadecimal number.
PREFIX = "row-"
_TABLE = StagedChunk._meta.db_table


def write(name: str, file: IO[bytes]) -> None:
    """An empty file gets one empty chunk, so that it can be told from a lost one."""
    pieces = itertools.chain([file.read(SIZE)], iter(lambda: file.read(SIZE), b""))
    with connection.cursor() as cursor:
        for number, data in enumerate(pieces):
            # With DEBUG on, Django keeps the parameters of `execute` in memory, but not those of `executemany`.
            cursor.executemany(f"INSERT INTO {_TABLE} (blob, number, data) VALUES (%s, %s, %s)", [(name, number, data)])


def read(name: str) -> Iterator[bytes]:
    """The chunks in order, up to the first that is missing."""
    for number in itertools.count():
        with borrow():
            rows = sql.run(f"SELECT data FROM {_TABLE} WHERE blob = %s AND number = %s", [name, number])
        if not rows:
            return
        yield rows[0][0]


def delete(names: Sequence[str]) -> None:
    # The ORM's delete() would load every chunk if the project listens for deletions.
    if names:
        sql.do(f"DELETE FROM {_TABLE} WHERE blob IN {sql.marks(len(names))}", names)


def names() -> list[str]:
    return list(StagedChunk.objects.filter(number=0).values_list("blob", flat=True))
