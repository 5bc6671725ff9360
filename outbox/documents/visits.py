"""A pass's business with one peer: look it up once, send what is due, and seal the session. Runs on a thread."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, groupby

from django.db.models.functions import Length

from outbox.core import db, log
from outbox.core.budget import Budget
from outbox.core.leases import LEASE_MARGIN, from_now
from outbox.core.text import internal_error, storable
from outbox.documents import peers, protocol, sessions, states
from outbox.documents.models import Document, Envelope, Session
from outbox.documents.models.peers import Setback
from outbox.documents.protocol import Admit, Answer, Final
from outbox.documents.transport import Receipt, Transport
from outbox.errors import UnusableRemote
from outbox.models import Remote

# Seconds after the look-up in which sends may start. What is left stays due, and goes first in the next pass.
SENDING = 5.0
# A parcel takes no further update past this, so that it gets through a slow line within the timeout.
PARCEL_BYTES = 256 * 1024

# A document stands for its proposal, and an envelope of the peer's for our answer to it.
Row = Document | Envelope


@dataclass(frozen=True)
class Try:
    row: Row
    receipt: Receipt
    session: Session
    answer: Answer | None = None


@dataclass
class Load:
    """A leased document, what was taken from it, and what has come of that."""

    document: Document
    rows: list[Row]
    tries: list[Try] = field(default_factory=list)
    # Those that were in a request. The peer may hold them, whatever came back.
    offered: set[Row] = field(default_factory=set)
    # Once it is recorded.
    counts: Counter[str] | None = None


def way_of(row: Row) -> str:
    """Rows that go the same way go in order."""
    return row.direction if isinstance(row, Envelope) else "proposal"


class Visit:
    def __init__(self, peer: Remote, node: str, peer_node: str, loads: list[Load]) -> None:
        self.peer, self.node, self.peer_node, self.loads = peer, node, peer_node, loads
        self.lease_seconds = peer.config.timeout + LEASE_MARGIN
        self.lookup = Receipt(error="A fault of ours", setback=Setback.LOOKUP_FAILED)
        # Saved with the outcomes, so that a crash leaves none open.
        self.opened: Session | None = None

    def make(self) -> None:
        try:
            transport = peers.transport_to(self.peer, self.node, self.peer_node)
        except UnusableRemote as error:
            self.lookup = Receipt(error=str(error), setback=Setback.NO_PEER)
            return
        found = self._guarded(transport.look_up)
        self.lookup = replace(found, setback=found.setback or Setback.LOOKUP_FAILED) if found.error else found
        if found.error:
            return
        budget = Budget(SENDING)
        for load in self.loads:
            for _way, rows in groupby(load.rows, way_of):
                if not self._send_in_order(transport, load, list(rows), budget):
                    break
        is_gone = any(each.receipt.setback == Setback.AWAY for load in self.loads for each in load.tries)
        if self.opened and not is_gone and self._held():
            # We put nothing more in it, whether or not the peer hears this.
            seal = protocol.Seal(session=self.opened.uid)
            self._guarded(lambda: transport.send_frame(seal))

    def _send_in_order(self, transport: Transport, load: Load, rows: list[Row], budget: Budget) -> bool:
        """Send rows that go one way until one fails. Returns whether the document's other rows may follow."""
        # After a failed send, in case the line is too slow for a whole parcel.
        singly = way_of(rows[0]) != Envelope.Direction.OUT or load.document.setback == Setback.SEND_FAILED
        while rows:
            if budget.spent or load.document not in self._held():
                return False
            some = rows[:1] if singly else _parcel_of(rows)
            load.offered.update(some)
            session = self._session_for(load.document)
            receipt = self._guarded(partial(_send, transport, load.document, some, session))
            if receipt.setback == Setback.AWAY:
                # The next pass looks it up again, which costs one timeout and not one for each document.
                budget.end()
            elif receipt.error and len(some) > 1:
                # To find the one whose failure it is.
                singly = True
                continue
            answers: Sequence[Answer | None] = (not receipt.error and receipt.answers) or [None]
            tries = [Try(row, receipt, session, answer) for row, answer in zip(some, answers, strict=False)]
            load.tries += tries
            if isinstance(rows[0], Document):
                return isinstance(answers[0], Admit)
            rows = [] if receipt.error else rows[len(tries) :]
        return True

    def _session_for(self, document: Document) -> Session:
        if found := sessions.find_open(document):
            return found
        self.opened = self.opened or Session(peer=self.peer, opener=Session.Opener.TRANSPORT)
        return self.opened

    def _held(self) -> list[Document]:
        """The documents that are ours for as long as one more request may take. No lock is waited for."""
        enough = from_now(self.lease_seconds - LEASE_MARGIN / 2)
        documents = [load.document for load in self.loads]
        if short := {each.pk: each for each in documents if each.due_at and each.due_at <= enough}:
            with db.write_transaction():
                for pk in states.lock_free(list(short.values())):
                    short[pk].renew(self.lease_seconds)
        return [each for each in documents if each.due_at and each.due_at > enough]

    def _guarded(self, request: Callable[[], Receipt]) -> Receipt:
        try:
            receipt = request()
            return replace(receipt, error=storable(receipt.error))
        except Exception as error:
            log.exception("documents.transport_failed", peer=self.peer.name)
            return Receipt(error=internal_error(error))


def _parcel_of(rows: list[Row]) -> list[Row]:
    sizes = dict(Envelope.objects.filter(pk__in=[row.pk for row in rows]).values_list("pk", Length("update")))
    return rows[: sum(total <= PARCEL_BYTES for total in accumulate(sizes[row.pk] for row in rows)) or 1]


def _send(transport: Transport, document: Document, rows: list[Row], session: Session) -> Receipt:
    first, where = rows[0], {"session": session.uid, "document": document.uid}
    if isinstance(first, Document):
        receipt = transport.send_frame(protocol.Proposal(title=first.title, **where))
        is_answered = any(isinstance(answer, Final) for answer in receipt.answers)
    elif isinstance(answer := first.answer, Final):
        return transport.send_frame(
            protocol.LateAnswer(position=first.position, hash=first.hash, answer=answer, **where)
        )
    else:
        # Read only now, so that a pass has one parcel in memory and not a hundred of the largest updates.
        found = Envelope.objects.filter(pk__in=[row.pk for row in rows]).order_by("position")
        envelopes = tuple(
            protocol.Update(position=position, previous=previous, hash=digest, update=bytes(update))
            for position, previous, digest, update in found.values_list("position", "previous", "hash", "update")
        )
        receipt = transport.deliver(protocol.Parcel(envelopes=envelopes, **where))
        is_answered = bool(receipt.answers)
    return receipt if receipt.error or is_answered else Receipt(error="The peer gave no answer", reply=receipt.reply)
