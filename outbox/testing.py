"""Helpers for the tests of an application that uses the outbox. They work in `TestCase` and in pytest."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from django.conf import settings
from django.test import TestCase, override_settings

from outbox.core import jobs, log
from outbox.core.budget import Budget
from outbox.core.jobs import Counts
from outbox.errors import InvalidMessage, UnusableRemote
from outbox.messages import payloads
from outbox.models import Message, Remote
from outbox.remotes.lookup import copy_declared, get_row
from outbox.transport.fakes import PaymentAPI, Receiver, Request, Response, ScriptedResponse
from outbox.transport.guard import literal_address

__all__ = [
    "PaymentAPI",
    "Receiver",
    "Request",
    "Response",
    "assert_emitted",
    "assert_not_emitted",
    "drain",
    "emitted",
    "receiving",
]

_ANY: Any = object()


def emitted(remote: str | None = None, path: str | None = None, payload: object = _ANY, **fields: Any) -> list[Message]:
    """The messages that match, oldest first. `fields` are lookups on Message, such as `key` or `method`.

    A message matches `headers` if it has those, among others.
    """
    headers = _lower_case(payloads.clean_headers(fields.pop("headers", None) or {}))
    if "method" in fields:
        fields["method"] = payloads.clean_method(fields["method"])
    if remote is not None:
        fields["remote"] = get_row(remote)
    if path is not None:
        fields["path"] = payloads.clean_path(path)
    messages = Message.objects.filter(**fields).select_related("remote").order_by("pk")
    found = [message for message in messages if headers.items() <= _lower_case(message.headers).items()]
    return [message for message in found if payload is _ANY or _has_payload(message, payload)]


def _lower_case(headers: dict[str, str] | None) -> dict[str, str]:
    return {name.lower(): value for name, value in (headers or {}).items()}


def _has_payload(message: Message, payload: object) -> bool:
    """Whether `emit` would have stored the same, apart from the order of members."""
    with suppress(InvalidMessage):
        wanted = payloads.freeze_request(message.method, payload, message.content_type)["body"]
        return _comparable(wanted, message) == _comparable(bytes(message.body or b""), message)
    return False


def assert_emitted(remote: str, path: str | None = None, payload: object = _ANY, **fields: Any) -> Message:
    """Assert that exactly one message matches, and return it."""
    found = emitted(remote, path, payload, **fields)
    if len(found) != 1:
        raise AssertionError(f"Expected one matching message, found {len(found)}. Emitted:{_listing(emitted())}")
    return found[0]


def assert_not_emitted(
    remote: str | None = None, path: str | None = None, payload: object = _ANY, **fields: Any
) -> None:
    if found := emitted(remote, path, payload, **fields):
        raise AssertionError(f"Expected no matching message, found {len(found)}:{_listing(found)}")


def drain(*, timeout: float = 30.0, housekeeping: bool = False) -> Counts:
    """Run every job now, and again while any has work due, even inside a test's transaction. Returns the counts.

    Only remotes on loopback, in the temporary folder or with a handler take part, so that a test calls no real URL.
    Alerts and retention run only with `housekeeping`.
    """
    counts: Counter[str] = Counter()
    chosen = [job for job in jobs.registry.values() if housekeeping or not job.housekeeping]
    budget, due = Budget(timeout), chosen
    with _others_paused():
        while due and not budget.spent:
            before = counts.total()
            for job in due:
                with log.correlated(), TestCase.captureOnCommitCallbacks(execute=True):
                    counts.update(job.run(budget))
            due = [job for job in chosen if counts.total() > before and job.is_due()]
    return dict(counts)


@contextmanager
def _others_paused() -> Iterator[None]:
    copy_declared()
    pks = [remote.pk for remote in Remote.objects.filter(mode=Remote.Mode.ACTIVE) if not _takes_part(remote)]
    others = Remote.objects.filter(pk__in=pks)
    others.update(mode=Remote.Mode.PAUSED)
    try:
        yield
    finally:
        others.update(mode=Remote.Mode.ACTIVE)


def _takes_part(remote: Remote) -> bool:
    urls = [remote.config.url]
    with suppress(UnusableRemote):
        urls += [client.token_url] if (client := remote.get_endpoint().oauth2) else []
    return bool(remote.config.handler) or all(map(_is_local, urls))


def _is_local(url: str) -> bool:
    parts = urlsplit(url)
    if parts.scheme == "file":
        return Path(unquote(parts.path)).resolve().is_relative_to(Path(tempfile.gettempdir()).resolve())
    if parts.scheme == "s3":
        parts = urlsplit(dict(parse_qsl(parts.query)).get("endpoint", ""))
    address = literal_address(parts.hostname or "")
    return address is not None and ip_address(address).is_loopback


@contextmanager
def receiving(remote: str, default: ScriptedResponse = 200, **values: Any) -> Iterator[Receiver]:
    """Start a Receiver and declare `remote` at its URL, keeping the remote's other settings.

    Its handler, its OAuth2 client and its certificates are left out, unless they are given here.
    """
    current = getattr(settings, "OUTBOX", {})
    remotes = current.get("REMOTES", {})
    with Receiver(default) as receiver:
        left_out = dict.fromkeys(("HANDLER", "OAUTH2", "CLIENT_CERT", "CLIENT_KEY", "CA_BUNDLE"))
        declared = {**remotes.get(remote, {}), **left_out, "URL": receiver.url, **values}
        with override_settings(OUTBOX={**current, "REMOTES": {**remotes, remote: declared}}):
            yield receiver


def _comparable(body: bytes, message: Message) -> object:
    if payloads.is_form(message.content_type):
        return sorted(body.split(b"&"), key=lambda field: field.partition(b"=")[0])
    try:
        return json.dumps(json.loads(body), sort_keys=True)
    except ValueError:
        return body


def _listing(messages: list[Message]) -> str:
    lines = [
        f"\n  {each.remote} {each.path} key={each.key!r} {bytes(each.body or b'')[:200]!r} ({each.method})"
        for each in messages[:20]
    ]
    return "".join(lines) or " nothing"
