"""Helpers for the tests of an application that uses the outbox. They work in `TestCase` and in pytest."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.test import TestCase, override_settings

from outbox import payloads
from outbox.engine import jobs, log
from outbox.engine.budget import Budget
from outbox.engine.jobs import Counts
from outbox.models import Message
from outbox.receiver import Answer, Receiver, Request, Response

__all__ = ["Receiver", "Request", "Response", "assert_emitted", "assert_not_emitted", "drain", "emitted", "receiving"]

_ANY: Any = object()


def emitted(remote: str | None = None, path: str | None = None, payload: object = _ANY, **fields: Any) -> list[Message]:
    """The messages that match, oldest first. `fields` are lookups on Message, such as `key` or `stream`."""
    if remote is not None:
        fields["remote__name"] = remote
    if path is not None:
        fields["path"] = payloads.clean_path(path)
    messages = Message.objects.filter(**fields).select_related("remote").order_by("pk")
    if payload is _ANY:
        return list(messages)
    wanted = _comparable(payloads.freeze(payload))
    return [message for message in messages if _comparable(bytes(message.body or b"")) == wanted]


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


def drain(*, timeout: float = 30.0) -> Counts:
    """Run every job now, even inside a test's transaction, with signals. Returns the counts."""
    counts: Counter[str] = Counter()
    for job in jobs.registry.values():
        with log.correlated(), TestCase.captureOnCommitCallbacks(execute=True):
            counts.update(job.run(Budget(timeout)))
    return counts


@contextmanager
def receiving(remote: str, default: Answer = 200, **options: Any) -> Iterator[Receiver]:
    """Start a Receiver and declare `remote` at its URL, keeping the remote's other settings."""
    current = getattr(settings, "OUTBOX", {})
    remotes = current.get("REMOTES", {})
    with Receiver(default) as receiver:
        declared = {**remotes.get(remote, {}), "URL": receiver.url, **options}
        with override_settings(OUTBOX={**current, "REMOTES": {**remotes, remote: declared}}):
            yield receiver


def _comparable(body: bytes) -> object:
    try:
        return json.dumps(json.loads(body), sort_keys=True)
    except ValueError:
        return body


def _listing(messages: list[Message]) -> str:
    lines = [
        f"\n  {each.remote} {each.path} key={each.key!r} {bytes(each.body or b'')[:200]!r}" for each in messages[:20]
    ]
    return "".join(lines) or " nothing"
