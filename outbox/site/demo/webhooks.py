"""Sample customers. One has an endpoint that works and one that fails, and another's is gone."""

import itertools
import random

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import path, reverse

from outbox.admin.base import may
from outbox.admin.refusals import staff_view
from outbox.site.demo.fakes import remote
from outbox.transport.fakes import Response
from outbox.webhooks import api

TENANT = "acme"
INVOICE = {
    "type": "object",
    "properties": {"id": {"type": "string"}, "cents": {"type": "integer"}, "currency": {"type": "string"}},
    "required": ["id", "cents", "currency"],
}
# The tenant, the path on the fake remote, the description and the events.
ENDPOINTS = (
    (TENANT, "/acme/billing", "Billing service", ["invoice.*"]),
    (TENANT, "/acme/crm", "Sales team's CRM", ["customer.created", "invoice.paid"]),
    ("globex", "/globex/retired", "An old server", ["*"]),
)
_steps = itertools.count()


def install() -> None:
    example = {"id": "in_1042", "cents": 4900, "currency": "EUR"}
    api.register_event("invoice.created", description="An invoice was issued.", schema=INVOICE, example=example)
    api.register_event("invoice.paid", description="An invoice was paid in full.", schema=INVOICE, example=example)
    api.register_event("customer.created", description="Someone signed up.", example={"name": "Ada Lovelace"})


def start(url: str) -> None:
    remote.routes["/acme/crm"] = lambda request: Response(500, body={"error": "The CRM is out of disk space."})
    remote.routes["/globex/retired"] = lambda request: Response(410)
    for tenant, route, description, events in ENDPOINTS:
        # The fake remote has another port at each start.
        if endpoint := api.endpoints_of(tenant).filter(description=description).first():
            api.change_endpoint(endpoint, url=url + route, actor="demo")
        else:
            api.add_endpoint(tenant, url + route, events=events, description=description, actor="demo")


def step() -> None:
    if next(_steps) % 15 == 0:
        invoice = {"id": f"in_{random.randrange(10**6)}", "cents": random.randrange(500, 20_000), "currency": "EUR"}
        for tenant, name in itertools.product((TENANT, "globex"), ("invoice.created", "invoice.paid")):
            api.publish(tenant, name, invoice, stream=str(invoice["id"]))


def portal(request: HttpRequest) -> HttpResponse:
    """What a host's own view does, for a customer that it has authenticated."""
    if not may(request, "outbox_webhooks.manage_endpoint"):
        raise PermissionDenied
    return HttpResponseRedirect(api.portal_url(TENANT, actor=request.user, back_url=reverse("admin:index")))


urlpatterns = [path("demo/portal/", staff_view(admin.site, portal), name="demo_portal")]
