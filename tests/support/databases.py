"""The databases of other processes."""

import atexit
import fcntl
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg

# pytest's workers inherit this variable, and so share their templates.
if "TEST_TEMPLATES" not in os.environ:
    os.environ["TEST_TEMPLATES"] = tempfile.mkdtemp(prefix="waybill-templates-")
    atexit.register(shutil.rmtree, os.environ["TEST_TEMPLATES"])
TEMPLATES = Path(os.environ["TEST_TEMPLATES"])


def query(url, sql):
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), timeout=20)
    else:
        connection = psycopg.connect(url)
    with closing(connection):
        return connection.execute(sql).fetchall()


@contextmanager
def locked_template(name):
    """The path of a template, which no other worker touches meanwhile."""
    with (TEMPLATES / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield TEMPLATES / name


def copy_template(name, target, make):
    """Copy a migrated SQLite database, since migrating takes longer than many a test.

    `make(folder)` is called once for each name, and returns the path of one.
    """
    with locked_template(f"{name}.sqlite3") as template:
        if not template.exists():
            with tempfile.TemporaryDirectory() as folder:
                _copy(make(Path(folder)), template)
        _copy(template, target)


def _copy(path, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(target)) as copy:
        source.backup(copy)


def copy_postgres_template(name, url, make):
    """The same for an empty PostgreSQL database. `make(url)` is called once for each name and server."""
    server, _, database = url.rpartition("/")
    with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
        if not connection.execute("SELECT 1 FROM pg_database WHERE datname = %s", [name]).fetchall():
            connection.execute(f"CREATE DATABASE {name}")
            make(f"{server}/{name}")
        connection.execute(f"DROP DATABASE {database} WITH (FORCE)")
        connection.execute(f"CREATE DATABASE {database} TEMPLATE {name}")
