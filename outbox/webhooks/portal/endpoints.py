"""The portal's pages for endpoints, and its catalogue."""

import json
from collections.abc import Callable
from datetime import UTC
from typing import Any

from django.db.models import Count, Min
from django.http import Http404, HttpResponse
from django.utils.translation import gettext as _

from outbox.core import clock
from outbox.core.schema import DAY
from outbox.errors import UnusableRemote
from outbox.models import AuditEntry
from outbox.webhooks import actions, catalogue, upkeep
from outbox.webhooks.errors import InvalidEndpoint
from outbox.webhooks.models import Endpoint
from outbox.webhooks.options import options
from outbox.webhooks.portal import deliveries, wording
from outbox.webhooks.portal.access import Visit, portal_view
from outbox.webhooks.portal.forms import EndpointForm, grouped, read_utc


@portal_view("GET")
def index(visit: Visit) -> HttpResponse:
    rows = [deliveries.about(endpoint) for endpoint in actions.endpoints_of(visit.link.tenant)]
    return visit.render("endpoints", rows=rows, limit=options().max_endpoints)


@portal_view("GET")
def events(visit: Visit) -> HttpResponse:
    def described(kind: catalogue.EventType) -> dict[str, Any]:
        body = {"type": kind.name, "timestamp": "2030-01-31T14:00:00.000000Z", "data": kind.example}
        parts = {"example": kind.example is not None and body, "schema": kind.schema and dict(kind.schema)}
        texts = {
            name: json.dumps(part, indent=2, ensure_ascii=False, default=str) for name, part in parts.items() if part
        }
        return {"name": kind.name, "description": kind.description, **texts}

    groups = [(pattern, [*map(described, kinds)]) for pattern, kinds in grouped(catalogue.event_types())]
    return visit.render("events", groups=groups, tab="events")


@portal_view("GET", "POST")
def add(visit: Visit) -> HttpResponse:
    def save(**values: Any) -> HttpResponse:
        endpoint = actions.add_endpoint(visit.link.tenant, **values, actor=visit.link.actor)
        return visit.redirect("endpoint", endpoint.public_id, done="added")

    return _form(visit, save, {"events": [catalogue.EVERYTHING]})


@portal_view("GET", "POST")
def change(visit: Visit, public_id: str) -> HttpResponse:
    def save(**values: Any) -> HttpResponse:
        actions.change_endpoint(endpoint, **values, actor=visit.link.actor)
        return visit.redirect("endpoint", public_id, done="saved")

    endpoint = visit.endpoint(public_id)
    about = deliveries.about(endpoint)
    present = {"url": about["url"], "description": endpoint.description, "events": endpoint.events}
    return _form(visit, save, present | {"shown": present | {"events": sorted(endpoint.events)}}, **about)


def _form(visit: Visit, save: Callable[..., HttpResponse], initial: dict[str, Any], **context: Any) -> HttpResponse:
    form = EndpointForm(visit.request.POST if visit.request.method == "POST" else None, initial=initial)
    if form.is_valid():
        try:
            return save(**form.values())
        except InvalidEndpoint as error:
            form.add_error(error.field if error.field in form.fields else None, wording.problem(error))
    return visit.render("form", status=400 if form.errors else 200, form=form, **context)


@portal_view("GET")
def show(visit: Visit, public_id: str) -> HttpResponse:
    return _page(visit, visit.endpoint(public_id))


def _page(visit: Visit, endpoint: Endpoint, secret: str = "") -> HttpResponse:
    missed = actions.missed(endpoint).aggregate(count=Count("pk"), first=Min("created_at"))
    failing_since = endpoint.failing_since if wording.is_failing(endpoint) else None
    old_until = endpoint.old_secrets_until
    return visit.render(
        "endpoint",
        **deliveries.about(endpoint),
        **deliveries.listing(visit, endpoint),
        secret=secret,
        old_secrets_until=old_until if old_until and old_until > clock.now() else None,
        missed=missed["count"],
        missed_since=missed["first"] and missed["first"].astimezone(UTC).strftime("%Y-%m-%dT%H:%M"),
        disabled_on=failing_since and failing_since + upkeep.DISABLE_AFTER,
        failure=wording.failure(endpoint.remote.last_error),
        test_types=[catalogue.TEST, *(each.name for each in catalogue.event_types() if each.example is not None)],
    )


@portal_view("POST")
def reveal(visit: Visit, public_id: str) -> HttpResponse:
    endpoint = visit.endpoint(public_id)
    try:
        secret = endpoint.secret
    except UnusableRemote:
        return visit.refuse(409, _("The secret cannot be read"), _("Enter the URL again, and rotate the secret."))
    AuditEntry.of(endpoint.remote, "revealed its secret", actor=visit.link.actor).save()
    return _page(visit, endpoint, secret)


@portal_view("GET", "POST")
def rotate(visit: Visit, public_id: str) -> HttpResponse:
    endpoint = visit.endpoint(public_id)
    if visit.request.method != "POST":
        return visit.render("rotate", **deliveries.about(endpoint))
    actions.rotate_secret(
        endpoint, actor=visit.link.actor, overlap=0 if visit.request.POST.get("old") == "now" else DAY
    )
    return visit.redirect("endpoint", public_id, done="rotated")


@portal_view("POST")
def pause(visit: Visit, public_id: str) -> HttpResponse:
    was_active = actions.pause_endpoint(visit.endpoint(public_id), actor=visit.link.actor)
    return visit.redirect("endpoint", public_id, done="paused" if was_active else "inactive")


@portal_view("POST")
def enable(visit: Visit, public_id: str) -> HttpResponse:
    endpoint = visit.endpoint(public_id)
    was_active = endpoint.state == Endpoint.State.ACTIVE
    since = endpoint.created_at if "recover" in visit.request.POST else None
    recovered = actions.enable_endpoint(endpoint, actor=visit.link.actor, recover_since=since)
    done = "active" if was_active else "enabled"
    return visit.redirect("endpoint", public_id, done="recovered" if recovered else done)


@portal_view("POST")
def recover(visit: Visit, public_id: str) -> HttpResponse:
    endpoint = visit.endpoint(public_id)
    if (since := read_utc(visit.request.POST.get("since", ""))) is None:
        return visit.refuse(400, _("Nothing was done"), _("Give a time such as 2030-01-31T14:00."))
    count = actions.recover(endpoint, since, actor=visit.link.actor)
    return visit.redirect("endpoint", public_id, done="recovered" if count else "nothing")


@portal_view("POST")
def test(visit: Visit, public_id: str) -> HttpResponse:
    endpoint, name = visit.endpoint(public_id), visit.request.POST.get("type", catalogue.TEST)
    if name != catalogue.TEST and name not in catalogue.registry:
        raise Http404
    return visit.redirect("delivery", public_id, actions.send_test(endpoint, name, actor=visit.link.actor).webhook_id)


@portal_view("GET", "POST")
def delete(visit: Visit, public_id: str) -> HttpResponse:
    endpoint = visit.endpoint(public_id)
    if visit.request.method != "POST":
        return visit.render("delete", **deliveries.about(endpoint), owed=endpoint.deliveries.owed().count())
    actions.delete_endpoint(endpoint, actor=visit.link.actor)
    return visit.redirect("endpoints", done="deleted")
