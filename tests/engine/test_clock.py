"""The clock is the database's, and work goes on when it is set back."""

import contextlib
import os
import socket
import time
import uuid
from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from django.core import mail
from django.core.management import CommandError
from django.db import connection, transaction
from django.utils import timezone

from escrow import fakes
from outbox import api, testing
from outbox.core import clock as our_clock
from outbox.core import silence
from outbox.engine import clock_steps
from outbox.models import Alert, Message
from outbox.models.heartbeat import Cluster
from outbox.testing import Response
from tests import clocks
from tests.support.helpers import command, emit, fresh, in_background, remote, seconds_until
from tests.support.processes import until

clock = clocks.clock

HOUR = 3600


@pytest.mark.only_on("postgres")
@pytest.mark.parametrize("use_tz", [True, False])
def test_a_machine_whose_clock_is_wrong_follows_the_database(
    transactional_db, monkeypatch, settings, use_tz, django_assert_num_queries
):
    settings.USE_TZ = use_tz
    monkeypatch.delattr(mail, "outbox")
    monkeypatch.setattr(our_clock, "_ahead", 0.0)
    monkeypatch.setattr(our_clock, "_measured_at", -float("inf"))
    for wrong_by in (HOUR, -HOUR):
        with time_machine.travel((true := time.time()) + wrong_by), django_assert_num_queries(0):
            read = our_clock.now()
        assert (abs(read.timestamp() - true) < 60, timezone.is_aware(read)) == (True, use_tz)


def test_backoffs_holds_and_alerts_keep_their_length_and_named_times_stay(crm, declare, clock):
    declare(RETRY={"BASE": 600, "CAP": 600})
    crm.script(400)
    failed, named = emit(1), emit(2, not_before=timezone.now() + timedelta(minutes=5))
    testing.drain()
    crm.script(Response(429, headers={"Retry-After": "100"}))
    emit(3)
    testing.drain()
    behind, alert = emit(4, stream="s"), Alert.objects.create(key="a", seen_at=timezone.now())

    def waits():
        return [*map(seconds_until, (fresh(failed).due_at, remote().held_until, fresh(alert).seen_at))]

    before = waits()
    clock_steps.catch_up()
    clock.shift(-HOUR)
    for _ in range(2):
        clock_steps.catch_up()
    assert waits() == pytest.approx(before, abs=30)
    assert (seconds_until(fresh(behind).due_at) < 30, fresh(named).due_at) == (True, named.due_at)


def test_a_message_that_staff_queued_again_just_before_the_step_is_sent(crm, clock):
    replayed, brought_forward = emit(1), emit(2, not_before=timezone.now() + timedelta(days=1))
    testing.drain()
    api.replay(replayed, actor="ada")
    api.reschedule(brought_forward, timezone.now(), actor="ada")
    clock_steps.catch_up()
    clock.shift(-HOUR)
    clock_steps.catch_up()
    assert not any(fresh(each).is_scheduled for each in (replayed, brought_forward))
    assert testing.drain() == {"delivered": 2}


def test_the_last_attempt_of_an_owed_row_is_not_left_in_the_future(crm, clock):
    crm.script(200, 500)
    delivered = emit(1)
    testing.drain()
    owed = emit(2)
    testing.drain()
    clock_steps.catch_up()
    clock.shift(-HOUR)
    clock_steps.catch_up()
    assert [round(seconds_until(fresh(each).tried_at) / HOUR) for each in (delivered, owed)] == [1, 0]


@pytest.mark.parametrize("minutes_ago", [10, 58])
def test_an_outage_is_not_blamed_on_a_message_for_a_success_from_before_its_last_attempt(crm, clock, minutes_ago):
    crm.script(503, 200, 503, 503)
    emit(1)
    for seconds in (2, 60 * minutes_ago):
        api.flush()
        clock.shift(seconds)
    message = emit(2)
    api.flush()
    clock.shift(300)
    clock_steps.catch_up()
    clock.shift(-HOUR)
    clock_steps.catch_up()
    clock.shift(0.5)
    api.flush()
    assert (len(crm.requests), fresh(message).attempts) == (4, 0)


def test_a_lease_taken_since_the_step_is_kept_and_a_late_commit_is_caught(crm, clock):
    old, new, late = emit(1), emit(2), emit(3, stream="s")
    Message.objects.filter(pk=old.pk).update(lease="old", due_at=timezone.now() + timedelta(seconds=20))
    clock_steps.catch_up()
    clock.shift(-HOUR)
    Message.objects.filter(pk=new.pk).update(lease="new", due_at=(kept := timezone.now() + timedelta(seconds=40)))
    clock_steps.catch_up()
    assert (seconds_until(fresh(old).due_at) < 60, fresh(new).due_at) == (True, kept)
    Message.objects.filter(pk=late.pk).update(due_at=late.due_at)
    clock_steps.catch_up()
    assert seconds_until(fresh(late).due_at) < 30


def test_an_open_breaker_is_still_probed(crm, clock):
    crm.script(*[503] * 3)
    for number in range(3):
        emit(number)
    testing.drain()
    assert remote().is_down
    clock_steps.catch_up()
    clock.shift(-HOUR)
    clock_steps.catch_up()
    clock.shift(70)
    assert testing.drain() == {"delivered": 3}


@pytest.mark.parametrize("use_tz", [True, False], ids=["set back", "summer time ends"])
def test_escrow_polls_go_on(transactional_db, settings, use_tz):
    settings.USE_TZ, settings.ESCROW = use_tz, {"REMOTES": ["casino"]}
    connection.close()
    # Ten seconds before 2:00 in St John's, which then becomes 1:00.
    with (
        time_machine.travel(datetime(2030, 11, 3, 4, 29, 50, tzinfo=UTC).timestamp(), tick=False) as clock,
        testing.receiving("casino", fakes.Casino()) as casino,
    ):
        command("outbox", "drain")
        clock.shift(-HOUR if use_tz else 20)
        clock_steps.catch_up()
        clock.shift(5)
        polls = len(casino.requests)
        command("outbox", "drain")
        assert len(casino.requests) > polls > 0
    connection.close()


def test_alive_looks_only_at_this_machine(transactional_db, clock):
    other = Cluster(id=uuid.uuid4(), name="waybill", host="elsewhere", pid=os.getpid())
    ours = Cluster(id=uuid.uuid4(), name="waybill", host=socket.gethostname(), pid=os.getpid())
    other.beat()
    with pytest.raises(CommandError, match="No cluster is running"):
        command("outbox", "alive")
    ours.beat()
    assert socket.gethostname() in command("outbox", "alive")
    clock.shift(61)
    other.beat()
    with pytest.raises(CommandError, match="last heartbeat"):
        command("outbox", "alive")
    Cluster(id=uuid.uuid4(), name="waybill", host=ours.host, pid=ours.pid).beat()
    assert (Cluster.objects.count(), Cluster.objects.filter(pk=ours.pk).exists()) == (2, False)


@pytest.mark.only_on("postgres")
def test_a_query_that_is_only_slow_keeps_its_connection(crm, watched_connections, monkeypatch):
    monkeypatch.setattr(silence, "SUSPECT_AFTER", 0)
    message = emit()

    def wait_for_the_lock():
        return Message.objects.filter(pk=message.pk).update(priority=1)

    with contextlib.ExitStack() as later:
        with transaction.atomic():
            Message.objects.select_for_update().get()
            updated = later.enter_context(in_background(wait_for_the_lock))
            until(lambda: connection.cursor().execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
            silence.break_silent()
        assert updated.result(60) == 1
