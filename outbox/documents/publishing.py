"""What an application writes and reads. None of it uses the network."""

import heapq
from collections.abc import Iterator
from itertools import islice

from django.db.models import Q

from outbox.core import clock, schema
from outbox.core.db import write_transaction
from outbox.core.leases import write
from outbox.core.schema import setting_name
from outbox.documents import peers, protocol, queue, states
from outbox.documents.errors import DocumentClosed, DocumentStalled, InvalidDocument
from outbox.documents.models import Document, Envelope
from outbox.documents.models.log import ACK_TIMEOUT
from outbox.documents.options import our_node
from outbox.documents.protocol import MAX_UPDATE_BYTES, Final
from outbox.engine.cluster import wake
from outbox.errors import UnusableRemote
from outbox.models import Remote
from outbox.remotes import lookup

# Updates that are read at once, each of up to 1 MiB.
CHUNK = 50


def clean_ack_timeout(seconds: object) -> int:
    try:
        return int(schema.number(int, 1, 365 * schema.DAY)(seconds))
    except ValueError as error:
        raise InvalidDocument(f"ack_timeout, in seconds, {error}.") from None


def propose(peer: str | Remote, *, title: str, ack_timeout: int = ACK_TIMEOUT) -> Document:
    """Start a document with a peer. It can be published to at once."""
    node, remote = our_node(), lookup.with_url(lookup.get_remote(peer))
    if remote.name == node:
        raise InvalidDocument(f"{node!r} is our own {setting_name('OUTBOX', 'NODE')}. Use the peer's name.")
    try:
        peers.transport_to(remote, node, remote.name)
    except UnusableRemote as error:
        raise InvalidDocument(str(error)) from None
    document = Document.objects.create(
        title=protocol.clean_title(title),
        ack_timeout=clean_ack_timeout(ack_timeout),
        peer=remote,
        node=node,
        peer_node=remote.name,
        proposed_here=True,
        state=Document.State.PROPOSED,
        due_at=clock.now(),
    )
    wake(queue.DELIVER)
    return document


def publish(document: Document, update: bytes) -> Envelope:
    """Append an update. The document stays locked until the caller's transaction ends."""
    if not isinstance(update, bytes | bytearray | memoryview):
        raise InvalidDocument(f"An update must be bytes, not {type(update).__name__}.")
    update = bytes(update)
    if len(update) > MAX_UPDATE_BYTES:
        raise InvalidDocument(f"An update may have up to {MAX_UPDATE_BYTES:,} bytes, and this has {len(update):,}.")
    with write_transaction():
        row = states.lock(document)
        if row.state == Document.State.STALLED:
            raise DocumentStalled(f"The document {row.title!r} is stalled. {row.reason}")
        if row.is_over:
            raise DocumentClosed(f"The document {row.title!r} is {row.state}.")
        ours, now = Envelope.objects.filter(document=row, direction=Envelope.Direction.OUT), clock.now()
        last, previous = ours.order_by("-position").values_list("position", "hash").first() or (0, "")
        digest = protocol.digest(row.uid, row.node, last + 1, previous, update)
        envelope = Envelope.objects.create(
            document=row,
            direction=Envelope.Direction.OUT,
            sender=row.node,
            position=last + 1,
            previous=previous,
            hash=digest,
            update=update,
            uid=protocol.new_id(digest),
            sequence=states.next_sequence(row),
            state=Envelope.State.PENDING,
            line=Envelope.Queue.READY,
            due_at=now,
        )
        if row.due_at is None or (row.due_at > now and not row.setback):
            queue.reschedule(row)
        wake(queue.DELIVER)
    return envelope


class Updates(Iterator[bytes]):
    """The updates that were in a log at one moment. `cursor` marks that moment."""

    def __init__(self, pks: list[int], cursor: int) -> None:
        self._updates, self.cursor = self._read(iter(pks)), cursor

    def __next__(self) -> bytes:
        return next(self._updates)

    @staticmethod
    def _read(pks: Iterator[int]) -> Iterator[bytes]:
        while chunk := list(islice(pks, CHUNK)):
            found = dict(Envelope.objects.filter(pk__in=chunk).values_list("pk", "update"))
            yield from (bytes(found[pk]) for pk in chunk)


def updates(document: Document, *, after: int | None = None) -> Updates:
    """Our updates that the peer has not rejected, and the peer's updates that we have admitted.

    With the `cursor` of an earlier result as `after`, only those that have joined the log since, in that order.
    """
    counted = Q(direction=Envelope.Direction.OUT) & ~Q(state="rejected") | Q(state="admitted")
    rows = Envelope.objects.filter(counted, document=states.checked(document))
    if after is None:
        found = list(rows.order_by("position").values_list("pk", "sequence", "direction"))
        # In the order of arrival, but each sender's in its own order, which differs after healing.
        found = list(heapq.merge(*([each for each in found if each[2] == side] for side in Envelope.Direction.values)))
    elif type(after) is int and 0 <= after < 2**63:
        found = list(rows.filter(sequence__gt=after).order_by("sequence").values_list("pk", "sequence", "direction"))
    else:
        raise InvalidDocument(f"after must be the cursor of an earlier result, not {after!r:.80}.")
    return Updates([each[0] for each in found], max((each[1] or 0 for each in found), default=after or 0))


def decide(envelope: Envelope, answer: Final) -> bool:
    """Answer an envelope after the gate's Later(). The answer is sent until the peer has it. False for a repeat."""
    if not isinstance(envelope, Envelope) or envelope.is_ours:
        raise InvalidDocument("Only an Envelope of the peer's can be decided here.")
    if not isinstance(answer, Final):
        raise InvalidDocument(f"The answer must be Admit() or Reject(reason), not {answer!r}.")
    with write_transaction():
        document = states.lock(envelope.document)
        row = Envelope.objects.defer("update").get(pk=envelope.pk)
        if row.state == Envelope.State.ABANDONED:
            raise DocumentClosed(f"The document {document.title!r} was closed before envelope {row} was answered.")
        if not states.answer_envelope(document, row, answer):
            return False
        write(row, line=Envelope.Queue.READY, due_at=clock.now())
        queue.reschedule(document)
        wake(queue.DELIVER)
    return True
