"""Working the queue off: the engine's dispatch, with a lane for each drive."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime

from django.db import transaction
from django.utils import timezone

from outbox.core import db, log, sql
from outbox.core.budget import Budget
from outbox.core.connections import meanwhile
from outbox.core.jobs import Counts
from outbox.core.leases import LEASE_MARGIN, copy_of_row, from_now
from outbox.core.outcomes import Done, Outcome, Retry, Wait
from outbox.core.text import internal_error, storable
from outbox.engine.dispatcher import LOOK_EVERY, Claimed, Finished, dispatch
from outbox.engine.executor import LOST
from outbox.errors import UnusableRemote
from outbox.files import access, merging, results, settling, steps, tree
from outbox.files.backends import backend_for
from outbox.files.backends.base import Backend, Failed, Full, Offline
from outbox.files.models import Node, PendingOp
from outbox.files.order import Order
from outbox.files.step_results import Clash, Outdated, Result, Setback
from outbox.files.steps import Step
from outbox.models import Attempt, Remote
from outbox.remotes import health, lookup
from outbox.transport.reply import Reply

Kind = PendingOp.Kind

DENIED_WAIT = 5
RENEW_EVERY = 2
# The most operations that one turn finds to be blocked, which keeps its lock brief.
MAX_BLOCKED = 64
# From this many attempts, an operation whose worker died backs off as after any failure.
SUSPECT_ATTEMPTS = 3

_DUE_TIMES = f"""
SELECT remote.id, remote.probe_at, remote.held_until,
    (SELECT min(due_at) FROM {PendingOp._meta.db_table} WHERE remote_id = remote.id AND due_at IS NOT NULL)
FROM {Remote._meta.db_table} remote
WHERE mode = 'active' AND EXISTS (SELECT 1 FROM {Node._meta.db_table} WHERE remote_id = remote.id AND parent_id IS NULL)
""".strip()


def drain(budget: Budget) -> Counts:
    work = _Drives()
    with nullcontext() if db.is_private() else meanwhile(work.keep_leases, every=RENEW_EVERY):
        return dispatch(work, budget)


def next_due() -> datetime | None:
    return min(_Drives().due_times().values(), default=None)


@dataclass(frozen=True)
class _Claim:
    step: Step
    # What the access hooks are asked about.
    touched: Sequence[Node]


@dataclass(frozen=True)
class _Probe:
    """While a drive is down, only this is sent. It leaves no operation in doubt."""

    backend: Backend


@dataclass(frozen=True, kw_only=True)
class _Tried:
    # None for a probe that succeeded, and for a denial.
    result: Result | None = None
    denial: str = ""
    seconds: float = 0.0


class _Drives:
    def __init__(self) -> None:
        self._running: dict[int, Step] = {}

    def due_times(self) -> dict[int, datetime]:
        due_times = {}
        for pk, *moments in sql.run(_DUE_TIMES):
            probe_at, held_until, due_at = map(sql.moment, moments)
            if first := probe_at or due_at:
                due_times[pk] = max(first, held_until or first)
        return due_times

    def open(self, key: int) -> "_Lane":
        # Callers queue for this lock, and a brief wait would lose its place each time.
        with sql.waiting(2):
            tree.lock(key)
        return _Lane(lookup.lock(key))

    def perform(self, item: _Claim | _Probe) -> _Tried:
        if isinstance(item, _Probe):
            try:
                steps.probe(item.backend)
            except Failed as error:
                return _Tried(result=Setback(error=Offline(str(error)), unsettled=False))
            return _Tried()
        step, started = item.step, time.monotonic()
        self._running[id(step)] = step
        try:
            if denial := access.denial(step.op, item.touched):
                return _Tried(denial=denial)
            return _Tried(result=step.run(), seconds=time.monotonic() - started)
        finally:
            del self._running[id(step)]

    def keep_leases(self) -> None:
        """A transfer may take hours, and a dead worker's operations must still be due again in seconds."""
        for step in list(self._running.values()):
            step.keep_lease(margin=LEASE_MARGIN - RENEW_EVERY)


class _Lane:
    """One turn, with the drive and its remote locked."""

    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self.now = timezone.now()
        self.counts: Counter[str] = Counter()

    def record(self, finished: Sequence[Finished[_Claim | _Probe, _Tried]]) -> None:
        seen, tries = health.Health(self.remote, "files"), []
        ops = [each.item.step.op for each in finished if isinstance(each.item, _Claim)]
        held = {id(op) for op in PendingOp.objects.still_leased(ops)} if ops else set()
        for each in finished:
            item, tried = each.item, each.result
            if isinstance(tried, Exception):
                fault = Failed(internal_error(tried))
                tried = _Tried(result=Setback(error=fault, unsettled=True, unanswered=True))
            if not tried.denial:
                self._observe(seen, tried.result, probe=isinstance(item, _Probe))
            if isinstance(item, _Probe):
                continue
            # A copy, so that the claim still stands if this transaction fails and is tried again.
            op, is_held = copy_of_row(item.step.op), id(item.step.op) in held
            if tried.result is None:
                if is_held:
                    denied = Wait(error=storable(tried.denial), delay=DENIED_WAIT)
                    results.put_back(op, denied, self.now, unsettled=item.step.replay)
                self.counts["denied"] += 1
                continue
            outcome = results.outcome_of(op, tried.result)
            tries.append((op, outcome, Reply(url=op.target, seconds=tried.seconds)))
            self.counts[_counted_as(outcome, tried.result)] += 1
            if is_held:
                results.record(op, tried.result, outcome, self.now)
                self._warn(op, outcome)
        if tries:
            Attempt.log(self.remote, tries, self.now)
        seen.save()

    def _observe(self, seen: health.Health, result: Result | None, *, probe: bool) -> None:
        error = result.error if isinstance(result, Setback) else None
        if error is None:
            seen.succeeded(self.now)
        elif probe or isinstance(error, Offline):
            seen.failed(str(error), None, probe=probe, to_open=1)
        elif isinstance(error, Full):
            seen.hold(str(error), results.FULL_REST)

    def _warn(self, op: PendingOp, outcome: Outcome) -> None:
        if isinstance(outcome, Retry) and op.attempts in {1, results.FAILURES_TO_ALARM}:
            log.warning(
                "files.operation_failed", id=op.pk, remote=self.remote.name, attempts=op.attempts, error=outcome.error
            )

    def claim(self, room: int, running: int) -> Claimed[_Claim | _Probe]:
        remote = self.remote
        if remote.mode != Remote.Mode.ACTIVE or remote.is_held or (remote.probe_at and remote.probe_at > self.now):
            return Claimed()
        try:
            backend = backend_for(remote.get_endpoint())
        except UnusableRemote as error:
            # No fault of the operations: it counts as an outage, and they wait for the fix.
            seen = health.Health(remote, "files")
            seen.failed(str(error), None, probe=True, to_open=1)
            seen.save()
            return Claimed()
        if remote.is_down:
            remote.write(probe_at=from_now(remote.config.timeout + LEASE_MARGIN))
            return Claimed([_Probe(backend)])
        order = Order(remote.pk, self.now)
        room = min(room, remote.config.concurrency - sum(op.is_in_flight for op in order.started))
        return self._claim(order, backend, room) if room > 0 else Claimed(again_in=LOOK_EVERY)

    def _claim(self, order: Order, backend: Backend, room: int) -> Claimed[_Claim | _Probe]:
        claims: list[_Claim] = []
        timeout, passed = self.remote.config.timeout, 0
        while len(claims) < room and passed < MAX_BLOCKED:
            clauses = "WHERE remote_id = %s AND due_at <= %s ORDER BY due_at, id LIMIT %s"
            due = sql.take(PendingOp, clauses, [self.remote.pk, self.now, room - len(claims)])
            if not due:
                return Claimed(claims)
            order.places.load([op.node_id for op in due])
            fresh = []
            for op in due:
                if claim := self._examine(order, op, backend):
                    fresh.append(claim)
            PendingOp.objects.claim([claim.step.op for claim in fresh], seconds=timeout + LEASE_MARGIN)
            claims += fresh
            passed += len(due) - len(fresh)
        return Claimed(claims, again_in=LOOK_EVERY if len(claims) == room else 0.0)

    def _examine(self, order: Order, op: PendingOp, backend: Backend) -> _Claim | None:
        """A fault over one operation puts that one in front of a person, and stops no other."""
        try:
            with transaction.atomic():
                replay = op.started_at is not None
                may_go = self._may_repeat(op) if replay else order.start(op)
                return self._prepared(order.places, op, backend, replay=replay) if may_go else None
        except db.UNAVAILABLE:
            raise
        except Exception as error:
            log.exception("work.failed", lane=str(self.remote.pk), id=op.pk)
            rest = {"lease": None, "due_at": from_now(results.BACKOFF.cap), "alarm_at": self.now}
            PendingOp.objects.filter(pk=op.pk).update(last_error=internal_error(error), **rest)
            return None

    def _may_repeat(self, op: PendingOp) -> bool:
        """Log the try that a dead worker left unrecorded. An operation that keeps killing workers backs off."""
        if op.lease is None:
            return True
        op.write(unanswered_at=self.now)
        outcome = results.failure(op, LOST)
        Attempt.log(self.remote, [(op, outcome, None)], self.now)
        if op.attempts >= SUSPECT_ATTEMPTS:
            results.put_back(op, outcome, self.now, unsettled=True)
        return op.lease is not None

    def _prepared(self, places: tree.Places, op: PendingOp, backend: Backend, *, replay: bool) -> _Claim:
        node = places.node(op.node_id)
        touched = [node]
        if op.kind == Kind.RENAME:
            folders = dict.fromkeys(filter(None, (node.remote_parent_id, op.target_folder_id)))
            touched += map(places.node, folders)
        # A repeat is tried first: once that has landed, a request that is still on its way can do no harm.
        is_stuck = replay and op.attempts >= SUSPECT_ATTEMPTS and op.kind != Kind.TRASH
        neighbours = places.occupants(op.target_folder_id, op.target_name) if op.target_folder_id else []
        step = Step(
            op=op,
            node=node,
            backend=backend,
            timeout=self.remote.config.timeout,
            replay=replay,
            may_land=op.may_land,
            superseded=is_stuck and (bool(node.removed_at) or PendingOp.objects.queued().filter(node=node).exists()),
            contents=tree.remote_paths(node, op.source) if op.kind == Kind.TRASH or replay else {},
            choice=settling.choice_of(op.settles, places) if op.settles else None,
            like_source=merging.possible_duplicates(op, places),
            like_target={places.path(each.pk): each for each in neighbours if each != node},
        )
        return _Claim(step, touched)


def _counted_as(outcome: Outcome, result: Result) -> str:
    if isinstance(result, Clash | Outdated):
        return "conflicts"
    return {Done: "synced", Retry: "failed", Wait: "deferred"}[type(outcome)]
