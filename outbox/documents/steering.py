"""What people do to documents. Each is audited, and returns whether it changed anything."""

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from outbox.core.db import write_transaction
from outbox.core.text import storable
from outbox.documents import lines, states
from outbox.documents.errors import InvalidDocument
from outbox.documents.models import Document, Envelope
from outbox.engine.cluster import wake
from outbox.models import AuditEntry


def resume(document: Document, *, actor: object, reason: str = "") -> bool:
    """Have a stalled document send again, up to five more times for each envelope."""
    with write_transaction():
        row = states.lock(document)
        if row.state != Document.State.STALLED:
            return False
        AuditEntry.of(row, "resumed", actor=actor, reason=reason, seen=row.reason).save()
        states.resume(row)
        lines.reschedule(row)
        wake(lines.DELIVER)
    return True


def retry(document: Document, *, actor: object, reason: str = "") -> bool:
    """End its backoff, and send again what awaits an answer. The last send keeps its whole timeout."""
    with write_transaction():
        row, now = states.lock(document), timezone.now()
        waiting = Envelope.objects.filter(document=row, line=Envelope.Line.AWAITING, due_at__gt=now)
        resent = row.state == Document.State.ACTIVE and waiting.with_sends_left().update(due_at=now)
        if not (lines.cut_backoff(row, now) or resent):
            return False
        AuditEntry.of(row, "retried", actor=actor, reason=reason).save()
        wake(lines.DELIVER)
    return True


def retryable(documents: QuerySet[Document]) -> QuerySet[Document]:
    """Those that `retry` would change."""
    now = timezone.now()
    waiting = Envelope.objects.owed().filter(document=OuterRef("pk"), due_at__gt=now)
    timed = waiting.filter(direction__in=Envelope.Direction.values, line=Envelope.Line.TIMED)
    awaiting = waiting.filter(line=Envelope.Line.AWAITING).with_sends_left()
    proposal = Q(state=Document.State.PROPOSED, lease=None, due_at__gt=now)
    return documents.filter(proposal | Exists(timed) | Q(Exists(awaiting), state=Document.State.ACTIVE))


def close(document: Document, *, actor: object, reason: str) -> bool:
    """Abandon what has no answer, for good. The log stays."""
    if not reason.strip():
        raise InvalidDocument("Closing a document needs a reason.")
    with write_transaction():
        row = states.lock(document)
        if row.is_over:
            return False
        abandoned = states.close(row, storable(reason.strip()))
        AuditEntry.of(row, "closed", actor=actor, reason=reason, abandoned=abandoned).save()
        lines.reschedule(row)
    return True
