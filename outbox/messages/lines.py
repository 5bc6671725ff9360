"""Moving a remote's pending messages between their lines: timed, behind and ready.

Every function here needs the remote's lock. Only they put a message behind or call it forward, so a
message cannot be left behind a head that has just finished.
"""

from collections.abc import Iterable
from datetime import datetime

from django.db.models import Exists, OuterRef, QuerySet, Subquery

from outbox.models import Message, Remote
from outbox.models.message import IN_STREAM, READY, TIMED, MessageQuerySet


def _of(remote: Remote) -> MessageQuerySet:
    return Message.objects.filter(remote_id=remote.pk)


def same_stream() -> QuerySet[Message]:
    """For a subquery: what is owed in the outer message's stream."""
    return Message.objects.filter(IN_STREAM, remote_id=OuterRef("remote_id"), stream=OuterRef("stream"))


def sort_due(remote: Remote, now: datetime) -> None:
    """Move the messages whose time has come: behind, if their stream has an earlier one; else to ready."""
    due = _of(remote).filter(TIMED, due_at__lte=now)
    earlier = Exists(same_stream().filter(pk__lt=OuterRef("pk")))
    # One statement: a message committed between two would be made ready without the test.
    due.update(behind=earlier, ready=~earlier)


def call_forward(remote: Remote, finished: Iterable[Message]) -> None:
    """Make ready the new head of each stream in which a message has finished."""
    if pks := [message.pk for message in finished if message.stream is not None]:
        heads = Message.objects.filter(pk__in=pks).values(head=Subquery(same_stream().order_by("pk").values("pk")[:1]))
        Message.objects.filter(pk__in=heads, behind=True).update(behind=False, ready=True)


def cut_backoffs(remote: Remote, now: datetime) -> None:
    """Make due all that is waiting after a failure. What waits for its `not_before` goes on waiting."""
    _of(remote).filter(TIMED, due_at__gt=now, lease__isnull=True, tried_at__isnull=False).update(due_at=now)


def take_next(remote: Remote, limit: int) -> list[Message]:
    return _of(remote).filter(READY).order_by("-priority", "pk").take(limit)


def take_probe(remote: Remote) -> list[Message]:
    """The message that has gone longest untried, so that a poisonous one cannot hold the breaker open."""
    ready = _of(remote).filter(READY)
    untried = ready.filter(tried_at__isnull=True).order_by("-priority", "pk")
    return untried.take(1) or ready.order_by("tried_at", "pk").take(1)
