import contextlib
import gc
import threading
import time
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from django.db import OperationalError, connection, transaction

from outbox.core import db, sql
from tests.support.helpers import in_background
from tests.support.processes import PATIENCE

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("query", [" SELECT 1", "\nselect 1", "WITH one AS (SELECT 1) SELECT * FROM one"])
def test_a_query_returns_its_rows_however_it_starts(query):
    assert sql.run(query) == [(1,)]


@pytest.mark.parametrize(("values", "found"), [([], []), (range(40_000), [(1,)]), (["1'"], [])], ids=len)
def test_any_number_of_keys_may_follow_in(values, found):
    listed, params = sql.among(values)
    assert sql.run(f"SELECT 1 WHERE '1' IN {listed}" if params else f"SELECT 1 WHERE 1 IN {listed}", params) == found


@pytest.mark.only_on("postgres")
@pytest.mark.parametrize("hour", [0, 1])
def test_both_times_of_the_hour_in_which_summer_time_ends_are_read_right(monkeypatch, hour):
    sql.run("SET LOCAL TIME ZONE 'Europe/Berlin'")
    monkeypatch.setitem(vars(transaction.get_connection()), "timezone", ZoneInfo("Europe/Berlin"))
    [(found,)] = sql.run(f"SELECT timestamptz '2026-10-25 0{hour}:30+00'")
    assert found.astimezone(UTC) == datetime(2026, 10, 25, hour, 30, tzinfo=UTC)


@pytest.mark.only_on("sqlite")
@pytest.mark.django_db(transaction=True)
def test_a_writer_that_collects_garbage_does_not_wait_for_a_thread_that_waits_for_it():
    is_waiting_again, written = threading.Event(), []

    def write():
        for milliseconds in (1, 30_000):
            connection.cursor().execute(f"PRAGMA busy_timeout = {milliseconds}")
            try:
                with db.write_transaction():
                    written.append(milliseconds)
            except OperationalError:
                is_waiting_again.set()

    gc.disable()
    try:
        with contextlib.ExitStack() as joining, db.write_transaction():
            joining.enter_context(in_background(write))
            is_waiting_again.wait(PATIENCE)
            # Nothing shows when the other thread is inside SQLite.
            time.sleep(0.1)
            gc.collect()
    finally:
        gc.enable()
    assert written == [30_000]
