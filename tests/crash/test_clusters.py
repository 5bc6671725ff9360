"""Real `qcluster` processes, in a project that has only django_q and outbox installed."""

import os
import signal
from collections import Counter

import pytest
from standardwebhooks import Webhook

from outbox.testing import Receiver, Response
from outbox.transport.signing import new_secret
from tests.support.helpers import Gate, Meter, numbers
from tests.support.processes import is_running, until

pytestmark = pytest.mark.slow

STOCK = 'Q_CLUSTER = {"orm": "default", "timeout": 60, "retry": 120, "workers": 3}\n'
SHORT_RUNS = "INSTALLED_APPS += ['tests.crash.hurried']\n"
BACKLOG = "emit_many('crm', [{{'path': '/', 'payload': {{'n': n}}, 'stream': {stream}}} for n in range({count})])"


def backlog(project, count, stream="None"):
    project.run(BACKLOG.format(count=count, stream=stream))


@pytest.mark.parametrize("broker", ["", STOCK], ids=["our broker", "the stock broker"])
def test_a_commit_reaches_the_remote_signed_beside_the_hosts_own_tasks(project, receiver, broker):
    secret = new_secret()
    project.configure({"crm": {"URL": receiver.url, "SIGNING_SECRETS": [secret]}}, broker)
    cluster = project.cluster()
    result = project.run("""
        from django_q.tasks import async_task, result
        with transaction.atomic():
            emit("crm", "/hook", {"n": 0})
            transaction.set_rollback(True)
        with transaction.atomic():
            emit("crm", "/hook", {"n": 1})
            task = async_task("math.floor", 2.5)
        print(result(task, wait=60_000))
    """)
    project.wait_until_nothing_is_owed()
    [request] = receiver.requests
    assert (Webhook(secret).verify(request.body, dict(request.headers)), result) == ({"n": 1}, 2)
    assert cluster.stop() == 0
    assert project.query("SELECT func FROM django_q_task") == [("math.floor",)]


def test_an_idle_cluster_beats_and_logs_nothing_with_use_tz_off(project, receiver):
    project.configure({"crm": {"URL": receiver.url}}, "USE_TZ = False\nTIME_ZONE = 'Asia/Kathmandu'\n")
    assert project.manage("outbox", "status", check=False).returncode == 1
    cluster = project.cluster()
    project.wait_until_beating()
    backlog(project, 1)
    project.wait_until_nothing_is_owed()
    assert project.manage("outbox", "status").returncode == 0
    assert (cluster.stop(), cluster.output) == (0, "")
    assert project.count("django_q_task") == project.count("django_q_ormq") == 0


def test_two_clusters_and_two_flushes_send_nothing_twice_and_keep_stream_order(project, receiver):
    project.configure({"crm": {"URL": receiver.url, "CONCURRENCY": 6}})
    receiver.default = meter = Meter(0.002)
    clusters = [project.cluster(), project.cluster()]
    project.wait_until_beating()
    code = """
        for n in range({first}, {first} + 750, 15):
            emit_many("crm", [
                dict(path="/", payload=dict(n=m), stream={first} + m % 5 if m % 5 else None, priority=m % 3)
                for m in range(n, n + 15)
            ])
            flush(timeout=0.02)
    """
    callers = [project.spawn(code.format(first=first)) for first in (0, 750)]
    assert [caller.wait() for caller in callers] == [0, 0]
    project.wait_until_nothing_is_owed()
    assert [cluster.stop() for cluster in clusters] == [0, 0]
    assert sorted(numbers(receiver)) == list(range(1500))
    for stream in [(half, rest) for half in (0, 1) for rest in (1, 2, 3, 4)]:
        sent = [n for n in numbers(receiver) if (n // 750, n % 5) == stream]
        assert sent == sorted(sent)
    assert meter.most <= 6


def test_kill_9_in_mid_drain_loses_nothing_and_repeats_only_what_was_in_flight(project, receiver):
    project.configure({"crm": {"URL": receiver.url, "CONCURRENCY": 8, "TIMEOUT": 15}})
    receiver.script(*[200] * 100, *[Response(delay=60)] * 8)
    backlog(project, 300, stream="'s' if n % 10 == 0 else None")
    cluster = project.cluster()
    in_flight = {request.json()["n"] for request in receiver.wait_for(108)[100:108]}
    until(lambda: project.count("outbox_message WHERE state = 'delivered'") == 100)
    cluster.kill()
    project.cluster()
    project.wait_until_nothing_is_owed()
    sent = Counter(numbers(receiver))
    assert sent == {n: 2 if n in in_flight else 1 for n in range(300)}
    # A message that was claimed ahead loses no attempt, whether or not it had been sent.
    attempts = project.query("SELECT attempts FROM outbox_message ORDER BY id")
    assert [n for n, (spent,) in enumerate(attempts) if not 1 <= spent <= sent[n]] == []
    stream = [n for n in numbers(receiver) if n % 10 == 0]
    assert stream == sorted(stream)


def test_a_cluster_carries_on_when_its_busy_worker_is_killed(project, receiver):
    note_pid = """
def note(sender, message, **kwargs):
    import os, pathlib
    pathlib.Path("worker").write_text(str(os.getpid()))
from outbox.signals import message_delivered
message_delivered.connect(note)
"""
    project.configure({"crm": {"URL": receiver.url, "CONCURRENCY": 1, "TIMEOUT": 12}}, note_pid)
    receiver.script(200, Response(delay=60))
    backlog(project, 4)
    project.cluster()
    receiver.wait_for(2)
    noted = project.path / "worker"
    os.kill(int(until(lambda: noted.exists() and noted.read_text())), signal.SIGKILL)
    project.wait_until_nothing_is_owed()
    assert sorted(numbers(receiver)) == [0, 1, 1, 2, 3]


def test_sigterm_to_the_whole_group_sends_nothing_twice_and_charges_nothing_unsent(project, receiver):
    project.configure({"crm": {"URL": receiver.url, "CONCURRENCY": 4}})
    receiver.default = Response(delay=0.2)
    backlog(project, 2000)
    cluster = project.cluster()
    receiver.wait_for(10)
    children = cluster.descendants()
    os.killpg(cluster.process.pid, signal.SIGTERM)
    assert (cluster.wait(), cluster.output, project.count("outbox_cluster")) == (0, "", 0)
    sent = len(receiver.requests)
    counts = project.query("SELECT state, attempts, count(*) FROM outbox_message GROUP BY 1, 2 ORDER BY 1")
    assert counts == [("delivered", 1, sent), ("pending", 0, 2000 - sent)]
    assert not any(map(is_running, children))


def test_a_remote_that_hangs_past_many_passes_delays_no_other(project, receiver):
    with Receiver(gate := Gate()) as hanging, gate:
        project.configure({"crm": {"URL": hanging.url, "TIMEOUT": 200}, "erp": {"URL": receiver.url}}, SHORT_RUNS)
        backlog(project, 100)
        project.cluster()
        hanging.wait_for(16)
        until(lambda: project.count("outbox_heartbeat WHERE closing_until IS NOT NULL"))
        project.run("emit('erp', '/', {'n': 7})")
        assert receiver.wait_for(1)[0].json() == {"n": 7}
        assert len(hanging.requests) == 16


def test_a_second_worker_takes_half_of_a_backlog_when_the_drain_has_no_time_to_spare(project, receiver):
    never_enough = "from outbox.engine import load\nload.SPARE_TIME = 2\n"
    project.configure({"crm": {"URL": receiver.url, "CONCURRENCY": 4}}, never_enough)
    receiver.default = meter = Meter(0.02)
    backlog(project, 5000)
    project.cluster()
    sent_by = "SELECT count(*) FROM outbox_attempt GROUP BY correlation_id HAVING count(*) > 100"
    until(lambda: len(project.query(sent_by)) == 2)
    assert project.count("outbox_heartbeat WHERE job = 'outbox.assist' AND lease IS NOT NULL")
    assert meter.most <= 4
    assert max(Counter(numbers(receiver)).values()) == 1


@pytest.mark.only_on("postgres")
def test_answers_are_recorded_after_every_connection_has_been_cut(project, receiver):
    project.configure({"crm": {"URL": receiver.url, "TIMEOUT": 60}})
    backlog(project, 40)
    receiver.default = gate = Gate()
    with gate:
        project.cluster()
        receiver.wait_for(16)
        project.query(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        )
    project.wait_until_nothing_is_owed()
    assert sorted(numbers(receiver)) == list(range(40))
