"""Scratch databases of either kind, known by their URLs. Both kinds sync each commit."""

import os
import shutil
import sqlite3
import uuid
from contextlib import closing
from pathlib import Path

import psycopg


class SQLite:
    name = "SQLite"
    version = sqlite3.sqlite_version

    def __init__(self, folder):
        self.folder = folder

    def create(self):
        return f"sqlite:///{self.folder}/{uuid.uuid4().hex}.sqlite3"

    def _path(self, url):
        return url.removeprefix("sqlite:///")

    def run(self, url, sql):
        with closing(sqlite3.connect(self._path(url), timeout=60, isolation_level=None)) as connection:
            return connection.execute(sql).fetchall()

    def tables(self, url):
        return [name for (name,) in self.run(url, "SELECT name FROM sqlite_master WHERE type = 'table'")]

    def settle(self, url):
        """Do now what would be done in time, and would otherwise fall inside a run."""
        self.run(url, "PRAGMA wal_checkpoint(TRUNCATE)")

    def copy(self, source, target):
        self.settle(source)
        self.drop(target)
        shutil.copyfile(self._path(source), self._path(target))
        with Path(self._path(target)).open("rb") as file:
            os.fsync(file)

    def drop(self, url):
        for suffix in ("", "-wal", "-shm"):
            Path(self._path(url) + suffix).unlink(missing_ok=True)


class PostgreSQL:
    name = "PostgreSQL"

    def __init__(self, server):
        self.server = server
        self.version = self.run(server.url(), "SHOW server_version")[0][0].split()[0]

    def create(self):
        return self.server.new_database()

    def _name(self, url):
        return url.rpartition("/")[2]

    def run(self, url, sql):
        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def tables(self, url):
        return [name for (name,) in self.run(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")]

    def backends(self, url):
        """The ids of the server's processes that are serving this database."""
        rows = self.run(self.server.url(), f"SELECT pid FROM pg_stat_activity WHERE datname = '{self._name(url)}'")
        return [pid for (pid,) in rows]

    def settle(self, url):
        # As autovacuum would. It leaves tiny tables alone: once analysed, they are planned for as if they stayed so.
        with psycopg.connect(url, autocommit=True) as connection:
            for table in self.tables(url):
                if connection.execute(f"SELECT 1 FROM {table} OFFSET 50 LIMIT 1").fetchall():
                    connection.execute(f"VACUUM ANALYZE {table}")
        self.run(url, "CHECKPOINT")

    def copy(self, source, target):
        self.drop(target)
        self.run(self.server.url(), f"CREATE DATABASE {self._name(target)} TEMPLATE {self._name(source)}")
        self.run(self.server.url(), "CHECKPOINT")

    def drop(self, url):
        self.run(self.server.url(), f"DROP DATABASE IF EXISTS {self._name(url)} WITH (FORCE)")
