import base64
import hmac
import json
import time
from datetime import UTC, datetime, timedelta

import pytest
from django.core import checks
from django.db import OperationalError
from django.test import Client
from standardwebhooks import Webhook

from outbox import api, testing
from outbox.core import clock as ours
from outbox.messages import storing
from outbox.models import Message
from outbox.transport.signing import new_secret
from tests.host.models import Invoice
from tests.support.helpers import race

OLD, SECRET = new_secret(), new_secret()
BODY = '{"id": "evt_1", "name": "Zoë"}'.encode()
SCHEMES = ["standard", "stripe", "github", "shopify"]


def handle(message):
    Invoice.objects.create(notice=message)
    if message.attempts == 1 and message.json().get("fails"):
        raise ValueError


def by_token(request, body, secrets):
    return json.loads(body)["id"] if request.headers.get("X-Shared") in secrets else None


def by_headers(request, body, secrets):
    return request.headers["X-Id"] if request.headers.get("X-Shared") in secrets else None


def signed(scheme, body=BODY, *, secret=SECRET, event_id="evt_1"):
    now = datetime.now(UTC)
    stamp = str(int(now.timestamp()))
    if scheme == "standard":
        signature = Webhook(secret).sign(event_id, now, body.decode())
        return {"webhook-id": event_id, "webhook-timestamp": stamp, "webhook-signature": f"v1a,other {signature}"}
    if scheme == "stripe":
        digest = hmac.new(secret.encode(), f"{stamp}.".encode() + body, "sha256").hexdigest()
        return {"Stripe-Signature": f"t={stamp},v1={'0' * 64},v1={digest},v0=ignored"}
    digest = hmac.digest(secret.encode(), body, "sha256")
    if scheme == "github":
        return {"X-Hub-Signature-256": f"sha256={digest.hex()}", "X-GitHub-Delivery": event_id}
    return {"X-Shopify-Hmac-Sha256": base64.b64encode(digest).decode(), "X-Shopify-Webhook-Id": event_id}


def post(headers, body=BODY, path="billing", **extra):
    client = Client(enforce_csrf_checks=True)
    return client.post(f"/outbox/in/{path}", body, "application/json", headers=headers, **extra).status_code


@pytest.fixture
def source(settings, transactional_db):
    def declare(scheme, **values):
        usual = {"SCHEME": scheme, "SECRETS": [OLD, SECRET], "HANDLER": f"{__name__}.handle"}
        settings.OUTBOX = {"SOURCES": {"billing": usual | values}, "MAX_PAYLOAD_BYTES": 1000}

    return declare


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_request_is_stored_once_with_its_bytes_and_without_its_credentials(source, scheme, caplog):
    source(scheme)
    extra = {"X-Topic": "orders/paid", "Cookie": "a=b", "Authorization": "Basic eDp5"}
    assert race(*[lambda: post(signed(scheme) | extra)] * 3) == [200] * 3
    assert post(signed(scheme, secret=OLD), path="billing/") == 200
    message = Message.objects.get()
    assert (message.remote.name, message.key, bytes(message.body)) == ("inbox.billing", "evt_1", BODY)
    assert (message.content_type, message.headers["x-topic"]) == ("application/json", "orders/paid")
    assert [name for name in message.headers if any(word in name for word in ("cookie", "auth", "sig", "hmac"))] == []


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_forged_oversized_or_stale_request_is_refused_with_no_query(source, scheme, clock, django_assert_num_queries):
    source(scheme)
    headers, large = signed(scheme), b"x" * 1001
    with django_assert_num_queries(0):
        assert post({}) == post(headers, BODY + b" ") == post(signed(scheme, secret=new_secret())) == 401
        assert post(dict.fromkeys(headers, "é,=\0")) == 401
        assert post(signed(scheme, large), large) == post(headers, CONTENT_LENGTH=str(10**12)) == 413
        assert post(signed(scheme, b"[]", event_id=""), b"[]") == post(headers, CONTENT_LENGTH="x") == 400
        assert (post(headers, path="other"), Client().get("/outbox/in/billing").status_code) == (404, 405)
        for seconds in (310, -620) if scheme in {"standard", "stripe"} else ():
            clock.shift(seconds)
            assert post(headers) == 401


@pytest.mark.parametrize("scheme", ["standard", "stripe"])
def test_a_wrong_database_clock_refuses_no_request(source, scheme, monkeypatch):
    source(scheme)
    now = ours.now
    monkeypatch.setattr(ours, "now", lambda: now() - timedelta(hours=1))
    assert post(signed(scheme)) == 200


def test_the_senders_published_examples_are_accepted(source, clock):
    source("github", SECRETS="It's a Secret to Everybody\n")
    signature = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    assert post({"X-Hub-Signature-256": signature, "X-GitHub-Delivery": "1"}, b"Hello, World!") == 200
    source("standard", SECRETS=["whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"])
    clock.shift(1614265330 - time.time())
    headers = {"svix-id": "msg_p5jXN8AQM9LWM0D4loKWxJek", "svix-timestamp": "1614265330"}
    headers["svix-signature"] = "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="
    assert post(headers, b'{"test": 2432232314}') == 200


def test_nothing_is_acknowledged_that_is_not_stored(source, monkeypatch):
    def fail(*arguments):
        raise OperationalError

    source("stripe")
    api.set_mode("inbox.billing", "off", actor="ada")
    assert post(signed("stripe")) == 503
    api.set_mode("inbox.billing", "paused", actor="ada")
    with monkeypatch.context() as patch:
        patch.setattr(storing, "wake", fail)
        assert (post(signed("stripe")), Message.objects.count()) == (503, 0)
    assert (post(signed("stripe")), Message.objects.count()) == (200, 1)


def test_a_scheme_of_ones_own_gives_the_id_and_its_secret_is_not_stored(source):
    source(f"{__name__}.by_token")
    for event_id in (7, "x" * 300, "\0", 7):
        assert post({"X-Shared": SECRET}, json.dumps({"id": event_id})) == 200
    assert (post({"X-Shared": "wrong"}), Message.objects.count()) == (401, 3)
    assert SECRET not in str(list(Message.objects.values("headers")))
    with pytest.raises(TypeError, match="must return the event's id"):
        post({"X-Shared": SECRET}, '{"id": true}')


def test_a_chunked_body_that_django_cannot_read_is_not_stored_as_empty(source):
    source(f"{__name__}.by_headers")
    assert post({"X-Shared": SECRET, "X-Id": "1", "Transfer-Encoding": "chunked"}, CONTENT_LENGTH="") == 411
    assert not Message.objects.exists()


def test_the_handler_is_retried_and_its_writes_commit_once(source, clock):
    source("stripe", RETRY={"BASE": 5})
    body = b'{"id": "evt_1", "fails": true}'
    post(signed("stripe", body), body), testing.drain()
    assert not Invoice.objects.exists()
    clock.shift(6)
    post(signed("stripe", body), body), testing.drain()
    assert Invoice.objects.get().notice.state == "delivered"


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ({"SCHEME": "strype"}, "['SCHEME'] must be standard, stripe"),
        ({"SCHEME": "no.such"}, "['SCHEME'] cannot be imported"),
        ({"SCHEME": f"{__name__}.handle"}, "['SCHEME'] must name a function that takes the request"),
        ({"SECRETS": []}, "['SECRETS'] is required"),
        ({"SECRETS": [""]}, "['SECRETS'] must each be printable text, and not empty"),
        ({"SCHEME": "standard", "SECRETS": ["pass word"]}, "['SECRETS'] must each be whsec_"),
        ({"HANDLER": None}, "['HANDLER'] is required"),
        ({"HANDLER": "no.such"}, "['HANDLER'] cannot be imported"),
    ],
)
def test_a_mistake_in_the_settings_is_named(source, values, problem):
    source("stripe", **values)
    [found] = checks.run_checks(tags=["outbox"])
    assert found.msg.startswith(f"OUTBOX['SOURCES']['billing']{problem}")
