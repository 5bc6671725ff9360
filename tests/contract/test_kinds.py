"""What every kind of work does, whatever it sends."""

import errno
import socket

import pycurl
import pytest

from outbox import api, signals
from outbox.engine import executor, kinds, reasons
from outbox.engine.due import next_due
from outbox.engine.judging import LOST
from outbox.engine.turns import Turns
from outbox.monitoring import metrics
from outbox.testing import Response
from outbox.transport import curl
from tests.contract.cases import CASES
from tests.support.helpers import Gate, in_background
from tests.support.processes import until

# Longer than any lease, probe interval or polling interval of these tests.
A_WHILE = 130


def sent(work):
    return len(work.server.requests) - work.before


def spent(work):
    return getattr(work.row(), "attempts", 0)


def why(work):
    return reasons.of_row(work.row())[0]


def run_for(work, clock, times, seconds=A_WHILE):
    for _ in range(times):
        work.run()
        clock.shift(seconds)


def test_every_kind_is_covered():
    assert set(CASES) == set(kinds.registry)


def test_a_second_kind_of_one_name_is_refused():
    with pytest.raises(ValueError, match="already a kind of work named 'messages'"):
        kinds.register(type(kinds.registry["messages"]))


def test_it_is_done_at_once_and_the_remote_is_well(work):
    assert why(work) == "Due, and waiting its turn."
    work.run()
    assert (work.is_done(), work.remote().is_down, work.remote().last_success_at is None) == (True, False, False)


@pytest.mark.parametrize("mode", ["paused", "off"])
def test_a_remote_that_is_not_active_is_sent_nothing_until_it_is_resumed(work, clock, mode):
    api.set_mode(work.remote_name, mode, actor="ada")
    assert (work.run(), sent(work), spent(work), why(work)) == ({}, 0, 0, f"Its remote is {mode}.")
    assert next_due([kinds.registry[work.kind]]) is None
    api.set_mode(work.remote_name, "active", actor="ada")
    work.run()
    assert work.is_done()


def test_a_withdrawn_remote_is_sent_nothing_until_it_is_declared_again(work, settings):
    declared = settings.OUTBOX
    settings.OUTBOX = declared | {"REMOTES": {}}
    assert (work.run(), sent(work), spent(work)) == ({}, 0, 0)
    assert why(work) == "Its remote is no longer in the settings."
    settings.OUTBOX = declared
    work.run()
    assert work.is_done()


@pytest.mark.parametrize("answer", [401, 429, 503, 521, Response(None)], ids=repr)
def test_an_outage_shows_spends_nothing_and_ends_by_itself(work, clock, heard, answer):
    opened, closed = heard(signals.breaker_opened), heard(signals.breaker_closed)
    work.server.default = answer
    run_for(work, clock, 5)
    assert (work.remote().is_down, len(opened), spent(work), work.is_done()) == (True, 1, 0, False)
    assert f'waybill_remote_down{{remote="{work.remote_name}"}} 1.0'.encode() in metrics.text()
    assert why(work).startswith("Its remote is down: ")
    work.server.default = work.healthy
    run_for(work, clock, 2)
    assert (work.is_done(), work.remote().is_down, len(closed)) == (True, False, 1)


def test_a_remote_that_is_back_but_rejects_the_work_is_no_longer_down(work, clock):
    work.server.default = 503
    run_for(work, clock, 4)
    work.server.default = 422
    run_for(work, clock, 4)
    assert (work.remote().is_down, work.is_done()) == (False, False)


@pytest.mark.parametrize("status", [403, 429, 503])
def test_retry_after_is_obeyed_and_spends_nothing(work, clock, status):
    work.server.default = Response(status, headers={"Retry-After": "600"})
    work.run()
    work.server.default, so_far = work.healthy, sent(work)
    clock.shift(599)
    work.run()
    assert (sent(work), spent(work), work.remote().is_down) == (so_far, 0, False)
    assert why(work).startswith("Its remote is sent nothing until ")
    clock.shift(1)
    run_for(work, clock, 2, 1)
    assert work.is_done()


def test_a_rejection_is_logged_and_does_not_count_as_an_outage(work, clock):
    work.server.default = 422
    run_for(work, clock, 4)
    first = work.attempts()[0]
    assert (first.outcome in {"retry", "refused"}, "HTTP 422" in first.error) == (True, True)
    assert (bool(first.correlation_id), first.remote, work.remote().is_down) == (True, work.remote(), False)


def test_a_fault_of_this_machine_is_blamed_on_neither_the_row_nor_the_remote(work, clock, monkeypatch):
    def exhausted(*args, **kwargs):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr("outbox.transport.client._clients", {})
        patch.setattr(socket, "create_connection", exhausted)
        patch.setattr("outbox.transport.curl._Socket", exhausted)
        patch.setitem(curl._ALWAYS, pycurl.FRESH_CONNECT, 1)
        run_for(work, clock, 5)
    assert (spent(work), work.remote().is_down, work.remote().last_error) == (0, False, "")
    run_for(work, clock, 2)
    assert work.is_done()


def test_the_row_of_a_dead_worker_goes_again_when_its_lease_ends(work, clock, monkeypatch):
    work.server.default = 503
    with monkeypatch.context() as patch:
        patch.setattr(Turns, "record", lambda *args: [])
        work.run()
    work.server.default, so_far = work.healthy, sent(work)
    assert (work.run(), sent(work), why(work)) == ({}, so_far, "In progress now.")
    clock.shift(A_WHILE)
    run_for(work, clock, 2, 10)
    assert (work.is_done(), work.attempts()[0].error) == (True, LOST)


def test_a_late_answer_changes_nothing(work, clock, monkeypatch):
    # The first worker is frozen, so it does not renew its lease.
    monkeypatch.setattr(executor._Work, "renew_leases", lambda self: None)
    work.server.default = late = Gate(422)
    with in_background(work.run), late:
        until(lambda: sent(work))
        work.server.default = work.healthy
        clock.shift(A_WHILE)
        work.run()
        until(work.is_done)
    assert (work.is_done(), getattr(work.row(), "last_error", ""), work.row().is_in_flight) == (True, "", False)
