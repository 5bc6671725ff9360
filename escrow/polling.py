"""Polling remotes on the dispatcher: what crossings and orders share.

Each feed is a lane. A poll makes the rows that it lists due, and the same lane then works them off.
A row that fails gets no time of its own: the remote offers it again, for as long as it wants an answer.

Locks are taken in this order: the feed, a crossing or an order, the ledger.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from django.db import transaction
from django.utils import timezone

from escrow.intake import Intake
from escrow.models import Feed
from escrow.models.offers import Offered
from escrow.sources import Source
from outbox.core import db, log, sql
from outbox.core.budget import Budget
from outbox.core.jobs import Counts
from outbox.core.leases import LEASE_MARGIN, copy_of_row, from_now
from outbox.core.text import internal_error
from outbox.engine.dispatcher import Claimed, Finished, dispatch
from outbox.models import Attempt, Remote
from outbox.remotes import lookup
from outbox.transport.reply import Reply

# After a long list the next poll waits a second for this many rows, so that reading lists stays a small share of
# the work, for us and for the remote.
ROWS_PER_SECOND = 2000


class WorkerLost(Exception):
    pass


def poll(sources: Iterable[Source[Any]], budget: Budget, *, at_once: bool) -> Counts:
    """Poll the feeds that are due, or `at_once` those that soon will be too, and work their rows off."""
    # Nothing that an application commits is waited for here.
    budget.linger = 0
    known = _bound(source for source in sources if lookup.find_remote(source.remote))
    return dispatch(_Feeds(known, unpolled=set(known if at_once else ())), budget)


def next_due(sources: Iterable[Source[Any]], *, polls: bool) -> datetime | None:
    """When a row is next due; with `polls`, a poll too."""
    return min(_due_times(_bound(sources), polls=polls).values(), default=None)


def _bound(sources: Iterable[Source[Any]]) -> list[Source[Any]]:
    sources = list(sources)
    keys = dict(Remote.objects.filter(name__in={source.remote for source in sources}).values_list("name", "pk"))
    return [replace(source, remote_id=keys[source.remote]) for source in sources if source.remote in keys]


def _serves(source: Source[Any], remote: Remote) -> bool:
    return remote.name == source.remote and remote.mode == Remote.Mode.ACTIVE and not remote.is_withdrawn


def _due_times(sources: list[Source[Any]], *, polls: bool) -> dict[Source[Any], datetime]:
    if not sources:
        return {}
    by_key = Remote.objects.in_bulk({source.remote_id for source in sources})
    feeds = Feed.objects.values_list("remote_id", "path", "due_at") if polls else ()
    poll_at = {(remote_id, path): due_at for remote_id, path, due_at in feeds}
    due = {}
    for source in sources:
        if _serves(source, by_key[source.remote_id]):
            first = source.startable().filter(due_at__isnull=False).order_by("due_at")
            moments = list(first.values_list("due_at", flat=True)[:1])
            moments += [poll_at.get((source.remote_id, source.path)) or timezone.now()] if polls else []
            if moments:
                due[source] = min(filter(None, moments))
    return due


@dataclass(frozen=True)
class _Request:
    source: Source[Any]
    # A feed to poll, or one of its rows.
    subject: Feed | Offered
    started_at: datetime


_Result = Intake | Reply | None


class _Feeds:
    def __init__(self, sources: list[Source[Any]], unpolled: set[Source[Any]]) -> None:
        self.sources = sources
        self.unpolled = unpolled

    def due_times(self) -> dict[Source[Any], datetime]:
        due = _due_times(self.sources, polls=True)
        return due | dict.fromkeys(due.keys() & self.unpolled, timezone.now())

    def open(self, key: Source[Any]) -> "_Lane":
        early = key in self.unpolled
        self.unpolled.discard(key)
        return _Lane(key, early=early)

    def perform(self, item: _Request) -> _Result:
        if isinstance(item.subject, Feed):
            return Intake(item.source, item.subject, item.started_at).read()
        return item.source.perform(item.subject)


class _Lane:
    def __init__(self, source: Source[Any], *, early: bool) -> None:
        self.source, self.early = source, early
        self.remote = Remote.objects.get(pk=source.remote_id)
        self.feed = Feed.objects.select_for_update(no_key=True).get_or_create(remote=self.remote, path=source.path)[0]
        self.feed.remote = self.remote
        self.counts: Counter[str] = Counter()

    def claim(self, room: int, running: int) -> Claimed[_Request]:
        if not _serves(self.source, self.remote) or not room:
            return Claimed()
        feed, now, seconds = self.feed, timezone.now(), self.remote.config.timeout + LEASE_MARGIN
        subjects: list[Feed | Offered] = []
        horizon = from_now(self.source.interval) if self.early and not feed.is_in_flight else now
        if feed.due_at is None or feed.due_at <= horizon:
            Feed.objects.claim([feed], seconds=seconds)
            subjects.append(feed)
        room = min(room, self.remote.config.concurrency - running)
        taken, more = self.source.take(room, now) if room > 0 else ([], False)
        rows = []
        for row in taken:
            row.remote = self.remote
            if row.lease and row.attempts >= 2:
                # Cut off again, so it may be what kills its worker: it fails, and lets the others by.
                self._record_rows([(row, WorkerLost("Its worker stopped"))])
                more = True
            else:
                rows.append(row)
        self.source.model.objects.claim(rows, seconds=seconds)
        return Claimed([_Request(self.source, subject, now) for subject in subjects + rows], 0.0 if more else None)

    def record(self, finished: Sequence[Finished[_Request, _Result]]) -> None:
        self._record_rows(
            [(each.item.subject, each.result) for each in finished if isinstance(each.item.subject, Offered)]
        )
        # Polls come last. They lock rows in review, for which staff who hold the ledger may be waiting.
        for each in finished:
            if isinstance(each.item.subject, Feed) and each.item.subject.lease == self.feed.lease:
                self._record_poll(each.item.started_at, each.result)
        if any(_succeeded(each.result) for each in finished):
            transaction.on_commit(lambda: lookup.note_success(self.remote), robust=True)

    def _record_rows(self, results: Sequence[tuple[Offered, Any]]) -> None:
        held = [(row, result) for row, result in results if self.source.model.objects.still_leased([row])]
        for row, result in held:
            self._record_row(row.pk, result)
        self.source.recorded([row for row, _result in held])

    def _record_row(self, pk: int, result: Reply | Exception | None) -> None:
        rows = self.source.model.objects
        [row] = sql.select(self.source.model, "WHERE id = %s", [pk])
        row.remote, before = self.remote, (row.state, row.last_error)
        try:
            if isinstance(result, Exception):
                outcome = self.source.fail(row, result)
            else:
                with transaction.atomic():
                    outcome = self.source.settle(copy_of_row(row), result, self.counts)
        except db.UNAVAILABLE:
            raise
        except Exception as error:
            log.exception("escrow.row_failed", remote=self.remote.name, guid=row.guid)
            outcome = self.source.fail(row, error)
        now = timezone.now()
        rows.write([(row, row.outcome_changes(outcome, now) | ({} if outcome.error else {"attempts": 0}))])
        self.counts["failed"] += bool(outcome.error)
        # A row that is offered every three seconds is logged only when there is something new to say.
        if before != rows.values_list("state", "last_error").get(pk=row.pk):
            Attempt.log(self.remote, [(row, outcome, result if isinstance(result, Reply) else None)], now)

    def _record_poll(self, started_at: datetime, result: _Result | Exception) -> None:
        feed, error, listed = self.feed, internal_error(result), 0
        if isinstance(result, Intake):
            self.counts.update(result.finish())
            error, listed = result.error, result.listed
        if error and not feed.last_error:
            log.warning("escrow.poll_failing", remote=self.remote.name, path=feed.path, error=error)
        elif feed.last_error and not error:
            log.info("escrow.poll_recovered", remote=self.remote.name, path=feed.path)
        # From its start, so that polls keep their pace; but a slow remote still gets a pause.
        pause = max(min(self.source.interval, 1), listed / ROWS_PER_SECOND)
        due_at = max(started_at + timedelta(seconds=self.source.interval), from_now(pause))
        Feed.objects.write([(feed, {"lease": None, "due_at": due_at, "polled_at": started_at, "last_error": error})])


def _succeeded(result: _Result | Exception) -> bool:
    return not result.error if isinstance(result, Intake | Reply) else False
