"""Polling remotes on the engine's pump: what crossings and orders share.

Each feed is a lane. A poll makes the rows that it lists due, and the same lane then works them off.
A row that fails gets no time of its own: the remote offers it again, for as long as it wants an answer.
"""

import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, ClassVar, Generic, TypeVar

from django.db import transaction
from django.db.models import Min
from django.utils import timezone

from escrow import wire
from escrow.models import BadRow, Feed
from escrow.models.offers import Offered
from escrow.values import name_problem
from outbox.core import bulk, db, log
from outbox.core.budget import Budget
from outbox.core.jobs import Counts
from outbox.core.leases import LEASE_MARGIN, Changes, OwedQuerySet, copy_of_row
from outbox.core.outcomes import Outcome, Refused
from outbox.core.text import internal_error, storable
from outbox.engine.dispatcher import Claimed, Finished, dispatch
from outbox.models import Attempt, Remote
from outbox.remotes import lookup
from outbox.transport.reply import BadReply, Reply

R = TypeVar("R", bound=Offered)

# Bad rows kept for each feed until staff dismiss some, so that a broken remote cannot fill the table.
MAX_BAD_ROWS = 100


class WorkerLost(Exception):
    pass


@dataclass(frozen=True)
class Offer:
    members: dict[str, Any]
    text: str


@dataclass(frozen=True, kw_only=True)
class Source(ABC, Generic[R]):
    """One feed, and what is done with its rows."""

    remote: str
    path: str
    interval: float
    # Whether a 404 only means that the remote does not have this feature yet.
    optional: ClassVar[bool] = False
    at_a_time: ClassVar[int] = 256

    @abstractmethod
    def rows(self) -> OwedQuerySet[R]:
        """Every row of this kind from this remote."""

    def own_rows(self) -> OwedQuerySet[R]:
        """Those that this feed works on."""
        return self.rows()

    @abstractmethod
    def new(self, feed: Feed, offer: Offer) -> R:
        """An unsaved row for a guid that we have not met."""

    @abstractmethod
    def offered_again(self, feed: Feed, row: R, offer: Offer) -> Changes | None:
        """What changes as a row at rest becomes due; None to leave it. It may raise BadReply."""

    @abstractmethod
    def unblocked(self) -> OwedQuerySet[R]:
        """Its own rows, less those that wait for one in flight."""

    @abstractmethod
    def withdrawable(self) -> OwedQuerySet[R]:
        """The undecided rows that are closed when a poll no longer lists them."""

    @abstractmethod
    def perform(self, row: R) -> Reply | None:
        """Make the row's request, on a thread."""

    @abstractmethod
    def settle(self, row: R, reply: Reply | None, counts: Counter[str]) -> Outcome:
        """Act on the reply, in a transaction in which the row is locked and still ours."""

    def fail(self, row: R, error: Exception) -> Outcome:
        """A fault of ours gives no verdict, and the next offer tries again."""
        return Refused(error=internal_error(error))


def poll(sources: Iterable[Source[Any]], budget: Budget, *, at_once: bool) -> Counts:
    """Poll the feeds that are due, or `at_once` all of them, and work their rows off."""
    # Nothing that an application commits is waited for here.
    budget.linger = 0
    known = [source for source in sources if lookup.find_remote(source.remote)]
    return dispatch(_Feeds(known, unpolled=set(known if at_once else ())), budget)


def next_due(sources: Iterable[Source[Any]], *, polls: bool) -> datetime | None:
    """When a row is next due; with `polls`, a poll too."""
    return min(_due_times(list(sources), polls=polls).values(), default=None)


def _due_times(sources: list[Source[Any]], *, polls: bool) -> dict[Source[Any], datetime]:
    if not sources:
        return {}
    active = Remote.objects.filter(mode=Remote.Mode.ACTIVE, name__in={source.remote for source in sources})
    names = {remote.name for remote in active if not remote.is_withdrawn}
    feeds = Feed.objects.values_list("remote__name", "path", "due_at") if polls else ()
    poll_at = {(name, path): due_at for name, path, due_at in feeds}
    due = {}
    for source in sources:
        if source.remote in names:
            moments = [source.unblocked().filter(due_at__isnull=False).aggregate(at=Min("due_at"))["at"]]
            moments += [poll_at.get((source.remote, source.path)) or timezone.now()] if polls else []
            if any(moments):
                due[source] = min(filter(None, moments))
    return due


@dataclass(frozen=True)
class _Request:
    source: Source[Any]
    # A feed to poll, or one of its rows.
    subject: Feed | Offered
    started_at: datetime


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

    def perform(self, item: _Request) -> Reply | None:
        if isinstance(item.subject, Feed):
            return wire.ask(item.subject.remote, item.subject.path)
        return item.source.perform(item.subject)


class _Lane:
    def __init__(self, source: Source[Any], *, early: bool) -> None:
        self.source, self.early = source, early
        self.remote = Remote.objects.get(name=source.remote)
        self.feed = Feed.objects.select_for_update(no_key=True).get_or_create(remote=self.remote, path=source.path)[0]
        self.feed.remote = self.remote
        self.counts: Counter[str] = Counter()

    def claim(self, room: int, running: int) -> Claimed[_Request]:
        if self.remote.mode != Remote.Mode.ACTIVE or not room:
            return Claimed()
        feed, now, seconds = self.feed, timezone.now(), self.remote.config.timeout + LEASE_MARGIN
        subjects: list[Feed | Offered] = []
        if (self.early and not feed.is_in_flight) or feed.due_at is None or feed.due_at <= now:
            Feed.objects.claim([feed], seconds=seconds)
            subjects.append(feed)
        room = max(min(room, self.remote.config.concurrency - running, self.source.at_a_time), 0)
        rows, again_in = [], None
        for row in self.source.unblocked().filter(due_at__lte=now).order_by("due_at", "pk").take(room):
            row.remote = self.remote
            if row.lease and row.attempts >= 2:
                # Cut off again, so it may be what kills its worker: it fails, and lets the others by.
                self._record_row(row, WorkerLost("Its worker stopped"))
                again_in = 0.0
            else:
                rows.append(row)
        self.source.rows().claim(rows, seconds=seconds)
        return Claimed([_Request(self.source, subject, now) for subject in subjects + rows], again_in)

    def record(self, finished: Sequence[Finished[_Request, Reply | None]]) -> None:
        for each in finished:
            subject = each.item.subject
            if isinstance(subject, Offered):
                self._record_row(subject, each.result)
            elif subject.lease == self.feed.lease:
                self._record_poll(each.item.started_at, each.result)
        if any(isinstance(each.result, Reply) and each.result.ok for each in finished):
            transaction.on_commit(lambda: lookup.note_success(self.remote), robust=True)

    def _record_row(self, claimed: Offered, result: Reply | Exception | None) -> None:
        rows = self.source.rows()
        if not rows.still_leased([claimed]):
            return
        row = rows.get(pk=claimed.pk)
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

    def _record_poll(self, started_at: datetime, result: Reply | Exception | None) -> None:
        feed, error = self.feed, ""
        try:
            listed = self._listed(result)
        except BadReply as problem:
            error = storable(str(problem), 300)
        else:
            self._take(listed)
        if error and not feed.last_error:
            log.warning("escrow.poll_failing", remote=self.remote.name, path=feed.path, error=error)
        elif feed.last_error and not error:
            log.info("escrow.poll_recovered", remote=self.remote.name, path=feed.path)
        # From its start, so that polls keep their pace; but a slow remote still gets a pause.
        now, interval = timezone.now(), timedelta(seconds=self.source.interval)
        due_at = max(started_at + interval, now + min(interval, timedelta(seconds=1)))
        Feed.objects.write([(feed, {"lease": None, "due_at": due_at, "polled_at": now, "last_error": error})])

    def _listed(self, result: Reply | Exception | None) -> list[Any]:
        if not isinstance(result, Reply):
            raise BadReply(internal_error(result))
        if result.status == 404 and self.source.optional:
            return []
        listed = wire.read(result)
        if not isinstance(listed, list | None):
            raise BadReply("The reply is not an array")
        return listed or []

    def _take(self, listed: list[Any]) -> None:
        """Make what is offered due, and close what no longer is."""
        rows, now, bad = self.source.rows(), timezone.now(), []
        offers: dict[str, Offer] = {}
        for members in listed:
            try:
                offers.setdefault(_guid_of(members), Offer(members, wire.copy_of(members)))
            except BadReply as problem:
                bad.append((members, str(problem)))

        for some in bulk.chunks(list(offers)):
            known = set(rows.filter(guid__in=some).values_list("guid", flat=True))
            fresh = [self.source.new(self.feed, offers[guid]) for guid in some if guid not in known]
            rows.bulk_create(fresh, ignore_conflicts=True)
            # What staff are reviewing is not locked: they may hold the ledger, which this turn may want next.
            for row in rows.filter(guid__in=known).exclude(state="review").take():
                guid = row.guid
                if row.is_in_flight or (row.rest_until and row.rest_until > now):
                    continue
                try:
                    if (changes := self.source.offered_again(self.feed, row, offers[guid])) is not None:
                        rows.write([(row, changes | {"due_at": now})])
                except BadReply as problem:
                    bad.append((offers[guid].members, str(problem)))

        gone = [row for row in self.source.withdrawable().only("guid").take() if row.guid not in offers]
        rows.write((row, {"state": "closed", "due_at": None, "lease": None}) for row in gone)
        if bad:
            self._keep(bad)

    def _keep(self, bad: list[tuple[Any, str]]) -> None:
        room = MAX_BAD_ROWS - self.feed.bad_rows.filter(dismissed=False).count()
        seen = set(self.feed.bad_rows.values_list("digest", flat=True))
        for members, problem in bad:
            try:
                text = wire.dumps(members)
            except BadReply:
                text = ""
            digest = hashlib.sha256(text.encode()).hexdigest()
            if digest not in seen and room > 0:
                seen.add(digest)
                room -= 1
                text = storable(self.remote.get_endpoint().redact(text))
                BadRow.objects.create(feed=self.feed, digest=digest, text=text, problem=problem)
                log.warning("escrow.bad_row", remote=self.remote.name, path=self.feed.path, problem=problem)
                self.counts["bad_rows"] += 1


def _guid_of(members: Any) -> str:
    if not isinstance(members, dict):
        raise BadReply("It is not an object")
    if problem := name_problem(members.get("guid")):
        raise BadReply(f"Its guid {problem}")
    return str(members["guid"])
