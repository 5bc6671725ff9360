"""Staff actions on documents. Each is audited, and returns whether it changed anything."""

from outbox.core.db import write_transaction
from outbox.core.text import storable
from outbox.documents import queue, states
from outbox.documents.errors import InvalidDocument
from outbox.documents.models import Document
from outbox.engine import actions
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
    """End its backoff, and probe its peer if that is down."""
    return bool(actions.retry(states.checked(document), actor=actor, reason=reason))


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
