"""A visit to a peer: look it up once, send what is due, and seal the session. It runs on a thread."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, groupby

from django.db.models.functions import Length

from outbox.core import db, log
from outbox.core.budget import Budget
from outbox.core.connections import borrow
from outbox.core.english import gettext_noop
from outbox.core.leases import LEASE_MARGIN
from outbox.core.text import internal_error, storable
from outbox.documents import peers, proofs, protocol, sessions, states
from outbox.documents.models import Document, Envelope, Session
from outbox.documents.models.peers import Setback
from outbox.documents.protocol import Admit, Answer, Final, Frame, Parcel
from outbox.documents.queue import Row, direction_of
from outbox.documents.transport import Receipt, Transport
from outbox.engine.results import Failure, Result
from outbox.errors import UnusableRemote
from outbox.models import Remote
from outbox.transport.reply import Cause

# Seconds after the look-up in which sends may start. What is left stays due, and goes first in the next visit.
SEND_SECONDS = 5.0
# No update is added to a parcel past this size, so that the parcel crosses a slow network within the timeout.
PARCEL_BYTES = 256 * 1024


@dataclass(frozen=True)
class Send:
    """What came of sending one row."""

    row: Row
    receipt: Receipt
    session: Session
    answer: Answer | None = None


@dataclass
class Batch:
    """A leased document, the rows that it has in this visit, and what has come of them."""

    document: Document
    rows: list[Row]
    sends: list[Send] = field(default_factory=list)
    # The rows that were in a request. The peer may have stored them, whatever came back.
    offered: set[Row] = field(default_factory=set)


@dataclass
class Visit:
    peer: Remote
    node: str
    peer_node: str
    # By the document's primary key.
    batches: dict[int, Batch]
    # The session that this visit has opened. It is saved with the outcomes, so that a crash leaves none open.
    session: Session | None = None
    # The result for the peer as a whole, with the setback as its `data`. One row's failure is in its `Send`.
    _result: Result = field(default_factory=Result)

    def run(self) -> Result:
        try:
            with borrow():
                transport = peers.transport_to(self.peer, self.node, self.peer_node)
            receipt = self._call(transport.look_up)
            if receipt.error:
                return _failure(receipt, Setback(receipt.setback or Setback.LOOKUP_FAILED))
            self._send_batches(transport)
        except UnusableRemote as error:
            return Result(failure=Failure.OUTAGE, error=str(error), data=Setback.NO_PEER)
        except db.UNAVAILABLE as error:
            log.warning("database.unavailable", error=str(error))
            return Result(failure=Failure.LOCAL, error=gettext_noop("The database was unavailable"))
        return self._result

    def _send_batches(self, transport: Transport) -> None:
        budget = Budget(SEND_SECONDS)
        for batch in self.batches.values():
            for _direction, rows in groupby(batch.rows, direction_of):
                if not self._send_in_order(transport, batch, list(rows), budget):
                    break
        is_away = any(each.receipt.setback == Setback.AWAY for batch in self.batches.values() for each in batch.sends)
        if self.session and not (is_away or self._result.failure) and self._renew_leases():
            # The session is not used again, even if this request fails.
            self._call(partial(transport.send_frame, protocol.Seal(session=self.session.uid)))

    def _send_in_order(self, transport: Transport, batch: Batch, rows: list[Row], budget: Budget) -> bool:
        """Send rows of one direction until one fails. Returns whether the document's other rows may follow."""
        document = batch.document
        # Envelopes go one by one after a failed send, in case the network is too slow for a whole parcel.
        singly = direction_of(rows[0]) != Envelope.Direction.OUT or document.setback == Setback.SEND_FAILED
        while rows:
            if budget.spent or document not in self._renew_leases():
                return False
            with borrow():
                some = rows[:1] if singly else _first_parcel(rows)
                session = self._session_for(document)
                request = _request_for(document, some, session)
            batch.offered.update(some)
            receipt = self._call(partial(_send, transport, request))
            if receipt.error and (reply := receipt.reply) and (reply.retry_after or reply.cause is Cause.LOCAL):
                self._result = _failure(receipt, Setback.AWAY)
                budget.end()
                return False
            if receipt.setback == Setback.AWAY:
                # The next visit looks it up again, which costs one timeout and not one for each document.
                budget.end()
            elif receipt.error and len(some) > 1:
                # Send them one at a time, to find the envelope that fails.
                singly = True
                continue
            answers: Sequence[Answer | None] = (not receipt.error and receipt.answers) or [None]
            sends = [Send(row, receipt, session, answer) for row, answer in zip(some, answers, strict=False)]
            batch.sends += sends
            if isinstance(rows[0], Document):
                return isinstance(answers[0], Admit)
            rows = [] if receipt.error else rows[len(sends) :]
        return True

    def _session_for(self, document: Document) -> Session:
        if found := sessions.find_open(document):
            return found
        self.session = self.session or Session(peer=self.peer, opener=Session.Opener.TRANSPORT)
        return self.session

    def _renew_leases(self) -> list[Document]:
        """Returns the documents whose lease outlasts one more request. A locked document's is not renewed."""
        seconds = self.peer.config.timeout + LEASE_MARGIN
        documents = [batch.document for batch in self.batches.values()]

        def is_enough(document: Document) -> bool:
            return document.lease_outlasts(seconds - LEASE_MARGIN / 2, length=seconds)

        if short := [each.pk for each in documents if not is_enough(each)]:
            with borrow(), db.write_transaction():
                for pk in states.lock_free(short):
                    self.batches[pk].document.renew(seconds)
        return list(filter(is_enough, documents))

    def _call(self, request: Callable[[], Receipt]) -> Receipt:
        """An exception in the transport fails that request alone."""
        try:
            receipt = request()
            return replace(receipt, error=storable(receipt.error))
        except Exception as error:
            log.exception("documents.transport_failed", peer=self.peer.name)
            return Receipt(error=internal_error(error))


def _failure(receipt: Receipt, setback: Setback) -> Result:
    reply = receipt.reply
    if reply and reply.cause is Cause.LOCAL:
        return Result(failure=Failure.LOCAL, error=receipt.error, reply=reply)
    is_outage = setback == Setback.AWAY or (reply and reply.is_outage)
    failure, retry_after = Failure.OUTAGE if is_outage else Failure.REJECTED, reply.retry_after if reply else None
    return Result(failure=failure, error=receipt.error, retry_after=retry_after, reply=reply, data=setback)


def _first_parcel(rows: list[Row]) -> list[Row]:
    sizes = dict(Envelope.objects.filter(pk__in=[row.pk for row in rows]).values_list("pk", Length("update")))
    return rows[: sum(total <= PARCEL_BYTES for total in accumulate(sizes[row.pk] for row in rows)) or 1]


def _request_for(document: Document, rows: list[Row], session: Session) -> Parcel | Frame:
    first, where = rows[0], {"session": session.uid, "document": document.uid}
    if isinstance(first, Document):
        return protocol.Proposal(title=first.title, proof=proofs.of_document(first), **where)
    if isinstance(answer := proofs.answer_of(first), Final):
        return protocol.LateAnswer(position=first.position, hash=first.hash, answer=answer, **where)
    # The updates are read only now, so that a visit has one parcel in memory at a time.
    found = Envelope.objects.filter(pk__in=[row.pk for row in rows]).order_by("position")
    return Parcel(envelopes=tuple(map(proofs.update_of, found)), **where)


def _send(transport: Transport, request: Parcel | Frame) -> Receipt:
    if isinstance(request, Parcel):
        receipt = transport.deliver(request)
        is_answered = bool(receipt.answers)
    else:
        receipt = transport.send_frame(request)
        is_answered = not isinstance(request, protocol.Proposal) or any(isinstance(a, Final) for a in receipt.answers)
    return (
        receipt
        if receipt.error or is_answered
        else Receipt(error=gettext_noop("The peer gave no answer"), reply=receipt.reply)
    )
