"""Which of a document's envelopes may go, and when.

Our envelopes and our late answers each go in order of position. An envelope that awaits an answer blocks nothing.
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


def awaiting(document: Document) -> EnvelopeQuerySet:
    return Envelope.objects.filter(document=document, line=Queue.AWAITING).defer("update").order_by("due_at")


def _ready(document: Document, direction: str) -> EnvelopeQuerySet:
    rows = Envelope.objects.owed().filter(document=document, direction=direction, line=Queue.READY)
    return rows.defer("update").order_by("position")


def due_rows(document: Document, limit: int, now: datetime) -> list[Row]:
    """What may go now, in order. A proposal comes first."""
    rows: list[Row] = [document] if document.state == Document.State.PROPOSED else []
    # Answers go even from a stalled or closed document, or two stalled sides would wait for each other for ever.
    rows += _ready(document, Direction.IN)[:limit]
    if document.state in {Document.State.PROPOSED, Document.State.ACTIVE}:
        ours = [*_ready(document, Direction.OUT)[:limit], *awaiting(document).filter(due_at__lte=now)[:limit]]
        rows += sorted(ours, key=attrgetter("position"))
    return rows[:limit]


def reschedule(document: Document) -> None:
    """Set a locked document's due time from its envelopes. A leased one is rescheduled when its visit is recorded."""
    if document.lease or document.state == Document.State.PROPOSED:
        return
    if not due_rows(document, 1, now := clock.now()):
        first = awaiting(document).first() if document.state == Document.State.ACTIVE else None
        write(document, due_at=first and first.due_at, **NO_SETBACK)
    elif not document.setback:
        write(document, due_at=min(document.due_at or now, now))
