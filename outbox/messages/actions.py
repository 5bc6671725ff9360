"""What staff do to messages. A message in flight is left to its worker."""

from collections.abc import Callable, Iterable
from datetime import datetime

from django.db.models import QuerySet

from outbox.core import bulk, clock, sql
from outbox.core.db import write_transaction
from outbox.core.english import gettext_noop
from outbox.core.leases import Changes
from outbox.core.times import moment
from outbox.engine.actions import hurry
from outbox.errors import InvalidMessage
from outbox.messages import emitting, queue
from outbox.models import AuditEntry, Message, Remote
from outbox.models.logs import audit, audit_together
from outbox.models.message import MessageQuerySet
from outbox.remotes import lookup

_PENDING = {"state": Message.State.PENDING, "line": Message.Queue.TIMED, "lease": None}
_DISCARDED = {"state": Message.State.DISCARDED, "line": "", "lease": None, "due_at": None, "unhandled_reply": None}

Messages = Message | QuerySet[Message]
Eligible = Callable[[MessageQuerySet], MessageQuerySet]


def retry(messages: Messages, *, actor: object, reason: str = "") -> int:
    """End the backoffs of owed messages; a parked one gets all of its attempts again. Returns how many.

    A message whose `not_before` is still to come is left alone.
    """

    def change(remote: Remote, rows: list[Message]) -> None:
        due_at = _earliest_due(remote, clock.now())

        def due(row: Message) -> Changes:
            attempts = {"attempts": 0} if row.state == Message.State.PARKED else {}
            return _PENDING | {"due_at": due_at(row)} | attempts

        Message.objects.write((row, due(row)) for row in rows)
        hurry(remote)

    return _act(messages, MessageQuerySet.retryable, change, "retried", actor, reason)


def reschedule(messages: Messages, not_before: datetime, *, actor: object, reason: str = "") -> int:
    """Give owed messages another earliest time; a parked one gets all of its attempts again. Returns how many.

    Raises InvalidMessage, and changes nothing, if one of them would expire first.
    """
    not_before = check_reschedule(messages, not_before)

    def change(remote: Remote, rows: list[Message]) -> None:
        now = clock.now()
        soonest, start = _earliest_due(remote, now), max(now, not_before)

        def moved(row: Message) -> Changes:
            attempts = {"attempts": 0} if row.state == Message.State.PARKED else {}
            # A message that was due already, and still is, keeps its age.
            age = {"owed_from": start} if start > now else _requeued(now) if row.is_scheduled else {}
            return _PENDING | {"due_at": max(start, soonest(row) or now)} | attempts | age

        Message.objects.write((row, moved(row)) for row in rows)
        hurry(remote)

    eligible = MessageQuerySet.reschedulable
    return _act(messages, eligible, change, "rescheduled", actor, reason, not_before=not_before.isoformat())


def check_reschedule(messages: Messages, not_before: datetime) -> datetime:
    """Raise what `reschedule` would, or return the time as it would be stored."""
    not_before = emitting.clean_time("not_before", not_before)
    chosen = bulk.filterable(Message.objects.all(), messages).reschedulable().select_related(None)
    if late := chosen.filter(expires_at__lte=not_before).only("key", "expires_at").first():
        raise InvalidMessage(
            gettext_noop(
                "{key} expires at {time}, so it would never be sent.",
                key=repr(late.key),
                time=moment(late.expires_at),
            )
        )
    return not_before


def discard(messages: Messages, *, actor: object, reason: str) -> int:
    """Give owed messages up for good, which frees their streams. Returns how many.

    Messages of Waybill's other apps, such as verdicts, are skipped, because those apps depend on their delivery.
    """
    return _discard(messages, MessageQuerySet.discardable, actor, reason)


def discard_parked(messages: Messages, *, actor: object, reason: str) -> int:
    """Discard parked messages in any namespace. Waybill's other apps call this for their own messages."""
    return _discard(messages, MessageQuerySet.needing_attention, actor, reason)


def _discard(messages: Messages, eligible: Eligible, actor: object, reason: str) -> int:
    if not reason.strip():
        raise InvalidMessage(gettext_noop("A discard needs a reason."))

    def change(remote: Remote, rows: list[Message]) -> None:
        over = _DISCARDED | {"finished_at": clock.now()}
        Message.objects.write((row, over) for row in rows)
        queue.advance_streams(rows)
        hurry(remote)

    return _act(messages, eligible, change, "discarded", actor, reason)


def replay(messages: Messages, *, actor: object, reason: str = "") -> int:
    """Queue delivered or expired messages again, with the same bytes and the same id. Returns how many.

    Each takes its old place in its stream, and no longer expires. A message with no payload left is skipped.
    """
    return _replay(messages, MessageQuerySet.replayable, actor, reason)


def resend(messages: Messages, *, actor: object, reason: str = "") -> int:
    """Like `replay`, but for parked and discarded messages too."""

    def eligible(rows: MessageQuerySet) -> MessageQuerySet:
        return rows.filter(namespace="", body__isnull=False).exclude(state=Message.State.PENDING)

    return _replay(messages, eligible, actor, reason)


def _replay(messages: Messages, eligible: Eligible, actor: object, reason: str) -> int:
    def change(remote: Remote, rows: list[Message]) -> None:
        now = clock.now()
        # The replayed message becomes the head of its stream, so a head that was ready is sorted again.
        Message.objects.filter(pk__in=heads_of(rows).values(), line=Message.Queue.READY).update(
            line=Message.Queue.TIMED
        )
        due_at = _earliest_due(remote, now)
        reset = _PENDING | {"attempts": 0, "tried_at": None, "finished_at": None, "expires_at": None} | _requeued(now)
        Message.objects.write((row, reset | {"due_at": due_at(row)}) for row in rows)
        hurry(remote)

    return _act(messages, eligible, change, "replayed", actor, reason)


def _requeued(now: datetime) -> Changes:
    return {"owed_from": None, "requeued_at": now}


def _earliest_due(remote: Remote, now: datetime) -> Callable[[Message], datetime | None]:
    """When a message may go: now, unless a later one of its stream is in flight, as can be after a replay."""
    in_flight = {each.stream: each for each in remote.messages.in_flight().only("stream", "due_at") if each.stream}

    def due_at(row: Message) -> datetime | None:
        other = in_flight.get(row.stream or "")
        return other.due_at if other and other.pk > row.pk else now

    return due_at


def send_test(remote: str | Remote, path: str = "/", *, actor: object, reason: str = "") -> Message:
    """Queue a message of the type `waybill.test`, ahead of the backlog."""
    payload = {"type": "waybill.test", "timestamp": clock.now(), "data": {}}
    with write_transaction():
        row = lookup.lock(lookup.get_http_remote(remote).pk)
        message = emitting.emit(row, path, payload, priority=emitting.MAX_PRIORITY)
        if message is None:
            raise InvalidMessage(
                gettext_noop("The remote {name} is off, so nothing is queued for it.", name=repr(row.name))
            )
        AuditEntry.of(row, "sent a test message", actor=actor, reason=reason, key=message.key).save()
        hurry(row)
    return message


def heads_of(messages: Iterable[Message]) -> dict[int, int]:
    """Map each message's id to that of the first owed message in its stream, if there is one."""
    if not (pks := [message.pk for message in messages if message.stream is not None]):
        return {}
    found = sql.run(f"SELECT m.id, {queue.ITS_HEAD} FROM outbox_message m WHERE m.id IN {sql.marks(len(pks))}", pks)
    return {pk: head for pk, head in found if head}


def send_again(message: Message, body: bytes) -> None:
    """Queue a message that has no stream again, in any state. `body` is given since retention may have removed it."""
    with write_transaction():
        remote = lookup.lock(message.remote_id)
        row = Message.objects.filter(pk=message.pk).not_in_flight()
        row.exclude(state=Message.State.PENDING).update(attempts=0)
        row.exclude(finished_at=None).update(**_requeued(clock.now()))
        row.update(**_PENDING, due_at=clock.now(), finished_at=None, body=body)
        hurry(remote)


@audit_together()
def _act(
    messages: Messages,
    eligible: Eligible,
    change: Callable[[Remote, list[Message]], None],
    action: str,
    actor: object,
    reason: str,
    **detail: str,
) -> int:
    changed = 0
    for remote_pk, pks in bulk.by_remote(eligible(bulk.filterable(Message.objects.all(), messages))):
        with write_transaction():
            remote = lookup.lock(remote_pk)
            free = eligible(Message.objects.filter(pk__in=pks)).not_in_flight()
            rows = list(free.only("key", "state", "stream", "owed_from").select_for_update(no_key=True))
            audit(((row, {"was": row.state, **detail}) for row in rows), action, actor=actor, reason=reason)
            if rows:
                change(remote, rows)
            changed += len(rows)
    return changed
