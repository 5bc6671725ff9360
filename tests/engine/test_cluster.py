"""Our schedules, scheduler and workers, and what they assume of django-q2."""

import math
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import pytest
import time_machine
from django.core.management import call_command
from django.db import connection, transaction
from django.utils import timezone
from django_q.models import OrmQ, Schedule, Task
from django_q.status import Stat
from django_q.tasks import async_task

from outbox.core import jobs
from outbox.engine import cluster, runs, scheduler
from outbox.engine.cluster import pusher, workers
from outbox.engine.cluster.supervisor import JOB_WORKER, RETIRE_AFTER, Supervisor
from outbox.engine.listener import Listener
from outbox.models import Heartbeat
from tests import clocks
from tests.support.helpers import emit, race
from tests.support.processes import until

clock = clocks.clock


@pytest.fixture
def planner(transactional_db, monkeypatch):
    monkeypatch.setattr(scheduler, "HAND_OUT_GAP", 0)
    planner = scheduler.Scheduler(cluster.tick)
    yield planner
    planner.listener.close()


def handed_out(planner, looks=3):
    names = []
    for _ in range(looks):
        names += [job.name for job in planner.hand_out()]
        planner.wait(0.02)
    return sorted(names)


def no_tick_is_due():
    Schedule.objects.update(repeats=0)


def supervisor(*messages):
    """Stands in for the process that gives a worker these messages, and then stops it."""
    return Mock(stopping=False, pid=1, receive=Mock(side_effect=[*messages, "STOP"]))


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


@pytest.mark.parametrize("every", [3, 60, 3600])
@pytest.mark.parametrize("change", ["2030-06-01T00:00", "2030-03-10T05:30", "2030-11-03T04:30"])
def test_ticks_keep_their_interval_even_as_summer_time_changes(register, every, change):
    register(every=every)
    for offset in (-1, 0, 1, 1800, 3599):
        now = datetime.fromisoformat(change).replace(tzinfo=UTC) + timedelta(seconds=offset)
        with time_machine.travel(now.timestamp(), tick=False):
            assert 0 < cluster.tick().timestamp() - now.timestamp() <= every


def test_an_interval_that_cron_cannot_keep_is_refused():
    with pytest.raises(ValueError, match="every 7 s"):
        jobs.Job(name="a", run=dict, every=7)


def test_a_tick_is_handed_out_once_and_never_stored(register, planner, monkeypatch):
    monkeypatch.setattr(scheduler, "HAND_OUT_LOST", 3600)
    register()
    assert handed_out(planner) == ["probe"]
    assert not OrmQ.objects.exists()
    assert Schedule.objects.get().next_run > timezone.now()


def test_ticks_go_on_when_the_clock_is_set_back(register, clock):
    register(every=15)
    cluster.tick()
    Heartbeat.objects.update(requested=False)
    clock.shift(-3600)
    assert cluster.tick() - timezone.now() <= timedelta(seconds=15)
    assert Heartbeat.objects.get().requested


def test_a_resident_job_and_one_whose_run_was_killed_need_no_tick(register, planner):
    register(name="resident", is_resident=True)
    register(name="killed")
    register(name="idle")
    no_tick_is_due()
    Heartbeat.objects.filter(job="killed").update(lease="lost", due_at=timezone.now())
    assert handed_out(planner, 1) == ["killed", "resident"]


@pytest.mark.parametrize("run", [lambda budget: {"sent": 1}, lambda budget: 1 / 0])
def test_django_q2s_worker_runs_a_job_and_stores_no_result(register, run):
    register(run)
    workers._Jobs(supervisor(), "probe").serve()
    assert (Heartbeat.objects.get().is_stale, Task.objects.exists()) == (False, False)


def test_a_job_carries_its_own_timeout_or_none(register):
    register(name="a", timeout=77)
    register(name="b", timeout=None)
    workers._Jobs(parent := supervisor("b"), "a").serve()
    assert [call.args[1] for call in parent.send.call_args_list if call.args[0] == "started"] == [77, 0]


def test_a_resident_job_runs_again_at_once_until_it_is_stopped(register, monkeypatch):
    monkeypatch.setattr(runs, "_stopping", False)
    parent, budgets = supervisor(), []

    def run(budget):
        if len(budgets) == 2:
            parent.stopping = True
            parent.on_stop()
        budgets.append((budget.linger, budget.spent))
        return {}

    register(run, is_resident=True)
    workers._Jobs(parent, "probe").serve()
    assert budgets == [(math.inf, False), (math.inf, False), (math.inf, True)]
    assert not parent.receive.called


def test_spare_job_workers_retire_although_each_burst_of_ticks_uses_them():
    main = Supervisor()
    main.now = now = RETIRE_AFTER + 1
    just_used = {"role": JOB_WORKER, "heard_at": now, "idle_since": now, "deadline": None}
    main.children = [Mock(**just_used, started_at=at) for at in (0, 0, now)]
    for child in main.children:
        main.check(child)
    assert [child.send.called for child in main.children] == [False, True, False]


def test_a_worker_saves_and_acknowledges_the_hosts_tasks_and_drops_a_forged_one(transactional_db):
    with transaction.atomic():
        async_task("math.floor", 2.5, task_name="good")
        async_task("math.floor", "x", task_name="bad")
    OrmQ.objects.create(key=cluster.cluster_name(), payload="forged", lock=timezone.now())
    first, *rest = (task for _ in range(3) for task in cluster.Broker().dequeue())
    workers.run_tasks(supervisor("SAVE", rest[0], "SAVE", rest[1]), first)
    assert dict(Task.objects.values_list("name", "success")) == {"good": True, "bad": False}
    assert (Task.objects.get(name="good").result, OrmQ.objects.exists()) == (2, False)


def test_the_pusher_runs_the_hosts_schedules_and_takes_a_task_only_when_there_is_room(register, monkeypatch):
    monkeypatch.setattr(pusher, "HOST_SCHEDULES_EVERY", 0)
    register()
    Schedule.objects.create(func="math.floor", args="1")
    parent = Mock(stopping=False, pid=1, receive=Mock(side_effect=[(False, [7]), None, (True, []), None]))
    tasks = pusher._HostTasks(parent, "some-id")
    tasks.step()
    assert (parent.send.called, Stat.get(1, "some-id").workers) == (False, [7])
    tasks.step()
    assert parent.send.call_args.args == ("tasks", list(OrmQ.objects.values_list("pk", "payload")))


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


def test_a_notification_that_fails_does_not_fail_the_caller(crm, monkeypatch, caplog):
    monkeypatch.setattr(cluster, "notify", Mock(side_effect=OSError))
    assert emit().pk
    assert caplog.records[0].event == "job.wake_failed"


def test_a_broken_schedule_of_the_hosts_does_not_stop_our_ticks(register, planner, caplog):
    Schedule.objects.create(func="host.task", args="not python")
    register()
    assert (handed_out(planner, 1), caplog.records) == (["probe"], [])


def test_a_quiet_scheduler_remembers_when_work_is_due_until_it_is_notified_of_a_commit(
    crm, register, planner, monkeypatch, clock
):
    monkeypatch.setattr(scheduler, "ASK_ANYWAY", 3600)
    next_due = Mock(return_value=timezone.now() + timedelta(minutes=10))
    register(next_due=next_due)
    no_tick_is_due()

    def asks():
        next_due.reset_mock()
        assert handed_out(planner, 5) == []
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
    assert (handed_out(planner, 1), next_due.called) == (["probe"], False)


@pytest.mark.only_on("postgres")
def test_a_scheduler_that_gets_no_notifications_as_behind_a_pooler_asks_at_every_look(register, planner, monkeypatch):
    monkeypatch.setattr(scheduler, "ASK_ANYWAY", 3600)
    monkeypatch.setattr(scheduler, "notify", Mock())
    register(next_due=(next_due := Mock(return_value=None)))
    no_tick_is_due()
    assert handed_out(planner, 4) == []
    next_due.return_value = timezone.now()
    assert handed_out(planner, 1) == ["probe"]


@pytest.mark.only_on("postgres")
def test_a_tick_does_not_wait_for_a_schedule_that_django_q2s_scheduler_has_locked(register):
    register(name="a")
    register(name="b")
    with transaction.atomic():
        Schedule.objects.select_for_update().get(name="a")
        race(cluster.tick)
    assert Heartbeat.objects.get(requested=True).job == "b"
