"""Plain `qcluster` recovers from whatever befalls its processes or its connections, or else exits."""

import contextlib
import os
import select
import signal
import socket
import socketserver
import threading

import pytest

from tests.support.helpers import Gate, numbers
from tests.support.processes import PATIENCE, command_of, is_running, until

pytestmark = pytest.mark.slow

HURRIED = "INSTALLED_APPS += ['tests.crash.hurried']\n"
TASKS = "from django_q.tasks import async_task\n"


def serves(project, receiver, number):
    """Whether a message of ours and a task of the host's both get through."""
    project.run(f"{TASKS}emit('crm', '/', {{'n': {number}}}); async_task('math.floor', 1, task_name='{number}')")
    return until(lambda: number in numbers(receiver) and project.count(f"django_q_task WHERE name = '{number}'"))


@pytest.mark.only_on("postgres")
def test_with_djangos_pool_it_replaces_every_child_and_leaves_none_when_it_is_killed(project, receiver):
    pool = "DATABASES['default']['OPTIONS'] = {'pool': True}\n"
    project.configure({"crm": {"URL": receiver.url}}, HURRIED + pool)
    cluster = project.cluster()
    assert serves(project, receiver, 1)
    project.wait_until_nothing_is_owed()
    for pid in cluster.descendants():
        os.kill(pid, signal.SIGKILL)
    assert serves(project, receiver, 2)
    assert (cluster.process.poll(), "process.lost" in cluster.output) == (None, True)
    assert project.manage("outbox", "alive").returncode == 0
    children = cluster.descendants()
    assert cluster.stop(signal.SIGKILL) != 0
    until(lambda: not any(map(is_running, children)))
    assert numbers(receiver) == [1, 2]


@pytest.mark.only_on("sqlite")
def test_children_that_hang_are_replaced(project, receiver):
    impatient = """
def note(**kwargs):
    from outbox.engine.cluster import supervisor
    supervisor.SILENCE = 3
    return []
from django.core import checks
checks.register(note)
"""
    project.configure({"crm": {"URL": receiver.url}}, HURRIED + impatient)
    cluster = project.cluster()
    project.wait_until_beating()
    # From Python 3.14, multiprocessing starts a helper of its own, which nothing of ours depends on.
    children = [pid for pid in cluster.descendants() if "resource_tracker" not in command_of(pid)]
    for pid in children:
        os.kill(pid, signal.SIGSTOP)
    until(lambda: not any(map(is_running, children)))
    assert serves(project, receiver, 1)


@pytest.mark.only_on("sqlite")
def test_the_hosts_tasks_cannot_take_our_workers_and_finish_before_a_stop(project, receiver):
    # Processes are spawned, as on macOS.
    spawning = "from outbox.engine import processes\nprocesses.START_METHOD = 'spawn'\n"
    project.configure({"crm": {"URL": receiver.url}}, spawning + "Q_CLUSTER = {**Q_CLUSTER, 'workers': 1}")
    (project.path / "slow.py").write_text("import requests\ndef task(url): return requests.post(url).status_code")
    with type(receiver)(gate := Gate()) as slow:
        with gate:
            project.run(f"{TASKS}for _ in range(2): async_task('slow.task', '{slow.url}')")
            cluster = project.cluster()
            slow.wait_for(1, timeout=PATIENCE)
            project.run("emit('crm', '/', {'n': 1})")
            receiver.wait_for(1, timeout=PATIENCE)
            os.killpg(cluster.process.pid, signal.SIGTERM)
            until(lambda: not project.count("outbox_cluster"))
        assert (cluster.wait(), len(slow.requests)) == (0, 1)
    assert (project.count("django_q_task WHERE success"), project.count("django_q_ormq")) == (1, 1)


class Relay(socketserver.ThreadingTCPServer):
    """A proxy to PostgreSQL. After `fail_over`, the connections that were open pass nothing, and stay open."""

    daemon_threads = True
    # It fails over by itself whenever it is sent these bytes.
    failing_at = None

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.upstream, self.generation, self.over = port, 0, threading.Event()
        self.setting = f"DATABASES['default']['PORT'] = {self.server_address[1]}\n"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def server_close(self):
        self.over.set()
        self.shutdown()
        super().server_close()

    def fail_over(self):
        self.generation += 1

    def finish_request(self, client, address):
        generation = self.generation
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.upstream)) as server:
            while True:
                [ready, *_], _, _ = select.select([client, server], [], [])
                if generation != self.generation:
                    self.over.wait()
                if not (data := ready.recv(65536)) or self.over.is_set():
                    return
                if self.failing_at and self.failing_at in data:
                    self.fail_over()
                (server if ready is client else client).sendall(data)


@pytest.mark.only_on("postgres")
def test_after_a_silent_failover_it_records_what_was_in_flight_and_goes_on(project, server, receiver):
    with Relay(server.port) as relay:
        project.configure({"crm": {"URL": receiver.url, "TIMEOUT": 100}}, HURRIED + relay.setting)
        receiver.default = gate = Gate()
        with gate:
            project.run("emit('crm', '/', {'n': 1})")
            cluster = project.cluster()
            receiver.wait_for(1, timeout=PATIENCE)
            relay.fail_over()
        assert serves(project, receiver, 2)
        project.wait_until_nothing_is_owed()
        assert (numbers(receiver), "no longer answers" in cluster.output, cluster.stop()) == ([1, 2], True, 0)


@pytest.mark.only_on("postgres")
def test_a_connection_that_goes_silent_while_django_sets_it_up_is_broken_too(project, server):
    code = """
import threading, time
from django.db import OperationalError, connection
from outbox.core import silence

def watch():
    while True:
        time.sleep(0.1)
        silence.break_silent()

silence.SUSPECT_AFTER = 1
connection.close()
silence.watch_connections()
threading.Thread(target=watch, daemon=True).start()
try:
    connection.ensure_connection()
except OperationalError:
    print(json.dumps("broken"))
"""
    with Relay(server.port) as relay:
        project.configure({}, f"{relay.setting}DATABASES['default']['TIME_ZONE'] = 'Asia/Tokyo'\n")
        relay.failing_at = b"Asia/Tokyo"
        assert project.run(code) == "broken"
