"""Staff actions on documents and envelopes. Each is audited, and returns whether it changed anything."""

from outbox.core.db import write_transaction
from outbox.core.english import gettext_noop
from outbox.core.text import storable
from outbox.documents import queue, states
from outbox.documents.errors import InvalidDocument
from outbox.documents.models import Document, Envelope, Repair
from outbox.documents.protocol import Admit, Final, Reject
from outbox.documents.publishing import decide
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
    """End the backoffs of its delivery and its healing, and probe its peer if that is down."""
    owed = (states.checked(document), Repair.objects.filter(document=document.pk))
    return bool(sum(actions.retry(each, actor=actor, reason=reason) for each in owed))


def close(document: Document, *, actor: object, reason: str) -> bool:
    """Abandon what has no answer, for good. The log stays."""
    if not reason.strip():
        raise InvalidDocument(gettext_noop("Closing a document needs a reason."))
    with write_transaction():
        row = states.lock(document)
        if row.is_over:
            return False
        abandoned = states.close(row, storable(reason.strip()))
        AuditEntry.of(row, "closed", actor=actor, reason=reason, abandoned=abandoned).save()
        queue.reschedule(row)
    return True


def admit(envelope: Envelope, *, actor: object, reason: str = "") -> bool:
    """Admit an undecided envelope of the peer's."""
    return _decide(envelope, Admit(), "admitted", actor, reason)


def reject(envelope: Envelope, *, actor: object, reason: str) -> bool:
    """Reject an undecided envelope of the peer's, for good. The peer is told the reason."""
    if not reason.strip():
        raise InvalidDocument(gettext_noop("Rejecting an envelope needs a reason."))
    return _decide(envelope, Reject(reason.strip()), "rejected", actor, reason)


def _decide(envelope: Envelope, answer: Final, action: str, actor: object, reason: str) -> bool:
    with write_transaction():
        if is_new := decide(envelope, answer):
            AuditEntry.of(envelope, action, actor=actor, reason=reason, document=envelope.document.uid).save()
    return is_new
