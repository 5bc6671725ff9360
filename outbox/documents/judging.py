"""Storing a peer's document or envelope, and asking the application about it, in the caller's transaction."""

from django.db import IntegrityError, transaction

from outbox.core.leases import write
from outbox.documents import hooks, queue, states
from outbox.documents.models import Document, Envelope
from outbox.documents.protocol import Admit, Final, Later, Reject, Update
from outbox.documents.publishing import clean_ack_timeout

# Seconds after which the gate is asked no more in one transaction, since the document is locked meanwhile.
GATE_SECONDS = 0.5


def take_document(document: Document, *, is_agreed: bool = False) -> Final | None:
    """Save a new document, and return our answer to it. Returns None if its id is taken."""
    document.state, document.proposed_here = Document.State.ACTIVE, is_agreed and document.proposed_here
    try:
        # The unique id is what makes two copies of a proposal wait for each other.
        with transaction.atomic():
            document.save()
    except IntegrityError:
        return None
    answer = Admit() if is_agreed else hooks.judge_proposal(document)
    # The hook may have published to it, or closed it.
    row = states.lock(document)
    write(row, ack_timeout=clean_ack_timeout(document.ack_timeout))
    if isinstance(answer, Reject) or not row.is_over:
        states.answer_proposal(row, answer)
    queue.reschedule(row)
    return answer


def store(document: Document, update: Update) -> Envelope:
    fields = dict(vars(update))
    return Envelope.objects.create(
        document=document,
        direction=Envelope.Direction.IN,
        state=Envelope.State.UNDECIDED,
        sender=document.peer_node,
        uid=fields.pop("id"),
        **fields,
    )


def ask_gate(document: Document, envelope: Envelope) -> None:
    answer = hooks.judge_envelope(envelope)
    if hooks.has_gate():
        # The gate may have called decide() on it, and the first answer is final. It may also have closed the document.
        envelope.refresh_from_db(fields=["state", "reason", "answered_at"])
        document.refresh_from_db(fields=["state", "due_at"])
    if not (envelope.answered_at or isinstance(answer, Later)):
        states.answer_envelope(document, envelope, answer)
