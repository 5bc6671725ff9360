"""What the outcomes of a visit do to its documents and envelopes. The documents are locked."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from django.db.models import F

from outbox.core import clock, log
from outbox.core.backoff import Backoff
from outbox.core.leases import WORRYING_ATTEMPTS, from_now, write
from outbox.core.outcomes import Done, Outcome, Refused, Retry, Wait
from outbox.documents import peers, queue, repairs, states, wire
from outbox.documents.errors import AlreadyAnswered
from outbox.documents.models import Delivery, Document, Envelope, Session
from outbox.documents.models.peers import Setback
from outbox.documents.protocol import Admit, Final, Reject
from outbox.documents.queue import Row, direction_of
from outbox.documents.visits import Batch, Send, Visit
from outbox.engine.kinds import Try, Turn
from outbox.engine.results import Failure, Result
from outbox.transport.reply import Reply

EVENTS = {
    Setback.AWAY: "documents.peer_away",
    Setback.UNKNOWN: "documents.peer_unknown",
    Setback.LOOKUP_FAILED: "documents.lookup_failed",
    Setback.NO_PEER: "documents.no_peer",
    Setback.SEND_FAILED: "documents.send_failed",
}
# After these, the peer will never take our answer, so sending it again would only delay the others.
FINAL_REFUSALS = {"unknown_document", "unknown_envelope", "contradiction"}
_DELIVERIES = {"proposal": Delivery.Kind.PROPOSAL, "out": Delivery.Kind.ENVELOPE, "in": Delivery.Kind.ANSWER}


def record(turn: Turn, tries: Sequence[Try[Document]], backoff: Backoff) -> None:
    documents = Document.objects.in_bulk([each.row.pk for each in tries])
    for each in tries:
        document, each.counted_as = documents[each.row.pk], ""
        document.peer = turn.remote
        if each.task is None:
            _record_lost(document, each, backoff)
            continue
        batch = each.task.batches[document.pk]
        # A visit that has lost its lease is still logged, although it changes no row.
        _log(each, batch)
        if each.is_leased:
            counts = _record_batch(document, batch, each, backoff)
            turn.counts.update(counts + Counter(attempted=counts.total()))
    for each in {id(each.task): each for each in tries if each.task}.values():
        if each.result.failure not in {Failure.LOCAL, Failure.INTERNAL}:
            setback, at = _setback_of(each.result), each.started_at or turn.now
            peers.looked_up(turn.remote, each.task.node, setback, each.result.error, at)
        if each.result.reply and each.result.reply.status == 401:
            # The peer may have been restored, and no longer know us. A comparison sends it proof that we are its peer.
            repairs.request(turn.remote)


def _setback_of(result: Result) -> Setback | None:
    if isinstance(result.data, Setback):
        return result.data
    if result.failure is Failure.OUTAGE:
        # The executor found the remote unusable, so the visit never began.
        return Setback.NO_PEER
    return Setback.SEND_FAILED if result.failure is Failure.INTERNAL else None


def _record_lost(document: Document, lost: Try[Document], backoff: Backoff) -> None:
    write(document, lease=None)
    rows = queue.due_rows(document, 1, clock.now())
    for row in rows:
        _note_setback(document, row, Setback.SEND_FAILED, lost.result.error)
        # It goes again at once, unless it has failed before and may be what kills the worker.
        write(document, due_at=from_now(backoff.delay(document.failures) if document.failures > 1 else 0))
    lost.entries = [(row, lost.outcome, None) for row in rows]
    queue.reschedule(document)


def _record_batch(document: Document, batch: Batch, tried: Try[Document], backoff: Backoff) -> Counter[str]:
    # A document that has had its turn goes behind those that have not.
    write(document, lease=None, due_at=clock.now() if batch.sends else tried.started_at)
    _return_attempts(document, [row for row in batch.rows if row not in batch.offered])
    # Read again, because the peer may have answered them, or staff closed the document, while we were sending.
    envelopes = Envelope.objects.defer("update").in_bulk([row.pk for row in batch.rows if isinstance(row, Envelope)])
    current: dict[Row, Row] = {row: envelopes[row.pk] if isinstance(row, Envelope) else document for row in batch.rows}
    sends = [replace(each, row=current.pop(each.row)) for each in batch.sends]
    counts = Counter(_record_send(document, each) for each in sends)
    failed = [each for each in sends if each.receipt.error and _is_owed(each.row, document)]
    # Progress ends a run of failures, unless it was in the other direction.
    if sends and all(any(_succeeded_in_same_direction(taken, each) for taken in sends) for each in failed):
        write(document, **queue.NO_SETBACK)
    delay = tried.outcome.delay if isinstance(tried.outcome, Wait) else None
    unsent, setback = [row for row in current.values() if _is_owed(row, document)], _setback_of(tried.result)
    if failed:
        _note_setback(document, failed[-1].row, Setback.SEND_FAILED, failed[-1].receipt.error)
    elif setback and unsent:
        _note_setback(document, unsent[0], setback, tried.result.error)
    if tried.result.failure:
        counts["deferred"] = len(current)
    queue.reschedule(document)
    if failed or (tried.result.failure and unsent and document.due_at):
        write(document, due_at=from_now(backoff.delay(document.failures or 1) if delay is None else delay))
    return counts


def _succeeded_in_same_direction(taken: Send, failed: Send) -> bool:
    return not taken.receipt.error and direction_of(taken.row) == direction_of(failed.row)


def _return_attempts(document: Document, unsent: list[Row]) -> None:
    envelopes = [row.pk for row in unsent if isinstance(row, Envelope)]
    Envelope.objects.filter(pk__in=envelopes).update(attempts=F("attempts") - 1)
    if document in unsent:
        write(document, attempts=document.attempts - 1)


def _record_send(document: Document, send: Send) -> str:
    """Returns the name that it is counted under."""
    row = send.row
    if send.receipt.error:
        if _is_owed(row, document):
            _record_refusal(document, send)
        return "failed"
    answer = send.answer
    write(row, tried_at=clock.now(), **({"sends": row.sends + 1} if isinstance(row, Envelope) else {}))
    if isinstance(row, Document):
        if _is_owed(row, document) and isinstance(answer, Final):
            states.answer_proposal(document, answer)
    elif not row.is_ours:
        write(row, line="", due_at=None, last_error="")
        return "delivered"
    elif isinstance(answer, Final):
        try:
            states.answer_envelope(document, row, answer)
        except AlreadyAnswered as error:
            log.warning("documents.contradiction", document=document.pk, error=str(error))
    elif _is_owed(row, document):
        write(row, line=Envelope.Queue.AWAITING, due_at=from_now(document.ack_timeout), last_error="")
    return {Admit: "delivered", Reject: "rejected"}.get(type(answer), "sent")


def _record_refusal(document: Document, send: Send) -> None:
    row, error = send.row, send.receipt.error
    if send.receipt.refusal in repairs.SIGNS_OF_LOSS:
        repairs.request(document.peer, document)
    if _is_refused_for_good(send):
        log.warning("documents.answer_refused", document=document.pk, envelope=row.pk, error=error)
        write(row, line="", due_at=None, tried_at=clock.now(), last_error=error)
    elif send.receipt.refusal == "closed" and direction_of(row) != Envelope.Direction.IN:
        states.close_as_peer_has(document)


def _is_owed(row: Row, document: Document) -> bool:
    if isinstance(row, Document):
        return row.state == Document.State.PROPOSED
    return row.due_at is not None and not (row.is_ours and document.is_over)


def _is_refused_for_good(send: Send) -> bool:
    return direction_of(send.row) == Envelope.Direction.IN and send.receipt.refusal in FINAL_REFUSALS


def _note_setback(document: Document, row: Row, setback: Setback, error: str) -> None:
    now, failures = clock.now(), document.failures + 1
    if setback == Setback.NO_PEER:
        # It will not mend itself, so it needs attention at once.
        failures = max(failures, WORRYING_ATTEMPTS)
    elif setback != document.setback == Setback.AWAY:
        # The time that the peer was away does not lengthen the backoff, since it may be back only briefly.
        failures = 1
    if setback != document.setback or (setback == Setback.SEND_FAILED and error != document.last_error):
        say = log.info if setback == Setback.AWAY else log.warning
        say(EVENTS[setback], document=document.pk, peer=document.peer.name, error=error)
    for each in {row, document}:
        write(each, tried_at=now, last_error=error)
    write(document, failures=failures, setback=setback, setback_at=document.setback_at or now)


def _log(tried: Try[Document], batch: Batch) -> None:
    """Give the executor the entries for the attempt log, and save a Delivery for each row that the peer took."""
    entries = tried.entries = [(each.row, *_entry(each)) for each in batch.sends]
    sent = {each.row for each in batch.sends}
    if tried.result.failure and (unsent := [row for row in batch.rows if row not in sent]):
        entries.append((unsent[0], tried.outcome, tried.result.reply))
    visit: Visit = tried.task
    taken = [each for each in batch.sends if not each.receipt.error]
    opened = _save_sealed(visit.session) if visit.session and any(each.session.pk is None for each in taken) else None
    Delivery.objects.bulk_create(
        Delivery(
            document_id=batch.document.pk,
            envelope_id=each.row.pk if isinstance(each.row, Envelope) else None,
            kind=_DELIVERIES[direction_of(each.row)],
            session=opened if opened and each.session is visit.session else each.session,
            opened_session=each.session is visit.session,
        )
        for each in taken
    )


def _entry(send: Send) -> tuple[Outcome, Reply | None]:
    error, reply = send.receipt.error, send.receipt.reply
    if error:
        return Refused(error=error) if _is_refused_for_good(send) else Retry(error=error, delay=0), reply
    if reply and send.answer:
        # Log only this envelope's answer, and not the answers to the whole parcel.
        answer = {name: value for name, value in wire.plain(send.answer).items() if name != "proof"}
        reply = replace(reply, excerpt=json.dumps(answer))
    return Done(), reply


def _save_sealed(session: Session) -> Session:
    """The visit's own instance stays unsaved, because this transaction may be rolled back and tried again."""
    times = {"opened_at": session.opened_at, "sealed_at": clock.now()}
    return Session.objects.get_or_create(peer=session.peer, uid=session.uid, opener=session.opener, defaults=times)[0]
