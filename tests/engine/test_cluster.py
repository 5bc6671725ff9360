"""Our broker and schedules, and what they assume of django-q2."""

import inspect
import queue
from datetime import UTC, datetime, timedelta
from multiprocessing import Value
from unittest.mock import Mock

import pytest
import time_machine
from django.core.management import call_command
from django.db import connection, transaction
from django.utils import timezone
from django_q.cluster import Sentinel
from django_q.conf import Conf
from django_q.models import OrmQ, Schedule, Task
from django_q.monitor import monitor
from django_q.scheduler import scheduler
from django_q.signing import SignedPackage
from django_q.tasks import async_task
from django_q.worker import worker

from outbox.core import jobs
from outbox.engine import cluster
from outbox.engine.listener import Listener
from outbox.models import Heartbeat
from tests.support.helpers import emit, race
from tests.support.processes import until


@pytest.fixture
def broker(transactional_db):
    broker = cluster.Broker()
    yield broker
    if broker._listener:
        broker._listener.close()


def handed_out(broker, looks=3):
    return [SignedPackage.loads(package) for _ in range(looks) for _ack, package in broker.dequeue()]


def names(tasks):
    return sorted(task["name"] for task in tasks)


def no_tick_is_due():
    Schedule.objects.update(next_run=timezone.now() + timedelta(hours=1))


def test_migrate_keeps_a_schedule_for_each_job_and_leaves_the_hosts_alone(transactional_db):
    Schedule.objects.create(name="outbox.drain", func="host.task")
    Schedule.objects.create(name="removed", func=cluster.TASK)
    Schedule.objects.filter(func=cluster.TASK, name="outbox.drain").update(cron="0 0 * * *", repeats=0)
    call_command("migrate", verbosity=0)
    ours = Schedule.objects.filter(func=cluster.TASK)
    assert sorted(ours.values_list("name", flat=True)) == sorted(jobs.registry)
    assert ours.values_list("cron", "repeats").get(name="outbox.drain") == ("* * * * * */15", -1)
    assert Schedule.objects.filter(func="host.task").exists()
    for schedule in ours:
        schedule.full_clean()


@pytest.mark.parametrize("every", [3, 15, 60, 300, 3600])
@pytest.mark.parametrize("change", ["2030-06-01T00:00", "2030-03-10T05:30", "2030-11-03T04:30"])
def test_ticks_keep_their_interval_even_as_summer_time_changes(every, change):
    schedule = Schedule(schedule_type=Schedule.CRON, cron=jobs.Job(name="a", run=dict, every=every).cron())
    for offset in (-1, 0, 1, 1800, 3599):
        now = datetime.fromisoformat(change).replace(tzinfo=UTC) + timedelta(seconds=offset)
        with time_machine.travel(now.timestamp(), tick=False):
            assert 0 < schedule.calculate_next_run().timestamp() - now.timestamp() <= every


def test_an_interval_that_cron_cannot_keep_is_refused():
    with pytest.raises(ValueError, match="every 7 s"):
        jobs.Job(name="a", run=dict, every=7)


def test_django_q2s_own_scheduler_still_runs_only_every_thirty_seconds():
    assert "counter >= 30" in inspect.getsource(Sentinel.guard)


def test_a_tick_is_handed_out_once_and_never_stored(register, broker):
    register()
    assert names(handed_out(broker, 6)) == ["probe"]
    assert not OrmQ.objects.exists()
    assert Schedule.objects.get().next_run > timezone.now()


def test_ticks_do_not_pile_up_while_no_worker_is_free(register, broker, clock):
    register(every=3)
    for _ in range(10):
        clock.shift(30)
        scheduler(broker=broker)
    no_tick_is_due()
    assert (names(handed_out(broker)), OrmQ.objects.count()) == (["probe"], 0)


@pytest.mark.parametrize("run", [lambda budget: {"sent": 1}, lambda budget: 1 / 0])
def test_django_q2_runs_our_package_and_stores_no_result(register, broker, run):
    register(run)
    tasks, results = queue.Queue(), queue.Queue()
    for task in [*handed_out(broker), "STOP"]:
        tasks.put(task)
    worker(tasks, results, Value("f", -1))
    results.put("STOP")
    monitor(results, broker)
    assert (Heartbeat.objects.get().is_stale, Heartbeat.objects.get().requested) == (False, False)
    assert not Task.objects.exists()


def test_a_job_carries_its_own_timeout_or_none(register, broker):
    register(name="a", timeout=77)
    register(name="b", timeout=None)
    assert {task["name"]: task["timeout"] for task in handed_out(broker)} == {"a": 77, "b": -1}


def test_due_work_goes_ahead_of_the_hosts_tasks_which_still_flow(crm, broker):
    no_tick_is_due()
    with transaction.atomic():
        for _ in range(3):
            async_task("math.floor", 1, task_name="host")
    emit()
    assert [task["name"] for task in handed_out(broker, 4)] == ["outbox.drain", "host", "host", "host"]


def test_due_work_leaves_a_worker_free_for_ticks(register, broker, monkeypatch):
    monkeypatch.setattr(Conf, "WORKERS", 3)
    for name in "abc":
        register(name=name, next_due=timezone.now)
    register(name="tick")
    no_tick_is_due()
    Heartbeat.objects.filter(job__in="ab").update(lease="taken", due_at=timezone.now() + timedelta(hours=1))
    Heartbeat.objects.filter(job="tick").update(requested=True)
    assert names(handed_out(broker)) == ["tick"]


def test_another_cluster_gets_none_of_our_runs(register):
    register(next_due=timezone.now)
    assert not cluster.Broker("reports").dequeue()


def test_a_listener_is_notified_of_a_commit_and_not_of_a_rollback(crm):
    listener = Listener()
    try:
        until(lambda: not listener.wait(0.02))
        with transaction.atomic():
            emit()
            transaction.set_rollback(True)
        assert not listener.wait(0.05)
        emit()
        assert listener.wait(30)
    finally:
        listener.close()


def test_a_transaction_wakes_once_and_a_rolled_back_savepoint_does_not_count(crm):
    with transaction.atomic():
        with transaction.atomic():
            emit()
            transaction.set_rollback(True)
        emit()
        emit()
        assert len(connection.run_on_commit) == 1


def test_on_a_stock_broker_commits_queue_one_run_and_keep_the_callers_connection(crm, monkeypatch):
    monkeypatch.setattr(Conf, "BROKER_CLASS", None)
    emit()
    before = connection.connection
    for _ in range(5):
        emit()
    assert connection.connection is before
    assert [SignedPackage.loads(row.payload)["args"] for row in OrmQ.objects.all()] == [("outbox.drain",)]


def test_a_broker_that_is_down_does_not_fail_the_caller(crm, monkeypatch, caplog):
    monkeypatch.setattr(Conf, "BROKER_CLASS", "no.such.Broker")
    assert emit().pk
    assert caplog.records[0].event == "job.wake_failed"


def test_a_broken_schedule_of_the_hosts_does_not_stop_our_ticks(register, broker, caplog):
    Schedule.objects.create(func="host.task", args="not python")
    register()
    assert (names(handed_out(broker)), caplog.records) == (["probe"], [])


def test_a_quiet_broker_remembers_when_work_is_due_until_it_is_notified_of_a_commit(
    crm, register, broker, monkeypatch, clock
):
    monkeypatch.setattr(cluster, "ASK_ANYWAY", 3600)
    monkeypatch.setattr(Conf, "POLL", 0.02)
    monkeypatch.setattr(cluster, "HAND_OUT_GAP", 0)
    next_due = Mock(return_value=timezone.now() + timedelta(minutes=10))
    register(next_due=next_due)
    no_tick_is_due()

    def asks():
        next_due.reset_mock()
        assert handed_out(broker, 5) == []
        return next_due.called

    until(lambda: not asks())
    Heartbeat.objects.update(beat_at=timezone.now())
    assert asks()
    until(lambda: not asks())
    with transaction.atomic():
        Heartbeat.objects.update(last_error="Any commit")
        cluster.wake("probe")
    until(asks)
    until(lambda: not asks())
    clock.shift(601)
    assert (names(handed_out(broker)), next_due.called) == (["probe"], False)


@pytest.mark.only_on("postgres")
def test_a_broker_that_gets_no_notifications_as_behind_a_pooler_queries_at_every_poll(register, broker, monkeypatch):
    monkeypatch.setattr(cluster, "ASK_ANYWAY", 3600)
    monkeypatch.setattr(cluster, "notify", Mock())
    register(next_due=(next_due := Mock(return_value=None)))
    no_tick_is_due()
    assert handed_out(broker, 4) == []
    next_due.return_value = timezone.now()
    assert names(handed_out(broker)) == ["probe"]


@pytest.mark.only_on("postgres")
def test_a_tick_does_not_wait_for_a_schedule_that_django_q2s_scheduler_has_locked(register, broker):
    register(name="a")
    register(name="b")
    with transaction.atomic():
        Schedule.objects.select_for_update().get(name="a")
        assert names(race(lambda: (handed_out(broker, 6), broker._listener.close())[0])[0]) == ["b"]
    broker._listener = None
