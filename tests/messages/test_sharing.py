"""Several drains, several remotes, and the limits between them."""

import threading
from unittest.mock import Mock

import pytest
from django.db import connection, transaction

from outbox import api
from outbox.core.budget import Budget
from outbox.messages.kinds import drain
from outbox.models import Message
from outbox.remotes import lookup
from tests.support.helpers import Gate, Meter, emit, emit_numbers, fresh, in_background, numbers, race, seconds_until
from tests.support.processes import until


def test_racing_flushes_send_nothing_twice(crm):
    emit_numbers(400)
    counts = race(*[lambda: api.flush(timeout=60)] * 6)
    assert sorted(numbers(crm)) == list(range(400))
    assert sum(each.get("delivered", 0) for each in counts) == 400


def test_the_concurrency_limit_applies_across_drains(crm, declare):
    declare(CONCURRENCY=3)
    meter = Meter(0.02)

    def answer(request):
        # Until three have met, each waits for the others: a slow machine may not bring them together by chance.
        status = meter(request)
        while meter.most < 3:
            meter(request)
        return status

    crm.default = answer
    emit_numbers(40)
    race(*[lambda: api.flush(timeout=60)] * 4)
    assert (meter.most, len(crm.requests)) == (3, 40)


def test_only_what_can_start_is_claimed_and_no_lock_is_held_meanwhile(crm, declare):
    declare(CONCURRENCY=4, TIMEOUT=100)
    crm.default = gate = Gate()
    emit_numbers(10)
    with in_background(api.flush), gate:
        crm.wait_for(4)
        assert sorted(Message.objects.values_list("attempts", flat=True)) == [0] * 6 + [1] * 4
        assert all(100 < seconds_until(row.due_at) <= 115 for row in Message.objects.in_flight())
        assert api.set_mode("crm", "paused", actor="ada")
    assert len(crm.requests) == 4


def test_the_rate_limit_applies_across_drains(crm, declare):
    declare(RATE_LIMIT=40)
    emit_numbers(42)
    race(*[lambda: api.flush(timeout=60)] * 3)
    # A slow machine only lengthens this. Three may go together at the start.
    first_emitted = Message.objects.earliest("created_at").created_at
    assert (Message.objects.latest("finished_at").finished_at - first_emitted).total_seconds() >= 39 / 40
    assert sorted(numbers(crm)) == list(range(42))


def test_a_message_waits_for_the_rate_limit_without_a_lease(crm, declare, clock):
    declare(RATE_LIMIT=0.01)
    _, second, _ = emit_numbers(3)
    assert api.flush(timeout=3000) == {"delivered": 1}
    assert (fresh(second).lease, fresh(second).attempts) == (None, 0)
    clock.shift(10_000)
    assert api.flush(timeout=3000) == {"delivered": 1}


def test_a_hanging_backlogged_remote_delays_no_other(crm, receiver, declare):
    declare("slow", URL=receiver.url, TIMEOUT=100)
    receiver.default = gate = Gate()
    emit_numbers(300, remote="slow")
    budget = Budget(100)
    with in_background(lambda: drain(budget)), gate:
        receiver.wait_for(16)
        emit_numbers(50)
        crm.wait_for(50)
        budget.end()
        assert len(receiver.requests) == 16


def test_a_backlog_does_not_go_ahead_of_another_remote(crm, declare):
    declare("erp", URL=crm.url)
    emit_numbers(300, priority=9)
    other, attempts = emit(-1, remote="erp"), []

    def answer(request):
        # The order of arrival would also depend on which of the server's threads runs first.
        if request.json()["n"] == 100:
            with in_background(lambda: attempts.append(fresh(other).attempts)):
                pass
        return 200

    crm.default = answer
    api.flush(timeout=60)
    assert (attempts, fresh(other).state) == ([1], "delivered")


def test_hanging_remotes_cannot_take_every_thread(crm, receiver, declare):
    declare("slow", URL=receiver.url, TIMEOUT=100, CONCURRENCY=256)
    receiver.default = gate = Gate()
    emit_numbers(256, remote="slow")
    with in_background(lambda: api.flush(timeout=100)), gate:
        receiver.wait_for(256)
        emit_numbers(5)
        assert len(crm.wait_for(5)) == 5


@pytest.mark.only_on("postgres")
def test_a_remote_that_someone_has_locked_delays_no_other(crm, receiver, declare):
    declare("erp", URL=receiver.url)
    message = emit()
    emit(remote="erp")
    locked, release = threading.Event(), threading.Event()

    def hold():
        with transaction.atomic():
            lookup.lock(message.remote_id)
            locked.set()
            release.wait(60)

    with in_background(hold):
        locked.wait(30)
        with in_background(lambda: api.flush(timeout=60)):
            receiver.wait_for(1)
            assert crm.requests == []
            release.set()
    assert len(crm.requests) == 1


def test_a_stop_finishes_what_is_in_flight_and_charges_nothing_else(crm, declare):
    declare(CONCURRENCY=2)
    crm.default = gate = Gate()
    emit_numbers(6)
    budget = Budget(100)
    budget.hand_over = Mock(return_value=True)
    with in_background(lambda: drain(budget)), gate:
        crm.wait_for(2)
        budget.end()
        # Until the run has seen the stop, an answer would free a place for another message.
        until(lambda: budget.hand_over.called)
    assert sorted(Message.objects.values_list("state", "attempts")) == [("delivered", 1)] * 2 + [("pending", 0)] * 4


def test_flush_starts_nothing_after_its_budget(crm):
    emit()
    assert api.flush(timeout=0) == {}
    assert crm.requests == []


def test_flush_in_a_transaction_waits_for_the_commit(crm):
    with transaction.atomic():
        emit()
        assert api.flush() is None
        assert crm.requests == []
    assert len(crm.requests) == 1


@pytest.mark.only_on("sqlite")
def test_recording_waits_for_a_busy_database_and_sends_nothing_twice(crm, caplog, clock):
    crm.default = gate = Gate()
    message = emit()

    def impatient_flush():
        connection.cursor().execute("PRAGMA busy_timeout = 10")
        return api.flush(timeout=100)

    with in_background(impatient_flush):
        crm.wait_for(1)
        with transaction.atomic():
            gate.opened.set()
            until(lambda: "database.unavailable" in caplog.text)
            clock.shift(60)
    assert (fresh(message).state, len(crm.requests)) == ("delivered", 1)


def test_staff_actions_leave_a_message_in_flight_to_its_worker(crm):
    crm.default = gate = Gate()
    message = emit()
    with in_background(api.flush), gate:
        crm.wait_for(1)
        assert api.retry(message, actor="ada") == api.discard(message, actor="ada", reason="no") == 0
    assert (fresh(message).state, len(crm.requests)) == ("delivered", 1)
