"""Files when the clock is set back, or when one machine's clock is wrong."""

import socket
import threading
from datetime import timedelta

import pytest
from django.utils import timezone

from outbox.core import clock as our_clock
from outbox.engine import clock_steps
from outbox.files import reader
from outbox.files.backends.base import Throttled
from outbox.files.storage import WriteBehindStorage
from tests import clocks
from tests.files.support import committing, drains, owed, plain, run_once, synced, the_op
from tests.files.test_spellings import ignoring_case
from tests.support.helpers import in_background, seconds_until
from tests.support.processes import until

clock = clocks.clock

HOUR = 3600
BOTH_KEPT = {"a": b"first", "A (!)": b"second"}


def set_back(clock):
    clock_steps.catch_up()
    clock.shift(-HOUR)
    clock_steps.catch_up()


def wait_between_them(tap, clock, seconds):
    def watch(when, method, paths):
        if [path for _, path in owed()] == ["A"]:
            tap.stop_refusing()
            clock.shift(seconds)

    tap.watch = watch


@ignoring_case
@pytest.mark.parametrize("later", [0, 2 * HOUR])
def test_two_queued_files_that_collide_are_both_kept(cloud, store, clock, tap, later):
    cloud.write("a", b"first")
    cloud.write("A", b"second")
    set_back(clock)
    wait_between_them(tap, clock, later)
    drains()
    assert plain(store.tree()) == BOTH_KEPT


@ignoring_case
def test_a_file_that_is_found_before_the_step_is_noticed_is_not_replaced(cloud, store, clock):
    cloud.write("A", b"second")
    clock_steps.catch_up()
    clock.shift(-HOUR + 1)
    store.write("a", b"first")
    cloud.listdir()
    clock.shift(4)
    clock_steps.catch_up()
    clock.shift(1)
    drains()
    assert plain(store.tree()) == BOTH_KEPT


@ignoring_case
def test_they_are_both_kept_if_the_machine_that_queued_them_is_an_hour_ahead(cloud, store, clock, tap, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(our_clock, "now", lambda: timezone.now() - timedelta(hours=1))
        synced(cloud, b=b"second")
        cloud.write("a", b"first")
        cloud.rename("b", "A")
    clock.shift(-HOUR)
    wait_between_them(tap, clock, 2 * HOUR)
    drains()
    assert plain(store.tree()) == BOTH_KEPT


def test_a_long_upload_goes_on_renewing_its_lease(transactional_db, cloud, remote, tap, clock):
    started, finish = threading.Event(), threading.Event()
    cloud.write("a", b"1")
    tap.before("put", lambda: (started.set(), finish.wait(60)))
    with in_background(run_once) as uploading:
        try:
            assert started.wait(60)
            set_back(clock)
            clock.shift(20)
            until(lambda: 15 < seconds_until(the_op().due_at) < 60)
        finally:
            finish.set()
    assert (uploading.result(), remote.tree()) == ({"synced": 1}, {"a": b"1"})


def test_an_operation_that_is_turned_away_across_the_step_is_not_left_waiting(cloud, remote, tap, clock):
    def step_and_fail():
        set_back(clock)
        raise Throttled("HTTP 429", retry_after=5)

    cloud.write("a", b"1")
    clock.shift(300)
    tap.before("put", step_and_fail)
    run_once()
    clock.shift(70)
    run_once()
    assert (remote.tree(), owed()) == ({"a": b"1"}, [])


def test_a_drive_that_hung_before_the_step_is_asked_again(db, staging, declare, monkeypatch, tap, clock):
    monkeypatch.setattr(reader, "BRIEF_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        declare("hanging", URL=f"http://127.0.0.1:{silent.getsockname()[1]}/", TIMEOUT=300)
        tap.before("stat", lambda: clock.shift(1))
        with committing():
            WriteBehindStorage("hanging").exists("a")
            clock.shift(-HOUR)
            WriteBehindStorage("hanging").exists("b")
    assert tap.calls == [("stat", "a"), ("stat", "b")]
