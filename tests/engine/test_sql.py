"""Bundled statements take effect as if each had been sent by itself."""

import contextlib

import pytest
from django.db import IntegrityError, connection, transaction
from django.test.utils import CaptureQueriesContext

from outbox.core import sql
from outbox.models import Remote
from outbox.remotes import lookup

ERROR = "SELECT last_error FROM outbox_remote"


@pytest.fixture(autouse=True)
def row(crm):
    return lookup.get_remote("crm")


def note(text):
    sql.do("UPDATE outbox_remote SET last_error = last_error || %s", [text])


def test_writes_go_with_the_next_query_in_order():
    with transaction.atomic(), CaptureQueriesContext(connection) as queries, sql.bundling():
        note("100%; ")
        note("'twice'")
        assert sql.run(ERROR) == [("100%; 'twice'",)]
    assert len(queries) == (1 if connection.vendor == "postgresql" else 3)


def test_the_orm_sees_what_was_written_before_it():
    with transaction.atomic(), sql.bundling():
        note("a")
        assert Remote.objects.get().last_error == "a"


def test_the_last_write_is_sent_though_no_query_follows():
    with transaction.atomic(), sql.bundling():
        note("a")
    assert sql.run(ERROR) == [("a",)]


def test_a_savepoint_undoes_only_its_own_writes():
    with transaction.atomic(), sql.bundling():
        note("a")
        with contextlib.suppress(KeyError), transaction.atomic():
            note("b")
            raise KeyError
        note("c")
    assert sql.run(ERROR) == [("ac",)]


def test_a_write_that_fails_fails_the_block_and_leaves_nothing_waiting():
    def turn():
        with transaction.atomic(), sql.bundling():
            note("a")
            sql.do("UPDATE outbox_remote SET mode = 'no such'")

    with pytest.raises(IntegrityError):
        turn()
    assert sql.run(ERROR) == [("",)]


@pytest.mark.only_on("postgres")
def test_nothing_is_bundled_for_a_cursor_that_binds_on_the_server(monkeypatch):
    monkeypatch.setattr(connection.connection, "cursor_factory", connection.Database.Cursor)
    with transaction.atomic(), sql.bundling():
        note("a")
        assert sql.run(ERROR) == [("a",)]


@pytest.mark.parametrize("query", [" SELECT 1", "\nselect 1", "WITH one AS (SELECT 1) SELECT * FROM one"])
def test_a_query_returns_its_rows_however_it_starts(query):
    assert sql.run(query) == [(1,)]
