"""Summarising our logs for a peer, and finding from the peer's summaries what we are missing."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from django.db.models import Count, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Length

from outbox.core import log
from outbox.core.db import write_transaction
from outbox.core.english import gettext_noop
from outbox.documents import identity, judging, proofs, repairs
from outbox.documents.models import Document, Envelope
from outbox.documents.protocol import MAX_PAGE, Copy, Listing, Page, Summary
from outbox.models import AuditEntry, Remote

OUT, IN = Envelope.Direction.OUT, Envelope.Direction.IN
ACTOR = "waybill"
# No update is added to a page that would take it past this size.
PAGE_BYTES = 512 * 1024
# Our envelopes that the peer has received. The others must go by normal delivery, so that a pause holds them back.
_RECEIVED = Q(sends__gt=0) | Q(answered_at__isnull=False)


def page_of(document: Document, direction: str, after: int) -> Page:
    """One side's envelopes after a position, and at least the last, so that the peer can compare it with its own."""
    chain = Envelope.objects.filter(document=document, direction=direction).order_by("position")
    last = (chain.filter(_RECEIVED) if direction == OUT else chain).values_list("position", flat=True).last() or 0
    rest = chain.filter(position__gt=min(after, last - 1), position__lte=last)
    sizes = rest.values_list(Length("update"), flat=True)[:MAX_PAGE]
    rows = list(rest[: sum(total <= PAGE_BYTES for total in accumulate(sizes)) or 1])
    copies = tuple(Copy(envelope=proofs.update_of(each), answer=proofs.answer_of(each)) for each in rows)
    return Page(copies=copies, more=bool(rows) and rows[-1].position < last, closed=document.is_over)


def _shared(peer: Remote) -> QuerySet[Document]:
    return identity.known_to(peer).exclude(state=Document.State.DECLINED).order_by("pk")


def listing_for(peer: Remote, after: int) -> Listing:
    found = _summaries(_shared(peer).filter(pk__gt=after)[:MAX_PAGE])
    return Listing(
        documents=tuple(found.values()), next=max(each.pk for each in found) if len(found) == MAX_PAGE else 0
    )


def newest_with_proof(peer: Remote) -> Summary | None:
    return next(iter(_summaries(_shared(peer).exclude(proof="").reverse()[:1]).values()), None)


def _summaries(documents: QuerySet[Document]) -> dict[Document, Summary]:
    chain = Envelope.objects.filter(document=OuterRef("pk")).order_by("-position")
    ours, theirs = chain.filter(_RECEIVED, direction=OUT), chain.filter(direction=IN)
    rows = list(documents.annotate(ours=Subquery(ours.values("position")[:1]), last=Subquery(theirs.values("pk")[:1])))
    heads = Envelope.objects.only("position", "hash", "uid").in_bulk([each.last for each in rows if each.last])

    def count(envelopes: QuerySet[Envelope]) -> Counter[int]:
        return Counter(dict(envelopes.filter(document__in=rows).values_list("document").annotate(Count("pk"))))

    awaiting = count(Envelope.objects.filter(line=Envelope.Queue.AWAITING))
    unheard = count(Envelope.objects.undecided()) + count(Envelope.objects.owed().filter(direction=IN))
    return {
        each: Summary(
            document=each.uid,
            title=each.title,
            node=each.node,
            peer_node=each.peer_node,
            proof=proofs.of_document(each),
            peer_proof=each.proof,
            sent=each.ours or 0,
            received=head.position,
            hash=head.hash,
            id=head.uid,
            awaiting=awaiting[each.pk],
            undecided=unheard[each.pk],
        )
        for each in rows
        for head in [heads.get(each.last) or Envelope(position=0)]
    }


def compare(peer: Remote, names: tuple[str, str], summaries: Sequence[Summary]) -> None:
    """Request a repair of each document in which we are missing something. `names` is our node name and the peer's."""
    theirs = {each.document: each for each in summaries}
    heads = Envelope.objects.filter(direction=OUT, hash__in=[each.hash for each in summaries])
    ids = dict(heads.values_list("hash", "uid"))
    for document, ours in _summaries(Document.objects.filter(uid__in=theirs)).items():
        its = theirs.pop(document.uid)
        lacks_ours = its.received and (its.hash not in ids or its.id not in {"", ids[its.hash]})
        lacks_answers = ours.awaiting > its.undecided or ours.undecided > its.awaiting
        is_shared = document.peer_id == peer.pk and document.state != Document.State.DECLINED
        if is_shared and (lacks_ours or lacks_answers or its.sent > ours.received):
            repairs.request(peer, document)
    for forgotten in theirs.values():
        try:
            recover(peer, forgotten, as_proposal=(forgotten.peer_node, forgotten.node) == names)
        except Exception:
            # The proposal hook has most likely raised. The next comparison calls it again.
            log.exception("documents.receive_failed", peer=peer.name)


def recover(peer: Remote, summary: Summary, *, as_proposal: bool) -> None:
    """Store a document that we have lost. Without our proof, treat it as a proposal if `as_proposal`, or skip it."""
    names = {"node": summary.peer_node, "peer_node": summary.node}
    document = Document(uid=summary.document, title=summary.title, peer=peer, proof=summary.proof, **names)
    is_proven = proofs.recover_document(document, summary.peer_proof)
    if not (is_proven or as_proposal):
        return
    with write_transaction():
        if judging.take_document(document, is_agreed=is_proven) is None:
            return
        reason = gettext_noop("{peer} has this document, and we did not.", peer=peer)
        AuditEntry.of(document, "recovered", actor=ACTOR, reason=reason, proven=is_proven).save()
        log.warning("documents.recovered", document=document.pk, peer=peer.name)
        repairs.request(peer, document)
