"""What goes on the wire for any request, and when a message expires."""

from datetime import timedelta

import pytest
from django.utils import timezone
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from outbox import api
from outbox.testing import Receiver, Response
from tests import clocks
from tests.support.helpers import emit, fresh, numbers

clock = clocks.clock

FORM = "application/x-www-form-urlencoded"


@pytest.mark.parametrize(
    ("payload", "options", "sent"),
    [
        ({"a": 1}, {}, ("POST", "application/json", "7", b'{"a":1}')),
        ({"a": "b c"}, {"content_type": FORM, "method": "PUT"}, ("PUT", FORM, "5", b"a=b+c")),
        (b"\0\xff", {"content_type": "image/png", "method": "PATCH"}, ("PATCH", "image/png", "2", b"\0\xff")),
        (None, {"method": "DELETE"}, ("DELETE", None, None, b"")),
        (None, {"method": "GET"}, ("GET", None, None, b"")),
        (None, {"method": "PUT"}, ("PUT", None, "0", b"")),
    ],
)
def test_a_request_is_sent_as_it_was_emitted(crm, declare, payload, options, sent):
    declare(HEADERS={"X-Key": "remote's", "X-Version": "1"})
    api.emit("crm", "/x", payload, headers={"x-version": "2"}, **options)
    assert api.flush() == {"delivered": 1}
    [request] = crm.requests
    assert (request.method, request.headers["Content-Type"], request.headers["Content-Length"], request.body) == sent
    assert (request.headers["X-Key"], request.headers.get_all("X-Version")) == ("remote's", ["2"])


def test_a_refused_token_spends_no_attempt(crm, declare):
    with Receiver(Response(body={"access_token": "a-token"})) as issuer:
        declare(OAUTH2={"TOKEN_URL": issuer.url, "CLIENT_ID": "me", "CLIENT_SECRET": "mine"}, CONCURRENCY=1)
        crm.script(200, 401)
        messages = [emit(0), emit(1)]
        assert (api.flush(), len(issuer.requests)) == ({"delivered": 2}, 2)
    assert [fresh(each).attempts for each in messages] == [1, 1]


@pytest.mark.parametrize("mode", ["active", "paused"])
def test_an_expired_message_is_given_up_and_frees_its_stream(crm, clock, mode):
    crm.script(500)
    first, _ = emit(0, stream="s", expires_at=timezone.now() + timedelta(seconds=10)), emit(1, stream="s")
    api.flush()
    api.set_mode("crm", mode, actor="ada")
    clock.shift(11)
    assert (api.flush()["expired"], fresh(first).state, fresh(first).last_error) == (1, "expired", "HTTP 500")
    api.set_mode("crm", "active", actor="ada"), api.flush()
    assert numbers(crm) == [0, 1]


def test_a_message_that_expires_during_a_run_is_not_sent(crm, declare, clock):
    declare(CONCURRENCY=1, TIMEOUT=300)
    crm.script(lambda request: clock.shift(100) or 200)
    emit(0), emit(1, expires_at=timezone.now() + timedelta(seconds=90)), emit(2)
    assert (api.flush(), numbers(crm)) == ({"delivered": 2, "expired": 1}, [0, 2])


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter.get_finished_spans


def test_each_attempt_is_a_span_in_the_callers_trace(crm, spans, settings):
    settings.OUTBOX |= {"ALLOWED_NETWORKS": ["127.0.0.0/8"]}
    api.save_remote("theirs", url=crm.url, guarded=True, actor="ada")
    crm.default = lambda request: 500 if request.json()["n"] else 200
    with trace.get_tracer("shop").start_as_current_span("checkout") as caller:
        ours, _ = emit(0), emit(1, remote="theirs")
    api.flush(), api.push_snapshot("crm", "/state", {"n": 0})
    sent = {request.json()["n"]: request.headers["traceparent"] for request in crm.requests[:2]}
    assert (sent, f"{caller.context.trace_id:032x}" in ours.traceparent) == ({0: ours.traceparent, 1: None}, True)
    attempts = sorted(
        (each.name, each.attributes["waybill.remote"], each.status.is_ok, each.parent and each.parent.span_id)
        for each in spans()[1:]
    )
    assert attempts == [
        ("waybill messages", "crm", True, caller.context.span_id),
        ("waybill messages", "theirs", False, caller.context.span_id),
        ("waybill snapshots", "crm", True, None),
    ]
