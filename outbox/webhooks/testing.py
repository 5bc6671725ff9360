"""Helpers for the tests of an application that publishes webhooks. They work in `TestCase` and in pytest."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from django.conf import settings
from django.test import override_settings

from outbox.messages import payloads
from outbox.messages.emitting import Name
from outbox.options import options
from outbox.testing import drain
from outbox.transport.fakes import Receiver, ScriptedResponse
from outbox.webhooks import actions, catalogue
from outbox.webhooks.errors import InvalidEndpoint
from outbox.webhooks.models import Endpoint, Event

__all__ = ["Customer", "assert_not_published", "assert_published", "drain", "published", "subscribed"]

_ANY = object()


def published(tenant: Name | None = None, type: str | None = None, data: object = _ANY) -> list[Event]:
    """The events that match, oldest first, whether or not an endpoint wanted them."""
    events = Event.objects.filter(is_test=False).order_by("pk")
    events = events if tenant is None else events.filter(tenant=str(tenant))
    events = events if type is None else events.filter(type=catalogue.get(type).name)
    return [event for event in events if data is _ANY or [event.data] == json.loads(payloads.freeze([data]))]


def assert_published(tenant: Name, type: str | None = None, data: object = _ANY) -> Event:
    """Assert that exactly one event matches, and return it."""
    found = published(tenant, type, data)
    if len(found) != 1:
        raise AssertionError(f"Expected one matching event, found {len(found)}. Published:{_listing(published())}")
    return found[0]


def assert_not_published(tenant: Name | None = None, type: str | None = None, data: object = _ANY) -> None:
    if found := published(tenant, type, data):
        raise AssertionError(f"Expected no matching event, found {len(found)}:{_listing(found)}")


def _listing(events: list[Event]) -> str:
    return "".join(f"\n  {each.tenant} {each.type} {each.data!r:.200}" for each in events[:20]) or " nothing"


class Customer(Receiver):
    """A receiver that is one of a tenant's endpoints."""

    endpoint: Endpoint


@contextmanager
def subscribed(tenant: Name, events: Iterable[str] = ("*",), default: ScriptedResponse = 200) -> Iterator[Customer]:
    """Start a receiver on loopback, let endpoints reach it, and add it as an endpoint until the block ends."""
    networks = [*map(str, options().endpoint_networks), "127.0.0.1"]
    allowing = override_settings(OUTBOX={**getattr(settings, "OUTBOX", {}), "ENDPOINT_NETWORKS": networks})
    with Customer(default) as customer, allowing:
        customer.endpoint = actions.add_endpoint(tenant, customer.url, events=events, actor="test")
        yield customer
        with suppress(InvalidEndpoint):
            actions.delete_endpoint(customer.endpoint, actor="test")
