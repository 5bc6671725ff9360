"""The host's own tasks, schedules and databases fare as they do under django-q2's own cluster."""

import multiprocessing
from contextlib import closing
from unittest.mock import Mock

import pytest
from django.contrib.auth.models import Group
from django.db import InternalError, OperationalError, ProgrammingError, connection, connections
from django_q.signing import SignedPackage

from outbox.engine import clock_steps, processes, runs
from outbox.engine.cluster import pusher, supervisor, workers
from outbox.models import ReadyGroup
from tests.support.processes import until
from tests.support.project import Project


@pytest.fixture
def main(monkeypatch):
    """A supervisor whose children are only the other ends of their connections."""

    never, silent = multiprocessing.Pipe()

    def start(role, *arguments, daemon):
        ours, theirs = multiprocessing.Pipe()
        return Mock(sentinel=never, end=theirs, exitcode=0, arguments=arguments), ours

    monkeypatch.setattr(processes, "start", start)
    main = supervisor.Supervisor()
    main.keep_pusher = Mock()
    with never, silent:
        yield main


def says(main, child, *message):
    child.process.end.send(message)
    main.read(child)


def test_workers_save_in_turn_and_neither_a_dead_one_nor_a_slow_hook_stops_the_rest(main):
    children = [main.start(supervisor.TASK_WORKER) for _ in range(5)]
    for child in children:
        says(main, child, "started", 1)
        says(main, child, "finished")

    def saving():
        main.let_one_save()
        main.let_one_save()
        return [children.index(child) for child in main.children if child.process.end.poll()]

    assert saving() == [0]
    says(main, children[0], "idle")
    assert saving() == [0, 1]
    main.remove(children[1])
    main.remove(children[2])
    assert saving() == [0, 3]
    main.now += supervisor.LONGEST_SAVE
    main.check(children[3])
    assert saving() == [0, 3, 4]


@pytest.mark.parametrize("has_started", [False, True])
def test_a_task_goes_to_another_worker_only_if_the_first_exits_without_starting_it(main, has_started):
    says(main, child := main.start(supervisor.TASK_WORKER), "idle")
    main.tasks.append(task := (None, "package"))
    main.hand_out_tasks()
    if has_started:
        says(main, child, "started", 1)
    main.remove(child)
    main.hand_out_tasks()
    assert [each.process.arguments for each in main.children] == ([] if has_started else [(task,)])


def test_tasks_that_the_pusher_sends_just_before_it_exits_are_kept(main):
    child = main.start(supervisor.PUSHER)
    child.process.is_alive = lambda: bool(child.process.end.send(("tasks", [(None, "package")])))
    main.step()
    main.step()
    assert list(main.tasks) == [(None, "package")]


def test_a_job_worker_reconnects_to_a_database_that_has_become_read_only(register, monkeypatch):
    register()
    monkeypatch.setattr(runs, "_claim", Mock(side_effect=InternalError("read-only transaction")))
    monkeypatch.setattr(connections, "close_all", close_all := Mock())
    workers._Jobs(Mock(stopping=False, receive=Mock(return_value="STOP")), "probe").serve()
    assert close_all.called


def test_a_missing_migration_of_ours_does_not_end_the_process_that_serves_the_host(transactional_db, monkeypatch):
    monkeypatch.setattr(pusher, "_AFTER_FAILURE", 0)
    monkeypatch.setattr(clock_steps, "catch_up", catch_up := Mock(side_effect=ProgrammingError("no such relation")))
    parent = Mock(stopping=False)
    parent.note_progress = lambda: setattr(parent, "stopping", True)
    pusher._schedule(parent, row := Mock())
    assert (catch_up.called, row.beat.called) == (True, False)


@pytest.mark.only_on("postgres")
def test_queries_on_the_hosts_other_databases_are_never_broken(db, watched_connections):
    default = connections["default"]
    with closing(default.copy()) as ours, closing(default.copy("replica")) as replica:
        assert ["wait" in vars(each.cursor().connection) for each in (ours, replica)] == [True, False]


def test_a_worker_that_starts_while_the_database_is_away_still_runs_its_task(transactional_db, monkeypatch):
    monkeypatch.setattr(workers, "get_broker", Mock(side_effect=[OperationalError, Mock()]))
    package = SignedPackage.dumps({"id": "a", "name": "a", "func": "math.floor"})
    assert workers._Tasks(Mock(stopping=False), (7, package)).get()["ack_id"] == 7


def test_a_migration_of_the_hosts_can_load_groups_before_our_tables_exist(db):
    with connection.cursor() as cursor:
        cursor.execute(f"DROP TABLE {ReadyGroup._meta.db_table}")
    Group(name="Editors").save_base(raw=True)
    assert Group.objects.filter(name="Editors").exists()


SETTINGS = """
CACHES = {"default": {"BACKEND": "work.SlowCache", "LOCATION": DATABASES["default"]["NAME"] + ".cache"}}
Q_CLUSTER = {**Q_CLUSTER, "poll": 3600, "workers": 3, "daemonize_workers": False}
"""
WORK = """
import multiprocessing, time
from django.core.cache.backends.filebased import FileBasedCache

class SlowCache(FileBasedCache):
    def set(self, key, *args, **kwargs):
        time.sleep(0.3 if key.endswith(":keys") else 0)
        super().set(key, *args, **kwargs)

def end_a_child():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
    child.start()
    child.terminate()
    child.join()
    assert child.exitcode == -15
"""


@pytest.mark.slow
@pytest.mark.only_on("sqlite")
def test_async_iter_a_long_poll_and_a_task_that_ends_its_own_child_all_work(tmp_path):
    with Project(tmp_path) as project:
        (project.path / "work.py").write_text(WORK)
        project.configure({}, SETTINGS)
        project.run("from django_q.tasks import async_iter; async_iter('math.floor', [1, 2, 3])")
        cluster = project.cluster()
        until(lambda: project.count("django_q_task WHERE success") == 1)
        project.run("from django_q.tasks import async_task; async_task('work.end_a_child')")
        until(lambda: project.count("django_q_task") == 2)
        assert project.count("django_q_task WHERE success") == 2
        assert (cluster.stop(), "process.lost" in cluster.output) == (0, False)
