"""Each change of state, shared by requests, visits, the API and staff. The caller holds the document's lock."""

from django.db import connection
from django.db.models import F

from outbox.core import clock, log, sql
from outbox.core.announcements import announce
from outbox.core.english import gettext_noop
from outbox.core.leases import write
from outbox.documents import queue, signals
from outbox.documents.errors import AlreadyAnswered, InvalidDocument
from outbox.documents.models import Document, Envelope
from outbox.documents.models.log import SENDS
from outbox.documents.protocol import Admit, Final, Reject

State = Document.State
# Seconds that a peer's request waits for a lock, such as a publisher's. It occupies a web server's thread meanwhile.
LOCK_WAIT = 5.0


def checked(document: object) -> Document:
    if not isinstance(document, Document):
        raise InvalidDocument(f"Expected a Document, not {type(document).__name__}.")
    return document


def lock(document: Document) -> Document:
    """The document as it is now, locked for the open transaction."""
    if not (rows := sql.take(Document, "WHERE id = %s", [checked(document).pk], wait=True)):
        raise InvalidDocument(f"The document {document.title!r} is not in the database.")
    return rows[0]


def lock_free(pks: list[int]) -> dict[int, Document]:
    """Lock those of the documents that nobody else has locked, and return them by primary key."""
    return {row.pk: row for row in Document.objects.filter(pk__in=pks).take()}


def limit_lock_waits() -> None:
    """Limit how long a peer's request waits for a lock. SQLite has a limit of its own.

    `sql.limit_waits` does not suit, because it would also change the query plans of the application's hooks.
    """
    if connection.vendor == "postgresql":
        sql.run("SELECT set_config('lock_timeout', %s, true)", [f"{LOCK_WAIT * 1000:.0f}ms"])


def next_sequence(document: Document) -> int:
    """The number follows the clock, so a cursor from before a restore is lower than every number after it."""
    # Plain SQL, since this runs for every update.
    table = Envelope._meta.db_table
    [(last,)] = sql.run(f"SELECT max(sequence) FROM {table} WHERE document_id = %s", [document.pk])
    return max(int(last or 0) + 1, int(clock.now().timestamp() * 1_000_000))


def _set_state(document: Document, state: str, reason: str = "") -> None:
    write(document, state=state, reason=reason, changed_at=clock.now())


def answer_proposal(document: Document, answer: Final) -> None:
    if isinstance(answer, Reject):
        log.warning("documents.declined", document=document.pk, peer=document.peer.name, reason=answer.reason)
        close(document, answer.reason, state=State.DECLINED)
        return
    _set_state(document, State.ACTIVE)
    write(document, proof=answer.proof or document.proof, **queue.NO_SETBACK)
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
        answered_at=clock.now(),
        line="",
        due_at=None,
        last_error="",
        **{"proof": answer.proof} if envelope.is_ours else {"sequence": next_sequence(document)},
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
    reason = gettext_noop(
        "Envelope {position} reached {peer} {sends} times, and has no answer {seconds} s after the last.",
        position=envelope.position,
        peer=document.peer,
        sends=envelope.sends,
        seconds=document.ack_timeout,
    )
    _set_state(document, State.STALLED, reason)
    log.warning("documents.stalled", document=document.pk, peer=document.peer.name, position=envelope.position)
    announce(signals.document_stalled, Document, document=document)


def resume(document: Document) -> None:
    """Each envelope that awaits an answer may be sent five more times."""
    _set_state(document, State.ACTIVE)
    Envelope.objects.filter(document=document, line=Envelope.Queue.AWAITING).update(send_limit=F("sends") + SENDS)
    log.info("documents.resumed", document=document.pk, peer=document.peer.name)


def close(document: Document, reason: str, *, state: str = State.CLOSED) -> int:
    """Abandon what has no answer, and return how many. Our late answers are still sent."""
    _set_state(document, state, reason)
    unanswered = Envelope.objects.filter(document=document, answered_at=None)
    abandoned = unanswered.update(state=Envelope.State.ABANDONED, line="", due_at=None)
    announce(signals.document_closed, Document, document=document)
    return abandoned


def close_as_peer_has(document: Document) -> None:
    abandoned = close(document, gettext_noop("{peer} has closed it.", peer=document.peer))
    log.warning("documents.closed_by_peer", document=document.pk, peer=document.peer.name, abandoned=abandoned)
