"""Running kinds of work: in a job, or at once on the caller's thread."""

from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from django.db import transaction

from outbox.core import clock, db, log, sql, tracing
from outbox.core.budget import Budget
from outbox.core.connections import meanwhile
from outbox.core.english import gettext_noop
from outbox.core.jobs import Counts, Job
from outbox.core.leases import Leased
from outbox.engine import tokens
from outbox.engine.cluster import wake
from outbox.engine.deciding import Transactions
from outbox.engine.dispatcher import Ended, dispatch
from outbox.engine.due import DueTimes, due_lanes, next_due
from outbox.engine.items import Item, end_span
from outbox.engine.judging import Judge
from outbox.engine.kinds import Kind, Turn, registry
from outbox.engine.lanes import Claimed, Due, Finished, Key, Offer
from outbox.engine.results import Decision, Failure, Result
from outbox.engine.turns import Turns
from outbox.models import Remote
from outbox.remotes import health, lookup

RENEW_EVERY = 2


def run(kinds: Sequence[Kind[Any]], budget: Budget, *, only: Callable[[], DueTimes] | None = None) -> Counts:
    """Work off what is due, until nothing is or the budget is spent. `only` says which remotes take part, and when."""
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
        items = Turns(kind, [remote.pk], unlocked=remote).claim_these(select)
    results = [_Work([kind]).perform(item) for item in items]

    def record() -> None:
        with db.write_transaction():
            Turns(kind, [remote.pk], unlocked=remote).take(list(map(Finished, items, results)))

    def note(judge: Judge) -> None:
        for item, result in zip(items, results, strict=True):
            item.report(judge, result)

    if items:
        db.patiently(record)
        transaction.on_commit(lambda: _note_health(kind, remote, note), robust=True)
    return results


def report(kind: Kind[Any], remote: Remote, result: Result) -> None:
    """Note the failure of a request that was no row's. If that opens the breaker, it is probed at once."""

    def note(judge: Judge) -> None:
        judge.observe(result, None, judge.now, is_probe=False)
        if judge.breaker.is_open and not judge.remote.is_down:
            judge.health.probe_now()
            wake(kind.job_name)

    _note_health(kind, remote, note)


def _note_health(kind: Kind[Any], remote: Remote, note: Callable[[Judge], None]) -> None:
    with db.write_transaction():
        # Whoever holds the lock is most likely hearing from the remote too, so it is not waited for.
        for locked in sql.take(Remote, "WHERE id = %s", [remote.pk]):
            judge = Judge(kind, locked, clock.now())
            note(judge)
            judge.health.save()


def job_for(name: str, kinds: Sequence[Kind[Any]], *, every: int = 15, **options: Any) -> Job:
    """The job that runs these kinds. `options` are further fields of `Job`."""
    derived: dict[str, Any] = {
        "run": partial(run, kinds),
        "next_due": partial(next_due, kinds),
        "owed": lambda: sum(kind.rows.owed().count() for kind in kinds if not kind.is_periodic),
    }
    return Job(name=name, every=every, **derived | options)


class _Work:
    def __init__(self, kinds: Sequence[Kind[Any]], only: Callable[[], DueTimes] | None = None) -> None:
        self._kinds, self._only, self._holder = kinds, only, tokens.new_holder()
        self._renewed: set[Item] = set()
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
        turns = Turns(kind, [offer.key[1] for offer in offers], self._holder)
        finished = [each for offer in offers for each in offer.finished]
        unrecorded = [each for each in finished if not each.result or each.result.recorded is None]
        turns.take(unrecorded, offers)
        for item, result in finished if len(unrecorded) < len(finished) else ():
            if result and result.recorded and item.turn.remote.pk in turns.parts:
                turns.counts.update(result.recorded)
        claimed = {(kind, pk): part.claimed for pk, part in turns.parts.items()}
        # A single remote's lock is waited for, so if it is missing, it has been deleted.
        return claimed or ({offers[0].key: Claimed()} if len(offers) == 1 else {}), turns.counts

    def start(self, item: Item, then: Callable[[Result | Exception], object]) -> bool:
        kind, client = item.kind, item.client
        if isinstance(client, str) or not item.rows or not kind.can_start(item.task, client) or item.is_stalled:
            return False
        if self._is_traced:
            then = partial(end_span, item.begin_span(), then=then)
        kind.start(item.task, client, then)
        return True

    def perform(self, item: Item) -> Result:
        if not self._is_traced:
            return self._perform(item)
        span = item.begin_span()
        try:
            with tracing.within(span):
                result = self._perform(item)
        except Exception as error:
            end_span(span, error)
            raise
        end_span(span, result)
        return result

    def _perform(self, item: Item) -> Result:
        kind, client = item.kind, item.client
        if isinstance(client, str):
            # No row is at fault, so they wait for the fix as they would in an outage.
            return Result(failure=Failure.OUTAGE, error=client)
        if not item.rows and kind.probe:
            return kind.probe(client)
        if item.is_stalled:
            return Result(failure=Failure.LOCAL, error=gettext_noop("The worker stalled before sending"), delay=0)
        if kind.renews_leases:
            self._renewed.add(item)
        try:
            result = kind.perform(item.task, client)
            return self._decide(item, result.decision) if result.decision else result
        finally:
            self._renewed.discard(item)

    def _decide(self, item: Item, decision: Decision) -> Result:
        """No lock of ours is held while the application's code runs. Its writes commit only under the row's lease."""
        kind, remote, is_own_fault = item.kind, item.turn.remote, False
        try:
            with self.transactions.open(remote.pk) as opened:
                try:
                    result = decision.decide()
                except db.UNAVAILABLE as error:
                    is_own_fault = not db.is_absence(error)
                    raise
                if opened.is_empty:
                    # The dispatcher records it, and waits for the database if need be.
                    return result
                opened.begin()
                turns = Turns(kind, [remote.pk])
                if not (turns.parts and kind.rows.still_leased(item.rows)):
                    transaction.set_rollback(True)
                    return Result(
                        failure=Failure.LOCAL,
                        error=gettext_noop("The lease had ended, so the handler's writes were undone"),
                    )
                turns.take([Finished(item, result)])
        except Exception as error:
            if isinstance(error, db.UNAVAILABLE) and not is_own_fault:
                return Result(failure=Failure.LOCAL, error=gettext_noop("The database was unavailable"))
            log.exception("handler.failed", remote=remote.name, id=item.rows[0].pk)
            return decision.on_error(error)
        return replace(result, recorded=turns.counts)

    def ask_for_help(self) -> None:
        for kind in self._kinds:
            kind.ask_for_help()

    def renew_leases(self) -> None:
        for item in list(self._renewed):
            if (clock.now() - item.turn.now).total_seconds() < item.kind.renewed_for:
                item.kind.renew(item.task, item.turn.remote)


def close_orphaned_breakers() -> None:
    """Close the breakers that nothing will probe: those of a withdrawn remote, or of an app that is not installed."""
    for remote in Remote.objects.filter(probe_at__isnull=False).only("name", "source", "breakers"):
        if remote.is_withdrawn or not remote.breakers.keys() <= registry.keys():
            with db.write_transaction():
                state = health.Health(lookup.lock(remote.pk), "")
                state.forget_all_but(() if remote.is_withdrawn else registry)
                state.save()
