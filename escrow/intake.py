"""Recording what a poll lists, in batches: new rows are stored, and known ones are made due or marked as listed."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from django.db.models import Q

from escrow import listing, wire
from escrow.listing import Unreadable
from escrow.models import BadRow, Feed
from escrow.sources import Offer, Source
from escrow.values import name_problem
from outbox.core import bulk, clock, db, log, sql
from outbox.core.connections import borrow
from outbox.core.english import gettext_noop
from outbox.core.leases import LEASE_MARGIN, differing
from outbox.core.text import storable
from outbox.engine.clock_steps import since
from outbox.engine.results import Failure, Result, result_of
from outbox.remotes import lookup
from outbox.transport.client import Client
from outbox.transport.reply import BadReply
from outbox.transport.urls import without_query

# Bad rows kept for each feed until staff dismiss some, so that a broken remote cannot fill the table.
MAX_BAD_ROWS = 100


class Intake:
    """One poll of one feed that this worker has leased."""

    def __init__(self, source: Source, feed: Feed, started_at: datetime) -> None:
        self.source, self.feed, self.started_at = source, feed, started_at
        # How many rows were listed, and the error if the list was incomplete.
        self.listed, self.error = 0, ""
        self.counts: Counter[str] = Counter()
        self._batch: list[Any] = []

    def read(self, client: Client) -> Result:
        """Poll, on a thread. The last batch is left for `finish`, so a short list needs no database connection here."""
        with listing.download(client, self.feed.path) as (reply, rows):
            if reply.status == 404 and self.source.optional:
                return Result(reply=reply, data=self)
            if not reply.ok:
                return result_of(reply)
            try:
                for members in rows:
                    if len(self._batch) == bulk.BATCH:
                        with borrow():
                            db.patiently(self._store)
                        self._batch = []
                    self._batch.append(members)
                    self.listed += 1
            except BadReply as problem:
                self.error = storable(reply.problem or str(problem), 300)
        return Result(failure=Failure.REJECTED if self.error else None, error=self.error, reply=reply, data=self)

    def _store(self) -> None:
        batch, seconds = _Batch(self, self._batch), self.feed.remote.config.timeout + LEASE_MARGIN
        if batch.is_empty and self.feed.lease_outlasts(seconds / 2, length=seconds):
            return
        with db.write_transaction():
            lookup.lock(self.feed.remote_id)
            if not self.feed.renew(seconds):
                raise BadReply(gettext_noop("Another worker has taken the poll over"))
            sql.limit_waits()
            bad_rows = batch.write()
        self.counts["bad_rows"] += bad_rows

    def finish(self) -> Counter[str]:
        """Record the last batch, and close what is no longer offered, with the remote locked. Returns the counts."""
        bad_rows = _Batch(self, self._batch).write() if self._batch else 0
        if not self.error:
            rows = self.source.model.objects.filter(self.source.withdrawable(), self.untried(), remote=self.feed.remote)
            if (gone := rows.exclude(listed_at=self.started_at)).exists():
                unlocked = gone.select_for_update(skip_locked=True, no_key=True, of=["self"])
                self.source.close(self.source.model.objects.filter(pk__in=unlocked.values("pk")))
            self.source.polled(self.feed)
        return self.counts + Counter(bad_rows=bad_rows)

    def untried(self) -> Q:
        """Rows that have not been tried since the poll began. For any other, the list may be out of date."""
        return Q(tried_at=None) | ~since("tried_at", self.started_at)


class _Batch:
    """The writes that a batch of listed rows needs. They are worked out without a lock, as there are usually none."""

    def __init__(self, intake: Intake, listed: Iterable[Any]) -> None:
        self.source, self.feed, self.started_at = intake.source, intake.feed, intake.started_at
        self.members: dict[str, dict[str, Any]] = {}
        self.bad: list[Unreadable] = []
        for members in listed:
            if isinstance(members, Unreadable):
                self.bad.append(members)
            elif not isinstance(members, dict):
                self.bad.append(_unreadable(members, gettext_noop("It is not an object")))
            elif problem := name_problem(members.get("guid")):
                self.bad.append(_unreadable(members, gettext_noop("Its guid") + f" {problem}"))
            else:
                self.members.setdefault(members["guid"], members)

        not_delayed = Q(rest_until=None) | Q(rest_until__lte=clock.now())
        self.awaiting = self.source.awaiting_offer(self.started_at) & not_delayed & intake.untried()
        # Filter by guid alone, or the query planner may read all of the remote's rows through another index.
        found = self.source.model.objects.filter(guid__in=list(self.members))
        found = found.annotate(awaiting=self.awaiting, withdrawable=self.source.withdrawable())
        columns = ("guid", "pk", "remote_id", "awaiting", "withdrawable")
        known = {
            row.guid: row for row in found.values_list(*columns, named=True) if row.remote_id == self.feed.remote_id
        }
        self.again = [row.pk for row in known.values() if row.awaiting]
        self.still_listed = [row.pk for row in known.values() if row.withdrawable]
        self.new = [offer for guid in self.members if guid not in known and (offer := self._offer(guid))]

    @property
    def is_empty(self) -> bool:
        return not (self.new or self.again or self.still_listed or self._bad_to_keep())

    def _offer(self, guid: str) -> Offer | None:
        try:
            return Offer(self.members[guid], wire.copy_of(self.members[guid]))
        except BadReply as problem:
            self.bad.append(_unreadable(self.members[guid], str(problem)))
            return None

    def write(self) -> int:
        """Returns how many bad rows were kept."""
        rows, listed = self.source.model.objects, {"listed_at": self.started_at}
        if self.still_listed:
            rows.write((row, listed) for row in rows.filter(pk__in=self.still_listed).only("pk").take())
        if self.again:
            self._make_due(rows.filter(self.awaiting, pk__in=self.again).take())
        fresh = [self.source.new(self.feed, offer) for offer in self.new]
        for row in fresh:
            row.listed_at = self.started_at
        rows.bulk_create(fresh, ignore_conflicts=True)
        self.source.stored(self.feed, fresh)

        kept = self._bad_to_keep()
        for digest, bad in kept.items():
            text = storable(self.feed.remote.get_endpoint().redact(bad.text))
            BadRow.objects.create(feed=self.feed, digest=digest, text=text, problem=bad.problem)
            log.warning(
                "escrow.bad_row", remote=self.feed.remote.name, path=without_query(self.feed.path), problem=bad.problem
            )
        return len(kept)

    def _make_due(self, rows: list[Any]) -> None:
        now, changed = clock.now(), []
        for row in rows:
            try:
                if offer := self._offer(row.guid):
                    # One that is due already keeps its place.
                    due = {"due_at": min(row.due_at or now, now), "listed_at": self.started_at}
                    changed.append((row, differing(row, due | self.source.offered_again(self.feed, row, offer))))
            except BadReply as problem:
                self.bad.append(_unreadable(self.members[row.guid], str(problem)))
        self.source.model.objects.write((row, changes) for row, changes in changed if changes)

    def _bad_to_keep(self) -> dict[str, Unreadable]:
        """The bad rows that are new and fit within MAX_BAD_ROWS, by digest."""
        if not self.bad or (room := MAX_BAD_ROWS - self.feed.bad_rows.filter(dismissed=False).count()) <= 0:
            return {}
        bad = {hashlib.sha256(each.text.encode(errors="replace")).hexdigest(): each for each in self.bad}
        seen = set(self.feed.bad_rows.filter(digest__in=list(bad)).values_list("digest", flat=True))
        return dict([(digest, each) for digest, each in bad.items() if digest not in seen][:room])


def _unreadable(members: Any, problem: str) -> Unreadable:
    try:
        return Unreadable(wire.dumps(members), problem)
    except BadReply:
        return Unreadable("", problem)
