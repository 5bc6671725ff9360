"""What people do to messages. A message in flight is left to its worker."""

from collections.abc import Callable, Iterator
from typing import Any

from django.db.models import QuerySet
from django.utils import timezone

from outbox import remotes
from outbox.engine.db import write_transaction
from outbox.errors import InvalidMessage
from outbox.messages import lines
from outbox.models import AuditEntry, Message, Remote
from outbox.models.message import MessageQuerySet

# Rows in one transaction: a drain waits no longer than this takes.
BATCH = 500
_PENDING = {"state": Message.State.PENDING, "line": Message.Line.TIMED, "lease": None}
_DISCARDED = {"state": Message.State.DISCARDED, "line": "", "lease": None, "due_at": None}

Messages = Message | QuerySet[Message]


def retry(messages: Messages, *, actor: object, reason: str = "") -> int:
    """Make owed messages due now; a parked one gets all of its attempts again. Returns how many."""

    def change(remote: Remote, rows: list[Message]) -> None:
        now = timezone.now()
        due = _PENDING | {"due_at": now}
        Message.objects.write(
            (row, due | ({"attempts": 0} if row.state == Message.State.PARKED else {})) for row in rows
        )
        remotes.hurry(remote)

    return _steer(_chosen(messages), change, "retried", actor, reason)


def discard(messages: Messages, *, actor: object, reason: str) -> int:
    """Give owed messages up for good, which frees their streams. Returns how many.

    Those of Waybill's other apps, such as verdicts, are left: their rows depend on the remote hearing them.
    """
    if not reason.strip():
        raise InvalidMessage("A discard needs a reason.")

    def change(remote: Remote, rows: list[Message]) -> None:
        over = _DISCARDED | {"finished_at": timezone.now()}
        Message.objects.write((row, over) for row in rows)
        lines.call_forward(rows)
        remotes.hurry(remote)

    return _steer(_chosen(messages).discardable(), change, "discarded", actor, reason)


def send_again(message: Message, body: bytes) -> None:
    """Owe a message that has no stream once more, whatever has become of it. Retention may have taken its body."""
    with write_transaction():
        remote = remotes.lock(message.remote_id)
        row = Message.objects.filter(pk=message.pk).not_in_flight()
        row.exclude(state=Message.State.PENDING).update(attempts=0)
        row.update(**_PENDING, due_at=timezone.now(), finished_at=None, body=body)
        remotes.hurry(remote)


def _chosen(messages: Messages) -> MessageQuerySet:
    pks: Any = [messages.pk] if isinstance(messages, Message) else messages.values("pk")
    return Message.objects.owed().filter(pk__in=pks)


def _steer(
    messages: MessageQuerySet, change: Callable[[Remote, list[Message]], None], action: str, actor: object, reason: str
) -> int:
    changed = 0
    for remote_pk, pks in _batches(messages):
        with write_transaction():
            remote = remotes.lock(remote_pk)
            free = Message.objects.filter(pk__in=pks).owed().not_in_flight().only("key", "state", "stream")
            rows = list(free.select_for_update(no_key=True))
            AuditEntry.objects.bulk_create(
                AuditEntry.of(row, action, actor=actor, reason=reason, was=row.state) for row in rows
            )
            if rows:
                change(remote, rows)
            changed += len(rows)
    return changed


def _batches(messages: MessageQuerySet) -> Iterator[tuple[int, list[int]]]:
    # Chosen once, at the start: a message that is parked again meanwhile is not retried twice.
    by_remote: dict[int, list[int]] = {}
    for remote_pk, pk in messages.order_by("pk").values_list("remote_id", "pk"):
        by_remote.setdefault(remote_pk, []).append(pk)
    for remote_pk, pks in sorted(by_remote.items()):
        for start in range(0, len(pks), BATCH):
            yield remote_pk, pks[start : start + BATCH]
