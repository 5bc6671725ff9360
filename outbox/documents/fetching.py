"""One try at a repair: ask the peer, and store what it returns. It runs on a thread."""

from dataclasses import dataclass
from typing import Any

from outbox.core import db, log
from outbox.core.budget import Budget
from outbox.core.connections import borrow
from outbox.core.english import gettext_noop
from outbox.core.text import storable
from outbox.documents import comparing, healing, identity, peers, proofs, queue, states
from outbox.documents.comparing import IN, OUT
from outbox.documents.models import Document, Repair
from outbox.documents.protocol import Compare, Copy, Fetch, Listing, Page
from outbox.documents.transport import Receipt
from outbox.engine.results import Failure, Result, result_of
from outbox.errors import UnusableRemote

# Limits on fetching further pages before storing any. The seconds must fit in the margin of a lease.
FETCH_SECONDS, MAX_FETCH_BYTES = 2.0, 32 * 1024 * 1024


@dataclass(frozen=True)
class Next:
    """Where an unfinished repair continues. It is the `data` of the result."""

    direction: str
    after: int | None


START = Next(OUT, None)
# The result if this peer cannot be asked for anything. It does not count for or against the peer's health.
IMPOSSIBLE = Result(failure=Failure.LOCAL, error=gettext_noop("The peer cannot be asked"))


def run(repair: Repair) -> Result:
    try:
        with borrow():
            document, peer = repair.document, repair.remote
            names = (document.node, document.peer_node) if document else identity.names_for(peer)
            query = getattr(peers.transport_to(peer, *names), "query", None)
            if not (query and identity.is_peer(peer)) or (document and document.state == Document.State.DECLINED):
                return IMPOSSIBLE
        return _heal(repair, document, query) if document else _compare(repair, names, query)
    except UnusableRemote as error:
        return Result(failure=Failure.OUTAGE, error=str(error))
    except healing.BadCopy as error:
        return Result(failure=Failure.REJECTED, error=str(error))
    except db.UNAVAILABLE as error:
        log.warning("database.unavailable", error=str(error))
        return Result(failure=Failure.LOCAL, error=gettext_noop("The database was unavailable"))


def _compare(repair: Repair, names: tuple[str, str], query: Any) -> Result:
    after = repair.after or 0
    with borrow():
        request = Compare(after=after, newest=None if after else comparing.newest_with_proof(repair.remote))
    receipt: Receipt = query(request)
    if not isinstance(listing := receipt.found, Listing):
        return _failure(receipt)
    with borrow():
        comparing.compare(repair.remote, names, listing.documents)
    return Result(data=Next(OUT, listing.next) if listing.next > after else None)


def _heal(repair: Repair, document: Document, query: Any) -> Result:
    direction, budget = repair.direction, Budget(FETCH_SECONDS)
    with borrow():
        after = start = healing.start_of(document, direction) if repair.after is None else repair.after
        later = healing.chain_of(document, direction).filter(position__gt=after).count()
    sender, size = document.node if direction == OUT else document.peer_node, 0
    copies: list[Copy] = []
    while True:
        receipt: Receipt = query(Fetch(document=document.uid, sender=sender, after=after))
        if not isinstance(page := receipt.found, Page):
            # The peer has forgotten the document, or is a version that cannot answer.
            is_old = receipt.reply and receipt.reply.status == 404 and not receipt.refusal
            return IMPOSSIBLE if is_old or receipt.refusal == "unknown_document" else _failure(receipt)
        copies += page.copies
        size += sum(len(each.envelope.update) for each in page.copies)
        if direction == IN or not (page.more and page.copies) or budget.spent or size > MAX_FETCH_BYTES:
            break
        # Each merge may move all of our later envelopes, so fetch at least that many first. End on one with a proof.
        if len(copies) >= later and proofs.is_our_update(copies[-1].envelope):
            break
        after = copies[-1].envelope.position
    with borrow(), db.write_transaction():
        states.limit_lock_waits()
        document = states.lock(document)
        reached = healing.merge(document, direction, copies, more=page.more)
        if reached == 0 and repair.after is not None:
            # Search only once for where the chains diverge. If that has changed since, a new repair will find it.
            reached = None
        elif reached is not None and (reached == start or 0 < reached < start):
            raise healing.BadCopy(gettext_noop("It does not return the envelopes that we ask for"))
        if reached is None and direction == IN and page.closed and not document.is_over:
            states.close_as_peer_has(document)
            queue.reschedule(document)
    if reached is None:
        return Result(data=Next(IN, None) if direction == OUT else None)
    return Result(data=Next(direction, reached))


def _failure(receipt: Receipt) -> Result:
    reply, error = receipt.reply, storable(receipt.error)
    if reply and not receipt.refusal and (failure := result_of(reply).failure):
        return Result(failure=failure, error=error, retry_after=reply.retry_after, reply=reply)
    return Result(failure=Failure.OUTAGE if receipt.setback == "away" else Failure.REJECTED, error=error)
