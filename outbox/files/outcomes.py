"""Recording a step's result on its operation and its node. The caller has locked that node and its folders."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from outbox.core import log, sql
from outbox.core.announcements import announce
from outbox.core.english import gettext_noop
from outbox.core.outcomes import Done, Outcome, Retry, Wait
from outbox.files import conflicts, duplicates, locks, queue, rows, settlement, signals, tree
from outbox.files.backends.base import Versions
from outbox.files.models import Node, PendingOp
from outbox.files.results import (
    Applied,
    Collision,
    Outdated,
    SameFile,
    SameName,
    SourceGone,
    StepFailed,
    StepResult,
    Superseded,
)
from outbox.files.staging import Blob

Kind = PendingOp.Kind

FAILURES_TO_ALARM = 6
# An operation that keeps waiting without spending attempts, as after a denial, needs attention after this long.
ALARM_AFTER = timedelta(seconds=300)


def why_not_done(result: StepResult) -> str:
    """Why a step that did not fail must be planned again. Empty for any other result."""
    if isinstance(result, Collision):
        return gettext_noop("Someone else's file is in the way")
    if isinstance(result, SameFile | SameName):
        return gettext_noop("The remote treats another spelling as the same name")
    if isinstance(result, Superseded):
        return gettext_noop("It was not carried out, and a later change replaces it")
    return str(result) if isinstance(result, Outdated) else ""


def record(op: PendingOp, result: StepResult, outcome: Outcome, now: datetime) -> None:
    if isinstance(outcome, Done):
        _done(op, result, now)
    elif isinstance(result, StepFailed):
        _failed(op, result, outcome, now)
    elif isinstance(result, SameFile):
        reschedule(op, outcome, now, in_doubt=result.in_doubt)
        duplicates.drop_duplicate(op, result.node_id, result.entry)
    elif isinstance(result, SameName):
        reschedule(op, outcome, now, in_doubt=False)
        duplicates.merge_with_target(op, result.node_id)
    elif isinstance(result, Outdated):
        settlement.reopen(op, str(result))
    else:
        if isinstance(result, Collision):
            conflicts.rename_ours(op, result)
        reschedule(op, outcome, now, in_doubt=False, moved=True)


def leave_in_doubt(op: PendingOp, result: StepResult, outcome: Outcome, now: datetime) -> None:
    """End the lease of an operation whose node could not be locked. This writes only the operation's own row."""
    if isinstance(result, StepFailed):
        _failed(op, replace(result, in_doubt=True), outcome, now)
    else:
        reschedule(op, outcome, now, in_doubt=True)


def _failed(op: PendingOp, result: StepFailed, outcome: Outcome, now: datetime) -> None:
    reschedule(op, outcome, now, in_doubt=result.in_doubt, unanswered_at=now if result.unanswered else None)
    if isinstance(outcome, Retry) and op.attempts in {1, FAILURES_TO_ALARM}:
        log.warning(
            "files.operation_failed", id=op.pk, remote=op.remote.name, attempts=op.attempts, error=outcome.error
        )


def reschedule(
    op: PendingOp,
    outcome: Outcome,
    now: datetime,
    *,
    in_doubt: bool,
    moved: bool = False,
    unanswered_at: datetime | None = None,
) -> None:
    """Reschedule an operation. Unless it is in doubt, newer changes to its node are merged into it."""
    changes = op.outcome_changes(outcome, now)
    if isinstance(outcome, Retry):
        changes["alarm_at"] = min(op.alarm_at or now, now) if op.attempts >= FAILURES_TO_ALARM else None
    elif isinstance(outcome, Wait) and outcome.delay:
        changes["alarm_at"] = op.alarm_at or now + ALARM_AFTER
    else:
        changes["due_at"] = min(op.ready_at, now)
    if in_doubt:
        op.write(**changes, unanswered_at=unanswered_at or op.unanswered_at)
    else:
        _requeue(op, changes, moved=moved)


def _requeue(op: PendingOp, changes: dict[str, object], *, moved: bool) -> None:
    newer = list(PendingOp.objects.queued().filter(node=op.node_id, kind=op.kind))
    queue.drop(newer)
    op.write(**changes, started_at=None, unanswered_at=None, target_folder_id=None)
    # Unblock only what waited because it was in flight. Unblocking the rest at each denial would be costly.
    queue.unblock(PendingOp.objects.filter(blocked_by=op, waits_for=PendingOp.WaitsFor.FLIGHT))
    blob = Blob.of(newer[0]) if newer and op.blob else None
    queue.reconcile(Node.objects.get(pk=op.node_id), blob=blob, moved=moved)


def changes_one_node(op: PendingOp, result: object) -> bool:
    """Whether `finish` is all that a result needs."""
    return isinstance(result, Applied) and not result.versions and op.kind != Kind.TRASH


def finish(done: Sequence[tuple[PendingOp, Node, StepResult]], now: datetime) -> None:
    """End operations that have succeeded, and queue whatever their nodes still need."""
    rows.write_many((node, Node.completed(_node_changes(op, result))) for op, node, result in done)
    _end([op for op, _, _ in done], now)
    nodes = [node for _, node, _ in done]
    with_work = queue.with_work(nodes)
    for node in nodes:
        if node.pk in with_work or not node.is_in_place:
            queue.reconcile(node)


def _node_changes(op: PendingOp, result: StepResult) -> dict[str, object]:
    changes: dict[str, object] = {}
    if op.target_folder_id:
        name = result.name if isinstance(result, Applied) else ""
        changes |= {"remote_parent_id": op.target_folder_id, "remote_name": name or op.target_name}
    if isinstance(result, Applied) and result.entry:
        # The uploaded content is the baseline for any revision that is queued behind it.
        version = result.entry.version
        changes |= {"base_version": version, "seen_version": version, "base_size": op.size, "base_sha256": op.sha256}
    if op.kind == Kind.MKDIR and isinstance(result, Applied):
        changes["listed"] = not result.adopted
    return changes


def _end(ops: Sequence[PendingOp], now: datetime) -> None:
    queue.end(ops, PendingOp.State.DONE, tried_at=now, last_error="")
    sql.update(PendingOp, queue.blocking(ops), {"unblocks": True})
    for op in ops:
        announce(signals.operation_done, PendingOp, operation=op)


def _done(op: PendingOp, result: StepResult, now: datetime) -> None:
    """Record a success that may concern other nodes too."""
    node = Node.objects.get(pk=op.node_id)
    node.write(**_node_changes(op, result))
    if isinstance(result, Applied) and result.versions:
        _update_versions(node, result.versions)
    if op.kind == Kind.TRASH and op.target_folder_id:
        # It was only moved to a temporary name, and must still be trashed.
        _requeue(op, {"lease": None, "due_at": op.ready_at, "attempts": 0}, moved=True)
        return

    if isinstance(result, SourceGone) or (isinstance(result, Applied) and result.was_gone):
        conflicts.note_if_overtaken(op)
    _end([op], now)
    if op.kind == Kind.TRASH and isinstance(result, Applied):
        folder_id = node.remote_parent_id
        tree.lock_subtrees([node.pk])
        tree.forget([node, *tree.descendants(node, "remote_parent")])
        conflicts.note_spared(op, folder_id or 0, result)
        return
    if isinstance(result, SourceGone) and not node.is_folder and not _has_bytes(node):
        tree.forget([node])
        node.refresh_from_db()
    queue.reconcile(node)


def _update_versions(top: Node, versions: Versions) -> None:
    """Store the versions that our own move gave the files, so that they do not look like someone else's changes."""
    pks = [node.pk for node in [top, *tree.descendants(top, "remote_parent")]]
    locks.require(pks)
    for node in locks.nodes(pks).values():
        known = {name: getattr(node, name) for name in ("base_version", "seen_version")}
        if changes := {name: versions[version] for name, version in known.items() if version in versions}:
            node.write(**changes)


def _has_bytes(node: Node) -> bool:
    return PendingOp.objects.owed().filter(node=node, kind=Kind.REVISION).exists()
