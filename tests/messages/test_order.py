from datetime import timedelta

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from outbox import api
from outbox.core import sql
from outbox.messages import queue
from outbox.models import Message
from tests.support.helpers import Gate, Meter, emit, emit_numbers, fresh, in_background, numbers, race


def test_due_messages_go_by_priority_then_age(crm, declare, clock):
    declare(CONCURRENCY=1)
    crm.script(500)
    emit(0)
    api.flush()
    for number, priority in enumerate([0, -1, 5, 0, 5], start=1):
        emit(number, priority=priority)
    clock.shift(40)
    api.flush()
    assert numbers(crm) == [0, 3, 5, 0, 1, 4, 2]


def test_a_stream_goes_one_at_a_time_in_order_whatever_the_priority(crm):
    crm.default = meter = Meter(0.002)
    for number in range(30):
        emit(number, stream="s", priority=number)
    race(*[lambda: api.flush(timeout=100)] * 4)
    assert (numbers(crm), meter.most) == (list(range(30)), 1)


@pytest.mark.parametrize("limit", [{}, {"RATE_LIMIT": 1000}], ids=["unlimited", "rate limit"])
def test_the_next_of_a_stream_takes_its_place_among_the_others_by_priority_and_age(crm, declare, limit):
    declare(CONCURRENCY=1, **limit)
    # Too large to be claimed ahead, so each is chosen only when the one before has finished.
    padding = "x" * queue.SMALL_BODY
    for number, (stream, priority) in enumerate(
        [("s", 9), ("s", 0), (None, 0), ("s", 0), (None, 5), ("s", 7), (None, 0)]
    ):
        api.emit("crm", "/", {"n": number, "padding": padding}, stream=stream, priority=priority)
    api.flush(timeout=100)
    assert numbers(crm) == [0, 4, 1, 2, 3, 5, 6]


def test_the_next_of_a_stream_is_made_ready_if_the_turn_cannot_claim_it(crm):
    crm.default = gate = Gate()
    _, second, third = (emit(number, stream="s") for number in range(3))
    with in_background(lambda: api.flush(timeout=100)), gate:
        crm.wait_for(1)
        api.set_mode("crm", "paused", actor="ada")
    assert (fresh(second).line, fresh(third).line, numbers(crm)) == ("ready", "behind", [0])


def test_a_failing_head_blocks_its_own_stream_and_only_that(crm, declare, clock):
    declare("erp", URL=crm.url)
    crm.default = lambda request: 500 if request.json()["n"] == 0 else 200
    for number, stream in enumerate(["s", "s", "t", None]):
        emit(number, stream=stream)
    emit(4, stream="s", remote="erp")
    api.flush()
    assert sorted(numbers(crm)) == [0, 2, 3, 4]
    crm.default = 200
    clock.shift(40)
    api.flush()
    assert numbers(crm)[4:] == [0, 1]


@pytest.mark.parametrize(("action", "sent"), [(api.retry, [0, 0, 1, 2]), (api.discard, [0, 1, 2])])
def test_a_parked_head_blocks_its_stream_until_it_is_sent_or_discarded(crm, clock, action, sent):
    crm.script(410)
    head, _ = emit_numbers(2, stream="s")
    api.flush()
    emit(2, stream="s")
    clock.shift(86_400)
    assert api.flush() == {}
    action(head, actor="ada", reason="seen to")
    api.flush()
    assert numbers(crm) == sent


def test_an_action_on_a_follower_does_not_let_it_overtake(crm):
    crm.script(410)
    _, second, third = emit_numbers(3, stream="s")
    api.flush()
    api.retry(third, actor="ada")
    api.discard(second, actor="ada", reason="not needed")
    assert api.flush() == {}
    assert fresh(third).state == "pending"


def test_a_head_that_is_not_due_yet_blocks_its_stream_and_a_follower_keeps_its_own_time(crm, clock):
    for number, seconds in enumerate([100, 0, 200, 0]):
        emit(number, stream="s", not_before=timezone.now() + timedelta(seconds=seconds))
    assert api.flush() == {}
    clock.shift(101)
    assert api.flush() == {"delivered": 2}
    clock.shift(100)
    api.flush()
    assert numbers(crm) == [0, 1, 2, 3]


def test_a_message_emitted_while_its_head_is_in_flight_follows_it(crm):
    emit(0, stream="s")
    crm.script(gate := Gate())
    with in_background(api.flush), gate:
        crm.wait_for(1)
        emit(1, stream="s")
        assert api.flush() == {}
    assert numbers(crm) == [0, 1]


@pytest.mark.only_on("sqlite")
def test_a_drain_finds_messages_by_key_or_through_an_index_of_owed_rows(crm):
    emit_numbers(40, stream="s")
    emit_numbers(40)
    with CaptureQueriesContext(connection) as queries:
        api.flush()
    steps = set()
    with connection.cursor() as cursor:
        for query in queries:
            if Message._meta.db_table in query["sql"] and not query["sql"].startswith("INSERT"):
                steps |= {row[-1] for row in cursor.execute("EXPLAIN QUERY PLAN " + query["sql"]).fetchall()}
    reads = {step for step in steps if step.startswith(("SCAN", "SEARCH")) and "outbox_remote" not in step}
    reads -= {"SCAN r", "SCAN found", "SCAN CONSTANT ROW"}
    partial = (
        "PRIMARY KEY",
        *(f"outbox_message_{name}" for name in ("ready", "timed", "leased", "stream", "expiring")),
    )
    assert reads
    assert [step for step in reads if not any(name in step for name in partial)] == []
    assert [step for step in steps if "TEMP B-TREE FOR ORDER BY" in step] == []


@pytest.mark.only_on("postgres")
def test_a_long_streams_head_is_found_without_reading_its_history(crm):
    first = emit_numbers(12_000, stream="s")[0]
    history = Message.objects.filter(pk__lt=first.pk + 10_000)
    history.update(state="delivered", line="", due_at=None, finished_at=timezone.now())

    def rows_read():
        return sql.run("SELECT pg_stat_get_xact_tuples_returned('outbox_message_pkey'::regclass)")[0][0]

    sql.run("ANALYZE outbox_message")
    with transaction.atomic():
        sql.limit_waits()
        before = rows_read()
        queue.sort_due(first.remote, timezone.now())
        assert rows_read() - before < 20_000
    assert Message.objects.filter(line="behind").count() == 1999


def test_a_backlog_is_sorted_in_batches_and_all_of_it_before_any_is_sent(crm, declare, monkeypatch):
    monkeypatch.setattr(queue, "SORTED_AT_ONCE", 3)
    declare(CONCURRENCY=1)
    api.emit_many("crm", [{"path": "/", "payload": {"n": n}, "stream": n % 2} for n in range(10)])
    api.emit("crm", "/", {"n": 10}, stream="urgent", priority=1)
    assert api.flush(timeout=60) == {"delivered": 11}
    assert numbers(crm) == [10, *range(10)]
