"""File operations as a kind of work."""

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from django.db import Error
from django.utils.translation import gettext as _

from outbox.core import clock, log, sql
from outbox.core.backoff import RetryPolicy
from outbox.core.budget import Budget
from outbox.core.english import gettext_noop
from outbox.core.jobs import Counts
from outbox.core.leases import LEASE_MARGIN, copy_of_row, from_now
from outbox.core.outcomes import Done, Retry, Wait
from outbox.core.text import internal_error, storable
from outbox.engine import executor
from outbox.engine.judging import SUSPECT_ATTEMPTS
from outbox.engine.kinds import Kind, Reason, Try, Turn, register
from outbox.engine.results import Failure, Result
from outbox.errors import UnusableRemote
from outbox.files import access, availability, duplicates, locks, outcomes, provisional, queue, settlement, tree
from outbox.files.backends import backend_for
from outbox.files.backends.base import Failed, Full, Offline
from outbox.files.locks import Busy
from outbox.files.models import Node, PendingOp
from outbox.files.ordering import Ordering
from outbox.files.results import Collision, Outdated, StepFailed, StepResult
from outbox.files.steps import Step
from outbox.files.trashing import TrashStep
from outbox.models import Remote
from outbox.transport.client import Client
from outbox.transport.reply import Reply

DENIED_WAIT = 5
# Seconds before an operation is looked at again, if one of the application's transactions has locked what it needs.
BUSY_WAIT = 0.5
BUSY = gettext_noop("An open transaction is changing the file or its folder")
# The most operations that one turn finds to be blocked, which keeps its lock brief.
MAX_BLOCKED = 64

_DUE_TIMES = f"""SELECT remote_id,
    (SELECT min(due_at) FROM {PendingOp._meta.db_table} WHERE remote_id = root.remote_id AND due_at IS NOT NULL)
FROM {Node._meta.db_table} root WHERE parent_id IS NULL"""
_TO_UPDATE = f"""SELECT remote_id FROM {Node._meta.db_table} root WHERE parent_id IS NULL AND (
    EXISTS (SELECT 1 FROM {Node._meta.db_table} WHERE remote_id = root.remote_id AND {{}})
    OR EXISTS (SELECT 1 FROM {PendingOp._meta.db_table} WHERE remote_id = root.remote_id AND {{}}))"""
# Only started operations are in flight. The comparison is in a CASE so that their own small index is used.
_IN_FLIGHT = f"""SELECT count(CASE WHEN due_at > %s THEN lease END) FROM {PendingOp._meta.db_table}
WHERE remote_id = %s AND started_at IS NOT NULL"""


@register
class Files(Kind[PendingOp]):
    """A turn waits only for its remote's lock. It leaves the nodes that are locked for later: see `locks`."""

    name, model, job = "files", PendingOp, queue.DRAIN
    # An operation is never given up, because its bytes may be the only copy.
    retry = RetryPolicy(base=4, cap=300)
    counted_as = {Done: "synced", Retry: "failed", Wait: "deferred"}
    # A step reports an outage only after the drive's root has failed too.
    failures_to_open = 1
    # A transfer may take hours, and a dead worker's operations must still be due again in seconds.
    renews_leases = True

    def probe(self, client: Client) -> Result:
        """Read the drive's root. Unlike an operation, that leaves nothing in doubt if it gets no answer."""
        try:
            availability.check_root(backend_for(client.endpoint))
        except (Failed, UnusableRemote) as error:
            return availability.result_of(error if isinstance(error, Offline) else Offline(str(error)))
        return Result()

    def perform(self, step: Step, client: Client) -> Result:
        if denial := access.denial(step.op, step.touched):
            return Result(failure=Failure.LOCAL, error=storable(denial), data=access.DENIED)
        try:
            backend = backend_for(client.endpoint)
        except UnusableRemote as error:
            return Result(failure=Failure.OUTAGE, error=str(error))
        started = time.monotonic()
        step_result = step.run(backend)
        result = availability.result_of(step_result.error) if isinstance(step_result, StepFailed) else Result()
        return replace(result, reply=Reply(url=step.op.target, seconds=time.monotonic() - started), data=step_result)

    def renew(self, step: Step, remote: Remote) -> None:
        step.keep_lease(margin=LEASE_MARGIN - executor.RENEW_EVERY)

    def due_times(self) -> dict[int, datetime]:
        due = {pk: due_at for pk, stored in sql.run(_DUE_TIMES) if (due_at := sql.moment(stored))}
        return due | {
            pk: min(due.get(pk, now := clock.now()), now)
            for (pk,) in sql.run(_TO_UPDATE.format(sql.is_true("is_provisional"), sql.is_true("unblocks")))
        }

    def room(self, turn: Turn) -> int:
        in_flight: int = sql.run(_IN_FLIGHT, [turn.now, turn.remote.pk])[0][0]
        return turn.remote.config.concurrency - in_flight

    def select(self, turn: Turn, limit: int) -> list[PendingOp]:
        """Start the oldest operations that may start, and block those that must wait for another."""
        if provisional.confirm(turn.remote.pk) | queue.unblock_waiting(turn.remote.pk):
            turn.again_in = 0.0
        ordering, chosen, blocked = Ordering(turn.remote.pk, turn.now), list[PendingOp](), 0
        turn.data, seen = {}, [0]
        while len(chosen) < limit:
            if blocked >= MAX_BLOCKED:
                turn.again_in = 0.0
                break
            listed, pks = sql.among(seen)
            clauses = f"WHERE remote_id = %s AND due_at <= %s AND id NOT IN {listed} ORDER BY due_at, id LIMIT %s"
            if not (due := sql.take(PendingOp, clauses, [turn.remote.pk, turn.now, *pks, limit - len(chosen)])):
                break
            locked = ordering.remote_tree.lock([op.node_id for op in due])
            ready = [op for op in due if op.lease or self._start(turn, ordering, op, is_locked=op.node_id in locked)]
            ordering.save()
            chosen += ready
            # One that has been blocked may be unblocked again in this turn.
            seen += [op.pk for op in due if op.due_at]
            blocked += len(due) - len(ready)
            if any(op.waits_for == PendingOp.WaitsFor.FOLDER for op in due):
                ordering.block_creates()
        return chosen

    def _start(self, turn: Turn, ordering: Ordering, op: PendingOp, *, is_locked: bool) -> bool:
        """An internal error over one operation makes that one need attention, and stops no other."""
        try:
            if not is_locked:
                raise Busy
            is_repeat = op.started_at is not None
            if is_repeat or ordering.start(op):
                turn.data[op.pk] = _step_for(op, ordering.remote_tree, turn.remote, is_repeat=is_repeat)
        except Busy:
            # After a second update in one transaction, PostgreSQL's commit would wait for the node's lock.
            is_first = " AND age(xmin) > 0" if locks.are_needed() else ""
            statement = f"UPDATE {PendingOp._meta.db_table} SET due_at = %s WHERE id = %s{is_first}"
            sql.do(statement, [from_now(BUSY_WAIT), op.pk])
        except Error:
            raise
        except Exception as error:
            log.exception("work.failed", lane=str(turn.remote.pk), id=op.pk)
            later = {"due_at": from_now(self.retry.cap), "alarm_at": turn.now}
            PendingOp.objects.filter(pk=op.pk).update(last_error=internal_error(error), **later)
        return op.pk in turn.data

    def prepare(self, turn: Turn, rows: Sequence[PendingOp]) -> list[Step]:
        return [turn.data[op.pk] for op in rows]

    def apply(self, turn: Turn, tries: Sequence[Try[PendingOp]]) -> None:
        leased = [each.row for each in tries if each.is_leased]
        locked = locks.available(op.node_id for op in leased)
        folders = {None, *(node.parent_id for node in locked.values())}
        folders |= locks.shared({op.target_folder_id for op in leased} - folders)
        # These are most of all results. They are recorded first and together, while `locked` is still current.
        plain = {
            each.row.pk: (copy_of_row(each.row), locked[each.row.node_id], each.result.data)
            for each in tries
            if each.is_leased and each.row.node_id in locked and each.row.target_folder_id in folders
            if outcomes.changes_one_node(each.row, each.result.data)
        }
        if plain:
            outcomes.finish(list(plain.values()), turn.now)
        for each in tries:
            result = _step_result(each)
            if each.result.data is access.DENIED:
                each.outcome = Wait(error=each.result.error, delay=DENIED_WAIT)
                each.counted_as, each.entries = "denied", []
            elif isinstance(result, StepFailed) and isinstance(result.error, Full):
                # It goes behind the others when the pause is over, since a smaller file may fit.
                each.outcome = Wait(error=each.result.error, delay=availability.FULL_PAUSE + 1)
            elif why := outcomes.why_not_done(result):
                each.outcome = Wait(error=why)
                each.counted_as = "conflicts" if isinstance(result, Collision | Outdated) else None
            if not each.is_leased or each.row.pk in plain:
                continue
            try:
                if each.row.node_id not in locked or each.row.target_folder_id not in folders:
                    raise Busy
                with locks.or_busy():
                    outcomes.record(copy_of_row(each.row), result, each.outcome, turn.now)
            except Busy:
                # It stays started and frees its place. Its repeat finds out what happened, as after a crash.
                if not isinstance(result, StepFailed):
                    each.outcome, each.counted_as = Wait(error=BUSY, delay=BUSY_WAIT), None
                outcomes.leave_in_doubt(copy_of_row(each.row), result, each.outcome, turn.now)

    def blocked_by(self, op: PendingOp) -> Reason | None:
        if op.state == PendingOp.State.DROPPED:
            return _("A later change made it needless."), None
        if op.waits_for:
            return str(op.get_waits_for_display()), op.blocked_by
        if op.due_at and op.ready_at > clock.now() and not op.last_error:
            return _("Waiting a moment, in case the file is written again."), None
        return None


def _step_result(tried: Try[PendingOp]) -> StepResult:
    """The step's own result, or one that stands in for it where the step did not return."""
    result = tried.result
    if isinstance(result.data, StepResult):
        return result.data
    if result.failure in {Failure.LOST, Failure.INTERNAL}:
        # Nobody knows how far it got.
        return StepFailed(error=Failed(result.error), in_doubt=True, unanswered=True)
    # Nothing was sent this time.
    return StepFailed(error=Failed(result.error), in_doubt=tried.task.is_repeat)


def _step_for(op: PendingOp, remote_tree: tree.RemoteTree, remote: Remote, *, is_repeat: bool) -> Step:
    """Gather all that the operation needs from the database."""
    node = remote_tree.node(op.node_id)
    folders = (node.remote_parent_id, op.target_folder_id) if op.kind == PendingOp.Kind.RENAME else ()
    # A repeat is tried first: once that has succeeded, a request that is still on its way can do no harm.
    is_stuck = is_repeat and op.attempts >= SUSPECT_ATTEMPTS and op.kind != PendingOp.Kind.TRASH
    neighbours = remote_tree.occupants(op.target_folder_id, op.target_name) if op.target_folder_id else []
    # A trash with a target folder only moves its node to a temporary name.
    step = TrashStep if op.kind == PendingOp.Kind.TRASH and not op.target_folder_id else Step
    return step(
        op=op,
        node=node,
        touched=[node, *map(remote_tree.node, dict.fromkeys(filter(None, folders)))],
        timeout=remote.config.timeout,
        is_repeat=is_repeat,
        may_still_apply=op.may_still_apply,
        superseded=is_stuck and (bool(node.removed_at) or PendingOp.objects.queued().filter(node=node).exists()),
        contents=tree.remote_paths(node, op.source) if op.kind == PendingOp.Kind.TRASH or is_repeat else {},
        choice=settlement.choice_of(op.settles, node, remote_tree) if op.settles else None,
        like_source=duplicates.possible_duplicates(op, remote_tree),
        like_target={remote_tree.path(each.pk): each for each in neighbours if each != node},
    )


def drain(budget: Budget) -> Counts:
    return executor.run([Files()], budget)
