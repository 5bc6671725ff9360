import re
import threading
import uuid
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import partial, reduce

import pytest
from django.db import IntegrityError, connection, transaction
from django.utils import timezone
from standardwebhooks import Webhook, WebhookVerificationError

from outbox import api
from outbox.messages import emitting, storing
from outbox.models import Message
from outbox.transport.signing import new_secret
from tests.host.models import Invoice
from tests.support.helpers import emit, emit_numbers, fresh, in_background, numbers, race, remote
from tests.support.processes import PATIENCE, until


def test_emit_writes_one_row_and_touches_no_network(crm):
    with transaction.atomic():
        message = emit()
    assert list(Message.objects.owed()) == [message]
    assert crm.requests == []


def test_a_rollback_sends_nothing(crm):
    with transaction.atomic():
        emit()
        transaction.set_rollback(True)
    assert api.flush() == {}
    assert (Message.objects.count(), crm.requests) == (0, [])


def test_a_message_is_posted_as_json_with_the_token(crm, declare):
    declare(URL=crm.url + "/v1/", TOKEN="s3cret\n")
    payload = {"sum": Decimal("1.10"), "on": date(2030, 1, 2), "id": uuid.UUID(int=1), "name": "Zoë"}
    api.emit("crm", "/hook?a=b c", payload)
    assert api.flush() == {"delivered": 1}
    [request] = crm.requests
    assert (request.method, request.path) == ("POST", "/v1/hook?a=b%20c")
    assert request.headers["Content-Type"] == "application/json"
    assert request.headers["Authorization"] == "Bearer s3cret"
    assert request.json() == {"sum": "1.10", "on": "2030-01-02", "id": str(uuid.UUID(int=1)), "name": "Zoë"}


def test_basic_auth_is_sent_and_nothing_without_credentials(crm, declare):
    emit()
    api.flush()
    declare(USERNAME="zoë", PASSWORD="a b")
    emit()
    api.flush()
    assert [request.headers["Authorization"] for request in crm.requests] == [None, "Basic em/DqzphIGI="]


@pytest.mark.parametrize("body", [b"", b"\x00\xff not json", bytearray(b"[1]"), memoryview(b"[2]")])
def test_bytes_are_sent_as_they_are(crm, body):
    api.emit("crm", "/hook", body)
    api.flush()
    assert crm.requests[0].body == bytes(body)


def test_every_attempt_sends_the_same_bytes_and_id(crm, clock):
    payload = {"n": 1}
    message = api.emit("crm", "/hook", payload)
    payload["n"] = 2
    crm.script(500)
    api.flush()
    clock.shift(40)
    api.flush()
    sent = [(each.body, each.headers["webhook-id"], each.headers["Idempotency-Key"]) for each in crm.requests]
    assert sent == [(b'{"n":1}', message.webhook_id, message.webhook_id)] * 2


@pytest.mark.parametrize("key", ["a.b.c", "line\r\nX-Evil: 1", "ключ 🔑", "k" * 255, 7, uuid.UUID(int=3)])
def test_the_id_is_safe_in_a_header_whatever_the_key(crm, key):
    assert emit(key=key).key == str(key)
    api.flush()
    assert re.fullmatch(r"[A-Za-z0-9_]+", crm.requests[0].headers["webhook-id"])
    assert crm.requests[0].headers["X-Evil"] is None


def test_each_signing_secret_signs(crm, declare):
    old, new = new_secret(), new_secret()
    declare(SIGNING_SECRETS=[new, old])
    api.emit("crm", "/hook", {"name": "Zoë"}, key="a.b")
    api.flush()
    [request] = crm.requests
    for secret in (old, new):
        assert Webhook(secret).verify(request.body, dict(request.headers)) == {"name": "Zoë"}
    with pytest.raises(WebhookVerificationError):
        Webhook(new_secret()).verify(request.body, dict(request.headers))


def test_a_repeated_key_returns_the_first_row_and_changes_nothing(crm, caplog):
    first = emit(1, key="k")
    assert emit(1, key="k") == first
    assert not caplog.records
    again = emit(2, key="k", priority=9)
    assert (again, bytes(again.body), again.priority) == (first, b'{"n":1}', 0)
    assert [(record.event, record.levelname) for record in caplog.records] == [("message.repeat_differs", "WARNING")]
    api.flush()
    assert emit(1, key="k").state == "delivered"
    api.flush()
    assert numbers(crm) == [1]


def test_keys_are_per_remote_and_no_key_is_a_fresh_one(crm, declare):
    declare("erp", URL=crm.url)
    assert len({emit(key="k"), emit(key="k", remote="erp"), emit(key="K"), emit(), emit()}) == 5


def test_another_apps_key_cannot_collide_with_an_applications(crm):
    ours = emit(key="guid")
    [theirs] = storing.store(remote(), [emitting.draft("/hook", {}, key="guid")], namespace="escrow")
    assert theirs != ours
    assert emit(key="guid") == ours


def test_racing_callers_share_one_row_and_keep_their_transactions(crm):
    def call():
        with transaction.atomic():
            message = emit(key="k")
            Invoice.objects.create(notice=message)
        return message.pk

    assert len(set(race(*[call] * 8))) == 1
    assert (Message.objects.count(), Invoice.objects.count()) == (1, 8)


def test_batches_with_the_same_keys_and_streams_in_opposite_orders_do_not_deadlock(crm):
    for turn, streams in enumerate([False, True] * 2):
        batch = [
            {"path": "/", "payload": n, "key": f"{turn}-{n}", "stream": n % 50 if streams else None} for n in range(600)
        ]
        forward, backward = race(*(partial(api.emit_many, "crm", each) for each in (batch, batch[::-1])))
        assert forward == backward[::-1]
    assert Message.objects.count() == 2400


@pytest.mark.only_on("postgres")
def test_emit_locks_its_stream_until_commit(crm):
    emit(0, stream="other")
    emitted, commit = threading.Event(), threading.Event()

    def slow_caller():
        with transaction.atomic():
            emit(1, stream="s")
            emitted.set()
            commit.wait(PATIENCE)

    def someone_waits():
        with connection.cursor() as cursor:
            cursor.execute("SELECT count(*) FROM pg_locks WHERE NOT granted")
            return cursor.fetchone()[0]

    with in_background(slow_caller):
        emitted.wait(PATIENCE)
        with in_background(lambda: emit(2, stream="s")):
            until(someone_waits)
            assert api.flush() == {"delivered": 1}
            commit.set()
    api.flush()
    assert numbers(crm) == [0, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"key": ""}, "key is empty"),
        ({"key": "  "}, "key is empty"),
        ({"key": "k" * 256}, "over the limit of 255"),
        ({"key": "a\0b"}, "NUL"),
        ({"key": 1.5}, "not float"),
        ({"stream": ""}, "stream is empty"),
        ({"payload": b"x" * (1024 * 1024 + 1)}, "1,048,577 bytes, over OUTBOX"),
        ({"payload": [float("nan")]}, "NaN"),
        ({"payload": [Decimal("Infinity")]}, "Infinity"),
        ({"payload": {"a": {1, 2}}}, "set is not JSON serializable"),
        ({"payload": "\ud800"}, "surrogate"),
        ({"payload": reduce(lambda inner, _: [inner], range(200_000), [])}, "nested too deeply"),
        ({"priority": "high"}, "priority"),
        ({"priority": 2**40}, "priority"),
        ({"not_before": datetime(2030, 1, 1)}, "no time zone"),
        ({"not_before": 60}, "must be a datetime"),
        ({"path": "https://elsewhere.example/"}, "not a URL"),
        ({"path": None}, "must be text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_raises_with_its_cause_and_leaves_the_transaction_usable(crm, arguments, cause):
    with transaction.atomic():
        with pytest.raises(api.InvalidMessage, match=cause):
            api.emit("crm", **{"path": "/hook", "payload": {}} | arguments)
        emit()
    assert Message.objects.count() == 1


def test_the_payload_limit_is_a_setting(crm, settings):
    settings.OUTBOX = settings.OUTBOX | {"MAX_PAYLOAD_BYTES": 4}
    assert api.emit("crm", "/", b"1234")
    with pytest.raises(api.InvalidMessage, match="5 bytes"):
        api.emit("crm", "/", b"12345")


def test_emit_many_keeps_order_and_merges_repeats(crm, declare):
    declare(CONCURRENCY=1)
    known = emit(0, key="z")
    keys = ["y", "z", None, "a", "y"]
    rows = api.emit_many("crm", ({"path": "/", "payload": {"n": n}, "key": key} for n, key in enumerate(keys, 1)))
    assert (rows[1], rows[4]) == (known, rows[0])
    api.flush()
    assert numbers(crm) == [0, 1, 3, 4]
    assert api.emit_many("crm", []) == []


@pytest.mark.parametrize(
    ("bad", "cause"),
    [({"path": "/"}, "payload is missing"), ({"path": "/", "payload": 1, "kye": 1}, "'kye'"), ((1, 2), "mapping")],
)
def test_emit_many_writes_all_or_nothing(crm, bad, cause):
    with pytest.raises(api.InvalidMessage, match=rf"messages\[1\].*{cause}"):
        api.emit_many("crm", [{"path": "/", "payload": 1}, bad])
    assert not Message.objects.exists()


def test_not_before_delays_a_message(crm, clock):
    emit(not_before=timezone.now() + timedelta(hours=1))
    clock.shift(3500)
    assert api.flush() == {}
    clock.shift(101)
    assert api.flush() == {"delivered": 1}


def test_messages_work_with_use_tz_off(crm, settings, clock):
    settings.USE_TZ = False
    message = emit(not_before=datetime.now(UTC) + timedelta(seconds=100))
    crm.script(500)
    results = []
    for seconds in (90, 11, 20, 20):
        clock.shift(seconds)
        results.append(api.flush())
    assert results == [{}, {"failed": 1}, {}, {"delivered": 1}]
    assert timezone.is_naive(fresh(message).finished_at)


@pytest.mark.parametrize(
    "changes", [{"state": "delivered"}, {"state": "parked"}, {"due_at": None}, {"body": None}, {"line": ""}]
)
def test_the_database_refuses_a_message_in_an_impossible_state(crm, changes):
    emit_numbers(1)
    with pytest.raises(IntegrityError):
        Message.objects.update(**changes)


def columns(message):
    return {field.attname: getattr(message, field.attname) for field in Message._meta.concrete_fields}


@pytest.mark.parametrize("use_tz", [True, False])
@pytest.mark.parametrize("options", [{}, {"key": "Zoë's %s \\ \U0001f4e6"}, {"stream": 1, "priority": -2}], ids=len)
def test_the_row_that_is_returned_is_the_row_that_is_stored(crm, settings, options, use_tz):
    settings.USE_TZ = use_tz
    members = {"path": "/é?a=%20", "payload": bytes(range(256)), "not_before": timezone.now() + timedelta(days=1)}
    # The first makes the remote's row.
    for write in [lambda: api.emit("crm", **members, **options)] * 2 + [
        lambda: api.emit_many("crm", [members | options])[0]
    ]:
        with transaction.atomic():
            message = write()
        stored = Message.objects.get()
        stored.body = bytes(stored.body)
        assert (columns(message), message.remote.name, message._state.adding) == (columns(stored), "crm", False)
        Message.objects.all().delete()


def test_the_usual_emit_is_one_statement(crm, django_assert_num_queries):
    emit()
    with transaction.atomic(), django_assert_num_queries(2):
        emit()
        emit(key="fresh")


@transaction.atomic
def test_a_remote_that_has_had_messages_is_checked_again_at_each_emit(crm, settings, tmp_path):
    api.save_remote("kept", actor="test", url=crm.url)
    for name in ("crm", "kept"):
        assert api.emit(name, "/", {})
        api.set_mode(name, "off", actor="test")
        assert api.emit(name, "/", {}) is None
        api.set_mode(name, "paused", actor="test")
        assert api.emit(name, "/", {})
    api.save_remote("kept", actor="test", url=tmp_path.as_uri())
    settings.OUTBOX = {"REMOTES": {"crm": {"URL": tmp_path.as_uri()}}}
    for name in ("crm", "kept"):
        with pytest.raises(api.InvalidMessage, match="holds files"):
            api.emit(name, "/", {})
    settings.OUTBOX = {}
    for name in ("crm", "a\0", None):
        with pytest.raises(api.UnknownRemote):
            api.emit(name, "/", {})
    assert Message.objects.count() == 4


def test_repeats_are_merged_across_statements(crm, monkeypatch):
    monkeypatch.setattr(storing, "BATCH_BYTES", 2)
    rows = api.emit_many("crm", [{"path": "/", "payload": n, "key": key} for n, key in enumerate("cabacdb")])
    assert [bytes(row.body) for row in rows] == [b"0", b"1", b"2", b"1", b"0", b"5", b"2"]
    assert list(Message.objects.order_by("pk").values_list("key", flat=True)) == list("cabd")


def test_ids_are_valid_uuids_that_grow_with_time(crm, clock):
    uids = []
    for _ in range(20):
        uids.append(emit().uid)
        clock.shift(0.002)
    assert (uids, {(uid.version, uid.variant) for uid in uids}) == (sorted(set(uids)), {(7, uuid.RFC_4122)})
