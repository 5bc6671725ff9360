"""Handling a verified peer's requests. Each is one transaction, so a refusal stores nothing."""

from collections.abc import Sequence
from uuid import UUID

from django.db import transaction

from outbox.core import clock, db, log, sql
from outbox.core.budget import Budget
from outbox.core.english import gettext_noop
from outbox.core.schema import setting_name
from outbox.documents import comparing, identity, judging, peers, proofs, protocol, queue, repairs, states
from outbox.documents.errors import AlreadyAnswered
from outbox.documents.models import Delivery, Document, Envelope, Session
from outbox.documents.options import options
from outbox.documents.protocol import Admit, Answer, Found, Query, Refusal, Reject, Request
from outbox.engine.cluster import wake
from outbox.models import Remote

__all__ = ["query", "receive"]

# Another peer's document gets the same refusal, so that its existence is not revealed.
_UNKNOWN = ("unknown_document", gettext_noop("We share no such document."))


def receive(peer: Remote, node: str, request: Request, *, peer_node: str | None = None) -> list[Answer]:
    """Take a request that is proven to be from `peer` to us as `node`, or raise Refusal. Commit, then reply.

    `peer_node` is the name that the sender gave, which may differ from that of a remote that has been renamed.
    """
    _check_peer(peer, node)
    answers = []
    if not isinstance(request, protocol.Hello):
        try:
            with db.write_transaction():
                states.limit_lock_waits()
                answers = _take(peer, node, peer_node, request)
        except Refusal as refusal:
            if refusal.code in {"unknown_document", *repairs.SIGNS_OF_LOSS}:
                # Our own database may have been restored. If the document is unknown, all documents are compared.
                repairs.request(peer, _find(peer, node, vars(request)["document"]))
            raise
    _note_heard(peer, node)
    return answers


def query(peer: Remote, node: str, request: Query) -> Found:
    """Like `receive`, for a Compare or a Fetch. Returns what the reply carries."""
    if (newest := getattr(request, "newest", None)) and options().peers is None and not identity.is_peer(peer):
        # A restore may have lost the documents that made this remote a peer.
        comparing.recover(peer, newest, as_proposal=False)
        if identity.is_peer(peer):
            repairs.request(peer)
    _check_peer(peer, node)
    _note_heard(peer, node)
    if isinstance(request, protocol.Compare):
        return comparing.listing_for(peer, request.after)
    if (document := _find(peer, node, request.document)) is None:
        raise Refusal(*_UNKNOWN)
    return comparing.page_of(document, comparing.OUT if request.sender == node else comparing.IN, request.after)


def _check_peer(peer: Remote, node: str) -> None:
    if not identity.is_peer(peer):
        setting = setting_name("OUTBOX", "PEERS")
        raise Refusal(
            "unauthorized",
            gettext_noop(
                "This remote is not a peer of {node}, which must list it in {setting}.", node=node, setting=setting
            ),
        )


def _note_heard(peer: Remote, node: str) -> None:
    try:
        peers.heard_from(peer, node)
    except db.UNAVAILABLE as error:
        # The request is committed, so it must still be answered. Our own backoffs just run their course.
        log.warning("database.unavailable", error=str(error))


def _find(peer: Remote, node: str, uid: UUID) -> Document | None:
    return Document.objects.filter(uid=uid, peer=peer, node=node).first()


def _take(peer: Remote, node: str, peer_node: str | None, request: protocol.Parcel | protocol.Frame) -> list[Answer]:
    theirs = Session.objects.filter(peer=peer, uid=request.session, opener=Session.Opener.PEER)
    if isinstance(request, protocol.Seal):
        theirs.filter(sealed_at=None).update(sealed_at=clock.now())
        return []
    session = theirs.first() or Session(peer=peer, uid=request.session, opener=Session.Opener.PEER)
    if session.sealed_at:
        raise Refusal("sealed", gettext_noop("That session is sealed, and takes nothing more."))
    if isinstance(request, protocol.Proposal):
        return [_take_proposal(peer, node, peer_node or identity.node_of(peer), request, session)]
    document = _lock(peer, node, request.document)
    if document is None:
        raise Refusal(*_UNKNOWN)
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
    names = {"node": node, "peer_node": peer_node}
    answer = judging.take_document(
        Document(uid=proposal.document, title=proposal.title, peer=peer, proof=proposal.proof, **names)
    )
    document = _lock(peer, node, proposal.document)
    if document is None or document.proposed_here or document.title != proposal.title:
        raise Refusal("conflict", gettext_noop("That id belongs to another document."))
    if answer:
        _save_deliveries(session, Delivery.Kind.PROPOSAL, document, [None])
    if document.state == Document.State.DECLINED:
        return Reject(document.reason)
    # Only a peer that sends proofs keeps ours.
    return Admit(proof=proposal.proof and proofs.of_document(document))


def _take_parcel(document: Document, parcel: protocol.Parcel, session: Session) -> list[Answer]:
    known_envelopes, budget = _check(document, parcel), Budget(judging.GATE_SECONDS)
    answers: list[Answer] = []
    stored: list[Envelope] = []
    for update in parcel.envelopes:
        known = known_envelopes.get(update.position)
        if known and known.state != Envelope.State.ABANDONED:
            answers.append(proofs.answer_of(known) if update.proof else known.answer)
            continue
        if document.is_over:
            if not answers:
                raise Refusal("closed", gettext_noop("The document is closed."))
            break
        if answers and budget.spent:
            break
        try:
            with transaction.atomic():
                judging.ask_gate(document, envelope := judging.store(document, update))
        except Exception:
            if not answers:
                raise
            # It will be the first of the next parcel, and fail alone.
            log.exception("documents.receive_failed", peer=document.peer.name)
            break
        stored.append(envelope)
        answers.append(proofs.answer_of(envelope) if update.proof else envelope.answer)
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
            raise Refusal(
                "bad_hash",
                gettext_noop("The hash at position {position} is not that of an envelope of yours.", position=position),
            )
        if position <= before:
            raise Refusal("malformed", gettext_noop("The positions must rise."))
        before = position
        if known and not known.matches(each):
            raise Refusal("fork", gettext_noop("We have another envelope at position {position}.", position=position))
        if known:
            continue
        if position > last + 1:
            raise Refusal(
                "gap", gettext_noop("The next position is {last}, not {position}.", last=last + 1, position=position)
            )
        if each.previous != last_hash:
            raise Refusal(
                "fork", gettext_noop("Position {position} does not follow the envelope before it.", position=position)
            )
        last, last_hash = position, each.hash
    return stored


def _take_answer(document: Document, late: protocol.LateAnswer, session: Session) -> None:
    # An attempt is counted before the request is made, because a late answer may arrive before the reply does.
    sent = Envelope.objects.filter(document=document, direction=Envelope.Direction.OUT, attempts__gt=0)
    envelope = sent.filter(position=late.position, hash=late.hash).defer("update").first()
    if envelope is None:
        raise Refusal("unknown_envelope", gettext_noop("We have sent no such envelope."))
    try:
        if not states.answer_envelope(document, envelope, late.answer):
            return
    except AlreadyAnswered as error:
        raise Refusal("contradiction", str(error)) from None
    _save_deliveries(session, Delivery.Kind.ANSWER, document, [envelope])
    queue.reschedule(document)
    wake(queue.DELIVER)
