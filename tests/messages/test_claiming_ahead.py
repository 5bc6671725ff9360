"""Messages for a remote that answers quickly are claimed before there is a place for them."""

import itertools
import time
from contextlib import contextmanager

import pytest
from django.db import transaction

from outbox import api
from outbox.core.budget import Budget
from outbox.engine import lanes, tokens
from outbox.engine.judging import LOST
from outbox.messages import queue
from outbox.messages.kinds import drain
from outbox.models import Attempt, Message
from tests.support.helpers import Gate, Meter, emit, emit_numbers, fresh, in_background, numbers, race
from tests.support.processes import until


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """However slow this machine is, the remote counts as quick, and only the test ends the time for starting."""
    monkeypatch.setattr(lanes, "AHEAD_SECONDS", 1000)
    monkeypatch.setattr("outbox.engine.dispatcher.AHEAD_SECONDS", 1000)


@contextmanager
def stuck_with_more_claimed(crm, declare, *, answer=200):
    """The first message is delivered, the second is in flight, and the rest are claimed ahead."""
    declare(CONCURRENCY=1, TIMEOUT=100)
    crm.script(200, gate := Gate(answer))
    emit_numbers(10)
    budget = Budget(100)
    with in_background(lambda: drain(budget)), gate:
        crm.wait_for(2)
        yield budget


def states():
    return list(Message.objects.order_by("pk").values_list("state", "attempts"))


def test_a_second_worker_gets_a_share_only_of_a_backlog_that_is_not_all_claimed(crm, declare):
    with stuck_with_more_claimed(crm, declare):
        assert (len(queue.quick_remotes()), queue.quick_remotes(with_more=True)) == (1, set())
        assert {emit(10).remote_id} == queue.quick_remotes(with_more=True)


def test_a_stop_releases_what_was_not_sent_as_if_it_had_never_been_claimed(crm, declare):
    with stuck_with_more_claimed(crm, declare) as budget:
        assert Message.objects.in_flight().count() == 9
        budget.end()
        until(lambda: Message.objects.in_flight().count() == 1)
    assert states() == [("delivered", 1)] * 2 + [("pending", 0)] * 8
    assert (Attempt.objects.count(), Message.objects.exclude(tried_at=None).count()) == (2, 2)


def test_an_outage_stops_what_was_claimed_ahead(crm, declare):
    with stuck_with_more_claimed(crm, declare, answer=503):
        api.set_mode("crm", "paused", actor="ada")
    assert (len(crm.requests), states()) == (2, [("delivered", 1)] + [("pending", 0)] * 9)


@pytest.mark.parametrize("change", ["pause", "urgent"])
def test_a_row_that_does_not_start_in_time_is_released_so_that_changes_take_effect(crm, declare, monkeypatch, change):
    with stuck_with_more_claimed(crm, declare):
        if change == "pause":
            api.set_mode("crm", "paused", actor="ada")
        else:
            emit(-1, priority=9)
        real = time.monotonic
        for module in ("dispatcher", "finder", "performer"):
            monkeypatch.setattr(f"outbox.engine.{module}.time", type("Later", (), {"monotonic": lambda: real() + 1001}))
    assert numbers(crm) == ([0, 1] if change == "pause" else [0, 1, -1, *range(2, 10)])


def test_a_crash_costs_no_attempt_once_and_then_each_counts(crm, declare, clock):
    declare(CONCURRENCY=1)
    messages = emit_numbers(5)
    with transaction.atomic():
        Message.objects.claim([fresh(each) for each in messages], seconds=25, lease=tokens.new("abcdef", 1, ahead=True))
    clock.shift(26)
    seen = []
    crm.default = lambda request: seen.append(Message.objects.in_flight().count()) or connection_closed(200)
    assert api.flush() == {"delivered": 5}
    assert (states(), seen) == ([("delivered", 1)] * 5, [1] * 5)
    assert Attempt.objects.filter(error=LOST, outcome="wait").count() == 5


def connection_closed(answer):
    transaction.get_connection().close()
    return answer


def test_a_large_payload_is_read_only_when_it_can_start(crm, declare):
    declare(CONCURRENCY=1)
    crm.script(200, gate := Gate())
    emit_numbers(3)
    large = [api.emit("crm", "/", bytes([n]) * (queue.SMALL_BODY + 1)) for n in range(3)]
    with in_background(api.flush), gate:
        crm.wait_for(2)
        assert [fresh(each).lease for each in large] == [None] * 3
    assert [request.body for request in crm.requests[3:]] == [each.body for each in large]


def test_the_concurrency_limit_holds_across_runs_that_claim_ahead(crm, declare, monkeypatch):
    declare(CONCURRENCY=6)
    shared = itertools.cycle([True, True, False])
    monkeypatch.setattr("outbox.messages.kinds.Messages.is_shared", lambda *args, **kwargs: next(shared))
    crm.default = meter = Meter(0.002)
    emit_numbers(600)
    race(*[lambda: api.flush(timeout=100)] * 3)
    assert (sorted(numbers(crm)), meter.most <= 6) == (list(range(600)), True)


def test_other_runs_count_as_their_places_or_their_rows_whichever_is_less():
    leases = [(tokens.new("aaaaaa", 8, ahead=True), 100), (tokens.new("aaaaaa", 4, ahead=False), 3)]
    leases += [(tokens.new("bbbbbb", 8, ahead=False), 2), (tokens.new("cccccc", 9, ahead=True), 50), ("0" * 16, 5)]
    assert tokens.used_by_others("cccccc", leases) == 8 + 2 + 5
