"""What the portal tells a customer. An error's own text is never shown: it may name our settings or addresses."""

import re

from django.utils.translation import gettext as _

from outbox.core.english import translated
from outbox.models import Message
from outbox.webhooks.errors import InvalidEndpoint
from outbox.webhooks.models import Endpoint
from outbox.webhooks.publishing import MISSED

# The tone of a badge, and its label.
Badge = tuple[str, str]


def done(name: str) -> Badge | None:
    """What is said after an action, and in which tone, by the name that its redirect gives."""
    changed = {
        "added": _("The endpoint was added. Reveal its signing secret, and send it a test."),
        "saved": _("Your changes were saved."),
        "paused": _("The endpoint was paused."),
        "enabled": _("The endpoint was enabled."),
        "recovered": _("The deliveries that it missed were queued again."),
        "rotated": _("The endpoint has a new signing secret."),
        "resent": _("It was queued again."),
        "deleted": _("The endpoint was deleted."),
    }
    unchanged = {
        "inactive": _("Nothing was done: the endpoint was already paused or disabled."),
        "active": _("Nothing was done: the endpoint was already enabled."),
        "nothing": _("It has missed nothing since that time."),
    }
    if name in changed:
        return "good", changed[name]
    return ("warn", unchanged[name]) if name in unchanged else None


def problem(error: InvalidEndpoint) -> str:
    if "public address" in error.problem:
        return _("The URL must lead to a public address.")
    if "credentials" in error.problem:
        return _("The URL must not hold a username or a password.")
    if "SECRET_KEY" in error.problem:
        return _("There is a fault on our side. Please contact support.")
    subjects = {"url": _("The URL"), "tenant": _("Your account"), "events": _("The list of events")}
    subjects |= {"endpoint": _("The endpoint"), "secret": _("The secret"), "description": _("The description")}
    return translated(f"{subjects.get(error.field, f'The {error.field}')} {error.problem}.")


def failure(error: str) -> str:
    """Why an attempt failed."""
    if status := re.match(r"HTTP (\d{3})\b", error):
        return (_("HTTP %(status)s: redirects are not followed") if status[1][0] == "3" else "HTTP %(status)s") % {
            "status": status[1]
        }
    causes = (
        (MISSED, _("The endpoint was disabled")),
        ("proxy|worker|SECRET_KEY|internal error", _("A fault on our side")),
        ("public address", _("The URL does not lead to a public address")),
        (r"resolve|name or service|no address|\bDNS\b|nodename", _("The host name was not found")),
        (r"certificate|\bTLS\b|\bSSL", _("The TLS certificate or handshake was not accepted")),
        ("timed out|timeout|no reply|no answer|within", _("No reply in time")),
        ("refused|connect|closed|reset|empty reply", _("The connection failed")),
    )
    found = (text for pattern, text in causes if re.search(pattern, error, re.IGNORECASE))
    return next(found, _("The request failed")) if error else ""


def endpoint_badge(endpoint: Endpoint) -> Badge:
    if endpoint.state == Endpoint.State.ACTIVE and is_failing(endpoint):
        return "warn", _("Failing")
    return {"active": "good", "paused": "quiet", "disabled": "bad"}[endpoint.state], str(endpoint.state.label)


def is_failing(endpoint: Endpoint) -> bool:
    since, success = endpoint.failing_since, endpoint.remote.last_success_at
    return since is not None and not (success and success > since)


def delivery_badge(message: Message) -> Badge:
    if message.state == Message.State.DELIVERED:
        return "good", _("Delivered")
    if message.state == Message.State.PENDING:
        return ("warn", _("Retrying")) if message.last_error else ("busy", _("Queued"))
    return "bad", _("Failed") if message.tried_at else _("Missed")
