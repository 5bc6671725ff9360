import time
from datetime import timedelta
from email.utils import formatdate

import pytest
import time_machine
from django.utils import timezone

from outbox import api, signals
from outbox.models import Attempt, Message
from outbox.testing import Response, drain
from tests.support.helpers import Gate, emit, emit_numbers, fresh, in_background, numbers, remote


@pytest.fixture
def clock():
    """Stands still, so that a slow machine cannot let a one-second wait slip by."""
    with time_machine.travel(time.time(), tick=False) as traveller:
        yield traveller


def pass_time(clock, *steps):
    for seconds in steps:
        clock.shift(seconds)
        api.flush()


@pytest.mark.parametrize(
    "answer", [401, 408, 429, 502, 503, 504, 521, 524, 530, Response(None), Response(delay=30), "refused"], ids=repr
)
def test_an_outage_parks_nothing_and_spends_nothing(crm, declare, clock, answer):
    declare(RETRY={"ATTEMPTS": 1}, TIMEOUT=0.05)
    crm.default = answer
    if answer == "refused":
        crm.stop()
    emit_numbers(2)
    pass_time(clock, *[3600] * 12)
    assert list(Message.objects.values_list("state", "attempts")) == [("pending", 0)] * 2
    assert remote().is_down
    declare(TIMEOUT=15)
    crm.start().default = 200
    clock.shift(60)
    assert api.flush() == {"delivered": 2}


def test_three_in_a_row_open_the_breaker_and_another_answer_starts_the_count_again(crm, declare, clock, heard):
    declare(CONCURRENCY=1)
    opened = heard(signals.breaker_opened)
    crm.script(503, 503, 200, 503, 503, 500, 503, 503, 503)
    emit_numbers(20)
    api.flush()
    assert len(crm.requests) == 9
    assert [call["remote"].name for call in opened] == ["crm"]


def test_while_it_is_open_only_a_probe_goes_after_a_growing_wait(crm, clock):
    crm.default = 503
    emit_numbers(40)
    api.flush()
    for wait in (1, 2, 4, 8, 16, 32, 60, 60):
        before = len(crm.requests)
        pass_time(clock, wait - 0.1)
        assert len(crm.requests) == before
        pass_time(clock, 0.1)
        assert len(crm.requests) == before + 1


def test_only_one_probe_is_in_flight_however_many_drains_run(crm, clock):
    crm.default = 503
    emit_numbers(5)
    api.flush()
    crm.script(gate := Gate(503))
    clock.shift(1)
    with in_background(api.flush), gate:
        crm.wait_for(6)
        pass_time(clock, 5)
        assert len(crm.requests) == 6


def test_a_good_probe_releases_the_backlog_but_ends_no_backoff_and_no_schedule(crm, clock, heard):
    closed = heard(signals.breaker_closed)
    crm.script(500)
    failing = emit(100)
    scheduled = emit(101, not_before=timezone.now() + timedelta(hours=1))
    api.flush()
    crm.default = 503
    emit_numbers(50)
    api.flush()
    crm.default = 200
    clock.shift(1)
    assert api.flush(timeout=100) == {"delivered": 50}
    assert set(Message.objects.owed()) == {failing, scheduled}
    assert (remote().is_down, len(closed)) == (False, 1)


def test_probes_rotate_so_one_bad_message_cannot_keep_the_breaker_open(crm, declare, clock):
    declare(CONCURRENCY=1)
    crm.default = 503
    emit_numbers(4)
    Message.objects.filter(pk__in=Message.objects.order_by("pk")[:3]).update(priority=9)
    pass_time(clock, 0, 60)
    crm.default = lambda request: 200 if request.json()["n"] == 3 else 503
    pass_time(clock, 60, 60, 60, 60)
    assert numbers(crm)[:8] == [0, 1, 2, 3, 0, 1, 2, 3]
    assert Message.objects.filter(state="delivered").count() == 1


def test_a_message_that_fails_while_others_succeed_spends_attempts_and_is_parked(crm, declare, clock):
    declare(RETRY={"ATTEMPTS": 3}, CONCURRENCY=1)
    crm.default = lambda request: 503 if request.path == "/poison" else 200
    poison, spent = emit(path="/poison"), []
    for _ in range(5):
        pass_time(clock, 100)
        spent.append(fresh(poison).attempts)
        emit()
        pass_time(clock, 0.1)
    assert (spent, fresh(poison).state) == ([0, 1, 2, 2, 3], "parked")


def test_another_kinds_success_neither_spends_attempts_nor_closes_the_breaker(crm, clock):
    crm.default = lambda request: 200 if request.path == "/state" else 503
    emit_numbers(2)
    for _ in range(6):
        pass_time(clock, 60)
        assert api.push_snapshot("crm", "/state", {})
    assert (list(Message.objects.values_list("attempts", flat=True)), remote().is_down) == ([0, 0], True)


@pytest.mark.parametrize("earlier", [500, 503])
def test_the_first_failures_of_an_outage_do_not_park_a_message_on_its_last_attempt(crm, declare, clock, earlier):
    declare(RETRY={"ATTEMPTS": 2}, CONCURRENCY=1)
    crm.default = lambda request: earlier if request.path == "/last" else 200
    message = emit(path="/last")
    while not fresh(message).attempts:
        pass_time(clock, 2)
        emit()
        pass_time(clock, 0.1)
    crm.default = 503
    pass_time(clock, *[60] * 5)
    assert (fresh(message).state, fresh(message).attempts) == ("pending", 1)


def test_one_message_that_gets_a_503_delays_no_other(crm, clock):
    crm.default = lambda request: 503 if request.path == "/poison" else 200
    emit(path="/poison")
    pass_time(clock, *[60] * 10)
    healthy = emit()
    api.flush()
    assert (fresh(healthy).state, remote().is_down) == ("delivered", False)


def test_a_lone_message_is_probed_at_the_breakers_pace(crm, clock):
    crm.default = 503
    emit()
    pass_time(clock, *[60] * 10)
    before = len(crm.requests)
    pass_time(clock, *[5] * 11)
    assert len(crm.requests) == before
    api.check_remote("crm", actor="ada"), api.set_mode("crm", "paused", actor="ada")
    crm.default = 200
    api.set_mode("crm", "active", actor="ada")
    assert api.flush() == {"delivered": 1}


def test_a_breaker_closes_once_its_backlog_is_discarded(crm, clock, heard):
    closed, crm.default = heard(signals.breaker_closed), 503
    emit_numbers(3)
    pass_time(clock, 0, 60)
    api.discard(Message.objects.all(), actor="ada", reason="Stale")
    api.flush()
    assert (remote().is_down, len(closed)) == (False, 1)


def test_with_only_scheduled_messages_left_a_passed_test_closes_the_breaker(crm, clock):
    crm.default = 503
    failing = emit_numbers(3)
    emit(not_before=timezone.now() + timedelta(days=30))
    pass_time(clock, 0, 60)
    api.discard(Message.objects.filter(pk__lte=failing[-1].pk), actor="ada", reason="Stale")
    pass_time(clock, 60)
    assert remote().is_down
    crm.default = 200
    api.check_remote("crm", actor="ada"), api.flush()
    assert not remote().is_down


def test_a_remote_that_is_back_and_rejects_its_only_message_parks_it(crm, declare, clock):
    declare(RETRY={"ATTEMPTS": 2})
    crm.default, message = 503, emit()
    pass_time(clock, *[60] * 4)
    crm.default = 422
    pass_time(clock, *[60] * 5)
    assert (fresh(message).state, remote().is_down) == ("parked", False)


def test_a_pooled_connection_that_the_remote_has_dropped_costs_nothing(crm):
    emit(), api.flush()
    crm.script(Response(None))
    message = emit()
    assert (api.flush(), fresh(message).attempts, remote().breakers) == ({"delivered": 1}, 1, {})


@pytest.mark.parametrize("status", [400, 500])
def test_a_remote_that_flaps_between_errors_stays_down_and_parks_nothing(crm, clock, status):
    crm.default = 503
    emit_numbers(3)
    api.flush()
    crm.script(*[status, 502] * 20)
    pass_time(clock, *[60] * 40)
    assert (remote().is_down, len(crm.requests)) == (True, 43)
    assert list(Message.objects.values_list("state", "attempts")) == [("pending", 0)] * 3


def test_a_message_that_always_gets_a_retry_after_starves_no_other(crm, declare, clock):
    declare(CONCURRENCY=1)
    turned_away = Response(429, headers={"Retry-After": "10"})
    crm.default = lambda request: turned_away if request.json()["n"] == 0 else 200
    emit_numbers(4)
    pass_time(clock, 0, 10, 10)
    assert numbers(crm) == [0, 0, 1, 2, 3]


@pytest.mark.parametrize("status", [403, 429, 503, 529])
@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("120", 120),
        (" 120 ", 120),
        ("9" * 400, 3600),
        ("0", 1),
        (lambda: formatdate(time.time() + 300, usegmt=True), 300),
    ],
    ids=["seconds", "spaces", "capped", "zero", "date"],
)
def test_retry_after_delays_the_remote_and_spends_no_attempt(crm, clock, status, header, seconds):
    crm.script(Response(status, headers={"Retry-After": header() if callable(header) else header}))
    message = emit()
    api.flush()
    emit()
    pass_time(clock, seconds - 1)
    assert (len(crm.requests), fresh(message).attempts) == (1, 0)
    clock.shift(1)
    assert api.flush() == {"delivered": 2}


@pytest.mark.parametrize(("status", "header"), [(429, "soon"), (429, "-5"), (429, "nan"), (500, "120")])
def test_a_retry_after_that_does_not_count_delays_nothing(crm, clock, status, header):
    crm.script(Response(status, headers={"Retry-After": header}))
    emit()
    assert api.flush() == {"failed" if status == 500 else "deferred": 1}
    assert not remote().is_waiting


def test_a_retry_by_staff_probes_at_once(crm, clock):
    crm.default = 503
    message, *_ = emit_numbers(3)
    pass_time(clock, 0, 60, 60)
    crm.default = 200
    api.retry(message, actor="ada")
    assert api.flush() == {"delivered": 3}
    assert Attempt.objects.filter(outcome="wait").count() == 5


@pytest.mark.parametrize("other", [200, 422])
def test_the_cause_of_a_retry_after_outlasts_the_answers_that_were_on_their_way(crm, clock, other):
    crm.script(Response(429, headers={"Retry-After": "120"}), other)
    emit_numbers(2)
    api.flush()
    assert (len(crm.requests), remote().is_waiting, remote().last_error) == (2, True, "HTTP 429")


@pytest.mark.parametrize("status", [429, 503])
def test_a_rate_limiter_that_gives_no_retry_after_parks_nothing(crm, declare, clock, status):
    declare(CONCURRENCY=1)
    allowed = []
    crm.default = lambda request: allowed.pop() if allowed else status
    emit_numbers(30)
    for _ in range(40):
        allowed[:] = [200]
        pass_time(clock, 1)
    spent = max(Message.objects.owed().values_list("attempts", flat=True), default=0)
    assert (Message.objects.needing_attention().count(), spent <= (0 if status == 429 else 2)) == (0, True)
    assert Message.objects.filter(state="delivered").count() >= 10


def test_a_message_that_alone_is_told_to_slow_down_waits_longer_each_time(crm, clock):
    crm.default = lambda request: 429 if request.path == "/limited" else 200
    message = emit(path="/limited")
    for _ in range(32):
        emit()
        pass_time(clock, 1)
    assert (Attempt.objects.about(message).count(), fresh(message).attempts) == (6, 0)


def test_a_withdrawn_remote_is_no_longer_down(crm, clock, settings):
    crm.default = 503
    emit_numbers(3), api.flush()
    settings.OUTBOX = {}
    drain(housekeeping=True)
    assert not remote().is_down


def test_a_breaker_is_still_read_after_a_change_of_use_tz(crm, clock, settings):
    crm.script(503, 503, 503)
    emit_numbers(3), api.flush()
    settings.USE_TZ = False
    pass_time(clock, 86_400)
    assert (Message.objects.owed().count(), remote().is_down, len(crm.requests)) == (0, False, 6)
