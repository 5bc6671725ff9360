"""The databases of other processes."""

import atexit
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import psycopg

_made = {}


def query(url, sql):
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), timeout=20)
    else:
        connection = psycopg.connect(url)
    with closing(connection):
        return connection.execute(sql).fetchall()


def copy_template(name, target, make):
    """Copy a migrated SQLite database, since migrating takes longer than many a test.

    `make(folder)` is called once for each name, and returns the path of one.
    """
    if name not in _made:
        folder = tempfile.mkdtemp(prefix="waybill-template-")
        atexit.register(shutil.rmtree, folder)
        _made[name] = make(Path(folder))
    target.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(_made[name])) as source, closing(sqlite3.connect(target)) as copy:
        source.backup(copy)
