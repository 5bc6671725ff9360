import pytest
from django.db import transaction

from outbox import api, signals
from outbox.engine import executor
from outbox.engine.judging import LOST
from outbox.models import Attempt, Message
from outbox.testing import Response
from outbox.transport.signing import new_secret
from tests import clocks
from tests.support.helpers import Gate, emit, emit_numbers, fresh, in_background, numbers, seconds_until
from tests.support.processes import until

clock = clocks.clock


@pytest.mark.parametrize("status", [200, 201, 202, 204, 299])
def test_any_2xx_is_delivered(crm, status):
    crm.default = status
    message = emit()
    api.flush()
    assert (fresh(message).state, fresh(message).attempts) == ("delivered", 1)
    assert not Message.objects.owed().exists()


@pytest.mark.parametrize("status", [301, 307, 400, 403, 404, 422, 500])
def test_any_other_answer_spends_an_attempt(crm, status):
    crm.default = Response(status, headers={"Location": "/elsewhere"})
    message = emit()
    assert api.flush() == {"failed": 1}
    assert (fresh(message).attempts, len(crm.requests)) == (1, 1)
    assert fresh(message).last_error.startswith(f"HTTP {status}")


def waits_until_parked(message, clock):
    waits = []
    while api.flush() == {"failed": 1}:
        row = fresh(message)
        waits.append((row.due_at - row.tried_at).total_seconds())
        clock.shift(seconds_until(row.due_at) - 5)
        assert api.flush() == {}
        clock.shift(5)
    return waits


def test_waits_double_with_upward_jitter_and_the_eighth_failure_parks(crm, clock, heard):
    crm.default, parked, message = 500, heard(signals.message_parked), emit()
    waits = waits_until_parked(message, clock)
    floors = [30, 60, 120, 240, 480, 960, 1920]
    assert all(floor <= wait <= floor * 1.1 for floor, wait in zip(floors, waits, strict=True))
    assert waits != floors
    assert (fresh(message).state, fresh(message).attempts) == ("parked", 8)
    assert [(call["message"], call["message"].state) for call in parked] == [(message, "parked")]
    clock.shift(10 * 365 * 86_400)
    assert api.flush() == {}
    assert list(Message.objects.needing_attention()) == list(Message.objects.owed()) == [message]


def test_waits_are_capped_at_an_hour(crm, declare, clock):
    declare(RETRY={"ATTEMPTS": 11})
    crm.default = 500
    assert [3600 <= wait <= 3960 for wait in waits_until_parked(emit(), clock)[7:]] == [True] * 3


def test_a_410_parks_at_once_and_a_retry_gives_all_attempts_back(crm):
    crm.script(410, 500)
    message = emit()
    assert api.flush() == {"parked": 1}
    assert api.retry(message, actor="ada") == 1
    assert api.flush() == {"failed": 1}
    assert fresh(message).attempts == 1


def test_each_attempt_is_logged_without_secrets(crm, declare, clock):
    secret = new_secret()
    declare(TOKEN="tok/en-123", SIGNING_SECRETS=[secret])
    crm.script(lambda request: Response(400, body=[request.headers["Authorization"], secret], delay=0.02))
    message = emit()
    api.flush()
    clock.shift(40)
    api.flush()
    first, second = Attempt.objects.about(message).order_by("pk")
    assert (first.outcome, first.status, first.error, first.url) == ("retry", 400, "HTTP 400", crm.url + "/hook")
    assert first.reply == '["Bearer [secret]", "whsec_[secret]"]'
    assert first.duration_ms >= 20
    assert (second.outcome, second.status, second.error) == ("done", 200, "")
    assert (second.at - first.at).total_seconds() >= 40
    assert len({first.correlation_id, second.correlation_id, ""}) == 3


@pytest.mark.parametrize(
    "body", [b"\x00\x00", b"\xff\xfe\xed\xa0\x80", b"\xff" * 10_000, "é".encode() * 1_000_000], ids=len
)
@pytest.mark.parametrize(("status", "counted"), [(200, "delivered"), (500, "failed")])
def test_no_reply_stops_its_outcome_from_being_recorded(crm, body, status, counted):
    crm.default = Response(status, body=body)
    emit()
    assert api.flush() == {counted: 1}
    assert 0 < len(Attempt.objects.get().reply.encode()) <= 4096


def test_signals_come_after_the_commit_and_a_receiver_that_raises_breaks_nothing(crm, heard):
    seen = []

    def broken(message, **kwargs):
        seen.append((transaction.get_connection().in_atomic_block, fresh(message).state))
        raise RuntimeError

    signals.message_delivered.connect(broken)
    delivered = heard(signals.message_delivered)
    messages = emit_numbers(3, stream="s")
    try:
        assert api.flush() == {"delivered": 3}
    finally:
        signals.message_delivered.disconnect(broken)
    assert seen == [(False, "delivered")] * 3
    assert [call["message"] for call in delivered] == messages


def test_a_fault_in_sending_one_message_stops_no_other(crm):
    bad, *_ = emit_numbers(3)
    Message.objects.filter(pk=bad.pk).update(path="//elsewhere")
    assert api.flush() == {"delivered": 2, "failed": 1}
    assert fresh(bad).last_error == "Internal error (ValueError); see the log."


def test_a_late_answer_changes_nothing_once_the_row_has_been_claimed_again(crm, clock):
    message = emit()
    crm.script(late := Gate(410), 200)
    with in_background(api.flush) as first, late:
        crm.wait_for(1)
        assert fresh(message).attempts == 1
        assert api.flush() == {}
        clock.shift(30)
        api.flush()
        until(lambda: fresh(message).state == "delivered")
    assert "parked" not in first.result()
    assert (fresh(message).state, fresh(message).attempts, numbers(crm)) == ("delivered", 2, [0, 0])
    assert sorted(Attempt.objects.values_list("outcome", "error")) == [
        ("done", ""),
        ("refused", "HTTP 410"),
        ("retry", LOST),
    ]


def die_after_claiming(message):
    with transaction.atomic():
        Message.objects.claim([fresh(message)], seconds=25)


def test_a_message_that_keeps_killing_its_worker_is_parked(crm, clock):
    message, _ = emit_numbers(2)
    for _ in range(8):
        die_after_claiming(message)
    clock.shift(26)
    assert api.flush() == {"parked": 1, "delivered": 1}
    assert (fresh(message).state, fresh(message).last_error, numbers(crm)) == ("parked", LOST, [1])


def test_a_claim_whose_lease_would_not_outlast_the_request_is_not_sent(crm, clock, declare):
    declare(CONCURRENCY=1)
    message = emit()
    real, stalls = executor._Work.start, [11]

    def stalled(*arguments):
        clock.shift(stalls.pop() if stalls else 0)
        return real(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executor._Work, "start", stalled)
        assert api.flush() == {"deferred": 1, "delivered": 1}
    assert (len(crm.requests), fresh(message).attempts) == (1, 1)


def test_messages_that_keep_dying_together_are_scattered(crm, clock):
    messages = emit_numbers(16)
    for message in messages * 3:
        die_after_claiming(message)
    clock.shift(26)
    assert api.flush()["failed"] == 16
    assert len({fresh(message).due_at for message in messages}) > 1
