"""The portal's pages for deliveries."""

import json
import re
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.db.models import Q
from django.http import Http404, HttpResponse
from django.utils.translation import gettext as _

from outbox.core import clock
from outbox.errors import UnusableRemote
from outbox.models import Attempt, Message
from outbox.models.logs import PRIVATE_REPLY
from outbox.webhooks import actions
from outbox.webhooks.models import Endpoint, Event
from outbox.webhooks.portal import wording
from outbox.webhooks.portal.access import Visit, portal_view

PER_PAGE = 25
MAX_ATTEMPTS = 50
# A longer payload is shown as it was sent.
MAX_INDENTED = 50_000
IMMINENT = timedelta(seconds=30)


def about(endpoint: Endpoint) -> dict[str, Any]:
    """What every page says of an endpoint."""
    url = endpoint.remote.public_url
    with suppress(UnusableRemote):
        url = endpoint.url
    return {"endpoint": endpoint, "url": url, "badge": wording.endpoint_badge(endpoint)}


def _with_id(endpoint: Endpoint, webhook_id: str) -> Any:
    found = re.fullmatch(r"msg_([0-9a-f]{32})", webhook_id.strip().lower())
    return endpoint.deliveries.filter(uid=found[1]) if found else endpoint.deliveries.none()


def listing(visit: Visit, endpoint: Endpoint) -> dict[str, Any]:
    """One page of an endpoint's deliveries, newest first."""
    query, owed = visit.request.GET, Message.objects.owed()
    filters = {
        "": (_("All"), Q()),
        "delivered": (_("Delivered"), Q(state=Message.State.DELIVERED)),
        "pending": (_("Pending"), Q(pk__in=owed.filter(state=Message.State.PENDING).values("pk"))),
        "failed": (_("Failed"), actions.undelivered(endpoint)),
    }
    state, search = query.get("state", ""), query.get("q", "").strip()
    state = state if state in filters else ""
    rows = _with_id(endpoint, search) if search else endpoint.deliveries.filter(filters[state][1])
    if last := _with_id(endpoint, query.get("before", "")).only("created_at").first():
        rows = rows.filter(created_at__lte=last.created_at).exclude(created_at=last.created_at, pk__gte=last.pk)
    messages = list(rows.defer("body").order_by("-created_at", "-pk")[: PER_PAGE + 1])
    events = Event.objects.defer("body").in_bulk([each.key for each in messages], field_name="public_id")
    return {
        "deliveries": [_described(each, events.get(each.key)) for each in messages[:PER_PAGE]],
        "older": messages[PER_PAGE - 1].webhook_id if messages[PER_PAGE:] else "",
        "is_later_page": last is not None,
        "filters": [(name, label) for name, (label, _condition) in filters.items()],
        "state": state,
        "search": search,
    }


def _described(message: Message, event: Event | None) -> dict[str, Any]:
    badge = wording.delivery_badge(message)
    return {"message": message, "event": event, "outcome": badge, "failure": wording.failure(message.last_error)}


def _find(endpoint: Endpoint, webhook_id: str) -> Message:
    message: Message | None = _with_id(endpoint, webhook_id).first()
    if message is None:
        raise Http404
    return message


@portal_view("GET")
def show(visit: Visit, public_id: str, webhook_id: str) -> HttpResponse:
    endpoint = visit.endpoint(public_id)
    message = _find(endpoint, webhook_id)
    # Sorted here, because with ORDER BY PostgreSQL would read the log backwards to find them.
    pks = sorted(Attempt.objects.about(message).values_list("pk", flat=True), reverse=True)
    attempts = [*map(_attempt, Attempt.objects.filter(pk__in=pks[:MAX_ATTEMPTS]).order_by("-pk"))]
    return visit.render(
        "delivery",
        **about(endpoint),
        **_described(message, Event.objects.defer("body").filter(public_id=message.key).first()),
        payload=None if message.body is None else _indented(bytes(message.body)),
        attempts=attempts,
        hides_replies=any(each["is_hidden"] for each in attempts),
        earlier_attempts=len(pks[MAX_ATTEMPTS:]),
        is_imminent=_is_imminent(endpoint, message),
        waiting=_why_waiting(endpoint, message),
        next_attempt=message.due_at if _is_backing_off(endpoint, message) else None,
    )


def _is_imminent(endpoint: Endpoint, message: Message) -> bool:
    """Whether the outcome of an attempt is expected so soon that the page should reload by itself."""
    if message.due_at is None or endpoint.state != Endpoint.State.ACTIVE:
        return False
    return message.is_in_flight or abs(message.due_at - clock.now()) < IMMINENT


def _is_backing_off(endpoint: Endpoint, message: Message) -> bool:
    is_later = message.due_at is not None and message.due_at > clock.now() and not message.is_in_flight
    return is_later and not _why_waiting(endpoint, message)


def _why_waiting(endpoint: Endpoint, message: Message) -> str:
    if message.state != Message.State.PENDING or message.is_in_flight:
        return ""
    if endpoint.state != Endpoint.State.ACTIVE:
        return _("Nothing is sent until the endpoint is enabled.")
    if message.line == Message.Queue.BEHIND:
        return _("It waits for an earlier event about the same thing, so that they arrive in order.")
    if endpoint.remote.is_waiting:
        return _("The endpoint has asked us to wait, with Retry-After.")
    return _("The endpoint seems to be down. This is sent once it answers again.") if endpoint.remote.is_down else ""


def _attempt(attempt: Attempt) -> dict[str, Any]:
    is_hidden = attempt.reply.startswith(PRIVATE_REPLY)
    return {
        "at": attempt.at,
        "is_success": attempt.outcome == Attempt.Result.DONE,
        "result": wording.failure(attempt.error) or f"HTTP {attempt.status}",
        "duration_ms": attempt.duration_ms,
        "reply": "" if is_hidden else attempt.reply,
        "is_hidden": is_hidden,
    }


def _indented(body: bytes) -> str:
    with suppress(ValueError, RecursionError):
        if len(body) <= MAX_INDENTED:
            return json.dumps(json.loads(body), indent=2, ensure_ascii=False)
    return body.decode(errors="replace")


@portal_view("POST")
def resend(visit: Visit, public_id: str, webhook_id: str) -> HttpResponse:
    endpoint = visit.endpoint(public_id)
    message = _find(endpoint, webhook_id)
    if not actions.resend(endpoint, message, actor=visit.link.actor):
        text = _("Its payload is no longer kept.") if message.body is None else _("It is being sent right now.")
        return visit.refuse(409, _("Nothing was done"), text)
    return visit.redirect("delivery", public_id, message.webhook_id, done="resent")
