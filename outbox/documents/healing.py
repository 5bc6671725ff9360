"""Merging the peer's copies into a locked document's log.

The recipient's copy of a chain is authoritative. So we never change the peer's chain, and where ours differs
from the peer's copy, our envelopes move behind that copy and are sent again.
"""

from collections import Counter
from collections.abc import Sequence

from django.db.models import F, Q

from outbox.core import clock, log
from outbox.core.budget import Budget
from outbox.core.english import gettext_noop
from outbox.core.leases import from_now, write
from outbox.documents import judging, proofs, protocol, queue, states
from outbox.documents.comparing import ACTOR, OUT
from outbox.documents.errors import DocumentError
from outbox.documents.models import Document, Envelope
from outbox.documents.models.log import DUE, SENDS, EnvelopeQuerySet
from outbox.documents.protocol import Copy, Final, Update
from outbox.documents.publishing import CHUNK
from outbox.engine.cluster import wake
from outbox.models import AuditEntry

State, Queue = Envelope.State, Envelope.Queue
# This is added to the positions of envelopes that are being moved, to free their old positions.
_MOVE_OFFSET = 2**62


class BadCopy(DocumentError):
    """The peer has returned a copy that we cannot trust."""


def chain_of(document: Document, direction: str) -> EnvelopeQuerySet:
    return Envelope.objects.filter(document=document, direction=direction).defer("update").order_by("position")


def start_of(document: Document, direction: str) -> int:
    """The position to fetch after: just before our last envelope, or the first whose answer may have been lost."""
    positions = chain_of(document, direction).values_list("position", flat=True)
    unsettled = positions.filter(Q(answered_at=None) | DUE | ~Q(last_error=""))
    return (unsettled.first() or positions.last() or 1) - 1


def merge(document: Document, direction: str, copies: Sequence[Copy], *, more: bool) -> int | None:
    """Returns the position to fetch after next, or None if there is nothing more to fetch of this chain."""
    if not copies:
        return None
    _check(document, direction, [each.envelope for each in copies])
    first, last = copies[0].envelope, copies[-1].envelope
    nearby = chain_of(document, direction).filter(position__range=(first.position - 1, last.position))
    stored = {each.position: each for each in nearby}
    before = stored.get(first.position - 1)
    if first.previous != (before.hash if before else ""):
        # The chains diverge earlier. For our own chain, search from the start. The peer repairs its chain itself.
        return 0 if direction == OUT else None
    counts: Counter[str] = Counter()
    reached = (_merge_ours if direction == OUT else _merge_theirs)(document, copies, stored, counts)
    if +counts:
        reason = gettext_noop("{peer} had what we lacked.", peer=document.peer)
        AuditEntry.of(document, "healed", actor=ACTOR, reason=reason, **+counts).save()
        log.warning("documents.healed", document=document.pk, peer=document.peer.name, **+counts)
        write(document, **queue.NO_SETBACK)
    queue.reschedule(document)
    wake(queue.DELIVER)
    return reached if more or reached != last.position else None


def _check(document: Document, direction: str, updates: Sequence[Update]) -> None:
    sender = document.node if direction == OUT else document.peer_node
    position, previous = updates[0].position, updates[0].previous
    for each in updates:
        digest = protocol.digest(document.uid, sender, position, previous, each.update)
        if (each.position, each.previous, each.hash) != (position, previous, digest) or bool(previous) != (
            position > 1
        ):
            raise BadCopy(
                gettext_noop(
                    "Its copy of {sender} #{position} does not match its hash, or is out of order",
                    sender=sender,
                    position=each.position,
                )
            )
        position, previous = position + 1, digest


def _merge_ours(document: Document, copies: Sequence[Copy], stored: dict[int, Envelope], counts: Counter[str]) -> int:
    # An id counts only with our proof, or the peer could make us publish an update twice.
    proven = {each.envelope.position: each.envelope.id for each in copies if proofs.is_our_update(each.envelope)}
    lost: list[Copy] = []
    for copy in copies:
        update, row = copy.envelope, stored.get(copy.envelope.position)
        ids = {proven.get(update.position, row and row.uid), protocol.default_id(update.hash)}
        if lost or not (row and row.hash == update.hash and row.uid in ids):
            lost.append(copy)
        elif isinstance(copy.answer, Final) and not row.answered_at:
            counts["answers"] += states.answer_envelope(document, row, copy.answer)
    # A hash covers all the envelopes before it, so a proof does too.
    covered = [each for each in lost if each.envelope.position <= max(proven, default=0)]
    if lost and not covered:
        raise BadCopy(
            gettext_noop(
                "It says that we wrote envelope {position}, but has no proof of ours",
                position=lost[0].envelope.position,
            )
        )
    if covered:
        _insert_ours(document, covered, proven, counts)
    return (covered or copies)[-1].envelope.position


def _insert_ours(document: Document, copies: Sequence[Copy], ids: dict[int, str], counts: Counter[str]) -> None:
    chain = chain_of(document, OUT)
    displaced = chain.filter(position__gte=copies[0].envelope.position)
    # Only the envelope at position 1 may have an empty `previous`, even for a moment.
    displaced.update(position=F("position") + _MOVE_OFFSET, previous=F("hash"))
    aside = chain.filter(position__gt=_MOVE_OFFSET)
    # After a restore to a backup that was taken before an earlier healing, the peer has some of these already.
    known = {each.uid: each for each in aside}
    unproven = [each.envelope for each in copies if each.envelope.position not in ids]
    _check_not_repeated(aside, [each for each in unproven if protocol.default_id(each.hash) not in known])
    for copy in copies:
        update, default_id = copy.envelope, protocol.default_id(copy.envelope.hash)
        uid = ids.get(update.position, default_id)
        fields = _unanswered(document, update.position, update.previous, update.hash, is_taken=True)
        if row := known.get(uid) or known.get(default_id):
            _move(row, fields)
        else:
            identity = {"sender": document.node, "direction": OUT, "uid": uid}
            sequence = states.next_sequence(document)
            row = Envelope.objects.create(
                document=document, update=update.update, sequence=sequence, **identity | fields
            )
            counts["ours"] += 1
        if isinstance(copy.answer, Final):
            states.answer_envelope(document, row, copy.answer)
    position, previous = update.position, update.hash
    while rows := list(aside.defer(None)[:CHUNK]):
        for row in rows:
            position += 1
            digest = protocol.digest(document.uid, document.node, position, previous, bytes(row.update))
            _move(row, _unanswered(document, position, previous, digest, is_taken=False))
            previous = digest
        counts["moved"] += len(rows)
    if document.state == Document.State.STALLED:
        states.resume(document)


def _check_not_repeated(displaced: EnvelopeQuerySet, unproven: Sequence[Update]) -> None:
    """Refuse a copy that has no id and repeats an envelope that we have moved, or we would publish it twice."""
    if positions := {each.update: each.position for each in unproven}:
        for uid, digest, update in displaced.values_list("uid", "hash", "update").iterator(CHUNK):
            if protocol.has_moved(uid, digest) and (position := positions.get(bytes(update))):
                raise BadCopy(
                    gettext_noop(
                        "It says that we wrote envelope {position} twice, but has no proof of ours", position=position
                    )
                )


def _unanswered(document: Document, position: int, previous: str, digest: str, *, is_taken: bool) -> dict[str, object]:
    place = {"position": position, "previous": previous, "hash": digest}
    no_answer = {"reason": "", "answered_at": None, "proof": "", "last_error": ""}
    sends = {"attempts": int(is_taken), "sends": int(is_taken), "send_limit": SENDS}
    if document.is_over:
        return {**place, **no_answer, **sends, "state": State.ABANDONED, "line": "", "due_at": None}
    line, due_at = (Queue.AWAITING, from_now(document.ack_timeout)) if is_taken else (Queue.READY, clock.now())
    return {**place, **no_answer, **sends, "state": State.PENDING, "line": line, "due_at": due_at}


def _move(row: Envelope, fields: dict[str, object]) -> None:
    # A rejected envelope rejoins the log. Keep at least one attempt, since a visit in progress may subtract one.
    again = {"sequence": states.next_sequence(row.document)} if row.state == State.REJECTED else {}
    write(row, **fields | again | {"attempts": max(row.attempts, 1)})


def _merge_theirs(
    document: Document, copies: Sequence[Copy], stored: dict[int, Envelope], counts: Counter[str]
) -> int | None:
    budget = Budget(judging.GATE_SECONDS)
    for copy in copies:
        update, answer, row = copy.envelope, copy.answer, stored.get(copy.envelope.position)
        if row and not row.matches(update):
            return None
        if is_new := row is None:
            counts["theirs"] += 1
        row = row or judging.store(document, update)
        if isinstance(answer, Final) and proofs.is_our_answer(update.hash, answer):
            if type(row.answer) is not type(answer):
                # Any other answer was given after the restore, and the first is final.
                vars(row)["answered_at"] = None
                states.answer_envelope(document, row, answer)
                counts["answers"] += not is_new
        elif is_new and document.is_over:
            write(row, state=State.ABANDONED)
        elif is_new:
            judging.ask_gate(document, row)
        if row.answered_at and type(row.answer) is type(answer):
            write(row, line="", due_at=None, last_error="")
        elif row.answered_at and not (isinstance(answer, Final) or row.last_error):
            # The peer lacks our answer. An answer that it has refused is not sent again, which could loop for ever.
            write(row, line=Queue.READY, due_at=clock.now())
        if budget.spent:
            break
    return update.position
