"""Each change of state, written once for requests, passes, the API and staff. The caller holds the document's lock."""

from django.db.models import F
from django.utils import timezone

from outbox.core import log, sql
from outbox.core.announcements import announce
from outbox.core.leases import write
from outbox.documents import lines, signals
from outbox.documents.errors import AlreadyAnswered, InvalidDocument
from outbox.documents.models import Document, Envelope
from outbox.documents.models.log import SENDS
from outbox.documents.protocol import Admit, Final, Reject

State = Document.State


def lock(document: Document) -> Document:
    """The document as it is now, locked for the open transaction."""
    if not isinstance(document, Document):
        raise InvalidDocument(f"Expected a Document, not {type(document).__name__}.")
    if not (rows := sql.take(Document, "WHERE id = %s", [document.pk], wait=True)):
        raise InvalidDocument(f"The document {document.title!r} is not in the database.")
    return rows[0]


def lock_free(documents: list[Document]) -> dict[int, Document]:
    """The same, by key, for those that nobody else has locked."""
    return {row.pk: row for row in Document.objects.filter(pk__in=[each.pk for each in documents]).take()}


def _become(document: Document, state: str, reason: str = "") -> None:
    write(document, state=state, reason=reason, changed_at=timezone.now())


def answer_proposal(document: Document, answer: Final) -> None:
    if isinstance(answer, Reject):
        log.warning("documents.declined", document=document.pk, peer=document.peer.name, reason=answer.reason)
        close(document, answer.reason, state=State.DECLINED)
        return
    _become(document, State.ACTIVE)
    write(document, **lines.NO_SETBACK)
    announce(signals.document_admitted, Document, document=document)


def answer_envelope(document: Document, envelope: Envelope, answer: Final) -> bool:
    """Give an envelope of either side its answer. Returns False for a repeat, and raises for a contradiction."""
    if envelope.answered_at:
        if type(envelope.answer) is not type(answer):
            raise AlreadyAnswered(f"Envelope {envelope} has been {envelope.state}, and the first answer is final.")
        return False
    write(
        envelope,
        state=Envelope.State.ADMITTED if isinstance(answer, Admit) else Envelope.State.REJECTED,
        reason="" if isinstance(answer, Admit) else answer.reason,
        answered_at=timezone.now(),
        line="",
        due_at=None,
        failures=0,
        last_error="",
    )
    if envelope.is_ours:
        if isinstance(answer, Reject):
            log.warning("documents.rejected", document=document.pk, position=envelope.position, reason=answer.reason)
        announce(signals.envelope_answered, Envelope, envelope=envelope)
        if document.state == State.STALLED:
            resume(document)
    elif isinstance(answer, Admit):
        announce(signals.envelope_admitted, Envelope, envelope=envelope)
    return True


def stall(document: Document, envelope: Envelope) -> None:
    seen = (
        f"Envelope {envelope.position} reached {document.peer} {envelope.sends} times, and has no answer "
        f"{document.ack_timeout} s after the last."
    )
    _become(document, State.STALLED, seen)
    log.warning("documents.stalled", document=document.pk, peer=document.peer.name, position=envelope.position)
    announce(signals.document_stalled, Document, document=document)


def resume(document: Document) -> None:
    """Each envelope that awaits an answer may be sent five more times."""
    _become(document, State.ACTIVE)
    Envelope.objects.filter(document=document, line=Envelope.Line.AWAITING).update(send_limit=F("sends") + SENDS)
    log.info("documents.resumed", document=document.pk, peer=document.peer.name)


def close(document: Document, reason: str, *, state: str = State.CLOSED) -> int:
    """Abandon what has no answer, and return how many. Answers that we have given still go."""
    _become(document, state, reason)
    unanswered = Envelope.objects.filter(document=document, answered_at=None)
    abandoned = unanswered.update(state=Envelope.State.ABANDONED, line="", due_at=None)
    announce(signals.document_closed, Document, document=document)
    return abandoned
