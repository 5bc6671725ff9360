"""The life of an attempt, for every kind of work: when it may start, its lease, its outcome and its log entry."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any

from django.db import transaction
from django.utils.functional import cached_property

from outbox.core import clock, db, log, sql, tracing
from outbox.core.budget import Budget
from outbox.core.connections import meanwhile
from outbox.core.jobs import Counts, Job
from outbox.core.leases import LEASE_MARGIN, Leased, copy_of_row, from_now
from outbox.core.outcomes import Retry, Wait
from outbox.core.text import internal_error
from outbox.engine import tokens
from outbox.engine.deciding import Transactions
from outbox.engine.dispatcher import LOOK_EVERY, Ended, dispatch
from outbox.engine.due import due_lanes, lets_others_through
from outbox.engine.due import next_due as next_due
from outbox.engine.judging import DONE, Judge
from outbox.engine.judging import FREE_RETRY as FREE_RETRY
from outbox.engine.judging import LOST as LOST
from outbox.engine.judging import SUSPECT_ATTEMPTS as SUSPECT_ATTEMPTS
from outbox.engine.kinds import Kind, Try, Turn, registry
from outbox.engine.lanes import Claimed, Due, Finished, Key, Offer
from outbox.engine.results import Decision, Failure, Result
from outbox.errors import UnusableRemote
from outbox.models import Attempt, Remote
from outbox.models.logs import Logged
from outbox.remotes import health, lookup
from outbox.transport.base import BaseClient

RENEW_EVERY = 2
# How long the breaker of periodic work stays open after its last failure, when nothing more is scheduled.
QUIET = timedelta(minutes=10)


def run(kinds: Sequence[Kind[Any]], budget: Budget, *, only: Callable[[], set[int]] | None = None) -> Counts:
    """Work off what is due, until nothing is or the budget is spent. `only` says which remotes take part."""
    work = _Work(kinds, only)
    if not any(kind.lingers for kind in kinds):
        budget.linger = 0
    renewing = any(kind.renews_leases for kind in kinds) and not db.is_private()
    with closing(work.transactions), meanwhile(work.renew_leases, every=RENEW_EVERY) if renewing else nullcontext():
        return dispatch(work, budget)


def run_now(kind: Kind[Any], remote: Remote, select: Callable[[Turn], Sequence[Leased]]) -> list[Result]:
    """Claim the rows that a function selects, perform them on this thread, and return their results.

    The caller may have a transaction open, so the remote's lock is taken only after that, to note its health.
    """
    with db.write_transaction():
        items = _Lane(kind, [remote.pk], unlocked=remote).claim_these(select)
    results = [_Work([kind]).perform(item) for item in items]

    def record() -> None:
        with db.write_transaction():
            _Lane(kind, [remote.pk], unlocked=remote).record(list(map(Finished, items, results)))

    def note_health() -> None:
        with db.write_transaction():
            # Whoever holds the lock is most likely hearing from the remote too, so it is not waited for.
            for locked in sql.take(Remote, "WHERE id = %s", [remote.pk]):
                judge = Judge(kind, locked, clock.now())
                for item, result in zip(items, results, strict=True):
                    item.report(judge, result)
                judge.health.save()

    if items:
        db.patiently(record)
        transaction.on_commit(note_health, robust=True)
    return results


def job_for(name: str, kinds: Sequence[Kind[Any]], *, every: int = 15, **options: Any) -> Job:
    """The job that runs these kinds. `options` are further fields of `Job`."""
    derived: dict[str, Any] = {
        "run": partial(run, kinds),
        "next_due": partial(next_due, kinds),
        "owed": lambda: sum(kind.rows.owed().count() for kind in kinds if not kind.is_periodic),
    }
    return Job(name=name, every=every, **derived | options)


@dataclass(eq=False, slots=True)
class _Item:
    kind: Kind[Any]
    # The turn that claimed it.
    turn: Turn
    # Or why the remote cannot be used.
    client: BaseClient | str
    # One row, or several of a batched kind, or none for a kind's own probe.
    rows: Sequence[Any] = ()
    task: Any = None
    # When its result first had to wait for a locked row, by the monotonic clock.
    postponed_at: float | None = None

    def report(self, judge: Judge, result: Result) -> None:
        row = self.rows[0] if self.rows and not self.kind.is_batched else None
        judge.observe(result, row, self.turn.now, is_probe=self.turn.is_probe)

    def begin_span(self) -> Any:
        attributes: dict[str, str | int] = {"waybill.kind": self.kind.name, "waybill.remote": self.turn.remote.name}
        row = self.rows[0] if len(self.rows) == 1 else None
        if row:
            attributes |= {"waybill.id": row.pk, "waybill.attempt": getattr(row, "attempts", 1)}
        return tracing.begin(f"waybill {self.kind.name}", getattr(row, "traceparent", ""), attributes)

    @property
    def is_stalled(self) -> bool:
        """Whether its lease would end before its request did, so that another worker would send it too."""
        return not isinstance(self.client, str) and self.rows[0].due_at < from_now(self.client.endpoint.timeout)


def _end_span(span: Any, result: Result | Exception, then: Callable[[Any], object] = id) -> None:
    try:
        if isinstance(result, Exception):
            tracing.end(span, None, internal_error(result))
        else:
            tracing.end(span, result.reply.status if result.reply else None, result.error)
    finally:
        then(result)


class _Work:
    def __init__(self, kinds: Sequence[Kind[Any]], only: Callable[[], set[int]] | None = None) -> None:
        self._kinds, self._only, self._holder = kinds, only, tokens.new_holder()
        self._renewed: set[_Item] = set()
        self._is_traced = tracing.is_on()
        self.transactions = Transactions()

    def due_lanes(self) -> list[Due]:
        return due_lanes(self._kinds, self._only() if self._only else None)

    def new_work(self) -> list[Key] | None:
        kind = self._kinds[0]
        remotes = None if self._only or len(self._kinds) > 1 else kind.new_work()
        return None if remotes is None else [(kind, pk) for pk in remotes]

    def shares_turns(self, key: Key) -> bool:
        return bool(key[0].is_high_volume)

    def take_turn(self, offers: Sequence[Offer]) -> Ended:
        kind = offers[0].key[0]
        lane = _Lane(kind, [offer.key[1] for offer in offers], self._holder)
        finished = [each for offer in offers for each in offer.finished]
        if unrecorded := [each for each in finished if not each.result or each.result.recorded is None]:
            lane.record(unrecorded)
        for item, result in finished if len(unrecorded) < len(finished) else ():
            if result and result.recorded and item.turn.remote.pk in lane.parts:
                lane.counts.update(result.recorded)
        lane.claim(offers)
        claimed = {(kind, pk): part.claimed for pk, part in lane.parts.items()}
        # A single remote's lock is waited for, so if it is missing, it has been deleted.
        return claimed or ({offers[0].key: Claimed()} if len(offers) == 1 else {}), lane.counts

    def start(self, item: _Item, then: Callable[[Result | Exception], object]) -> bool:
        kind, client = item.kind, item.client
        if isinstance(client, str) or not item.rows or not kind.can_start(item.task, client) or item.is_stalled:
            return False
        if self._is_traced:
            then = partial(_end_span, item.begin_span(), then=then)
        kind.start(item.task, client, then)
        return True

    def perform(self, item: _Item) -> Result:
        if not self._is_traced:
            return self._perform(item)
        span = item.begin_span()
        try:
            with tracing.within(span):
                result = self._perform(item)
        except Exception as error:
            _end_span(span, error)
            raise
        _end_span(span, result)
        return result

    def _perform(self, item: _Item) -> Result:
        kind, client = item.kind, item.client
        if isinstance(client, str):
            # No row is at fault, so they wait for the fix as they would in an outage.
            return Result(failure=Failure.OUTAGE, error=client)
        if not item.rows and kind.probe:
            return kind.probe(client)
        if item.is_stalled:
            return Result(failure=Failure.LOCAL, error="The worker stalled before sending", delay=0)
        if kind.renews_leases:
            self._renewed.add(item)
        try:
            result = kind.perform(item.task, client)
            return self._decide(item, result.decision) if result.decision else result
        finally:
            self._renewed.discard(item)

    def _decide(self, item: _Item, decision: Decision) -> Result:
        """No lock of ours is held while the application's code runs. Its writes commit only under the row's lease."""
        kind, remote, is_decided = item.kind, item.turn.remote, False
        try:
            with self.transactions.open(remote.pk):
                result, is_decided = decision.decide(), True
                # On SQLite this takes the write lock.
                sql.do("UPDATE outbox_remote SET id = id WHERE 1 = 0")
                lane = _Lane(kind, [remote.pk])
                if not (lane.parts and kind.rows.still_leased(item.rows)):
                    transaction.set_rollback(True)
                    return Result(
                        failure=Failure.LOCAL, error="The lease had ended, so the handler's writes were undone"
                    )
                lane.record([Finished(item, result)])
        except Exception as error:
            if is_decided and isinstance(error, db.UNAVAILABLE):
                return Result(failure=Failure.LOCAL, error="The database was unavailable")
            log.exception("handler.failed", remote=remote.name, id=item.rows[0].pk)
            return decision.on_error(error)
        return replace(result, recorded=lane.counts)

    def renew_leases(self) -> None:
        for item in list(self._renewed):
            item.kind.renew(item.task, item.turn.remote)


class _Part:
    """One remote's part in a transaction."""

    def __init__(self, kind: Kind[Any], turn: Turn) -> None:
        self.kind, self.turn, self.remote = kind, turn, turn.remote
        self.judge = Judge(kind, turn.remote, turn.now)
        self.health, self.breaker = self.judge.health, self.judge.breaker
        self.claimed = Claimed()

    @property
    def may_send(self) -> bool:
        remote = self.remote
        return remote.mode == Remote.Mode.ACTIVE and not remote.is_withdrawn and not remote.is_waiting

    @property
    def is_probe_due(self) -> bool:
        return self.breaker.probe_at is not None and self.breaker.probe_at <= self.turn.now

    @cached_property
    def client(self) -> BaseClient | str:
        try:
            return self.kind.client_for(self.remote)
        except UnusableRemote as error:
            return str(error)

    def items(self, rows: Sequence[Any]) -> list[_Item]:
        kind, tasks = self.kind, self.kind.prepare(self.turn, rows)
        batches = [rows] if kind.is_batched else [[row] for row in rows]
        return [_Item(kind, self.turn, self.client, batch, task) for batch, task in zip(batches, tasks, strict=True)]

    def begin_probe(self) -> bool:
        """With the breaker open, return whether a row is to be selected as the probe."""
        kind, now, suspect = self.kind, self.turn.now, self.breaker.suspect
        if not (self.is_probe_due or lets_others_through(kind, self.breaker)):
            return False
        if kind.probe:
            self.claimed.items = [_Item(kind, self.turn, self.client)]
        elif self.is_probe_due and suspect is not None and not kind.is_periodic:
            kind.rows.filter(pk=suspect, lease=None, due_at__gt=now).update(due_at=now)
        return not kind.probe

    def end_probe(self) -> None:
        if self.claimed.items:
            self.health.probe_in(self.remote.config.timeout + LEASE_MARGIN, probing=True)
        elif self.is_probe_due and self.turn.again_in is None:
            self._rest_or_close()

    def _rest_or_close(self) -> None:
        """Nothing is due that could be the probe, so the breaker cannot learn for itself that the remote is back."""
        kind, now, failed_at = self.kind, self.turn.now, self.breaker.failed_at or self.turn.now
        due_at, last_success = kind.due_time(self.remote), self.remote.last_success_at
        if due_at is None and kind.is_periodic and now < failed_at + QUIET:
            # The application may be about to push again.
            due_at = failed_at + QUIET
        seconds = (due_at - now).total_seconds() if due_at else 0
        if due_at is None or (seconds > kind.probes.cap and last_success and last_success > failed_at):
            self.breaker.close()
        else:
            self.health.probe_in(min(max(seconds, LOOK_EVERY), kind.probes.cap))


class _Lane:
    """One transaction for one kind. Each remote's lock makes its limits and its breakers hold across processes."""

    def __init__(self, kind: Kind[Any], pks: list[int], holder: str = "", *, unlocked: Remote | None = None) -> None:
        self.kind, self.pks, self.holder, self.unlocked = kind, pks, holder or tokens.new_holder(), unlocked
        self.counts: Counter[str] = Counter()

    @cached_property
    def parts(self) -> dict[int, _Part]:
        """The first use takes the locks."""
        remotes = [self.unlocked] if self.unlocked else self.kind.lock_many(self.pks)
        now = clock.now()
        return {each.pk: _Part(self.kind, Turn(each, now, holder=self.holder, counts=self.counts)) for each in remotes}

    # Recording.

    def record(self, finished: Sequence[Finished]) -> None:
        kind, applied = self.kind, []
        # Two processes that send to one remote would otherwise spend most of their time waiting for its lock.
        if is_early := kind.is_high_volume and len(self.pks) == 1:
            applied = self._apply_successes([each for each in finished if each.result and not each.result.failure])
        finished = [each for each in finished if each.item.turn.remote.pk in self.parts]
        remaining = [each for each in finished if not (is_early and each.result and not each.result.failure)]
        busy = self._postpone_locked(remaining)
        rows = [row for each in remaining for row in each.item.rows if id(row) not in busy]
        leased = set(map(id, kind.rows.still_leased(rows))) if rows else set()
        tries: defaultdict[_Part, list[Try[Any]]] = defaultdict(list)
        back, unsent = set(), []
        for item, result in finished:
            part = self.parts[item.turn.remote.pk]
            if result is None:
                unsent += [(row, row.release_changes(part.turn.now)) for row in item.rows if id(row) in leased]
                continue
            was_open = part.breaker.is_open
            if item.postponed_at is None:
                item.report(part.judge, result)
                if was_open and not result.failure:
                    back.add(part)
            for row in item.rows if result.failure or not is_early else ():
                if id(row) not in busy:
                    outcome = part.judge.outcome(row, result, was_open=was_open)
                    tries[part].append(_try(item, row, result, outcome, id(row) in leased))
        if not self.unlocked:
            health.save_all(part.health for part in self.parts.values())
        kind.rows.write((copy_of_row(row), changes) for row, changes in unsent)
        kind.unblock(applied + self._apply([(part.turn, each) for part, each in tries.items()]))
        for part in back if not kind.is_periodic else ():
            kind.end_backoffs(part.turn)

    def _apply_successes(self, finished: Sequence[Finished]) -> list[Try[Any]]:
        if not finished:
            return []
        leased = set(map(id, self.kind.rows.still_leased([item.rows[0] for item, _ in finished])))
        tries = [_try(item, item.rows[0], result, DONE, id(item.rows[0]) in leased) for item, result in finished]
        return self._apply([(Turn(finished[-1].item.turn.remote, clock.now()), tries)])

    def _postpone_locked(self, finished: Sequence[Finished]) -> set[int]:
        """Keep the results of rows that the application has locked for a later turn, and return the rows' ids."""
        if self.unlocked or self.kind.is_high_volume or not self.parts:
            return set()
        [part], now = self.parts.values(), time.monotonic()
        busy = set(map(id, self.kind.locked_elsewhere(part.turn, [row for item, _ in finished for row in item.rows])))
        for item, result in finished if busy else ():
            rows, since = [row for row in item.rows if id(row) in busy], item.postponed_at or now
            if rows and now - since > db.PATIENCE:
                log.warning("result.abandoned", lane=str((self.kind, part.remote.pk)), count=len(rows))
            elif rows:
                later = Finished(replace(item, rows=rows, postponed_at=since), result)
                part.claimed.postponed = [*part.claimed.postponed, later]
        return busy

    def _apply_lost(self, part: _Part, rows: Iterable[Any]) -> None:
        tries, result = [], Result(failure=Failure.LOST, error=LOST)
        for row in rows:
            outcome = part.judge.outcome_of_lost(row)
            counted_as = "" if isinstance(outcome, Retry | Wait) and not outcome.delay else None
            known = {"row": row, "task": None, "started_at": None}
            tries.append(Try(**known, result=result, outcome=outcome, is_leased=True, counted_as=counted_as))
        self._apply([(part.turn, tries)])

    def _apply(self, applied: Sequence[tuple[Turn, list[Try[Any]]]]) -> list[Try[Any]]:
        if not applied:
            return []
        self.kind.apply_many(applied)
        entries: defaultdict[Remote, list[Logged]] = defaultdict(list)
        for turn, tries in applied:
            logged = entries[turn.remote]
            for each in tries:
                # A late answer is logged too, though it no longer changes its row.
                logged += [(each.row, each.outcome, each.result.reply)] if each.entries is None else each.entries
                if each.counted_as is None and each.is_leased:
                    self.counts[self.kind.counted_as[type(each.outcome)]] += 1
                elif each.counted_as:
                    self.counts[each.counted_as] += 1
        Attempt.log_many(entries, applied[0][0].now)
        return [each for _, tries in applied for each in tries]

    # Claiming.

    def claim(self, offers: Sequence[Offer]) -> None:
        sending = [(part, offer) for offer in offers if offer.places and (part := self.parts.get(offer.key[1]))]
        sending = [(part, offer) for part, offer in sending if part.may_send]
        for part, offer in sending:
            part.turn.running, part.turn.is_probe = offer.claimed, part.breaker.is_open
        selecting = [(part, offer) for part, offer in sending if not part.turn.is_probe or part.begin_probe()]
        limits: dict[_Part, int] = {}
        rooms = self.kind.room_many([part.turn for part, _ in selecting]) if selecting else []
        for (part, offer), room in zip(selecting, rooms, strict=True):
            turn, room = part.turn, min(room, 1 if part.turn.is_probe else offer.places - offer.claimed)
            turn.at_once, part.claimed.places = max(room, 0), room + offer.claimed
            may_go_ahead = self.kind.is_high_volume and part.claimed.places > 0 and not turn.is_probe
            limits[part] = max(room + offer.ahead * may_go_ahead, 0) if turn.again_in is None else turn.at_once
        wanted = [(part, limit) for part, limit in limits.items() if limit]
        selected = self.kind.select_many([(part.turn, limit) for part, limit in wanted]) if wanted else []
        self._lease([(part, rows) for (part, _), rows in zip(wanted, selected, strict=True)])
        for part, _ in sending:
            claimed, turn = part.claimed, part.turn
            if turn.is_probe:
                part.end_probe()
            elif turn.again_in is None and len(claimed.items) >= turn.at_once:
                turn.again_in = LOOK_EVERY
            claimed.again_in, claimed.skipped_locked = turn.again_in, bool(turn.skipped)
        health.save_all(part.health for part, _ in sending if part.turn.is_probe)

    def claim_these(self, select: Callable[[Turn], Sequence[Leased]]) -> list[_Item]:
        [part] = self.parts.values()
        if part.may_send:
            part.turn.is_probe = part.breaker.is_open
            self._lease([(part, select(part.turn))], lost_too=True)
        return list(part.claimed.items)

    def _lease(self, selected: Sequence[tuple[_Part, Sequence[Any]]], *, lost_too: bool = False) -> None:
        kind, taken = self.kind, []
        alike: defaultdict[tuple[float, int, bool], list[Any]] = defaultdict(list)
        for part, rows in selected:
            if relation := getattr(kind.model, "remote", None):
                for row in rows:
                    relation.field.set_cached_value(row, part.remote)
            if not lost_too and (lost := [row for row in rows if row.lease]):
                # Those that may go again at once are selected in the next turn.
                rows, part.turn.again_in = [row for row in rows if not row.lease], 0.0
                self._apply_lost(part, lost)
            if rows:
                seconds, at_once = kind.lease_seconds(part.remote), part.turn.at_once if kind.is_high_volume else None
                alike[seconds, part.claimed.places, False] += rows[:at_once]
                alike[seconds, part.claimed.places, True] += rows[len(rows[:at_once]) :]
                taken.append((part, rows, len(rows[:at_once])))
        for (seconds, places, ahead), rows in alike.items():
            kind.rows.claim(rows, seconds=seconds, lease=tokens.new(self.holder, places, ahead=ahead))
        for part, rows, at_once in taken:
            items = part.items(rows)
            part.claimed.items, part.claimed.ahead = items[:at_once], items[at_once:]


def _try(item: _Item, row: Any, result: Any, outcome: Any, is_leased: bool) -> Try[Any]:
    return Try(row=row, task=item.task, started_at=item.turn.now, result=result, outcome=outcome, is_leased=is_leased)


def close_orphaned_breakers() -> None:
    """Close the breakers that nothing will probe: those of a withdrawn remote, or of an app that is not installed."""
    for remote in Remote.objects.filter(probe_at__isnull=False).only("name", "source", "breakers"):
        if remote.is_withdrawn or not remote.breakers.keys() <= registry.keys():
            with db.write_transaction():
                state = health.Health(lookup.lock(remote.pk), "")
                state.forget_all_but(() if remote.is_withdrawn else registry)
                state.save()
