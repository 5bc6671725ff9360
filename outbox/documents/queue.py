"""Which of a document's envelopes may go, and when.

Our envelopes and our late answers each go in order of position. One that is backing off blocks the rest of its
direction. An envelope that awaits an answer blocks nothing.
"""

from datetime import datetime
from operator import attrgetter
from typing import Any

from outbox.core import clock
from outbox.core.leases import write
from outbox.documents.models import Document, Envelope
from outbox.documents.models.log import EnvelopeQuerySet

DELIVER = "documents.deliver"
NO_SETBACK: dict[str, Any] = {"setback": "", "setback_at": None, "failures": 0, "last_error": ""}

Queue, Direction = Envelope.Queue, Envelope.Direction
# Something to send. A document stands for its proposal, and an envelope of the peer's for our late answer to it.
Row = Document | Envelope


def direction_of(row: Row) -> str:
    return row.direction if isinstance(row, Envelope) else "proposal"


def envelopes_in(document: Document, direction: str, queue: str) -> EnvelopeQuerySet:
    rows = Envelope.objects.filter(document=document, line=queue).defer("update")
    if queue == Queue.AWAITING:
        return rows.order_by("due_at")
    return rows.owed().filter(direction=direction).order_by("position")


def _directions(document: Document) -> list[str]:
    # Answers go even from a stalled or closed document, or two stalled sides would wait for each other for ever.
    sending = document.state in {Document.State.PROPOSED, Document.State.ACTIVE}
    return [Direction.IN, Direction.OUT] if sending else [Direction.IN]


def due_rows(document: Document, limit: int, now: datetime) -> list[Row]:
    """What may go now, in order. A proposal comes first."""
    rows: list[Row] = [document] if document.state == Document.State.PROPOSED else []
    for direction in _directions(document):
        found = list(envelopes_in(document, direction, Queue.TIMED))
        if any(row.due_at and row.due_at > now for row in found):
            continue
        found += envelopes_in(document, direction, Queue.READY)[:limit]
        if direction == Direction.OUT:
            found += envelopes_in(document, direction, Queue.AWAITING).filter(due_at__lte=now)[:limit]
        rows += sorted(found, key=attrgetter("position"))
    return rows[:limit]


def reschedule(document: Document, *, not_before: datetime | None = None) -> None:
    """Set a locked document's due time from its envelopes. A leased one is rescheduled when its visit is recorded."""
    if document.lease or document.state == Document.State.PROPOSED:
        return
    times, backing_off = [], False
    for direction in _directions(document):
        if timed := _due_times(document, direction, Queue.TIMED):
            backing_off = True
            times.append(max(timed))
            continue
        # A ready envelope is due now, even if the machine that wrote it has a fast clock.
        times += [min(at, clock.now()) for at in _due_times(document, direction, Queue.READY, 1)]
        if direction == Direction.OUT:
            times += _due_times(document, direction, Queue.AWAITING, 1)
    due_at = min(times, default=None)
    changes: dict[str, Any] = {"due_at": max(due_at, not_before) if due_at and not_before else due_at}
    write(document, **changes | ({} if backing_off else NO_SETBACK))


def _due_times(document: Document, direction: str, queue: str, limit: int | None = None) -> list[datetime]:
    return [at for at in envelopes_in(document, direction, queue).values_list("due_at", flat=True)[:limit] if at]


def shorten_backoff(document: Document, at: datetime) -> bool:
    """End a locked document's backoffs by `at`. Returns whether that shortened any."""
    if document.state == Document.State.PROPOSED:
        later = not document.lease and document.due_at is not None and document.due_at > at
        if later:
            write(document, due_at=at)
        return later
    timed = Envelope.objects.owed().filter(document=document, direction__in=Direction.values, line=Queue.TIMED)
    later = bool(timed.filter(due_at__gt=at).update(due_at=at))
    reschedule(document)
    return later
