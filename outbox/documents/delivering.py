"""A delivery pass: share out up to 100 rows, and pay each peer one visit, on the engine's pump."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from itertools import zip_longest

from django.db import OperationalError, transaction
from django.db.models import F
from django.utils import timezone

from outbox.core import log, sql
from outbox.core.budget import Budget
from outbox.core.jobs import Counts
from outbox.core.leases import write
from outbox.documents import identity, lines, recording, states
from outbox.documents.models import Document, Envelope
from outbox.documents.models.peers import Setback
from outbox.documents.options import read
from outbox.documents.visits import Load, Row, Visit
from outbox.engine.dispatcher import Claimed, Finished, dispatch
from outbox.models import Remote

PASS_SIZE = 100
# Seconds that a slow peer may keep the next pass from starting.
GRACE = 1.0

# A peer's key, our node name and its node name.
Link = tuple[int, str, str]


def deliver(budget: Budget) -> Counts:
    work = _Pass()
    return dispatch(work, _Grace(budget, work))


def next_due() -> datetime | None:
    # Documents from before NODE was taken away still go, at each tick.
    if read()[0].node is None:
        return None
    # A subquery and not a join, which would let the planner start from the remote and read all its documents.
    rows = sql.run(
        f"SELECT due_at FROM {Document._meta.db_table} WHERE due_at IS NOT NULL "
        f"AND (SELECT mode FROM {Remote._meta.db_table} AS peer WHERE peer.id = peer_id) = 'active' "
        "ORDER BY due_at LIMIT 1"
    )
    return sql.moment(rows[0][0]) if rows else None


class _Grace(Budget):
    """A pass takes its rows once, so it hands the job over as soon as it is only waiting for a slow peer."""

    def __init__(self, whole: Budget, work: "_Pass") -> None:
        super().__init__(min(GRACE, whole.remaining))
        self._whole, self._work = whole, work

    def hand_over(self) -> bool:
        if self._whole.hand_over():
            return True
        # No other pass can start, so this one serves the other peers in its place.
        self._work.plans = None
        self.extend(GRACE)
        return False


class _Pass:
    def __init__(self) -> None:
        self.plans: dict[Link, list[Load]] | None = None
        self.visiting: set[Link] = set()

    def due_times(self) -> dict[Link, datetime]:
        if self.plans is not None:
            return {}
        self.plans = _plan(leaving_out={link[0] for link in self.visiting})
        return dict.fromkeys(self.plans, timezone.now())

    def open(self, key: Link) -> "_Lane":
        return _Lane(self, key)

    def perform(self, item: Visit) -> Counts:
        try:
            item.make()
        except Exception:
            # A visit keeps its outcomes as it goes, so it is recorded as far as it came.
            log.exception("work.failed", lane=item.peer.name)
        return recording.record(item)


def _plan(*, leaving_out: set[int]) -> dict[Link, list[Load]]:
    """Deal the pass out a row at a time to the documents that have been due the longest."""
    now = timezone.now()
    resting = Remote.objects.exclude(mode=Remote.Mode.ACTIVE).values("pk")
    due = Document.objects.filter(due_at__isnull=False, due_at__lte=now).exclude(peer__in=resting)
    documents = list(due.exclude(peer__in=leaving_out).order_by("due_at", "pk")[:PASS_SIZE])
    offers = [lines.due_rows(document, PASS_SIZE - len(documents) + 1, now) for document in documents]
    dealt = [index for round_ in zip_longest(*offers) for index, row in enumerate(round_) if row is not None]
    shares = Counter(dealt[:PASS_SIZE])
    unsent = {document.peer_id for document in documents if document.is_unsent}
    names = {peer.pk: identity.node_of(peer) for peer in Remote.objects.filter(pk__in=unsent)}
    plans = defaultdict(list)
    for index, document in enumerate(documents):
        peer_node = names[document.peer_id] if document.is_unsent else document.peer_node
        plans[document.peer_id, document.node, peer_node].append(Load(document, offers[index][: shares[index]]))
    return dict(plans)


class _Lane:
    def __init__(self, work: _Pass, link: Link) -> None:
        self.work, self.link = work, link
        self.counts: Counter[str] = Counter()

    def record(self, finished: Sequence[Finished[Visit, Counts]]) -> None:
        (self.work.plans or {}).pop(self.link, None)
        self.work.visiting.discard(self.link)
        for each in finished:
            self.counts.update({"errors": 1} if isinstance(each.result, Exception) else each.result)

    def claim(self, room: int, running: int) -> Claimed[Visit]:
        planned = (self.work.plans or {}).get(self.link)
        if running or not planned:
            return Claimed()
        _queue_for(planned[0].document)
        peer_id, node, peer_node = self.link
        peer, now = Remote.objects.get(pk=peer_id), timezone.now()
        shares = {load.document.pk: len(load.rows) for load in planned}
        taken = {each.pk: each for each in Document.objects.filter(pk__in=shares, due_at__lte=now).take()}
        loads = []
        for document in (taken[pk] for pk in shares if pk in taken and peer.mode == Remote.Mode.ACTIVE):
            document.peer = peer
            if document.is_unsent:
                write(document, peer_node=peer_node)
            elif document.peer_node != peer_node:
                # Another pass has sent its proposal since the plan, to another name.
                continue
            # Read again under the lock: since the plan, another pass or the peer may have dealt with them.
            if rows := _sift(document, lines.due_rows(document, shares[document.pk], now)):
                loads.append(Load(document, rows))
        if not loads:
            return Claimed()
        visit = Visit(peer, node, peer_node, loads)
        Document.objects.claim([load.document for load in loads], seconds=visit.lease_seconds)
        envelopes = [row.pk for load in loads for row in load.rows if isinstance(row, Envelope)]
        Envelope.objects.filter(pk__in=envelopes).update(attempts=F("attempts") + 1)
        self.work.visiting.add(self.link)
        return Claimed([visit])


def _queue_for(document: Document) -> None:
    """Wait briefly for the one that is longest due. Busy publishers hand its lock on, and never leave it free."""
    with suppress(OperationalError), transaction.atomic():
        states.lock(document)


def _sift(document: Document, rows: list[Row]) -> list[Row]:
    """The rows that go now. If none does, the document is rescheduled."""
    spent = [row for row in rows if isinstance(row, Envelope) and row.is_ours and row.sends >= row.send_limit]
    if spent:
        states.stall(document, spent[0])
    elif document.lease:
        for row in recording.heads(rows):
            recording.set_back(document, row, Setback.SEND_FAILED, "The worker died before it recorded an outcome")
    elif rows:
        return rows
    write(document, lease=None)
    lines.reschedule(document)
    return []
