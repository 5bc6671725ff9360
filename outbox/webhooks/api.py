"""Everything that an application calls. See docs/webhooks.md."""

from outbox.webhooks.actions import (
    add_endpoint,
    change_endpoint,
    delete_endpoint,
    enable_endpoint,
    endpoints_of,
    pause_endpoint,
    recover,
    resend,
    rotate_secret,
    send_test,
)
from outbox.webhooks.catalogue import event_types, register_event
from outbox.webhooks.changes import publish_changes
from outbox.webhooks.errors import InvalidEndpoint, InvalidEvent, UnknownEvent
from outbox.webhooks.portal.links import portal_url
from outbox.webhooks.publishing import publish

__all__ = [
    "InvalidEndpoint",
    "InvalidEvent",
    "UnknownEvent",
    "add_endpoint",
    "change_endpoint",
    "delete_endpoint",
    "enable_endpoint",
    "endpoints_of",
    "event_types",
    "pause_endpoint",
    "portal_url",
    "publish",
    "publish_changes",
    "recover",
    "register_event",
    "resend",
    "rotate_secret",
    "send_test",
]
