import threading
from functools import partial

import pytest
from django.db import connection, transaction

from outbox import api, signals
from outbox.core.budget import Budget
from outbox.engine import deciding, executor
from outbox.messages.kinds import drain
from outbox.models import Attempt, Message
from outbox.panel import MESSAGES
from outbox.testing import Response, receiving
from outbox.testing import drain as drain_in_test
from outbox.transport.reply import MAX_JSON_BYTES
from tests import clocks
from tests.host.models import Member
from tests.support.helpers import emit, emit_numbers, fresh, in_background, numbers, remote, seconds_until
from tests.support.processes import PATIENCE, until

clock = clocks.clock

# What the remote `mail` does with a message. Each test sets it.
behaviour = {}


def take(message):
    return behaviour["take"](message)


def write(name="a"):
    Member.objects.create(email=f"{name}-{Member.objects.count()}@example.com")


def written():
    return Member.objects.count()


def unhandled():
    [trouble] = [each for each in MESSAGES.troubles if each.name == "unhandled"]
    return list(trouble.rows())


@pytest.fixture(params=["reply", "remote"])
def handling(request, crm, declare):
    """`handling(function)` has `function(message)` decide each message, as either sort of handler."""

    def register(function):
        if request.param == "reply":
            api.reply_handler("crm")(lambda message, reply: function(message))
        else:
            behaviour["take"] = function
            declare(URL="", HANDLER=f"{__name__}.take")

    return register


@pytest.mark.parametrize(
    ("decision", "counted", "state", "error"),
    [
        (None, "delivered", "delivered", ""),
        (api.Delivered(), "delivered", "delivered", ""),
        (api.Retry("Not\nyet"), "failed", "pending", "Not yet"),
        (api.Park("No such user"), "parked", "parked", "No such user"),
    ],
)
def test_a_decision_commits_with_the_handlers_writes(handling, decision, counted, state, error):
    handling(lambda message: write() or decision)
    message = emit()
    assert api.flush() == {counted: 1}
    row = fresh(message)
    assert (row.state, row.attempts, row.last_error, row.unhandled_reply, written()) == (state, 1, error, None, 1)
    assert (Attempt.objects.get().error, remote().is_down) == (error, False)


def test_a_retry_may_name_its_delay(handling):
    handling(lambda message: api.Retry("Later", delay=500))
    message = emit()
    api.flush()
    assert 400 < seconds_until(fresh(message).due_at) <= 500


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: "done", lambda: transaction.set_rollback(True)])
def test_a_handler_that_fails_writes_nothing_and_is_called_again(crm, handling, clock, fault):
    faults = [fault]
    handling(lambda message: write() or (faults.pop()() if faults else None))
    message = emit()
    assert (api.flush(), written(), "handler raised" in fresh(message).last_error) == ({"failed": 1}, 0, True)
    clock.shift(40)
    assert (api.flush(), written(), len(crm.requests) <= 1) == ({"delivered": 1}, 1, True)


def test_handlers_that_lock_a_row_lose_no_update(handling):
    counter = Member.objects.create(email="0")

    def add_one(message):
        row = Member.objects.select_for_update().get(pk=counter.pk)
        threading.Event().wait(0.01)
        Member.objects.filter(pk=row.pk).update(email=int(row.email) + 1)

    handling(add_one)
    emit_numbers(12)
    assert (api.flush(timeout=100), fresh(counter).email) == ({"delivered": 12}, "12")


def test_a_hook_that_raises_after_the_commit_changes_nothing(handling, heard):
    delivered = heard(signals.message_delivered)
    handling(lambda message: transaction.on_commit(partial(int, "no number")))
    emit()
    assert (api.flush(), len(delivered), Attempt.objects.count()) == ({"delivered": 1}, 1, 1)


def test_having_no_connection_for_a_handler_spends_no_attempt(handling, monkeypatch):
    monkeypatch.setattr(deciding, "CONNECTIONS", 0)
    monkeypatch.setattr(deciding, "PATIENCE", 0.01)
    handling(lambda message: None)
    message = emit()
    assert (api.flush(timeout=100).keys(), fresh(message).attempts) == ({"deferred"}, 0)


def test_an_exception_that_is_its_own_cause_is_a_failure_like_any_other(handling):
    def handle(message):
        error = ValueError()
        raise error from error

    handling(handle)
    emit()
    assert api.flush() == {"failed": 1}


def test_streams_and_signals_work_as_usual(handling, heard):
    delivered, seen = heard(signals.message_delivered), []
    handling(lambda message: seen.append(message.json()["n"]) or message.refresh_from_db())
    emit_numbers(5, stream="s")
    assert (api.flush(), seen, len(delivered)) == ({"delivered": 5}, [0, 1, 2, 3, 4], 5)


def test_the_writes_of_a_handler_that_has_lost_its_lease_are_undone(handling, clock, monkeypatch):
    monkeypatch.setattr("outbox.engine.executor._Work.renew_leases", lambda self: None)
    calls, go_on = [], threading.Event()

    def handle(message):
        calls.append(message)
        if len(calls) == 1:
            go_on.wait(PATIENCE)
        write()

    handling(handle)
    message = emit()
    with in_background(api.flush):
        until(lambda: calls)
        clock.shift(30)
        api.flush()
        until(lambda: fresh(message).state == "delivered")
        go_on.set()
    assert (len(calls), written()) == (2, 1)


def test_a_handlers_lease_is_renewed_for_ten_minutes_though_another_has_locked_its_row(handling, clock, monkeypatch):
    rounds, release, renew = [], threading.Event(), executor._Work.renew_leases
    monkeypatch.setattr(executor, "RENEW_EVERY", 0.01)
    monkeypatch.setattr(executor._Work, "renew_leases", lambda work: rounds.append(renew(work)))
    entered = []

    def wait(message):
        if message.pk == locking.pk and connection.vendor == "postgresql":
            Message.objects.select_for_update().get(pk=message.pk)
        entered.append(message)
        release.wait(PATIENCE)

    def lease_after(seconds):
        clock.shift(seconds)
        wanted = len(rounds) + 2
        until(lambda: len(rounds) >= wanted)
        return seconds_until(fresh(other).due_at)

    handling(wait)
    locking, other = emit_numbers(2)
    budget = Budget(100)
    with in_background(lambda: drain(budget)):
        until(lambda: len(entered) == 2)
        # So that this run claims nothing more, not even the rows whose leases seem to have run out.
        api.set_mode("crm", "paused", actor="ada")
        leases = lease_after(500), lease_after(200)
        budget.end()
        release.set()
    assert (leases[0] > 0, leases[1] < 0) == (True, True)


def test_a_slow_handler_holds_up_no_other_remote(handling, receiver, declare):
    declare("erp", URL=receiver.url)
    api.reply_handler("erp")(lambda message, reply: write(message.pk))
    calls, go_on, budget = [], threading.Event(), Budget(100)
    handling(lambda message: (calls.append(written()), go_on.wait(PATIENCE), write(message.pk))[-1])
    emit_numbers(20)
    with in_background(lambda: drain(budget)):
        until(lambda: len(calls) == 4)
        others = emit_numbers(5, remote="erp")
        until(lambda: all(fresh(each).state == "delivered" for each in others))
        assert len(calls) == 4
        go_on.set()
    assert (len(calls), written(), Message.objects.owed().count()) == (20, 25, 0)


@pytest.mark.django_db
def test_handlers_run_inside_a_tests_transaction():
    api.reply_handler("crm")(lambda message, reply: write())
    with receiving("crm"):
        emit()
        assert (connection.in_atomic_block, drain_in_test(), written()) == (True, {"delivered": 1}, 1)


def test_a_reply_handler_sees_the_whole_reply_and_no_outage(crm, clock):
    seen = []
    api.reply_handler("crm")(lambda message, reply: seen.append((reply.status, reply.headers["x-id"], reply.json())))
    crm.script(503, Response(403, headers={"Retry-After": "1"}))
    crm.script(*(Response(status, body=["x" * 9000], headers={"X-Id": "7"}) for status in (422, 201)))
    emit()
    for _ in range(4):
        api.flush()
        clock.shift(40)
    assert seen == [(422, "7", ["x" * 9000]), (201, "7", ["x" * 9000])]


def test_a_reply_is_kept_for_its_handler_and_shown_until_it_is_dealt_with(crm, declare, clock):
    declare(RETRY={"ATTEMPTS": 2})
    crm.default, seen = Response(409, body=b"\xff\0", headers={"X-Id": "7"}), []

    @api.reply_handler("crm")
    def handle(message, reply):
        seen.append((reply.status, reply.headers["x-id"], reply.body))
        return api.Delivered() if len(seen) == 3 else 1 / 0

    message = emit()
    api.flush()
    assert unhandled() == [message]
    clock.shift(40)
    assert (api.flush(), unhandled(), api.retry(message, actor="ada")) == ({"parked": 1}, [], 1)
    assert (api.flush(), seen, numbers(crm)) == ({"delivered": 1}, [(409, "7", b"\xff\0")] * 3, [0])


def test_a_reply_whose_handler_raises_still_ends_an_outage(crm, clock):
    api.reply_handler("crm")(lambda message, reply: 1 / 0)
    crm.script(503, 503, 503)
    emit_numbers(3), api.flush()
    clock.shift(2)
    assert (api.flush(), remote().is_down) == ({"failed": 3}, False)


def test_a_reply_that_is_cut_short_is_asked_for_again_and_one_over_the_limit_says_so(crm, clock):
    problems = []
    api.reply_handler("crm")(lambda message, reply: problems.append(reply.problem))
    crm.script(
        Response(headers={"Content-Length": "9", "Connection": "close"}), Response(body=bytes(MAX_JSON_BYTES + 1))
    )
    emit()
    while Message.objects.owed().exists():
        api.flush()
        clock.shift(2)
    assert (problems, len(crm.requests)) == (["The reply is longer than 1,048,576 bytes"], 2)


def test_a_server_that_a_handler_cannot_reach_is_an_outage(transactional_db, declare, clock):
    def refused(message):
        raise RuntimeError from ConnectionRefusedError()

    behaviour["take"] = refused
    declare(HANDLER=f"{__name__}.take", RETRY={"ATTEMPTS": 1})
    message = emit()
    for _ in range(4):
        api.flush()
        clock.shift(60)
    assert (fresh(message).state, fresh(message).attempts, remote().is_down) == ("pending", 0, True)


def test_mistakes_in_registering_and_deciding_are_refused():
    async def later(message, reply):
        pass

    api.reply_handler("crm")(take)
    for mistake in (lambda: api.reply_handler("crm")(write), lambda: api.reply_handler("erp")(later)):
        with pytest.raises(api.InvalidArgument, match="handler"):
            mistake()
    with pytest.raises(api.InvalidArgument, match="delay"):
        api.Retry("Later", delay=float("nan"))


def test_a_second_reply_handler_is_refused_even_if_both_are_partials(crm):
    def judge(decision, message, reply):
        return decision

    api.reply_handler("crm")(partial(judge, api.Park("The first")))
    with pytest.raises(api.InvalidArgument, match="already has a reply handler"):
        api.reply_handler("crm")(partial(judge, api.Delivered()))
    message = emit()
    assert (api.flush(), fresh(message).last_error) == ({"parked": 1}, "The first")
