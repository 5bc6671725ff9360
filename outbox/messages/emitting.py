"""Writing messages in the caller's transaction."""

import uuid
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from outbox import payloads
from outbox.engine import log
from outbox.engine.cluster import wake
from outbox.errors import InvalidMessage
from outbox.models import Message, Remote, StreamLock
from outbox.models.message import MAX_KEY_LENGTH
from outbox.remotes import DRAIN, get_http_remote
from outbox.text import is_storable

MAX_PRIORITY = 1_000_000
BATCH = 500
_MEMBERS = ("path", "payload", "key", "stream", "priority", "not_before")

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
) -> Message | None:
    """Owe the remote a POST of `payload` to `path`. Returns the row, or None if the remote is off.

    A repeated `key` returns the first row and changes nothing. Messages of one `stream` are sent one
    at a time, in order. A higher `priority` goes first.
    """
    row = get_http_remote(remote)
    message = draft(path, payload, key=key, stream=stream, priority=priority, not_before=not_before)
    return None if row.mode == Remote.Mode.OFF else store(row, [message])[0]


def emit_many(remote: str | Remote, messages: Iterable[Mapping[str, Any]]) -> list[Message]:
    """Emit all of the messages or none. Each is a mapping of `emit`'s arguments, from `path` on.

    Returns a row for each, in order; no rows if the remote is off.
    """
    row = get_http_remote(remote)
    drafts = []
    for index, members in enumerate(messages):
        try:
            drafts.append(draft_from(members))
        except InvalidMessage as error:
            raise InvalidMessage(f"messages[{index}]: {error}") from None
    return [] if row.mode == Remote.Mode.OFF else store(row, drafts)


def draft_from(members: object) -> Message:
    if not isinstance(members, Mapping):
        raise InvalidMessage(f"A message must be a mapping, not {type(members).__name__}.")
    if unknown := [name for name in members if name not in _MEMBERS]:
        raise InvalidMessage(f"{unknown[0]!r} is not one of {', '.join(_MEMBERS)}.")
    if missing := [name for name in _MEMBERS[:2] if name not in members]:
        raise InvalidMessage(f"The {missing[0]} is missing.")
    return draft(**members)


def draft(
    path: str,
    payload: object,
    *,
    key: Name | None = None,
    stream: Name | None = None,
    priority: int = 0,
    not_before: datetime | None = None,
) -> Message:
    """Check the arguments and freeze them into an unsaved row."""
    if isinstance(priority, bool) or not isinstance(priority, int) or abs(priority) > MAX_PRIORITY:
        raise InvalidMessage(f"The priority must be a whole number within ±{MAX_PRIORITY:,}.")
    now = timezone.now()
    due_at = now if not_before is None else max(now, _moment(not_before))
    message = Message(
        path=payloads.clean_path(path),
        body=payloads.freeze(payload),
        stream=None if stream is None else _name("stream", stream),
        priority=priority,
        created_at=now,
        due_at=due_at,
        owed_from=due_at if due_at > now else None,
        # Only the drain, holding the remote's lock, can tell whether it is a stream's turn.
        line=Message.Line.READY if stream is None and due_at == now else Message.Line.TIMED,
    )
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


def _moment(value: object) -> datetime:
    if not isinstance(value, datetime):
        raise InvalidMessage(f"not_before must be a datetime, not {type(value).__name__}.")
    if value.year > 9000:
        raise InvalidMessage("not_before must be before the year 9001.")
    if timezone.is_aware(value):
        return value if settings.USE_TZ else timezone.make_naive(value, timezone.get_default_timezone())
    if settings.USE_TZ:
        raise InvalidMessage("not_before has no time zone.")
    return value


def store(remote: Remote, drafts: list[Message], *, namespace: str = "") -> list[Message]:
    """Write drafts whatever the remote's mode, and return the row that stands for each.

    Waybill's other apps call this with a namespace of their own, which no application can reach.
    """
    for message in drafts:
        message.remote, message.namespace = remote, namespace
    with transaction.atomic(savepoint=False):
        _lock_streams(remote, drafts)
        if all(message.key == message.webhook_id for message in drafts):
            stored = Message.objects.bulk_create(drafts, batch_size=BATCH)
        else:
            stored = _insert_once(remote, drafts, namespace)
        wake(DRAIN)
    return stored


def _lock_streams(remote: Remote, drafts: list[Message]) -> None:
    # In one order, so that two batches cannot deadlock.
    streams = sorted({message.stream for message in drafts if message.stream is not None})
    StreamLock.objects.bulk_create(
        [StreamLock(remote=remote, stream=stream) for stream in streams],
        batch_size=BATCH,
        update_conflicts=True,
        unique_fields=["remote", "stream"],
        update_fields=["locked_at"],
    )


def _insert_once(remote: Remote, drafts: list[Message], namespace: str) -> list[Message]:
    # A conflict is passed over and not raised, which would break the caller's transaction.
    Message.objects.bulk_create(_in_insertion_order(drafts), batch_size=BATCH, ignore_conflicts=True)
    rows = Message.objects.filter(remote=remote, namespace=namespace)
    keys = [message.key for message in drafts]
    stored = {row.key: row for at in range(0, len(keys), BATCH) for row in rows.filter(key__in=keys[at : at + BATCH])}
    for message in drafts:
        first = stored[message.key]
        first.remote = remote
        if first.body is not None and (bytes(first.body), first.path) != (message.body, message.path):
            log.warning("message.repeat_differs", remote=remote.name, key=message.key, id=first.pk)
    return [stored[key] for key in keys]


def _in_insertion_order(drafts: list[Message]) -> list[Message]:
    """Two PostgreSQL transactions that insert the same keys in different orders deadlock.

    So take ids in the caller's order, which is the order of sending, and insert in the order of keys.
    """
    connection = transaction.get_connection()
    if connection.vendor != "postgresql" or len(drafts) == 1:
        return drafts
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT nextval((SELECT pg_get_serial_sequence(%s, 'id'))) FROM generate_series(1, %s) ORDER BY 1",
            [Message._meta.db_table, len(drafts)],
        )
        for message, (pk,) in zip(drafts, cursor.fetchall(), strict=True):
            message.pk = pk
    return sorted(drafts, key=lambda message: message.key)
