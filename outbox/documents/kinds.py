"""The kinds of work: visits to a peer, which carry what is due of several documents, and repairs."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from django.db import OperationalError, transaction
from django.db.models import F

from outbox.core import sql
from outbox.core.backoff import RetryPolicy
from outbox.core.leases import write
from outbox.core.outcomes import Done
from outbox.documents import fetching, identity, peers, queue, reasons, recording, states
from outbox.documents.models import Document, Envelope, Repair
from outbox.documents.visits import Batch, Visit
from outbox.engine.kinds import Kind, Reason, Try, Turn, register
from outbox.engine.results import Failure, Result
from outbox.models import Remote
from outbox.transport.client import Client

# The most proposals, envelopes and late answers in one visit. Its documents get equal shares.
VISIT_SIZE = 100
# The pause between the pages of a comparison, since only the peer says when its list ends.
PAGE_GAP = timedelta(seconds=1)


@register
class Documents(Kind[Document]):
    """A document's lease covers its envelopes.

    Lock order: the remote, its documents, their envelopes, then its presence. The application's transactions lock
    documents for as long as they like, so a turn skips a locked one, or waits only briefly for it.
    """

    name, model, job = "documents", Document, queue.DELIVER
    retry = RetryPolicy(base=1, cap=600)
    is_batched = True

    @property
    def rows(self) -> Any:
        """The engine looks for a row's remote under this name."""
        return Document.objects.annotate(remote_id=F("peer"))

    def remote_of(self, document: Document) -> Remote:
        return document.peer

    def due_times(self) -> dict[int, datetime]:
        # One index look-up for each remote, where GROUP BY would read every document that is owed.
        rows = sql.run(
            f"SELECT id, (SELECT min(due_at) FROM {Document._meta.db_table} "
            "WHERE peer_id = peer.id AND due_at IS NOT NULL) FROM outbox_remote AS peer"
        )
        return {pk: at for pk, stored in rows if (at := sql.moment(stored))}

    def room(self, turn: Turn) -> int:
        """A run makes one visit to a peer at a time. The end of that visit starts the next turn."""
        if turn.running:
            turn.again_in = self.lease_seconds(turn.remote)
        return 1 - turn.running

    def select(self, turn: Turn, limit: int) -> list[Document]:
        due = Document.objects.filter(peer=turn.remote, due_at__isnull=False, due_at__lte=turn.now)
        pks = list(due.exclude(pk__in=turn.skipped).order_by("due_at", "pk").values_list("pk", flat=True)[:VISIT_SIZE])
        locked = _lock(turn, pks)
        documents = [each for each in map(locked.get, pks) if each and each.due_at and each.due_at <= turn.now]
        if lost := [each for each in documents if each.lease]:
            return lost
        peer_node = identity.node_of(turn.remote) if any(each.is_unsent for each in documents) else ""
        chosen: list[Document] = []
        for document in documents:
            document.peer = turn.remote
            if document.is_unsent:
                write(document, peer_node=peer_node)
            # A visit uses one pair of node names. Documents with other names go in the next.
            if chosen and (document.node, document.peer_node) != (chosen[0].node, chosen[0].peer_node):
                continue
            if _choose_rows(document, VISIT_SIZE // len(documents), turn.now):
                chosen.append(document)
                if turn.is_probe:
                    break
        return chosen

    def prepare(self, turn: Turn, rows: Sequence[Document]) -> list[Visit]:
        envelopes = [row.pk for document in rows for row in document.chosen_rows if isinstance(row, Envelope)]
        Envelope.objects.filter(pk__in=envelopes).update(attempts=F("attempts") + 1)
        batches = {document.pk: Batch(document, document.chosen_rows) for document in rows}
        return [Visit(turn.remote, rows[0].node, rows[0].peer_node, batches)]

    def perform(self, visit: Visit, client: Client) -> Result:
        return visit.run()

    def locked_elsewhere(self, turn: Turn, rows: Sequence[Document]) -> list[Document]:
        locked = _lock(turn, [row.pk for row in rows])
        return [row for row in rows if row.pk not in locked]

    def apply(self, turn: Turn, tries: Sequence[Try[Document]]) -> None:
        recording.record(turn, tries, self.retry)

    def end_backoffs(self, turn: Turn) -> None:
        peers.end_backoffs(turn.remote)

    def blocked_by(self, document: Document) -> Reason | None:
        return reasons.blocked_by(document)


@register
class Repairs(Kind[Repair]):
    """Its turns lock no document. A repair locks its own in `perform`, to store what it has fetched."""

    name, model, job = "repairs", Repair, queue.DELIVER
    retry = RetryPolicy(base=1, cap=600)

    def perform(self, repair: Repair, client: Client) -> Result:
        result = fetching.run(repair)
        if result.failure and not repair.document_id:
            # Nothing is known to be owed to this peer, so a comparison that fails does not show it as down.
            return replace(result, failure=Failure.LOCAL)
        return result

    def apply(self, turn: Turn, tries: Sequence[Try[Repair]]) -> None:
        for each in tries:
            document, result = each.row.document, each.result
            each.counted_as = "fetched" if document and not result.failure else ""
            if document is None or result is fetching.IMPOSSIBLE or (result.failure and document.is_over):
                # These are not retried, whatever the result. The next comparison or refusal requests them again.
                each.outcome, each.entries = Done(), []
            if not each.is_leased:
                continue
            changes = each.row.outcome_changes(each.outcome, turn.now)
            if isinstance(each.outcome, Done):
                step = None if result.failure else result.data
                due_at = turn.now if document else turn.now + PAGE_GAP
                changes |= {"attempts": 0, "due_at": step and due_at} | vars(step or fetching.START)
            Repair.objects.filter(pk=each.row.pk).update(**changes)


def _lock(turn: Turn, pks: list[int]) -> dict[int, Document]:
    """Lock the documents that are free, and return them by primary key.

    Busy publishers queue for a document's lock and never leave it free, so a turn that may wait queues for one too.
    """
    locked = states.lock_free(pks)
    skipped = [pk for pk in pks if pk not in locked]
    if skipped and not sql.impatient.get():
        with suppress(OperationalError), transaction.atomic():
            document = states.lock(Document(pk=random.choice(skipped)))
            locked[document.pk] = document
    turn.skipped |= set(skipped) - locked.keys()
    return locked


def _choose_rows(document: Document, limit: int, now: datetime) -> bool:
    """Note what the document sends now. If nothing may go, reschedule it and return False."""
    rows = document.chosen_rows = queue.due_rows(document, limit, now)
    if spent := [row for row in rows if isinstance(row, Envelope) and row.is_ours and row.sends >= row.send_limit]:
        states.stall(document, spent[0])
    elif rows:
        return True
    queue.reschedule(document)
    return False
