import json

import pytest
from django.core.management import CommandError
from standardwebhooks import Webhook

from outbox import api as outbox
from outbox import signals as outbox_signals
from outbox.core import clock as time
from outbox.core.budget import Budget
from outbox.core.leases import from_now
from outbox.models import Alert, Attempt, AuditEntry, Message, Remote
from outbox.monitoring import metrics, retention, status
from outbox.webhooks import actions, api, signals, upkeep
from outbox.webhooks.models import Endpoint
from outbox.webhooks.testing import drain
from tests import clocks
from tests.support.helpers import Gate, command, fresh, in_background, race
from tests.webhooks.conftest import add, numbers, publish, states

clock = clocks.clock

HOUR, DAY = 3600, 86_400


def test_an_endpoint_is_guarded_however_its_url_is_set_and_whatever_staffs_remotes_may_reach(customer, settings):
    endpoint = customer.endpoint
    outbox.save_remote(endpoint.public_id, url=customer.url + "/by-staff", actor="ada")
    with pytest.raises(outbox.InvalidRemote, match="cannot be changed"):
        outbox.rename_remote(endpoint.public_id, "other", actor="ada")
    settings.OUTBOX = {"ALLOWED_NETWORKS": ["127.0.0.0/8"]}
    for call in (
        lambda: add(customer.url),
        lambda: api.change_endpoint(endpoint, url=customer.url, actor="ada"),
        lambda: outbox.save_remote(endpoint.public_id, url=customer.url, actor="ada"),
    ):
        with pytest.raises(outbox.InvalidRemote, match=r"not a public address.*ENDPOINT_NETWORKS"):
            call()
    publish()
    drain()
    assert (customer.requests, "not a public address" in Attempt.objects.first().error) == ([], True)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"url": "file:///tmp/x"}, "url must start with https"),
        ({"url": ""}, "url is required"),
        ({"events": []}, "events must hold from 1"),
        ({"events": None}, "events must be a list"),
        ({"events": ["invoice.payed"]}, "matches no event; the closest is 'invoice.paid'"),
        ({"events": ["order.*"]}, "matches no event"),
        ({"description": "x" * 201}, "at most 200"),
        ({"secret": "whsec_c2hvcnQ="}, "at least 24 bytes"),
    ],
)
def test_a_bad_endpoint_is_refused_by_cause(events, receiver, values, cause):
    with pytest.raises(api.InvalidEndpoint, match=cause):
        api.add_endpoint("acme", **{"url": receiver.url, "events": "invoice.*, invoices"} | values, actor="ada")
    assert not Remote.objects.exists()


def test_a_tenants_limit_holds_in_a_race(customer, settings):
    def attempt():
        try:
            return bool(add(customer.url))
        except api.InvalidEndpoint as error:
            return str(error)

    settings.OUTBOX |= {"MAX_ENDPOINTS": 2}
    assert sorted(race(attempt, attempt, attempt), key=str) == [
        True,
        *["tenant already has the most endpoints allowed, 2."] * 2,
    ]
    assert add(customer.url, tenant=7).tenant == "7"


def test_a_new_url_gets_the_backlog_at_once(customer, receiver):
    customer.default = 404
    publish(1)
    drain()
    api.change_endpoint(customer.endpoint, url=receiver.url, events=["user.*"], description=" New ", actor="ada")
    publish(2)
    drain()
    endpoint = customer.endpoint
    assert (numbers(receiver), endpoint.url, endpoint.description) == ([1], receiver.url, "New")


def test_a_paused_endpoint_keeps_its_events_until_they_are_older_than_retention(customer, clock):
    assert api.pause_endpoint(customer.endpoint, actor="ada")
    publish(1)
    clock.shift(29 * DAY)
    drain()
    assert (customer.requests, fresh(customer.endpoint).state) == ([], "paused")
    clock.shift(2 * DAY)
    drain()
    assert fresh(customer.endpoint).disabled_reason == "paused"
    assert api.enable_endpoint(customer.endpoint, actor="ada", recover_since=customer.endpoint.created_at) == 1
    drain()
    assert numbers(customer) == [1]


def test_a_test_goes_to_one_endpoint_with_the_types_example(customer, receiver):
    add(receiver.url)
    api.send_test(customer.endpoint, actor="ada"), drain()
    api.send_test(customer.endpoint, "invoice.paid", actor="ada"), drain()
    sent = [(each.json()["type"], each.json()["data"]) for each in customer.requests]
    assert (sent, receiver.requests) == ([("webhook.test", {}), ("invoice.paid", {"n": 7})], [])


def test_the_old_secret_signs_for_a_day_and_expires_by_itself(customer, clock):
    def signers(*secrets):
        publish(), drain()
        request = customer.requests[-1]
        at = time.now().fromtimestamp(int(request.headers["webhook-timestamp"]), time.now().tzinfo)
        made = [Webhook(each).sign(request.headers["webhook-id"], at, request.body.decode()) for each in secrets]
        return request.headers["webhook-signature"].split() == made

    old, new = customer.endpoint.secret, api.rotate_secret(customer.endpoint, actor="ada")
    clock.shift(23 * HOUR), drain()
    assert (customer.endpoint.secret, signers(new, old)) == (new, True)
    clock.shift(2 * HOUR), drain()
    assert signers(new)
    assert signers(api.rotate_secret(customer.endpoint, actor="ada", overlap=0))
    assert new[6:] not in str(list(AuditEntry.objects.values()) + list(Remote.objects.values()))


def test_a_deleted_endpoint_is_sent_nothing_and_leaves_only_its_counts_and_its_audit_log(customer):
    publish(1), drain(), publish(2)
    api.delete_endpoint(customer.endpoint, actor="ada")
    publish(3), drain(), retention.prune()
    assert numbers(customer) == [1]
    assert [model.objects.count() for model in (Endpoint, Remote, Message, Attempt)] == [0, 0, 0, 0]
    assert b'waybill_attempts_total{kind="messages",outcome="done",remote="(customers)"} 1.0' in metrics.text()
    with pytest.raises(api.InvalidEndpoint, match="has been deleted"):
        api.send_test(customer.endpoint, actor="ada")


def test_retries_last_three_days_and_then_the_stream_goes_on(customer, clock):
    customer.default = lambda request: 200 if request.json()["data"]["n"] else 500
    start, _ = time.now(), (publish(0, stream="s"), publish(1, stream="s"))
    first = customer.endpoint.deliveries.earliest("pk")
    while due_at := fresh(first).due_at:
        clock.shift(max((due_at - time.now()).total_seconds(), 0))
        drain()
    assert 2.9 < (time.now() - start).total_seconds() / DAY < 3.4
    assert (states(customer.endpoint), fresh(customer.endpoint).state) == (["discarded", "delivered"], "active")
    customer.default = 200
    assert api.resend(customer.endpoint, first, actor="ada")
    drain()
    assert len({each.headers["webhook-id"] for each in customer.requests}) == 2
    assert states(customer.endpoint) == ["delivered"] * 2


@pytest.mark.parametrize("signal_is_lost", [False, True])
def test_a_410_disables_it_and_recovery_sends_what_it_missed_in_order(customer, heard, request, signal_is_lost):
    if signal_is_lost:
        outbox_signals.message_parked.disconnect(upkeep.disable_if_gone)
        request.addfinalizer(lambda: outbox_signals.message_parked.connect(upkeep.disable_if_gone))
    endpoint, disabled = customer.endpoint, heard(signals.endpoint_disabled)
    customer.script(200, 410)
    for number in range(3):
        publish(number, stream="s")
    outbox.flush()
    assert fresh(endpoint).state == ("active" if signal_is_lost else "disabled")
    drain(), publish(3, stream="s"), drain()
    assert [(each["endpoint"], each["endpoint"].disabled_reason) for each in disabled] == [(endpoint, "gone")]
    assert (numbers(customer), states(endpoint)) == ([0, 1], ["delivered", *["discarded"] * 3])
    with pytest.raises(api.InvalidEndpoint, match="enable it first"):
        api.recover(endpoint, endpoint.created_at, actor="ada")
    assert api.enable_endpoint(endpoint, actor="ada", recover_since=endpoint.created_at) == 3
    publish(4, stream="s"), drain()
    assert (numbers(customer), endpoint.state, endpoint.disabled_reason) == ([0, 1, 1, 2, 3, 4], "active", "")


def test_a_410_disables_it_also_after_the_clock_is_set_back(customer, clock):
    customer.default = 410
    clock.shift(-3600)
    publish(0), drain()
    assert fresh(customer.endpoint).state == "disabled"


def test_recovery_includes_a_request_that_is_refused_while_it_runs(customer, monkeypatch):
    endpoint, recover = customer.endpoint, actions.recover
    customer.script(gate := Gate(410))
    publish(0)
    with in_background(outbox.flush) as flushed, gate:
        customer.wait_for(1)
        api.pause_endpoint(endpoint, actor="ada")

        def recover_and_then_hear(*arguments, **options):
            count = recover(*arguments, **options)
            gate.opened.set(), flushed.result()
            return count

        monkeypatch.setattr(actions, "recover", recover_and_then_hear)
        assert api.enable_endpoint(endpoint, actor="ada", recover_since=endpoint.created_at) == 1
    drain()
    assert (numbers(customer), states(endpoint)) == ([0, 0], ["delivered"])


def test_recovery_starts_at_the_time_given_and_ends_at_retention(customer, clock):
    customer.script(410)
    for number in range(3):
        publish(number), drain(), clock.shift(12 * DAY)
    retention.prune()
    api.enable_endpoint(customer.endpoint, actor="ada"), drain()
    assert [api.recover(customer.endpoint, from_now(-days * DAY), actor="ada") for days in (1, 13, 99, 99)] == [
        0,
        1,
        1,
        0,
    ]
    drain()
    assert sorted(numbers(customer)) == [0, 1, 2]


@pytest.mark.parametrize("answer", [500, 503])
def test_five_days_with_no_success_disable_it_and_page_nobody(customer, clock, heard, answer):
    customer.default, disabled = answer, heard(signals.endpoint_disabled)
    publish(0), publish(1)
    for _ in range(5):
        drain(housekeeping=True)
        assert (fresh(customer.endpoint).state, Alert.objects.count()) == ("active", 0)
        assert not any(work["needing_attention"] for work in status.report()["work"])
        clock.shift(DAY + 1)
    drain(housekeeping=True)
    assert [each["endpoint"].disabled_reason for each in disabled] == ["failing"]
    assert (states(customer.endpoint), Alert.objects.count()) == (["discarded"] * 2, 0)


def test_neither_our_own_downtime_nor_a_failure_before_a_success_counts(customer, clock):
    customer.script(500)
    publish(), drain()
    clock.shift(6 * DAY)
    upkeep.run(Budget(30))
    assert Endpoint.objects.failing().get().state == "active"
    drain()
    assert (states(customer.endpoint), Endpoint.objects.failing().count()) == (["delivered"], 0)


def test_many_tenants_failing_at_once_raise_one_alert_but_one_tenants_many_endpoints_do_not(events, receiver, clock):
    def alerts():
        for _ in range(3):
            drain(housekeeping=True), clock.shift(70)
        return list(Alert.objects.open().values_list("key", flat=True))

    receiver.default = 500
    for tenant in ["one"] * 6 + [*"abcd"]:
        add(receiver.url, tenant)
    publish(tenant="one")
    assert alerts() == []
    for tenant in "abcd":
        publish(tenant=tenant)
    assert alerts() == ["webhooks.many_failing"]
    receiver.default = 200
    clock.shift(600)
    assert alerts() == []


def test_the_command_does_all_of_it(events, receiver):
    public_id, secret = command("webhooks", "add", "acme", receiver.url, "--events", "invoice.*").split()
    assert (
        command("webhooks", "secret", public_id).strip() == secret != command("webhooks", "rotate", public_id).strip()
    )
    command("webhooks", "set", public_id, "--events", "invoice.paid,user.*"), command("webhooks", "pause", public_id)
    [listed] = json.loads(command("webhooks", "list", "--state", "Paused", "--json"))
    assert (listed["id"], listed["events"]) == (public_id, ["invoice.paid", "user.*"])
    receiver.script(410)
    (
        command("webhooks", "publish", "acme", "invoice.paid", '{"n": 1}'),
        command("webhooks", "enable", public_id),
        drain(),
    )
    assert "recovered: 1" in command("webhooks", "enable", public_id, "--recover-since", "2020-01-01")
    drain(), command("webhooks", "test", public_id, "--type", "invoice.paid"), drain()
    assert (numbers(receiver), command("webhooks", "recover", public_id)) == ([1, 1, 7], "Deliveries recovered: 0.\n")
    assert "An invoice was paid." in command("webhooks", "events")
    assert command("webhooks", "portal", "acme").startswith("/webhooks/")
    command("webhooks", "delete", public_id)
    with pytest.raises(CommandError, match="No endpoint has the id"):
        command("webhooks", "test", public_id)
