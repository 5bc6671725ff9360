"""Sample messages, charges and a snapshot. Most are delivered, some need a retry, and a few are parked."""

import itertools
import random
import secrets
import time
from collections import Counter

from django.db import transaction

from outbox import api
from outbox.models import AuditEntry, Message
from outbox.site.demo.fakes import remote
from outbox.transport import signing
from outbox.transport.fakes import PaymentAPI, Request, Response

REMOTE = "practice"
PAYMENTS = "payments"
FORM = "application/x-www-form-urlencoded"
ATTEMPTS = 4
_steps = itertools.count()
_tries: Counter[str] = Counter()


def install() -> None:
    api.snapshot_provider(REMOTE, "/stock", interval=10)(_stock)
    api.reply_handler(PAYMENTS)(_store_charge)


def start(url: str) -> None:
    remote.routes |= {"/invoices": _fails_twice, "/refunds": _fails_until_retried, "/v1/charges": PaymentAPI()}
    api.save_remote(PAYMENTS, actor="demo", url=url, token=secrets.token_urlsafe(), timeout=5)
    api.save_remote(
        REMOTE,
        actor="demo",
        url=url,
        token=secrets.token_urlsafe(),
        signing_secrets=[signing.new_secret()],
        timeout=5,
        retry_base=2,
        retry_cap=10,
        retry_attempts=ATTEMPTS,
    )


def step() -> None:
    count, order = next(_steps), f"order-{secrets.token_hex(3)}"
    amount = {"order": order, "cents": random.randrange(500, 20_000)}
    with transaction.atomic():
        api.emit(REMOTE, "/orders", amount | {"event": "placed"}, key=f"{order}-placed", stream=order)
        if count % 6 == 0:
            api.emit(REMOTE, "/invoices", amount, key=f"{order}-invoice", stream=order)
            api.emit(REMOTE, "/orders", amount | {"event": "shipped"}, key=f"{order}-shipped", stream=order)
        if count % 10 == 0:
            charge = {"amount": amount["cents"], "currency": "eur", "metadata": {"order": order}}
            api.emit(PAYMENTS, "/v1/charges", charge, key=f"{order}-charge", content_type=FORM)
        if count % 45 == 0:
            api.emit(REMOTE, "/refunds", amount, key=f"{order}-refund")


def _store_charge(message: Message, reply: api.Reply) -> None:
    """A shop would store the id on its order. The demo has none, so it goes into the message's history."""
    if reply.ok:
        AuditEntry.of(message, "stored its charge", actor="demo", charge=reply.json()["id"]).save()


def _stock() -> dict[str, int]:
    return {"at": int(time.time()), "lanterns": random.randrange(50), "ropes": random.randrange(200)}


def _failing(request: Request, times: int, failure: Response) -> Response:
    message = request.headers["webhook-id"]
    _tries[message] += 1
    if _tries[message] <= times:
        return failure
    del _tries[message]
    return Response(body={"ok": True})


def _fails_twice(request: Request) -> Response:
    return _failing(request, 2, Response(500, body={"error": "The invoice printer is warming up."}))


def _fails_until_retried(request: Request) -> Response:
    return _failing(request, ATTEMPTS, Response(422, body={"error": "Once this is parked, a retry will succeed."}))
