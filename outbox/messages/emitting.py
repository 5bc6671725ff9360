"""Writing messages in the caller's transaction."""

import time
import uuid
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.utils import timezone

from outbox.core import clock, sql
from outbox.core.text import is_storable
from outbox.core.tracing import current_traceparent
from outbox.core.uuids import uuid7
from outbox.errors import InvalidMessage
from outbox.messages import payloads
from outbox.messages.storing import store, store_directly
from outbox.models import Message, Remote
from outbox.models.message import MAX_KEY_LENGTH
from outbox.remotes.lookup import get_message_remote

MAX_PRIORITY = 1_000_000
_MEMBERS = (
    "path",
    "payload",
    "key",
    "stream",
    "priority",
    "not_before",
    "expires_at",
    "method",
    "headers",
    "content_type",
)
_DEFAULTS = {field.attname: field.get_default() for field in Message._meta.concrete_fields}

Name = str | int | uuid.UUID


def emit(
    remote: str | Remote,
    path: str,
    payload: object,
    *,
    key: Name | None = None,
    stream: Name | None = None,
    priority: int = 0,
    not_before: datetime | None = None,
    expires_at: datetime | None = None,
    method: str = "POST",
    headers: Mapping[str, str | int] | None = None,
    content_type: str | None = None,
) -> Message | None:
    """Owe the remote a request that sends `payload` to `path`. Returns the row, or None if the remote is off.

    A repeated `key` returns the first row and changes nothing. Messages of one `stream` are sent one
    at a time, in order. A higher `priority` goes first. The payload is sent as JSON unless
    `content_type` says otherwise, and None with a method other than POST is no body.
    """
    message = draft(
        path,
        payload,
        key=key,
        stream=stream,
        priority=priority,
        not_before=not_before,
        expires_at=expires_at,
        method=method,
        headers=headers,
        content_type=content_type,
    )
    if store_directly(remote, message):
        return message
    row = get_message_remote(remote)
    return None if row.mode == Remote.Mode.OFF else store(row, [message])[0]


async def aemit(remote: str | Remote, path: str, payload: object, **options: Any) -> Message | None:
    """`emit` for async code. Django has no async transactions, so the message is committed by itself."""
    return await sync_to_async(emit)(remote, path, payload, **options)


def emit_many(remote: str | Remote, messages: Iterable[Mapping[str, Any]]) -> list[Message]:
    """Emit all of the messages or none. Each is a mapping of `emit`'s arguments, from `path` on.

    Returns a row for each, in order; no rows if the remote is off.
    """
    row = get_message_remote(remote)
    drafts, now = [], clock.now()
    for index, members in enumerate(messages):
        try:
            drafts.append(_draft_from(members, now))
        except InvalidMessage as error:
            raise InvalidMessage(f"messages[{index}]: {error}") from None
    return [] if row.mode == Remote.Mode.OFF else store(row, drafts)


def _draft_from(members: object, now: datetime) -> Message:
    if not isinstance(members, Mapping):
        raise InvalidMessage(f"A message must be a mapping, not {type(members).__name__}.")
    if unknown := [name for name in members if name not in _MEMBERS]:
        raise InvalidMessage(f"{unknown[0]!r} is not one of {', '.join(_MEMBERS)}.")
    if missing := [name for name in _MEMBERS[:2] if name not in members]:
        raise InvalidMessage(f"The {missing[0]} is missing.")
    return draft(**members, now=now)


def draft(
    path: str,
    payload: object,
    *,
    key: Name | None = None,
    stream: Name | None = None,
    priority: int = 0,
    not_before: datetime | None = None,
    expires_at: datetime | None = None,
    method: str = "POST",
    headers: Mapping[str, str | int] | None = None,
    content_type: str | None = None,
    now: datetime | None = None,
) -> Message:
    """Check the arguments and freeze them into an unsaved row."""
    if isinstance(priority, bool) or not isinstance(priority, int) or abs(priority) > MAX_PRIORITY:
        raise InvalidMessage(f"The priority must be a whole number within ±{MAX_PRIORITY:,}.")
    now = now or clock.now()
    due_at = now if not_before is None else max(now, clean_time("not_before", not_before))
    if expires_at is not None:
        expires_at = clean_time("expires_at", expires_at)
        if not_before is not None and expires_at <= clean_time("not_before", not_before):
            raise InvalidMessage("expires_at must be later than not_before, or the message could never be sent.")
    values = _DEFAULTS | {
        # It starts with the time, so new entries go near the end of the indexes of uids and keys.
        "uid": uuid7(time.time_ns() // 1_000_000),
        "path": payloads.clean_path(path),
        **payloads.freeze_request(method, payload, content_type),
        "headers": None if headers is None else payloads.clean_headers(headers),
        "traceparent": current_traceparent(),
        "expires_at": expires_at,
        "stream": None if stream is None else _name("stream", stream),
        "priority": priority,
        "created_at": now,
        "due_at": due_at,
        "owed_from": due_at if due_at > now else None,
        # Only a worker that has the remote's lock can tell whether it is the head of its stream.
        "line": Message.Queue.READY if stream is None and due_at == now else Message.Queue.TIMED,
    }
    message = sql.instance(Message, values)
    message.key = message.webhook_id if key is None else _name("key", key)
    return message


def _name(what: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, Name):
        raise InvalidMessage(f"The {what} must be text, a whole number or a UUID, not {type(value).__name__}.")
    name = str(value)
    if not name.strip():
        raise InvalidMessage(f"The {what} is empty; pass None for no {what}.")
    if len(name) > MAX_KEY_LENGTH:
        raise InvalidMessage(f"The {what} is {len(name):,} characters long, over the limit of {MAX_KEY_LENGTH}.")
    if not is_storable(name):
        raise InvalidMessage(f"The {what} holds a NUL or a lone surrogate.")
    return name


def clean_time(name: str, value: object) -> datetime:
    if not isinstance(value, datetime):
        raise InvalidMessage(f"{name} must be a datetime, not {type(value).__name__}.")
    if value.year > 9000:
        raise InvalidMessage(f"{name} must be before the year 9001.")
    if timezone.is_naive(value) and settings.USE_TZ:
        raise InvalidMessage(f"{name} has no time zone.")
    # A time such as datetime.min has no equivalent in some zones, and any time in the past means the same.
    value = value if value.year >= 1900 else value.replace(year=1904)
    if timezone.is_naive(value) or settings.USE_TZ:
        return value
    return timezone.make_naive(value, timezone.get_default_timezone())
