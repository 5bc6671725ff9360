"""What a verified peer's request does here. Each is one transaction, so a refusal stores nothing."""

from collections.abc import Sequence
from uuid import UUID

from django.db import IntegrityError, transaction

from outbox.core import clock, db, log, sql
from outbox.core.budget import Budget
from outbox.core.leases import write
from outbox.documents import hooks, identity, peers, protocol, queue, states
from outbox.documents.errors import AlreadyAnswered
from outbox.documents.models import Delivery, Document, Envelope, Session
from outbox.documents.protocol import Admit, Answer, Later, Refusal, Reject, Request
from outbox.documents.publishing import clean_ack_timeout
from outbox.engine.cluster import wake
from outbox.models import Remote

__all__ = ["receive"]

# Seconds after which the rest of a parcel is left for another request, since the document is locked meanwhile.
JUDGING = 0.5


def receive(peer: Remote, node: str, request: Request, *, peer_node: str | None = None) -> list[Answer]:
    """Take a request that is proven to be from `peer` to us as `node`, or raise Refusal. Commit, then reply.

    `peer_node` is the name that the sender gave, which may differ from that of a remote that has been renamed.
    """
    if not identity.is_peer(peer):
        raise Refusal("unauthorized", f"This remote is not a peer of {node}, which must list it in OUTBOX['PEERS'].")
    answers = []
    if not isinstance(request, protocol.Hello):
        with db.write_transaction():
            states.limit_lock_waits()
            answers = _take(peer, node, peer_node, request)
    try:
        peers.heard_from(peer, node)
    except db.UNAVAILABLE as error:
        # The request is committed, so it must still be answered. Our own backoffs just run their course.
        log.warning("database.unavailable", error=str(error))
    return answers


def _take(peer: Remote, node: str, peer_node: str | None, request: protocol.Parcel | protocol.Frame) -> list[Answer]:
    theirs = Session.objects.filter(peer=peer, uid=request.session, opener=Session.Opener.PEER)
    if isinstance(request, protocol.Seal):
        theirs.filter(sealed_at=None).update(sealed_at=clock.now())
        return []
    session = theirs.first() or Session(peer=peer, uid=request.session, opener=Session.Opener.PEER)
    if session.sealed_at:
        raise Refusal("sealed", "That session is sealed, and takes nothing more.")
    if isinstance(request, protocol.Proposal):
        return [_take_proposal(peer, node, peer_node or identity.node_of(peer), request, session)]
    document = _lock(peer, node, request.document)
    if document is None:
        # Another peer's document gets the same refusal, so that its existence is not revealed.
        raise Refusal("unknown_document", "We share no such document.")
    if isinstance(request, protocol.Parcel):
        return _take_parcel(document, request, session)
    _take_answer(document, request, session)
    return []


def _lock(peer: Remote, node: str, uid: UUID) -> Document | None:
    rows = sql.take(Document, "WHERE uid = %s AND peer_id = %s AND node = %s", [uid.hex, peer.pk, node], wait=True)
    for row in rows:
        row.peer = peer
    return rows[0] if rows else None


def _save_deliveries(session: Session, kind: str, document: Document, envelopes: Sequence[Envelope | None]) -> None:
    if envelopes and session.pk is None:
        session = Session.objects.get_or_create(peer=session.peer, uid=session.uid, opener=session.opener)[0]
    Delivery.objects.bulk_create(
        Delivery(document=document, envelope=each, kind=kind, session=session) for each in envelopes
    )


def _take_proposal(peer: Remote, node: str, peer_node: str, proposal: protocol.Proposal, session: Session) -> Answer:
    try:
        # The unique id is what makes two copies of a proposal wait for each other.
        with transaction.atomic():
            document = Document.objects.create(
                uid=proposal.document,
                title=proposal.title,
                peer=peer,
                node=node,
                peer_node=peer_node,
                proposed_here=False,
                state=Document.State.ACTIVE,
            )
    except IntegrityError:
        known = _lock(peer, node, proposal.document)
        if known is None or known.proposed_here or known.title != proposal.title:
            raise Refusal("conflict", "That id belongs to another document.") from None
        return Reject(known.reason) if known.state == Document.State.DECLINED else Admit()
    _save_deliveries(session, Delivery.Kind.PROPOSAL, document, [None])
    answer = hooks.judge_proposal(document)
    ack_timeout = clean_ack_timeout(document.ack_timeout)
    # The hook may have published to it, or closed it.
    document = states.lock(document)
    write(document, ack_timeout=ack_timeout)
    if isinstance(answer, Reject) or not document.is_over:
        states.answer_proposal(document, answer)
    queue.reschedule(document)
    return answer


def _take_parcel(document: Document, parcel: protocol.Parcel, session: Session) -> list[Answer]:
    known_envelopes, budget = _check(document, parcel), Budget(JUDGING)
    answers: list[Answer] = []
    stored: list[Envelope] = []
    for update in parcel.envelopes:
        known = known_envelopes.get(update.position)
        if known and known.state != Envelope.State.ABANDONED:
            answers.append(known.answer)
            continue
        # Read again, since the gate may have closed it.
        if document.is_over or (stored and hooks.has_gate() and states.lock(document).is_over):
            if not answers:
                raise Refusal("closed", "The document is closed.")
            break
        if answers and budget.spent:
            break
        try:
            with transaction.atomic():
                envelope = _judge(document, update)
        except Exception:
            if not answers:
                raise
            # It will be the first of the next parcel, and fail alone.
            log.exception("documents.receive_failed", peer=document.peer.name)
            break
        stored.append(envelope)
        answers.append(envelope.answer)
    _save_deliveries(session, Delivery.Kind.ENVELOPE, document, stored)
    return answers


def _check(document: Document, parcel: protocol.Parcel) -> dict[int, Envelope]:
    """Refuse a parcel unless all of it fits the peer's chain. Returns those that are already stored, by position."""
    chain = Envelope.objects.filter(document=document, direction=Envelope.Direction.IN).defer("update")
    last, last_hash = chain.order_by("-position").values_list("position", "hash").first() or (0, "")
    repeated = [each.position for each in parcel.envelopes if each.position <= last]
    stored, before = {each.position: each for each in chain.filter(position__in=repeated)}, 0
    for each in parcel.envelopes:
        position, known = each.position, stored.get(each.position)
        # The sender's name is in the hash, so another sender's envelope is refused.
        if each.hash != protocol.digest(document.uid, document.peer_node, position, each.previous, each.update):
            raise Refusal("bad_hash", f"The hash at position {position} is not that of an envelope of yours.")
        if position <= before:
            raise Refusal("malformed", "The positions must rise.")
        before = position
        if known and known.hash != each.hash:
            raise Refusal("fork", f"We have another envelope at position {position}.")
        if known:
            continue
        if position > last + 1:
            raise Refusal("gap", f"The next position is {last + 1}, not {position}.")
        if each.previous != last_hash:
            raise Refusal("fork", f"Position {position} does not follow the envelope before it.")
        last, last_hash = position, each.hash
    return stored


def _judge(document: Document, update: protocol.Update) -> Envelope:
    envelope = Envelope.objects.create(
        document=document,
        direction=Envelope.Direction.IN,
        state=Envelope.State.UNDECIDED,
        sender=document.peer_node,
        **vars(update),
    )
    answer = hooks.judge_envelope(envelope)
    if hooks.has_gate():
        # The gate may have called decide() on it, and the first answer is final.
        envelope.refresh_from_db(fields=["state", "reason", "answered_at"])
    if not (envelope.answered_at or isinstance(answer, Later)):
        states.answer_envelope(document, envelope, answer)
    return envelope


def _take_answer(document: Document, late: protocol.LateAnswer, session: Session) -> None:
    # An attempt is counted before the request is made, because a late answer may arrive before the reply does.
    sent = Envelope.objects.filter(document=document, direction=Envelope.Direction.OUT, attempts__gt=0)
    envelope = sent.filter(position=late.position, hash=late.hash).defer("update").first()
    if envelope is None:
        raise Refusal("unknown_envelope", "We have sent no such envelope.")
    try:
        if not states.answer_envelope(document, envelope, late.answer):
            return
    except AlreadyAnswered as error:
        raise Refusal("contradiction", str(error)) from None
    _save_deliveries(session, Delivery.Kind.ANSWER, document, [envelope])
    queue.reschedule(document)
    wake(queue.DELIVER)
