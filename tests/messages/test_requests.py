"""What `emit` stores of a request: its method, headers, content type, trace context and times."""

import enum
import io
import tracemalloc
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import reduce

import pytest
from asgiref.sync import async_to_sync
from django.core.management import CommandError
from django.db import transaction
from django.http import QueryDict
from django.utils import timezone
from opentelemetry.sdk.trace import TracerProvider

from outbox import api
from outbox.models import AuditEntry, Message
from outbox.monitoring import retention
from outbox.testing import assert_emitted, assert_not_emitted
from tests.support.helpers import command, emit, fresh, numbers
from tests.support.pages import act, row_url

pytestmark = pytest.mark.usefixtures("crm")

FORM = "application/x-www-form-urlencoded"
JSON = "application/json"
MESSAGES = "/office/outbox/message/"
Colour = enum.Enum("Colour", {"RED": "red"}, type=str)


def request_of(message):
    row = fresh(message)
    return row.method, row.content_type, bytes(row.body), row.headers


def after(seconds):
    return timezone.now() + timedelta(seconds=seconds)


def expire(message):
    over = {"state": "expired", "line": "", "due_at": None, "finished_at": after(0), "expires_at": after(-1)}
    Message.objects.filter(pk=message.pk).update(**over)


CASES = [
    ({"payload": None}, ("POST", JSON, b"null", None)),
    ({"payload": b"", "headers": {}}, ("POST", JSON, b"", None)),
    ({"payload": "é"}, ("POST", JSON, '"é"'.encode(), None)),
    ({"payload": None, "method": "delete"}, ("DELETE", "", b"", None)),
    ({"payload": None, "content_type": ""}, ("POST", "", b"", None)),
    ({"payload": "é", "content_type": "text/plain"}, ("POST", "text/plain", "é".encode(), None)),
    ({"payload": b"\xff", "method": "PUT", "content_type": "image/png"}, ("PUT", "image/png", b"\xff", None)),
    ({"payload": [], "content_type": "application/a+json; v=1"}, ("POST", "application/a+json; v=1", b"[]", None)),
    ({"payload": 1, "headers": {"If-Match": ' "7" ', "X-N": 5}}, ("POST", JSON, b"1", {"If-Match": '"7"', "X-N": "5"})),
]


@pytest.mark.parametrize("stream", [None, "s"])
def test_a_request_is_stored_alike_by_emit_and_emit_many(stream):
    with transaction.atomic():
        one_by_one = [api.emit("crm", "/a", stream=stream, **given) for given, _ in CASES]
    together = api.emit_many("crm", [{"path": "/a", "stream": stream, **given} for given, _ in CASES])
    assert [*map(request_of, one_by_one)] == [*map(request_of, together)] == [stored for _, stored in CASES]
    assert Message.objects.filter(headers__isnull=False).count() == 2


@pytest.mark.parametrize(
    ("payload", "body"),
    [
        ({"a b": "é&=+", "n": 5, "ok": True, "no": None}, "a+b=%C3%A9%26%3D%2B&n=5&ok=true"),
        ({"items": [{"id": "p"}, {"id": "q"}], "meta": {7: False}}, "items[0][id]=p&items[1][id]=q&meta[7]=false"),
        ({"sum": Decimal("1.10"), "on": date(2030, 1, 2), Colour.RED: Colour.RED}, "sum=1.10&on=2030-01-02&red=red"),
        ({"expand[]": "x", "cleared": "", "empty": {}}, "expand[]=x&cleared="),
        ([("to", "a"), ("to", "b")], "to=a&to=b"),
        (QueryDict("to=a&to=b"), "to=a&to=b"),
        ("a=%20", "a=%20"),
    ],
)
def test_a_form_is_encoded_with_nested_names(payload, body):
    message = api.emit("crm", "/a", payload, content_type=FORM)
    assert request_of(message)[2] == body.replace("[", "%5B").replace("]", "%5D").encode()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"method": "GET /x HTTP/1.1\r\n"}, "method must be a word"),
        ({"method": "connect"}, "CONNECT cannot be used"),
        ({"method": "GET"}, "GET has no body"),
        ({"content_type": "text/plain\r\nX: y"}, "content type must be like"),
        ({"content_type": "json"}, "content type must be like"),
        ({"content_type": ""}, "content type is empty"),
        ({"content_type": "text/xml"}, "must be bytes or text, not dict"),
        ({"content_type": "text/xml; charset=latin-1", "payload": "é"}, "give bytes for another charset"),
        ({"content_type": FORM, "payload": [1]}, "mapping or a list of pairs"),
        ({"content_type": FORM, "payload": {"a": [None]}}, "holds None"),
        ({"content_type": FORM, "payload": {"a": {"b][c": 1}}}, "has a bracket"),
        ({"content_type": FORM, "payload": {"a": {1}}}, "'a' is a set"),
        ({"content_type": FORM, "payload": {"a": float("nan")}}, "NaN"),
        ({"content_type": FORM, "payload": {"a": "\ud800"}}, "lone surrogate"),
        ({"content_type": FORM, "payload": reduce(lambda inner, _: {"a": inner}, range(40), 1)}, "more than 32 deep"),
        ({"headers": "X: y"}, "must be a mapping"),
        ({"headers": {"X": "secret\r\nY: z"}}, "no line break, in X"),
        ({"headers": {"X": "secret\n"}}, "no line break, in X"),
        ({"headers": {"X": "secreté"}}, "printable ASCII"),
        ({"headers": {"X: secret": "z"}}, "names such as"),
        ({"headers": {"X": ""}}, "a value for X"),
        ({"headers": {"X": None}}, "not NoneType"),
        ({"headers": {"X": "a", "x": "b"}}, "x twice"),
        ({"headers": {"Webhook-Signature": "secret"}}, "identify and sign"),
        ({"headers": {"idempotency-key": "secret"}}, "identify and sign"),
        ({"headers": {"Transfer-Encoding": "chunked"}}, "framing"),
        ({"headers": {"HOST": "secret"}}, "framing"),
        ({"headers": {"Content-Type": "a/b"}}, "content type"),
        ({"headers": {"authorization": "secret"}}, "belong to the remote"),
        ({"headers": {"X": "secret" * 2000}}, "8,000 characters"),
        ({"headers": {f"X{n}": n for n in range(51)}}, "at most 50"),
        ({"expires_at": datetime(2030, 1, 1)}, "expires_at has no time zone"),
        (dict.fromkeys(("expires_at", "not_before"), datetime(2030, 1, 1, tzinfo=UTC)), "later than not_before"),
    ],
)
def test_a_bad_request_is_refused_by_its_cause(given, cause):
    with pytest.raises(api.InvalidMessage, match=cause) as raised:
        api.emit("crm", "/a", **{"payload": {"n": 1}} | given)
    assert ("secret" in str(raised.value), Message.objects.count()) == (False, 0)


@pytest.mark.parametrize("content_type", [JSON, FORM])
@pytest.mark.parametrize("leaf", [[], "a" * 1000])
def test_a_small_structure_that_would_encode_to_gigabytes_is_refused_early(settings, content_type, leaf):
    settings.OUTBOX |= {"MAX_PAYLOAD_BYTES": 10_000}
    payload = {"a": reduce(lambda inner, _: [inner] * 100, range(20), leaf)}
    with pytest.raises(api.InvalidMessage, match="MAX_PAYLOAD_BYTES"):
        api.emit("crm", "/a", payload, content_type=content_type)


def test_headers_are_frozen_and_a_repeat_with_others_is_logged(caplog):
    headers = {"X": "1"}
    first = emit(key="k", headers=headers)
    headers["X"] = "2"
    assert (first.headers, emit(key="k", headers={"X": "1"}), "repeat_differs" in caplog.text) == (
        {"X": "1"},
        first,
        False,
    )
    assert (emit(key="k", headers=headers).headers, "repeat_differs" in caplog.text) == ({"X": "1"}, True)


def test_the_callers_trace_context_is_kept():
    with TracerProvider(shutdown_on_exit=False).get_tracer("shop").start_as_current_span("checkout") as span:
        traced = emit()
    context = span.get_span_context()
    assert fresh(traced).traceparent.startswith(f"00-{context.trace_id:032x}-{context.span_id:016x}-")
    assert fresh(emit()).traceparent == ""


def test_aemit_queues_a_message():
    message = async_to_sync(api.aemit)("crm", "/a", None, method="DELETE", key="k")
    assert Message.objects.get(key="k", method="DELETE") == message


def test_the_test_helpers_match_a_request():
    when = after(60)
    message = api.emit(
        "crm", "/a", {"a": 1, "b": [2]}, content_type=FORM, headers={"X": "1", "Y": "2"}, expires_at=when
    )
    removal = api.emit("crm", "/a", None, method="DELETE")
    assert assert_emitted("crm", "/a", {"b": [2], "a": 1}, headers={"x": 1}, expires_at=when) == message
    assert assert_emitted("crm", payload=None, method="delete") == removal
    assert_not_emitted(headers={"X": "2"})
    assert_not_emitted(payload={"a": 2, "b": [2]})


def test_headers_count_as_payload(client, staff, clock):
    message = emit(headers={"X-Customer": "<ada>"})
    api.flush()
    for permissions, is_shown in ((["view_message"], False), (["view_message", "view_payload"], True)):
        staff(*permissions)
        assert ("X-Customer: &lt;ada&gt;" in client.get(row_url(message)).content.decode()) is is_shown
        assert (b"<ada>" in client.get(f"{MESSAGES}export.csv").getvalue()) is is_shown
    clock.shift(31 * 86_400)
    retention.prune()
    assert Message.objects.filter(headers__isnull=True, body__isnull=True).count() == 1


def test_a_rescheduled_message_waits_with_its_stream_and_can_be_brought_forward(crm, clock):
    first, _ = emit(1, stream="s"), emit(2, stream="s")
    when = after(3600)
    assert api.reschedule(first, when, actor="ada", reason="Later") == 1
    assert (api.flush(), api.retry(first, actor="ada")) == ({}, 0)
    assert AuditEntry.objects.about(first).get().detail == {"was": "pending", "not_before": when.isoformat()}
    api.reschedule(first, after(60), actor="ada")
    clock.shift(61)
    assert (api.flush(), numbers(crm)) == ({"delivered": 2}, [1, 2])
    assert api.reschedule(Message.objects.all(), when, actor="ada") == 0


def test_rescheduling_revives_a_parked_message_and_the_past_means_now(crm):
    crm.script(410)
    parked, scheduled = emit(1), emit(2, not_before=after(3600))
    api.flush()
    assert api.reschedule(Message.objects.all(), datetime.min.replace(tzinfo=UTC), actor="ada") == 2
    assert (fresh(parked).attempts, fresh(scheduled).is_scheduled, api.flush()) == (0, False, {"delivered": 2})


def test_nothing_is_rescheduled_past_its_expiry():
    emit(), emit(key="code", expires_at=after(60))
    with pytest.raises(api.InvalidMessage, match="'code' expires at"):
        api.reschedule(Message.objects.all(), after(61), actor="ada")
    assert api.flush() == {"delivered": 2}


def test_staff_reschedule_in_the_admin_and_by_command(client, root):
    message = emit(key="k")
    act(client, MESSAGES, "reschedule", message, confirmed="1", not_before="2099-01-31T14:00")
    assert fresh(message).due_at == timezone.make_aware(datetime(2099, 1, 31, 14))
    assert command("outbox", "reschedule", "k", "--not-before", "2098-01-01T00:00Z") == "1 rescheduled.\n"
    assert fresh(message).due_at == datetime(2098, 1, 1, tzinfo=UTC)


def test_an_expired_message_is_listed_and_is_replayed_only_by_name(client, root):
    expire(message := emit(key="code"))
    assert list(client.get(f"{MESSAGES}?state__exact=expired").context["cl"].result_list) == [message]
    assert "so it was given up" in client.get(row_url(message)).content.decode()
    assert command("outbox", "replay", "--since", "2000-01-01", "--remote", "crm") == "0 owed again.\n"
    assert command("outbox", "replay", "code") == "1 owed again.\n"
    assert (fresh(message).expires_at, api.flush()) == (None, {"delivered": 1})


@pytest.mark.parametrize(
    ("arguments", "stored"),
    [
        (
            ["", "--method", "delete", "--header", "A: b:c", "--header", "D:e"],
            ("DELETE", "", b"", {"A": "b:c", "D": "e"}),
        ),
        (["null", "--method", "GET"], ("GET", "", b"", None)),
        (["null"], ("POST", JSON, b"null", None)),
        (['{"a": 1.10}', "--content-type", FORM], ("POST", FORM, b"a=1.10", None)),
        (["a=1", "--content-type", FORM], ("POST", FORM, b"a=1", None)),
        (["-", "--content-type", "image/png"], ("POST", "image/png", b"\xff\0\n", None)),
    ],
)
def test_the_command_takes_a_request(monkeypatch, arguments, stored):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xff\0\n")))
    command("outbox", "emit", "crm", "/a", *arguments, "--expires-at", "2099-01-01T00:00Z")
    assert request_of(Message.objects.get(expires_at=datetime(2099, 1, 1, tzinfo=UTC))) == stored


@pytest.mark.only_on("sqlite")
def test_the_command_streams_lines_and_still_queues_all_or_none(tmp_path, monkeypatch):
    monkeypatch.setattr("outbox.messages.storing.BATCH_BYTES", 100_000)
    file = tmp_path / "many.jsonl"
    file.write_text(f'"{"a" * 50_000}"\n' * 200 + "{")
    with pytest.raises(CommandError, match="Line 201"):
        command("outbox", "emit", "crm", "/a", f"@{file}")
    file.write_text(file.read_text()[:-1])
    tracemalloc.start()
    try:
        assert command("outbox", "emit", "crm", "/a", f"@{file}") == "Queued 200.\n"
        assert tracemalloc.get_traced_memory()[1] < file.stat().st_size / 2
    finally:
        tracemalloc.stop()
    file.write_text("[" * 5_000_000)
    with pytest.raises(CommandError, match="line 1 is over 1,048,576 bytes"):
        command("outbox", "emit", "crm", "/a", f"@{file}")
    assert Message.objects.count() == 200
