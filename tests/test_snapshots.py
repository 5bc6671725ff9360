import pytest
from django.core import serializers
from django.db import transaction
from standardwebhooks import Webhook

from outbox import api, signals, testing
from outbox.models import Attempt, Message, Remote, Snapshot
from outbox.testing import Response
from outbox.transport.signing import new_secret
from tests.support.helpers import Gate, in_background, race, remote


def test_a_snapshot_is_sent_at_once_and_signed(crm, declare):
    declare(SIGNING_SECRETS=[secret := new_secret()])
    assert api.push_snapshot("crm", "/state", {"a": 1}) is True
    [request] = crm.requests
    assert (request.path, Webhook(secret).verify(request.body, dict(request.headers))) == ("/state", {"a": 1})
    assert list(Snapshot.objects.values_list("landed", "size", "last_error")) == [(True, 7, "")]


@pytest.mark.parametrize("answer", [500, 503, Response(None)])
def test_a_failed_snapshot_is_dropped_and_never_retried(crm, clock, answer):
    crm.default = answer
    assert [api.push_snapshot("crm", "/state", {}) for _ in range(3)] == [False] * 3
    clock.shift(86_400)
    assert testing.drain() == {}
    assert (len(crm.requests), Message.objects.count(), Snapshot.objects.get().landed) == (3, 0, False)
    assert not remote().is_down


def test_the_body_is_never_stored_even_when_the_remote_quotes_it(crm, caplog):
    crm.default = lambda request: Response(400, body=request.body)
    api.push_snapshot("crm", "/state", {"diary": "private words"})
    stored = serializers.serialize("json", [Snapshot.objects.get(), remote(), *Attempt.objects.all()])
    assert "HTTP 400" in stored
    assert "private" not in stored + caplog.text


def test_a_provider_is_pushed_every_two_minutes_by_default(crm, clock):
    states = iter(range(10))
    api.snapshot_provider("crm", "/state")(lambda: next(states))
    results = []
    for seconds in (0, 110, 11, 100_000):
        clock.shift(seconds)
        results.append(testing.drain())
    assert results == [{"pushed": 1}, {}, {"pushed": 1}, {"pushed": 1}]
    assert [request.json() for request in crm.requests] == [0, 1, 2]


def test_a_provider_that_raises_sends_nothing_and_stops_no_other(crm):
    api.snapshot_provider("crm", "/raises")(lambda: {}["private words"])
    api.snapshot_provider("crm", "/partial")(lambda: [1, object()])
    api.snapshot_provider("crm", "/good")(lambda: Message.objects.count())
    assert testing.drain() == {"pushed": 1, "dropped": 2}
    assert [request.path for request in crm.requests] == ["/good"]
    assert Snapshot.objects.get(path="/raises").last_error == "The provider raised KeyError"
    assert testing.drain() == {}


@pytest.mark.parametrize("mode", ["paused", "off"])
def test_a_provider_is_not_even_called_unless_its_remote_is_active(crm, mode):
    api.set_mode("crm", mode, actor="ada")
    api.snapshot_provider("crm", "/state")(pytest.fail)
    api.snapshot_provider("unknown", "/state")(pytest.fail)
    assert testing.drain() == {}


def test_two_pushes_of_one_snapshot_never_overlap(crm):
    api.snapshot_provider("crm", "/state")(lambda: "provided")
    crm.script(gate := Gate())
    with in_background(lambda: api.push_snapshot("crm", "/state", "first")) as first, gate:
        crm.wait_for(1)
        assert api.push_snapshot("crm", "/state", "second") is False
        assert testing.drain() == {}
        assert api.push_snapshot("crm", "/other", "other") is True
    assert first.result() is True
    assert [request.json() for request in crm.requests] == ["first", "other"]


def test_racing_jobs_push_once(crm):
    api.snapshot_provider("crm", "/state")(dict)
    race(*[testing.drain] * 5)
    assert len(crm.requests) == 1


def test_a_state_built_before_a_newer_push_is_not_sent_after_it(crm, clock):
    @api.snapshot_provider("crm", "/state")
    def stalls():
        clock.shift(60)
        api.push_snapshot("crm", "/state", "newer")
        return "older"

    assert testing.drain() == {"dropped": 1}
    assert ([request.json() for request in crm.requests], Snapshot.objects.get().landed) == (["newer"], True)


def test_a_hanging_remote_delays_no_other_snapshot(crm, receiver, declare):
    declare("slow", URL=receiver.url)
    receiver.default = gate = Gate()
    api.snapshot_provider("slow", "/state")(dict)
    api.snapshot_provider("crm", "/state")(dict)
    with in_background(testing.drain), gate:
        crm.wait_for(1, timeout=10)
        assert Snapshot.objects.get(remote__name="slow").is_in_flight


def test_a_push_inside_a_transaction_goes_at_once(crm):
    with transaction.atomic():
        assert api.push_snapshot("crm", "/state", {})
        assert len(crm.requests) == 1


def test_a_bad_provider_is_refused_when_it_is_registered():
    api.snapshot_provider("crm", "/state")(dict)
    with pytest.raises(api.InvalidMessage, match="already provides"):
        api.snapshot_provider("crm", "state")(list)
    with pytest.raises(api.InvalidMessage, match="interval"):
        api.snapshot_provider("crm", "/other", interval=0)
    with pytest.raises(api.InvalidMessage, match="by its name"):
        api.snapshot_provider(Remote(name="crm"), "/other")


def test_a_remote_that_is_only_pushed_to_stays_down_until_a_push_lands(crm, clock, heard):
    opened, closed, crm.default = heard(signals.breaker_opened), heard(signals.breaker_closed), 503
    for _ in range(9):
        api.push_snapshot("crm", "/state?sig=secret", {})
        clock.shift(120)
        testing.drain()
    assert (len(opened), len(closed), str(Snapshot.objects.get())) == (1, 0, "crm /state?…")
    crm.default = 200
    assert (api.push_snapshot("crm", "/state", {}), remote().is_down) == (True, False)


def test_a_snapshot_is_not_sent_again_when_a_pooled_connection_is_cut(crm):
    crm.script(200, Response(None))
    assert ([api.push_snapshot("crm", "/state", {}) for _ in range(2)], len(crm.requests)) == ([True, False], 2)
