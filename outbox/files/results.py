"""What a step's result means for its operation and its node. All of this runs with the drive locked."""

from datetime import datetime, timedelta

from outbox.core import log
from outbox.core.announcements import announce
from outbox.core.outcomes import Done, Outcome, Retry, Wait
from outbox.files import conflicts, merging, queue, settling, signals, tree
from outbox.files.backends.base import Versions
from outbox.files.models import Node, PendingOp
from outbox.files.staging import Blob
from outbox.files.step_results import Clash, Gone, Landed, Outdated, Result, SameFile, SameName, Setback, Withdrawn

Kind = PendingOp.Kind

FAILURES_TO_ALARM = 6
# For a denial or a full remote, which spend no attempts.
PATIENCE = timedelta(seconds=300)


def why_not_done(result: Result) -> str:
    """Why a step that did not fail must be planned again. Empty for any other result."""
    if isinstance(result, Clash):
        return "Someone else's file is in the way"
    if isinstance(result, SameFile | SameName):
        return "The remote takes another spelling for the same name"
    if isinstance(result, Withdrawn):
        return "It had not happened, and a later change takes its place"
    return str(result) if isinstance(result, Outdated) else ""


def record(op: PendingOp, result: Result, outcome: Outcome, now: datetime) -> None:
    if isinstance(outcome, Done):
        _done(op, result, now)
    elif isinstance(result, Setback):
        if result.unanswered:
            op.write(unanswered_at=now)
        if isinstance(outcome, Retry) and op.attempts in {1, FAILURES_TO_ALARM}:
            fields = {"remote": op.remote.name, "attempts": op.attempts, "error": outcome.error}
            log.warning("files.operation_failed", id=op.pk, **fields)
        put_back(op, outcome, now, unsettled=result.unsettled)
    elif isinstance(result, SameFile):
        put_back(op, outcome, now, unsettled=result.unsettled)
        merging.drop_duplicate(op, result.node_id, result.entry)
    elif isinstance(result, SameName):
        put_back(op, outcome, now, unsettled=False)
        merging.meet(op, result.node_id)
    elif isinstance(result, Outdated):
        settling.reopen(op, str(result))
    else:
        if isinstance(result, Clash):
            conflicts.give_way(op, result)
        put_back(op, outcome, now, unsettled=False, moved=True)


def put_back(op: PendingOp, outcome: Outcome, now: datetime, *, unsettled: bool, moved: bool = False) -> None:
    """Reschedule an operation. Unless its outcome is unknown, callers' newer wishes are folded into it."""
    changes = op.outcome_changes(outcome, now)
    if isinstance(outcome, Retry):
        changes["alarm_at"] = min(op.alarm_at or now, now) if op.attempts >= FAILURES_TO_ALARM else None
    elif isinstance(outcome, Wait) and outcome.delay:
        changes["alarm_at"] = op.alarm_at or now + PATIENCE
    else:
        changes["due_at"] = op.ready_at
    if unsettled:
        op.write(**changes)
    else:
        _requeue(op, changes, moved=moved)


def _requeue(op: PendingOp, changes: dict[str, object], *, moved: bool) -> None:
    newer = list(PendingOp.objects.queued().filter(node=op.node_id, kind=op.kind))
    queue.drop(newer)
    op.write(**changes, started_at=None, unanswered_at=None, target_folder_id=None)
    # What waits for it to be done still does. Waking that on each denial would keep the drain busy.
    queue.unblock(PendingOp.objects.filter(blocked_by=op, waits_for=PendingOp.WaitsFor.FLIGHT))
    blob = Blob.of(newer[0]) if newer and op.blob else None
    queue.align(Node.objects.get(pk=op.node_id), blob=blob, moved=moved)


def _done(op: PendingOp, result: Result, now: datetime) -> None:
    node = Node.objects.get(pk=op.node_id)
    changes: dict[str, object] = {}
    if op.target_folder_id:
        name = result.name if isinstance(result, Landed) else ""
        changes |= {"remote_parent_id": op.target_folder_id, "remote_name": name or op.target_name}
    if isinstance(result, Landed) and result.entry:
        # This is what rebases the revisions that are queued behind it.
        version = result.entry.version
        changes |= {"base_version": version, "seen_version": version, "base_size": op.size, "base_sha256": op.sha256}
    if op.kind == Kind.MKDIR and isinstance(result, Landed):
        changes["listed"] = not result.adopted
    if changes:
        node.write(**changes)
    if isinstance(result, Landed) and result.versions:
        _follow(node, result.versions)
    if op.kind == Kind.TRASH and op.target_folder_id:
        # It has only stepped aside.
        _requeue(op, {"lease": None, "due_at": op.ready_at, "attempts": 0}, moved=True)
        return

    op.write(tried_at=now, last_error="")
    queue.end([op], PendingOp.State.DONE)
    announce(signals.operation_done, PendingOp, operation=op)
    if op.kind == Kind.TRASH and isinstance(result, Landed):
        folder_id = node.remote_parent_id
        tree.forget([node, *tree.beneath(node, "remote_parent")])
        conflicts.note_spared(op, folder_id or 0, result)
        return
    if isinstance(result, Gone) and not node.is_folder and not _has_bytes(node):
        tree.forget([node])
        node.refresh_from_db()
    queue.align(node)


def _follow(top: Node, versions: Versions) -> None:
    """Our own move has given files new versions, which must not look like someone else's change."""
    for node in [top, *tree.beneath(top, "remote_parent")]:
        known = {name: getattr(node, name) for name in ("base_version", "seen_version")}
        if changes := {name: versions[version] for name, version in known.items() if version in versions}:
            node.write(**changes)


def _has_bytes(node: Node) -> bool:
    return PendingOp.objects.owed().filter(node=node, kind=Kind.REVISION).exists()
