"""Writing an event, and a message for each endpoint that wants it, in the caller's transaction."""

import json
import uuid
from collections.abc import Sequence
from datetime import UTC

from django.db import connection

from outbox.core import clock, sql
from outbox.core.db import write_transaction
from outbox.core.english import gettext_noop
from outbox.core.text import is_storable
from outbox.errors import InvalidArgument, InvalidMessage
from outbox.messages import emitting, storing
from outbox.messages.emitting import Name
from outbox.models import Message, Remote
from outbox.webhooks import catalogue
from outbox.webhooks.errors import InvalidEvent
from outbox.webhooks.models import MAX_TENANT_LENGTH, Event

MISSED = gettext_noop("The endpoint was disabled")


def tenant_name(tenant: object) -> str:
    if isinstance(tenant, bool) or not isinstance(tenant, str | int | uuid.UUID):
        raise InvalidArgument(f"The tenant must be text, a whole number or a UUID, not {type(tenant).__name__}.")
    name = str(tenant)
    if not name.strip() or len(name) > MAX_TENANT_LENGTH or not is_storable(name):
        raise InvalidArgument(f"The tenant must be from 1 to {MAX_TENANT_LENGTH} characters, with no NUL.")
    return name


def publish(tenant: Name, type: str, data: object, *, key: Name | None = None, stream: Name | None = None) -> Event:
    """Owe the event to each of the tenant's endpoints that wants it.

    A repeated `key` returns the tenant's first event with that key, and changes nothing. The events of one
    `stream` reach each endpoint one at a time, in order.
    """
    kind = catalogue.get(type)
    event, message = draft(tenant_name(tenant), type, data, key=key, stream=stream)
    if kind.schema:
        kind.check(event.data)
    with write_transaction():
        enabled, disabled = _subscribers(event)
        return store(event, message, enabled, disabled)


def draft(
    tenant: str, type: str, data: object, *, key: Name | None = None, stream: Name | None = None, priority: int = 0
) -> tuple[Event, Message]:
    now = clock.now()
    stamp = now.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
    try:
        payload = {"type": type, "timestamp": stamp, "data": data}
        message = emitting.draft("", payload, key=key, stream=stream, priority=priority, now=now)
    except InvalidMessage as error:
        raise InvalidEvent(str(error)) from None
    public_id = f"evt_{message.uid.hex}"
    event = Event(public_id=public_id, tenant=tenant, type=type, body=message.body, created_at=now)
    event.key, event.stream, message.key = public_id if key is None else message.key, message.stream, public_id
    return event, message


def _subscribers(event: Event) -> tuple[list[int], list[int]]:
    """The remotes of the endpoints that want an event: those that are active or paused, and those that are disabled."""
    # This lock does not block workers. It blocks a recovery, and a delete, which would make the caller's commit fail.
    keeping = " FOR KEY SHARE OF r" if connection.vendor == "postgresql" else ""
    rows = sql.run(
        f"""SELECT r.id, r.mode, e.events FROM outbox_webhooks_endpoint e JOIN outbox_remote r ON r.id = e.remote_id
        WHERE e.tenant = %s{keeping}""",
        [event.tenant],
    )
    patterns = catalogue.patterns_for(event.type)
    wanting = {text for text in {row[2] for row in rows} if not patterns.isdisjoint(json.loads(text))}
    modes = [(pk, mode == Remote.Mode.OFF) for pk, mode, text in rows if text in wanting]
    return [pk for pk, is_off in modes if not is_off], [pk for pk, is_off in modes if is_off]


def store(event: Event, message: Message, enabled: Sequence[int], disabled: Sequence[int] = ()) -> Event:
    # Lock the stream before inserting the key, as `emit` does, so that two callers cannot deadlock.
    storing.lock_stream([*enabled, *disabled], message.stream)
    values = {field.attname: getattr(event, field.attname) for field in Event._meta.concrete_fields[1:]}
    written = sql.run(
        f"""INSERT INTO outbox_webhooks_event ({sql.quoted(values)}) VALUES {sql.marks(len(values))}
        ON CONFLICT ("key", tenant) DO NOTHING RETURNING id""",
        values.values(),
    )
    if not written:
        return Event.objects.get(tenant=event.tenant, key=event.key)
    storing.store_copies(enabled, message)
    # These are not owed, but they keep their places in their streams for `recover`.
    storing.store_copies(disabled, message, discarded=MISSED)
    return sql.saved(event, id=written[0][0])
