from contextlib import ExitStack
from datetime import datetime

import pytest
from django.db import connection, transaction
from django.db.models import F
from django.db.models.signals import post_save, pre_delete
from django.test.utils import CaptureQueriesContext
from standardwebhooks import Webhook

from outbox.api import InvalidArgument
from outbox.core import clock as time
from outbox.core import sql
from outbox.models import Message, Remote
from outbox.monitoring import retention
from outbox.webhooks import api, testing
from outbox.webhooks.models import Event
from outbox.webhooks.testing import drain
from tests.host.models import Member
from tests.support.helpers import in_background, race
from tests.support.processes import until
from tests.webhooks.conftest import add, numbers, publish


def test_an_event_arrives_as_standard_webhooks_has_it(customer):
    publish(1)
    drain()
    [request] = customer.requests
    body = Webhook(customer.endpoint.secret).verify(request.body, dict(request.headers))
    assert (request.path, list(body), body["type"]) == ("/hook", ["type", "timestamp", "data"], "invoice.paid")
    assert body["data"] == {"n": 1}
    assert abs((datetime.fromisoformat(body["timestamp"]) - time.now()).total_seconds()) < 60


def test_it_goes_only_to_the_tenants_endpoints_that_want_it(events, receiver):
    for pattern in ("*", "invoice.*", "invoice.line.*", "invoice.paid", "invoices", "user.*"):
        add(f"{receiver.url}/{pattern}", events=[pattern])
    add(f"{receiver.url}/other", tenant="Acme")
    for name in ("invoice.paid", "invoice.line.added", "invoices"):
        api.publish("acme", name, {"n": 1})
    drain()
    assert sorted(f"{each.json()['type']} {each.path}" for each in receiver.requests) == [
        *("invoice.line.added /*", "invoice.line.added /invoice.*", "invoice.line.added /invoice.line.*"),
        *("invoice.paid /*", "invoice.paid /invoice.*", "invoice.paid /invoice.paid"),
        *("invoices /*", "invoices /invoices"),
    ]
    assert len({each.headers["webhook-id"] for each in receiver.requests}) == 8


def test_a_rollback_leaves_nothing(customer):
    with transaction.atomic():
        publish(key="k", stream="s")
        transaction.set_rollback(True)
    assert (Event.objects.count(), Message.objects.count()) == (0, 0)


def test_the_queries_are_as_many_for_many_endpoints_as_for_one(customer, settings):
    def queries(key):
        with transaction.atomic(), CaptureQueriesContext(connection) as captured:
            publish(key=key, stream="s")
        return len(captured)

    for_one = queries("first")
    settings.OUTBOX |= {"MAX_ENDPOINTS": 600}
    with transaction.atomic():
        for _ in range(520):
            add(customer.url)
    assert (queries("second"), Message.objects.count()) == (for_one, 522)


def test_a_repeated_key_does_nothing_even_for_a_newer_endpoint_or_in_a_race(customer):
    first, *others = race(*[lambda: publish(1, key=42, stream="s")] * 3)
    add(customer.url)
    assert [*others, publish(2, key="42")] == [first] * 3
    assert publish(3, tenant="other", key=42) != first
    drain()
    assert numbers(customer) == [1]


def test_a_stream_keeps_its_order_at_each_endpoint_and_one_does_not_hold_up_another(customer, receiver, clock):
    add(receiver.url)
    customer.script(500)
    for number in range(4):
        publish(number, stream="invoice 1")
    drain()
    assert numbers(receiver) == [0, 1, 2, 3]
    clock.shift(6)
    drain()
    assert numbers(customer) == [0, 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: api.publish("acme", "invoice.payed", {}), api.UnknownEvent, "Did you mean 'invoice.paid'"),
        (lambda: api.publish("acme", None, {}), api.UnknownEvent, "no event named None"),
        (lambda: publish("1"), api.InvalidEvent, "at data.n: '1' is not of type 'integer'"),
        (lambda: publish(float("nan")), api.InvalidEvent, "NaN"),
        (lambda: api.publish("acme", "invoices", "x" * 2**20), api.InvalidEvent, "MAX_PAYLOAD_BYTES"),
        (lambda: publish(key=""), api.InvalidEvent, "key is empty"),
        (lambda: publish(tenant=" "), InvalidArgument, "tenant must be from 1"),
        (lambda: publish(tenant=Member()), InvalidArgument, "not Member"),
        (lambda: api.register_event("invoice.*"), api.InvalidEvent, "joined by '.'"),
        (lambda: api.register_event("invoices", description="Other"), api.InvalidEvent, "already registered"),
        (lambda: api.register_event("a", schema={"type": "thing"}), api.InvalidEvent, "not a JSON Schema"),
        (lambda: api.register_event("a", schema={"type": "array"}, example={}), api.InvalidEvent, "example of a"),
        (lambda: api.register_event("a", schema={"$ref": "#/no"}, example={}), api.InvalidEvent, "not in it"),
        (lambda: api.publish_changes(Member, "m", tenant="email", fields="email"), api.InvalidEvent, "List the"),
        (lambda: api.publish_changes(Member, "m", tenant="email", fields=["groups"]), api.InvalidEvent, "no field"),
        (lambda: api.publish_changes(Member, "m", tenant="shop", fields=["id"]), api.InvalidEvent, "a lookup on"),
    ],
)
def test_a_mistake_is_an_error_at_the_call_and_leaves_the_transaction_whole(customer, call, error, cause):
    with transaction.atomic():
        with pytest.raises(error, match=cause):
            call()
        assert not Event.objects.exists()


@pytest.mark.only_on("postgres")
def test_an_endpoint_that_is_deleted_during_a_publish_does_not_break_the_callers_commit(customer):
    with transaction.atomic():
        publish()
        with in_background(lambda: api.delete_endpoint(customer.endpoint, actor="ada")) as deleting:
            deleting.result(30)
    drain(housekeeping=True), retention.prune()
    assert (customer.requests, Remote.objects.count()) == ([], 0)


@pytest.mark.only_on("postgres")
def test_a_recovery_waits_for_a_publish_that_found_the_endpoint_disabled(customer):
    def enable():
        return api.enable_endpoint(customer.endpoint, actor="ada", recover_since=customer.endpoint.created_at)

    Remote.objects.update(mode="off")
    with ExitStack() as stack:
        with transaction.atomic():
            publish()
            enabling = stack.enter_context(in_background(enable))
            until(lambda: sql.run("SELECT 1 FROM pg_locks WHERE NOT granted"))
        assert enabling.result(30) == 1


@pytest.fixture
def disconnecting():
    yield
    for signal in (post_save, pre_delete):
        signal.disconnect(sender=Member, dispatch_uid="webhooks member")


def test_a_models_changes_are_published_with_only_the_named_fields(events, disconnecting):
    for _ in range(2):
        api.publish_changes(Member, "member", tenant="email", fields=["id", "is_staff"])
    member = Member.objects.create(email="a@example.com", password="secret")
    pk, member.is_staff = str(member.pk), ~F("is_staff")
    member.save(update_fields=["password"])
    member.save()
    member.delete()
    Member.objects.create(email="")
    assert [(each.tenant, each.type, each.data, each.stream) for each in testing.published()] == [
        ("a@example.com", f"member.{verb}", {"id": pk, "is_staff": is_staff}, f"member:{pk}")
        for verb, is_staff in (("created", True), ("updated", False), ("deleted", False))
    ]


def test_a_stale_instance_does_not_send_its_row_to_the_tenant_that_it_used_to_have(events, disconnecting):
    member = Member.objects.create(email="old@example.com")
    api.publish_changes(Member, "member", tenant=lambda row: row.email, fields=["email", "is_staff"])
    Member.objects.update(email="new@example.com")
    member.save(update_fields=["is_staff"])
    member.delete()
    assert [(each.tenant, each.data["email"]) for each in testing.published()] == [("new@example.com",) * 2] * 2


def test_a_lookup_that_finds_one_tenant_twice_publishes_once(events, disconnecting):
    member = Member.objects.create(email="a@example.com")
    member.groups.create(name="One"), member.groups.create(name="Two")
    api.publish_changes(Member, "member", tenant="groups__user__email", fields=["id"])
    member.save()
    testing.assert_published("a@example.com", "member.updated")


def test_the_test_helpers_say_what_was_published(events, settings):
    settings.OUTBOX = {}
    with testing.subscribed("acme", ["invoice.*"]) as customer:
        event = publish(1)
        drain()
    assert (numbers(customer), testing.assert_published("acme", "invoice.paid", {"n": 1})) == ([1], event)
    testing.assert_not_published("other")
    with pytest.raises(AssertionError, match=r"found 0\. Published:\n  acme invoice.paid {'n': 1}"):
        testing.assert_published("acme", data={"n": 2})
    with pytest.raises(AssertionError, match="found 1"):
        testing.assert_not_published(type="invoice.paid")


def test_retention_takes_the_payload_first_and_the_key_much_later(customer, clock):
    first = publish(1, key="k")
    drain()
    clock.shift(31 * 86_400)
    retention.prune()
    assert (publish(2, key="k").data, publish(2, key="k")) == (None, first)
    clock.shift(365 * 86_400)
    retention.prune()
    assert publish(3, key="k").data == {"n": 3}
