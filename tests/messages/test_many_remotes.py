import socket
import threading

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from outbox import api
from outbox.core.budget import Budget
from outbox.engine.due import due_lanes, next_due
from outbox.messages.kinds import Messages, drain
from outbox.models import Attempt, Message, Remote, Tally
from outbox.testing import Receiver
from tests.support.helpers import Gate, emit, emit_numbers, fresh, in_background, sqlite_steps
from tests.support.processes import until


def add_remotes(count, url, *, owed=1, prefix="r", **columns):
    remotes = Remote.objects.bulk_create(Remote(name=f"{prefix}{n}", url=url, **columns) for n in range(count))
    rows = [
        Message(remote=each, key=n, body=b"{}", due_at=each.created_at, line="ready")
        for each in remotes
        for n in range(owed)
    ]
    Message.objects.bulk_create(rows)


@pytest.fixture
def few_places(monkeypatch):
    """Sixteen for healthy remotes, sixteen for unknown ones, two more for each, and four for failing ones."""
    monkeypatch.setattr("outbox.engine.lanes.max_connections", lambda: 40)


def test_many_remotes_share_their_transactions(crm):
    add_remotes(64, crm.url, owed=2)
    with CaptureQueriesContext(connection) as queries:
        assert api.flush(timeout=100) == {"delivered": 128}
    assert sum(query["sql"].startswith("UPDATE outbox_message") for query in queries) < 128
    assert (Attempt.objects.count(), sum(Tally.objects.values_list("done", flat=True))) == (128, 128)
    assert not Remote.objects.filter(name__startswith="r", last_success_at=None).exists()


def test_hanging_remotes_take_a_bounded_share_and_a_working_one_gets_through(crm, receiver, few_places):
    receiver.default = gate = Gate()
    emit_numbers(100)
    add_remotes(200, receiver.url, owed=2, timeout=100)
    budget = Budget(100)
    with in_background(lambda: drain(budget)), gate:
        crm.wait_for(100)
        with Receiver() as late:
            api.save_remote("late", url=late.url, actor="ada")
            emit(remote="late")
            late.wait_for(1)
        assert len(receiver.wait_for(15)) <= 40
        budget.end()


def test_failing_remotes_have_only_a_few_places(crm, receiver, few_places):
    receiver.default = gate = Gate()
    add_remotes(50, receiver.url, timeout=100, breakers={"messages": {"failures": 1}})
    budget = Budget(100)
    with in_background(lambda: drain(budget)), gate:
        receiver.wait_for(4)
        emit_numbers(20)
        crm.wait_for(20)
        assert len(receiver.requests) == 4
        budget.end()


def test_more_healthy_remotes_than_places_all_get_their_turns(crm, few_places):
    add_remotes(60, crm.url, owed=5)
    assert api.flush(timeout=100) == {"delivered": 300}


@pytest.mark.only_on("sqlite")
def test_idle_remotes_cost_nothing(crm):
    def look():
        return sqlite_steps(lambda: next_due([Messages()]), per=10)

    emit()
    alone = look()
    add_remotes(2000, crm.url, owed=0)
    assert look() <= alone + 2


def test_names_that_resolve_slowly_hold_up_no_other(crm, declare, monkeypatch):
    real, gate = socket.getaddrinfo, Gate()

    def look_up(host, *arguments, **options):
        if host == "slow.test":
            gate(None)
            raise socket.gaierror(socket.EAI_NONAME, "Unknown")
        return real("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    declare(URL=crm.url.replace("127.0.0.1", "crm.test"))
    add_remotes(40, "http://slow.test", timeout=100)
    budget = Budget(100)
    with in_background(lambda: drain(budget)), gate:
        emit_numbers(40)
        assert len(crm.wait_for(40)) == 40
        budget.end()


def test_healthy_remotes_that_begin_to_hang_leave_room_for_another(crm, receiver, declare, few_places):
    declare("slow", URL=receiver.url, TIMEOUT=100)
    receiver.script(200)
    receiver.default = gate = Gate()
    emit_numbers(40, remote="slow")
    budget = Budget(100)
    with in_background(lambda: drain(budget)), gate:
        receiver.wait_for(17)
        emit_numbers(60)
        assert len(crm.wait_for(60)) == 60
        budget.end()


def test_one_failure_does_not_put_a_working_remote_behind_those_that_hang(crm, receiver, few_places):
    receiver.default = gate = Gate()
    add_remotes(50, receiver.url, timeout=100, breakers={"messages": {"failures": 1}})
    crm.script(200, 503)
    budget = Budget(100)
    with in_background(lambda: drain(budget)), gate:
        receiver.wait_for(4)
        first = emit(0)
        until(lambda: fresh(first).state == "delivered")
        second = emit(1)
        until(lambda: fresh(second).state == "delivered")
        assert len(receiver.requests) == 4
        budget.end()


def test_the_oldest_work_takes_turns_with_the_newest(crm, clock):
    for prefix in "abcde":
        add_remotes(1, crm.url, prefix=prefix)
        clock.shift(1)
    names = dict(Remote.objects.values_list("pk", "name"))
    assert "".join(names[each.key[1]][0] for each in due_lanes([Messages()])) == "eadbc"


def test_many_messages_in_flight_need_no_thread_each(crm, declare):
    declare(CONCURRENCY=100, TIMEOUT=100)
    crm.default = gate = Gate()
    emit_numbers(100)
    # The threads of an earlier test's run may still be ending.
    earlier = set(threading.enumerate())
    with in_background(api.flush), gate:
        crm.wait_for(100)
        started = [each.name for each in threading.enumerate() if each not in earlier]
        assert [name for name in started if name in {"waybill-curl", "waybill-work"}] in ([], ["waybill-curl"])


@pytest.mark.slow
@pytest.mark.only_on("sqlite")
def test_more_remotes_than_open_files_are_all_served(project, receiver):
    project.configure({}, "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))\n")
    # Each name has connections of its own.
    counts = project.run(f"""
        import socket
        socket.getaddrinfo = lambda host, *rest, real=socket.getaddrinfo, **more: real("127.0.0.1", *rest, **more)
        for number in range(120):
            url = {receiver.url!r}.replace("127.0.0.1", f"r{{number}}.test")
            emit(save_remote(f"r{{number}}", url=url, actor="ada"), "/", number)
        print(json.dumps(flush(timeout=100)))
    """)
    assert counts == {"delivered": 120}
