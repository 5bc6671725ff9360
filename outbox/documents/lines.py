"""Which of a document's envelopes may go, and when.

Our envelopes and our late answers each go in order of position. A setback holds all that go its way until
its backoff ends. An envelope that awaits an answer holds nothing.
"""

from datetime import datetime
from operator import attrgetter
from typing import Any

from django.utils import timezone

from outbox.core.leases import write
from outbox.documents.models import Document, Envelope
from outbox.documents.models.log import EnvelopeQuerySet

DELIVER = "documents.deliver"
NO_SETBACK: dict[str, Any] = {"setback": "", "setback_at": None, "failures": 0, "last_error": ""}

Line, Direction = Envelope.Line, Envelope.Direction


def in_line(document: Document, direction: str, line: str) -> EnvelopeQuerySet:
    rows = Envelope.objects.filter(document=document, line=line).defer("update")
    if line == Line.AWAITING:
        return rows.order_by("due_at")
    return rows.owed().filter(direction=direction).order_by("position")


def _directions(document: Document) -> list[str]:
    # Answers go even from a stalled or closed document, or two that wait for each other would never move.
    sending = document.state in {Document.State.PROPOSED, Document.State.ACTIVE}
    return [Direction.IN, Direction.OUT] if sending else [Direction.IN]


def due_rows(document: Document, limit: int, now: datetime) -> list[Document | Envelope]:
    """What may go now, in order. The document stands for its proposal, which all else waits behind."""
    rows: list[Document | Envelope] = [document] if document.state == Document.State.PROPOSED else []
    for direction in _directions(document):
        found = list(in_line(document, direction, Line.TIMED))
        if any(row.due_at and row.due_at > now for row in found):
            continue
        found += in_line(document, direction, Line.READY)[:limit]
        if direction == Direction.OUT:
            found += in_line(document, direction, Line.AWAITING).filter(due_at__lte=now)[:limit]
        rows += sorted(found, key=attrgetter("position"))
    return rows[:limit]


def reschedule(document: Document, *, not_before: datetime | None = None) -> None:
    """Bring a locked document's due time into step with its envelopes. A pass that holds it does so as it ends."""
    if document.lease or document.state == Document.State.PROPOSED:
        return
    times, backing_off = [], False
    for direction in _directions(document):
        if timed := _due_times(document, direction, Line.TIMED):
            backing_off = True
            times.append(max(timed))
            continue
        # One that is ready may go whatever the clock of the machine that wrote it said.
        times += [min(at, timezone.now()) for at in _due_times(document, direction, Line.READY, 1)]
        if direction == Direction.OUT:
            times += _due_times(document, direction, Line.AWAITING, 1)
    due_at = min(times, default=None)
    changes: dict[str, Any] = {"due_at": max(due_at, not_before) if due_at and not_before else due_at}
    write(document, **changes | ({} if backing_off else NO_SETBACK))


def _due_times(document: Document, direction: str, line: str, limit: int | None = None) -> list[datetime]:
    return [at for at in in_line(document, direction, line).values_list("due_at", flat=True)[:limit] if at]


def cut_backoff(document: Document, at: datetime) -> bool:
    """Have what is backing off on a locked document fall due by `at`. Returns whether any would have been later."""
    if document.state == Document.State.PROPOSED:
        later = not document.lease and document.due_at is not None and document.due_at > at
        if later:
            write(document, due_at=at)
        return later
    timed = Envelope.objects.owed().filter(document=document, direction__in=Direction.values, line=Line.TIMED)
    later = bool(timed.filter(due_at__gt=at).update(due_at=at))
    reschedule(document)
    return later
