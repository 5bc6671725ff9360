"""What a visit's outcomes do to documents and envelopes. It runs on the visit's thread, which can wait for a lock."""

import json
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from functools import partial

from django.db.models import F
from django.utils import timezone

from outbox.core import db, log, sql
from outbox.core.leases import from_now, write
from outbox.core.outcomes import Done, Outcome, Refused, Retry, Wait
from outbox.documents import lines, peers, states, wire
from outbox.documents.errors import AlreadyAnswered
from outbox.documents.models import Delivery, Document, Envelope, Session
from outbox.documents.models.log import BACKOFF
from outbox.documents.models.peers import Setback
from outbox.documents.protocol import Admit, Final, Reject
from outbox.documents.transport import Receipt
from outbox.documents.visits import Load, Row, Try, Visit, way_of
from outbox.models import Attempt
from outbox.transport.reply import Reply

EVENTS = {
    Setback.AWAY: "documents.peer_away",
    Setback.UNKNOWN: "documents.peer_unknown",
    Setback.LOOKUP_FAILED: "documents.lookup_failed",
    Setback.NO_PEER: "documents.no_peer",
    Setback.SEND_FAILED: "documents.send_failed",
}
# The peer will never take this answer, so offering it again would only hold up the others.
HOPELESS = {"unknown_document", "unknown_envelope", "contradiction"}


def record(visit: Visit) -> Counter[str]:
    """Settle together the documents that are free, and then each that a caller's transaction has locked."""
    db.patiently(partial(_record_free, visit))
    for load in visit.loads:
        if load.counts is None:
            db.patiently(partial(_record_locked, visit, load))
    counts = sum((load.counts for load in visit.loads if load.counts), Counter[str]())
    return counts + Counter(attempted=counts.total())


def _record_free(visit: Visit) -> None:
    with db.write_transaction():
        sql.limit_waits()
        # A late outcome is logged too, though it no longer changes its rows.
        _log_attempts(visit, [each for load in visit.loads for each in load.tries])
        _log_deliveries(visit)
        free = states.lock_free([load.document for load in visit.loads])
        for load in visit.loads:
            document = free.get(load.document.pk)
            load.counts = _settle(document, load, visit) if document else None
        peers.looked_up(visit.peer, visit.node, visit.lookup)


def _record_locked(visit: Visit, load: Load) -> None:
    # It holds no other lock while it waits, so it cannot deadlock with a caller that publishes to several.
    with db.write_transaction():
        sql.limit_waits()
        with sql.waiting(int(db.PATIENCE)):
            document = states.lock(load.document)
        load.counts = _settle(document, load, visit)


def _settle(document: Document, load: Load, visit: Visit) -> Counter[str]:
    if document.lease != load.document.lease:
        return Counter()
    document.peer, lookup = visit.peer, visit.lookup
    now = timezone.now()
    write(document, lease=None, due_at=now)
    _give_attempts_back(document, load)
    # As they are now: the peer may have answered, or staff closed it, while we were sending.
    envelopes = Envelope.objects.defer("update").in_bulk([row.pk for row in load.rows if isinstance(row, Envelope)])

    def fresh(row: Row) -> Row:
        return document if isinstance(row, Document) else envelopes[row.pk]

    counts = Counter(_settle_try(document, fresh(each.row), each) for each in load.tries)
    if lookup.error:
        counts["deferred"] = len(load.rows)
        for row in heads([row for row in map(fresh, load.rows) if _is_owed(row)]):
            set_back(document, row, Setback(lookup.setback), lookup.error)
    # One that has been served goes behind those that have not.
    lines.reschedule(document, not_before=now if counts else None)
    return counts


def _give_attempts_back(document: Document, load: Load) -> None:
    untried = [row for row in load.rows if row not in load.offered]
    Envelope.objects.filter(pk__in=[row.pk for row in untried if isinstance(row, Envelope)]).update(
        attempts=F("attempts") - 1
    )
    if untried and isinstance(untried[0], Document):
        write(document, attempts=document.attempts - 1)


def _settle_try(document: Document, row: Row, tried: Try) -> str:
    """What happens to one row after one request. Returns what it is counted as."""
    if tried.receipt.error:
        _settle_failure(document, row, tried.receipt)
        return "failed"
    answer = tried.answer
    write(row, tried_at=timezone.now(), **({"sends": row.sends + 1} if isinstance(row, Envelope) else {}))
    if isinstance(row, Document):
        if _is_owed(row) and isinstance(answer, Final):
            states.answer_proposal(document, answer)
    elif not row.is_ours:
        write(row, line="", due_at=None, failures=0, last_error="")
        return "delivered"
    elif isinstance(answer, Final):
        try:
            states.answer_envelope(document, row, answer)
        except AlreadyAnswered as error:
            log.warning("documents.contradiction", document=document.pk, error=str(error))
    elif _is_owed(row):
        write(row, line=Envelope.Line.AWAITING, due_at=from_now(document.ack_timeout), failures=0, last_error="")
    return {Admit: "delivered", Reject: "rejected"}.get(type(answer), "sent")


def _settle_failure(document: Document, row: Row, receipt: Receipt) -> None:
    if not _is_owed(row):
        return
    if _is_hopeless(row, receipt):
        log.warning("documents.answer_refused", document=document.pk, envelope=row.pk, error=receipt.error)
        write(row, line="", due_at=None, tried_at=timezone.now(), last_error=receipt.error)
    elif receipt.refusal == "closed" and way_of(row) != Envelope.Direction.IN:
        abandoned = states.close(document, f"{document.peer} has closed it.")
        log.warning("documents.closed_by_peer", document=document.pk, peer=document.peer.name, abandoned=abandoned)
    else:
        set_back(document, row, Setback.SEND_FAILED, receipt.error)


def _is_owed(row: Row) -> bool:
    return row.state == Document.State.PROPOSED if isinstance(row, Document) else row.due_at is not None


def _is_hopeless(row: Row, receipt: Receipt) -> bool:
    return way_of(row) == Envelope.Direction.IN and receipt.refusal in HOPELESS


def heads(rows: list[Row]) -> list[Row]:
    """The rows that hold the rest: the proposal, or else the first that goes each way."""
    if rows and isinstance(rows[0], Document):
        return rows[:1]
    return list({way_of(row): row for row in reversed(rows)}.values())


def set_back(document: Document, row: Row, setback: Setback, error: str) -> None:
    """Put a row on its backoff, and say why against its document."""
    now, failures = timezone.now(), row.failures + 1
    if setback == Setback.NO_PEER:
        failures = max(failures, len(BACKOFF.seconds))
    elif setback == Setback.SEND_FAILED and document.setback == Setback.AWAY:
        # A peer that is back after a week may not stay, so one slip must not cost ten minutes.
        failures = 1
    if setback != document.setback or (setback == Setback.SEND_FAILED and error != document.last_error):
        say = log.info if setback == Setback.AWAY else log.warning
        say(EVENTS[setback], document=document.pk, peer=document.peer.name, error=error)
    failed = {"failures": failures, "tried_at": now, "last_error": error}
    in_line = {"line": Envelope.Line.TIMED} if isinstance(row, Envelope) else {}
    write(row, **failed, **in_line, due_at=now + timedelta(seconds=BACKOFF.delay(failures)))
    write(document, **failed, setback=setback, setback_at=document.setback_at or now)


def _log_attempts(visit: Visit, tries: list[Try]) -> None:
    entries = [(each.row, _outcome(each), _reply(each)) for each in tries]
    if visit.lookup.error:
        waited = Wait(error=f"{Setback(visit.lookup.setback).label}: {visit.lookup.error}")
        entries += [(load.rows[0], waited, visit.lookup.reply) for load in visit.loads]
    if entries:
        Attempt.log(visit.peer, entries, timezone.now())


def _reply(tried: Try) -> Reply | None:
    """With its own answer alone, and not those of its whole parcel."""
    reply = tried.receipt.reply
    return replace(reply, excerpt=json.dumps(wire.dump_answer(tried.answer))) if reply and tried.answer else reply


def _outcome(tried: Try) -> Outcome:
    if _is_hopeless(tried.row, tried.receipt):
        return Refused(error=tried.receipt.error)
    return Retry(error=tried.receipt.error, delay=0) if tried.receipt.error else Done()


def _log_deliveries(visit: Visit) -> None:
    taken = [(load.document, each) for load in visit.loads for each in load.tries if not each.receipt.error]
    opened = None
    if visit.opened and any(each.session is visit.opened for _document, each in taken):
        # A new row, since this transaction may be tried again.
        opened = Session.objects.create(
            uid=visit.opened.uid,
            peer=visit.peer,
            opener=Session.Opener.TRANSPORT,
            opened_at=visit.opened.opened_at,
            sealed_at=timezone.now(),
        )
    kinds = {"proposal": Delivery.Kind.PROPOSAL, "out": Delivery.Kind.ENVELOPE, "in": Delivery.Kind.ANSWER}
    Delivery.objects.bulk_create(
        Delivery(
            document_id=document.pk,
            envelope_id=each.row.pk if isinstance(each.row, Envelope) else None,
            kind=kinds[way_of(each.row)],
            session=opened if opened and each.session is visit.opened else each.session,
            opened_session=each.session is visit.opened,
        )
        for document, each in taken
    )
