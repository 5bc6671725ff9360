import pytest

from outbox.testing import Receiver
from outbox.webhooks import api, catalogue

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.fixture
def events(monkeypatch, settings, transactional_db):
    """A small catalogue, and endpoints that may be on loopback."""
    monkeypatch.setattr(catalogue, "registry", {})
    settings.OUTBOX = getattr(settings, "OUTBOX", {}) | {"ENDPOINT_NETWORKS": ["127.0.0.1"]}
    api.register_event("invoice.paid", description="An invoice was paid.", schema=SCHEMA, example={"n": 7})
    for name in ("invoice.line.added", "invoices", "user.created"):
        api.register_event(name)


@pytest.fixture
def customer(events):
    """The server of the tenant acme, with an `endpoint` that wants everything."""
    with Receiver() as server:
        server.endpoint = add(server.url + "/hook")
        yield server


def add(url, tenant="acme", events=("*",)):
    return api.add_endpoint(tenant, url, events=events, actor="ada")


def publish(number=0, tenant="acme", **options):
    return api.publish(tenant, "invoice.paid", {"n": number}, **options)


def numbers(server):
    return [request.json()["data"]["n"] for request in server.requests]


def states(endpoint):
    return list(endpoint.deliveries.order_by("pk").values_list("state", flat=True))
