"""Staff actions on documents. Each is audited, and returns whether it changed anything."""

from functools import partial

from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet

from outbox.core import clock
from outbox.core.db import write_transaction
from outbox.core.text import storable
from outbox.documents import queue, states
from outbox.documents.errors import InvalidDocument
from outbox.documents.models import Document, Envelope
from outbox.engine.actions import probe_now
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
        queue.reschedule(row)
        wake(queue.DELIVER)
    return True


def retry(document: Document, *, actor: object, reason: str = "") -> bool:
    """End its backoff, probe a peer that is down, and send again what awaits an answer and has sends left."""
    with write_transaction():
        row, now = states.lock(document), clock.now()
        if not retryable(Document.objects.filter(pk=row.pk)).exists():
            return False
        if row.state == Document.State.ACTIVE:
            awaiting = Envelope.objects.filter(document=row, line=Envelope.Queue.AWAITING, due_at__gt=now)
            awaiting.with_sends_left().update(due_at=now)
        queue.shorten_backoff(row, now)
        # After the commit, because the remote's lock comes before a document's.
        transaction.on_commit(partial(probe_now, row.peer), robust=True)
        AuditEntry.of(row, "retried", actor=actor, reason=reason).save()
        wake(queue.DELIVER)
    return True


def retryable(documents: QuerySet[Document]) -> QuerySet[Document]:
    """Those that `retry` would change."""
    now = clock.now()
    waiting = Envelope.objects.owed().filter(document=OuterRef("pk"), due_at__gt=now)
    timed = waiting.filter(direction__in=Envelope.Direction.values, line=Envelope.Queue.TIMED)
    awaiting = waiting.filter(line=Envelope.Queue.AWAITING).with_sends_left()
    proposal = Q(state=Document.State.PROPOSED, lease=None, due_at__gt=now)
    peer_is_down = Q(peer__down_since__isnull=False, due_at__lte=now)
    return documents.filter(proposal | peer_is_down | Exists(timed) | Q(Exists(awaiting), state=Document.State.ACTIVE))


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
        queue.reschedule(row)
    return True
