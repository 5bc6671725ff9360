"""The life of an attempt, for every kind of work: when it may start, its lease, its outcome and its log entry."""

import json
import random
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from django.db import transaction

from outbox.core import db, log, sql
from outbox.core.budget import Budget
from outbox.core.connections import meanwhile
from outbox.core.jobs import Counts, Job
from outbox.core.leases import LEASE_MARGIN, Leased, from_now
from outbox.core.outcomes import Done, Outcome, Refused, Retry, Wait
from outbox.core.text import internal_error
from outbox.engine.dispatcher import LOOK_EVERY, Claimed, Finished, dispatch
from outbox.engine.kinds import Kind, Try, Turn, registry
from outbox.engine.results import Failure, Result
from outbox.errors import UnusableRemote
from outbox.models import Attempt, Remote
from outbox.options import options
from outbox.remotes import lookup
from outbox.remotes.health import Breaker, Health, breakers_of
from outbox.transport.client import client_for
from outbox.transport.endpoint import Endpoint
from outbox.transport.reply import SLOW_DOWN_STATUSES

LOST = "The worker stopped before it recorded an outcome"
# Seconds before a failure that spent no attempt is tried again. It is short, so that an outage soon opens the breaker.
FREE_RETRY = 1.0
# From this many attempts, a row whose worker died may be what kills it, and is no longer tried again at once.
SUSPECT_ATTEMPTS = 3
RENEW_EVERY = 2
# How long the breaker of periodic work stays open after its last failure, when nothing more is scheduled.
QUIET = timedelta(minutes=10)

# A kind of work, and a remote's primary key.
Key = tuple[Kind[Any], int]


def run(kinds: Sequence[Kind[Any]], budget: Budget, *, only: Callable[[], set[int]] | None = None) -> Counts:
    """Work off what is due, until nothing is or the budget is spent. `only` says which remotes take part."""
    work = _Work(kinds, only)
    if not any(kind.lingers for kind in kinds):
        budget.linger = 0
    renewing = any(kind.renews_leases for kind in kinds) and not db.is_private()
    with meanwhile(work.renew_leases, every=RENEW_EVERY) if renewing else nullcontext():
        return dispatch(work, budget)


def run_now(kind: Kind[Any], remote: Remote, select: Callable[[Turn], Sequence[Leased]]) -> list[Result]:
    """Claim the rows that a function selects, perform them on this thread, and return their results.

    The caller may have a transaction open, so the remote's lock is taken only after that, to note its health.
    """
    with db.write_transaction():
        items = _Lane(kind, remote).claim_these(select)
    results = [_Work([kind]).perform(item) for item in items]

    def record() -> None:
        with db.write_transaction():
            _Lane(kind, remote).record(list(map(Finished, items, results)), is_locked=False)

    def note_health() -> None:
        with db.write_transaction():
            # Whoever holds the lock is most likely hearing from the remote too, so it is not waited for.
            for locked in sql.take(Remote, "WHERE id = %s", [remote.pk]):
                lane = _Lane(kind, locked)
                for item, result in zip(items, results, strict=True):
                    lane.observe(item, result)
                lane.health.save()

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


def next_due(kinds: Sequence[Kind[Any]]) -> datetime | None:
    return min(due_times(kinds).values(), default=None)


def due_times(kinds: Sequence[Kind[Any]]) -> dict[Key, datetime]:
    """When each kind next needs a turn with each remote."""
    due = {(kind, pk): at for kind in kinds for pk, at in kind.due_times().items()}
    states = sql.run(
        f"""SELECT id, name, mode, source, held_until, breakers FROM outbox_remote WHERE down_since IS NOT NULL
        {"OR mode <> 'active' OR source = 'settings' OR held_until IS NOT NULL" if due else ""}"""
    )
    for pk, name, mode, source, held, stored in states:
        is_stopped = mode != "active" or (source == "settings" and name not in options().remotes)
        breakers = breakers_of(json.loads(stored) if isinstance(stored, str) else stored)
        for kind in kinds:
            at = due.pop((kind, pk), None)
            if (breaker := breakers.get(kind.name)) and breaker.probe_at:
                at = min(at, breaker.probe_at) if at and _lets_others_through(kind, breaker) else breaker.probe_at
            if at and not is_stopped:
                due[kind, pk] = max(at, sql.moment(held) or at)
    return due


def _lets_others_through(kind: Kind[Any], breaker: Breaker) -> bool:
    """While one row alone has failed, another row need not wait for the next probe: it is the better test."""
    return not (kind.probe or breaker.probing) and (breaker.suspect is not None or kind.is_periodic)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Item:
    kind: Kind[Any]
    remote: Remote
    # Or why the remote cannot be used.
    endpoint: Endpoint | str
    # One row, or several of a batched kind, or none for a kind's own probe.
    rows: Sequence[Any] = ()
    task: Any = None
    is_probe: bool
    started_at: datetime
    # When its result first had to wait for a locked row, by the monotonic clock.
    postponed_at: float | None = None


class _Work:
    def __init__(self, kinds: Sequence[Kind[Any]], only: Callable[[], set[int]] | None = None) -> None:
        self._kinds, self._only = kinds, only
        self._renewed: set[_Item] = set()

    def due_times(self) -> dict[Key, datetime]:
        due, chosen = due_times(self._kinds), self._only() if self._only else None
        return due if chosen is None else {key: at for key, at in due.items() if key[1] in chosen}

    def open(self, key: Key) -> "_Lane":
        kind, pk = key
        return _Lane(kind, kind.lock(pk))

    def perform(self, item: _Item) -> Result:
        kind, endpoint = item.kind, item.endpoint
        if isinstance(endpoint, str):
            # No row is at fault, so they wait for the fix as they would in an outage.
            return Result(failure=Failure.OUTAGE, error=endpoint)
        if not item.rows and kind.probe:
            return kind.probe(client_for(endpoint))
        if item.rows[0].due_at < from_now(endpoint.timeout):
            # Its lease would end before its request did, and another worker would then send it too.
            return Result(failure=Failure.LOCAL, error="The worker stalled before sending", permanent=True)
        if not kind.renews_leases:
            return kind.perform(item.task, client_for(endpoint))
        self._renewed.add(item)
        try:
            return kind.perform(item.task, client_for(endpoint))
        finally:
            self._renewed.discard(item)

    def renew_leases(self) -> None:
        for item in list(self._renewed):
            item.kind.renew(item.task, item.remote)


class _Lane:
    """One turn. The remote's lock is what makes its limits and its breakers hold across processes."""

    def __init__(self, kind: Kind[Any], remote: Remote) -> None:
        self.kind, self.remote = kind, remote
        self.health = Health(remote, kind.name)
        self.breaker = self.health.breaker
        self.turn = Turn(remote, self.health.now)
        self.counts = self.turn.counts

    # Recording.

    def record(
        self, finished: Sequence[Finished[_Item, Result]], *, is_locked: bool = True
    ) -> list[Finished[_Item, Result]]:
        rows = [row for each in finished for row in each.item.rows]
        busy = set(map(id, self.kind.locked_elsewhere(self.turn, rows))) if is_locked else set()
        rows = [row for row in rows if id(row) not in busy]
        leased = set(map(id, self.kind.rows.still_leased(rows))) if rows else set()
        tries, is_back = [], False
        for each in finished:
            item, result, was_open = each.item, each.result, self.breaker.is_open
            if isinstance(result, Exception):
                result = Result(failure=Failure.INTERNAL, error=internal_error(result), data=result)
            if item.postponed_at is None:
                self.observe(item, result)
                is_back |= was_open and not result.failure
            for row in item.rows:
                if id(row) in busy:
                    continue
                outcome = self._judge(row, result, was_open=was_open)
                known = {"row": row, "task": item.task, "started_at": item.started_at}
                tries.append(Try(**known, result=result, outcome=outcome, is_leased=id(row) in leased))
        if is_locked:
            self.health.save()
        self._apply(tries)
        if is_back and not self.kind.is_periodic:
            self.kind.end_backoffs(self.turn)
        return self._postpone(finished, busy) if busy else []

    def _postpone(self, finished: Sequence[Finished[_Item, Result]], busy: set[int]) -> list[Finished[_Item, Result]]:
        postponed, now = [], time.monotonic()
        for each in finished:
            rows, since = [row for row in each.item.rows if id(row) in busy], each.item.postponed_at or now
            if rows and now - since > db.PATIENCE:
                log.warning("result.abandoned", lane=str((self.kind, self.remote.pk)), count=len(rows))
            elif rows:
                postponed.append(replace(each, item=replace(each.item, rows=rows, postponed_at=since)))
        return postponed

    def observe(self, item: _Item, result: Result) -> None:
        health, probe = self.health, item.is_probe and self.breaker.is_open
        if result.failure is None:
            health.succeeded(item.started_at)
        elif result.retry_after is not None:
            health.hold(result.error, result.retry_after)
            if probe:
                health.probe_in(0)
        elif result.failure is Failure.OUTAGE:
            rules = {"to_open": self.kind.failures_to_open, "probes": self.kind.probes}
            suspect = item.rows[0].pk if item.rows and not self.kind.is_batched else None
            health.failed(result.error, suspect, probe=probe, **rules)  # type: ignore[arg-type]
        elif result.failure is Failure.REJECTED:
            health.answered(result.error, probe=probe)
        elif probe:
            health.probe_in(FREE_RETRY)

    def _judge(self, row: Any, result: Result, *, was_open: bool) -> Outcome:
        error, breaker = result.error, self.breaker
        if result.failure is None:
            return Done()
        if result.failure is Failure.LOCAL:
            return Wait(error=error, delay=0 if result.permanent else FREE_RETRY)
        if result.retry_after is not None:
            # A row that is turned away twice lets the others go first when the hold ends, or it could starve them.
            return Wait(error=error, delay=result.retry_after + FREE_RETRY if row.last_error == error else 0)
        if result.failure is not Failure.INTERNAL and not result.permanent:
            if breaker.probe_at:
                is_suspect = breaker.suspect == row.pk and not self.kind.probe
                return Wait(error=error, delay=(breaker.probe_at - self.turn.now).total_seconds() if is_suspect else 0)
            if result.reply and result.reply.status in SLOW_DOWN_STATUSES:
                return Wait(error=error, delay=self._doubled_wait(row, error))
            if result.failure is Failure.OUTAGE and (was_open or self.kind.is_batched or not self._fails_alone(row)):
                return Wait(error=error, delay=FREE_RETRY)
        return self._spend_attempt(row, error, permanent=result.permanent)

    def _doubled_wait(self, row: Any, error: str) -> float:
        """For a row that spends no attempt: twice its last wait, if it is failing in the same way."""
        tried_at = getattr(row, "tried_at", None)
        waited = (self.turn.now - tried_at).total_seconds() if tried_at and row.last_error == error else 0
        return min(max(2 * waited, FREE_RETRY), self.kind.probes.cap)

    def _fails_alone(self, row: Any) -> bool:
        """Whether a failure that looks like an outage is the row's own: since its last try, another has succeeded."""
        tried_at, succeeded_at = getattr(row, "tried_at", None), self.breaker.succeeded_at
        if not (tried_at and succeeded_at and succeeded_at > tried_at):
            return False
        if not self.kind.retry_policy(self.remote).is_exhausted(row.attempts):
            return True
        # This may be the start of an outage. The last attempt is spent only on a failure that has happened twice.
        # The entries are sorted here, because with ORDER BY PostgreSQL would read the log backwards to find them.
        _, last = max(Attempt.objects.about(row).values_list("pk", "outcome"), default=(0, ""))
        return last == Wait.name

    def _spend_attempt(self, row: Any, error: str, *, permanent: bool = False) -> Retry | Refused:
        policy, attempts = self.kind.retry_policy(self.remote), getattr(row, "attempts", 1)
        if policy.is_exhausted(attempts) or (permanent and policy.attempts):
            return Refused(error=error)
        # Work that is never given up is tried again at the longest wait, in case the remote relents.
        return Retry(error=error, delay=policy.longest() if permanent else policy.delay(attempts))

    def _record_lost(self, rows: Iterable[Any]) -> None:
        tries, result = [], Result(failure=Failure.LOST, error=LOST)
        for row in rows:
            outcome = self._spend_attempt(row, LOST)
            if isinstance(outcome, Retry) and getattr(row, "attempts", 1) < SUSPECT_ATTEMPTS:
                outcome = replace(outcome, delay=0)
            elif isinstance(outcome, Retry) and self.kind.retry_policy(self.remote).attempts:
                # Rows that keep dying together are scattered, so that only the one at fault runs out of attempts.
                outcome = replace(outcome, delay=random.uniform(0, 4))
            counted_as = "" if isinstance(outcome, Retry) and not outcome.delay else None
            known = {"row": row, "task": None, "started_at": None}
            tries.append(Try(**known, result=result, outcome=outcome, is_leased=True, counted_as=counted_as))
        self._apply(tries)

    def _apply(self, tries: list[Try[Any]]) -> None:
        if not tries:
            return
        self.kind.apply(self.turn, tries)
        entries: list[Any] = []
        for each in tries:
            # A late answer is logged too, though it no longer changes its row.
            entries += [(each.row, each.outcome, each.result.reply)] if each.entries is None else each.entries
            if each.counted_as is None and each.is_leased:
                self.counts[self.kind.counted_as[type(each.outcome)]] += 1
            elif each.counted_as:
                self.counts[each.counted_as] += 1
        if entries:
            Attempt.log(self.remote, entries, self.turn.now)

    # Claiming.

    def claim(self, room: int, running: int) -> Claimed[_Item]:
        kind, turn, breaker = self.kind, self.turn, self.breaker
        if not self._may_send():
            return Claimed()
        turn.running, turn.is_probe = running, breaker.is_open
        if breaker.is_open:
            return self._claim_probe()
        limit = min(room, kind.room(turn))
        if limit <= 0:
            return Claimed(again_in=LOOK_EVERY if turn.again_in is None else turn.again_in)
        items = self._lease(kind.select(turn, limit))
        again_in = LOOK_EVERY if turn.again_in is None and len(items) == limit else turn.again_in
        return Claimed(items, again_in, bool(turn.skipped))

    def claim_these(self, select: Callable[[Turn], Sequence[Leased]]) -> list[_Item]:
        return self._lease(select(self.turn), lost_too=True) if self._may_send() else []

    def _may_send(self) -> bool:
        remote = self.remote
        return remote.mode == Remote.Mode.ACTIVE and not remote.is_withdrawn and not remote.is_waiting

    def _claim_probe(self) -> Claimed[_Item]:
        kind, turn, breaker, health = self.kind, self.turn, self.breaker, self.health
        is_due = breaker.probe_at is not None and breaker.probe_at <= turn.now
        if not (is_due or _lets_others_through(kind, breaker)):
            return Claimed()
        if kind.probe:
            items = [self._item(self._endpoint())]
        else:
            if is_due and breaker.suspect is not None and not kind.is_periodic:
                kind.rows.filter(pk=breaker.suspect, lease=None, due_at__gt=turn.now).update(due_at=turn.now)
            items = self._lease(kind.select(turn, 1)) if kind.room(turn) > 0 else []
        if items:
            health.probe_in(self.remote.config.timeout + LEASE_MARGIN, probing=True)
        elif is_due and turn.again_in is None:
            self._rest_or_close()
        health.save()
        return Claimed(items, turn.again_in, bool(turn.skipped))

    def _rest_or_close(self) -> None:
        """Nothing is due that could be the probe, so the breaker cannot learn for itself that the remote is back."""
        kind, now, failed_at = self.kind, self.turn.now, self.breaker.failed_at or self.turn.now
        due_at, last_success = kind.due_times().get(self.remote.pk), self.remote.last_success_at
        if due_at is None and kind.is_periodic and now < failed_at + QUIET:
            # The application may be about to push again.
            due_at = failed_at + QUIET
        seconds = (due_at - now).total_seconds() if due_at else 0
        if due_at is None or (seconds > kind.probes.cap and last_success and last_success > failed_at):
            self.breaker.close()
        else:
            self.health.probe_in(min(max(seconds, LOOK_EVERY), kind.probes.cap))

    def _lease(self, rows: Sequence[Any], *, lost_too: bool = False) -> list[_Item]:
        kind = self.kind
        if relation := getattr(kind.model, "remote", None):
            for row in rows:
                relation.field.set_cached_value(row, self.remote)
        if not lost_too and (lost := [row for row in rows if row.lease]):
            # Those that may go again at once are selected in the next turn.
            rows, self.turn.again_in = [row for row in rows if not row.lease], 0.0
            self._record_lost(lost)
        if not rows:
            return []
        kind.rows.claim(rows, seconds=kind.lease_seconds(self.remote))
        endpoint, tasks = self._endpoint(), kind.prepare(self.turn, rows)
        batches = [rows] if kind.is_batched else [[row] for row in rows]
        return [self._item(endpoint, batch, task) for batch, task in zip(batches, tasks, strict=True)]

    def _endpoint(self) -> Endpoint | str:
        try:
            return self.remote.get_endpoint()
        except UnusableRemote as error:
            return str(error)

    def _item(self, endpoint: Endpoint | str, rows: Sequence[Any] = (), task: Any = None) -> _Item:
        known = {"kind": self.kind, "remote": self.remote, "started_at": self.turn.now}
        return _Item(**known, endpoint=endpoint, rows=rows, task=task, is_probe=self.breaker.is_open)  # type: ignore[arg-type]


def close_orphaned_breakers() -> None:
    """Close the breakers that nothing will probe: those of a withdrawn remote, or of an app that is not installed."""
    for remote in Remote.objects.filter(down_since__isnull=False):
        if remote.is_withdrawn or not remote.breakers.keys() <= registry.keys():
            with db.write_transaction():
                health = Health(lookup.lock(remote.pk), "")
                health.forget_all_but(() if remote.is_withdrawn else registry)
                health.save()
