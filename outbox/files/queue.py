"""Deriving a node's queued operations from its state. Every function needs the drive's lock.

The application changes only a node's local path and content, and the drain only its remote path. `reconcile` derives
the operations from the difference. So a newer change replaces a queued one, or waits for one that is in flight.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

from django.db.models import F, QuerySet

from outbox.core import bulk, clock
from outbox.engine.cluster import wake
from outbox.files import staging
from outbox.files.models import Node, PendingOp
from outbox.files.staging import Blob

Kind, WaitsFor = PendingOp.Kind, PendingOp.WaitsFor

DRAIN = "files.drain"
# A revision waits this long, because editors often save several times in a row.
DEBOUNCE = timedelta(seconds=2)
UPLOADS = (Kind.CREATE, Kind.REVISION)


def reconcile(node: Node, *, blob: Blob | None = None, moved: bool = False) -> None:
    """Add, rewrite and drop the node's queued operations. `blob` is new content, and `moved` means a new path."""
    owed = sorted(PendingOp.objects.owed().filter(node=node), key=lambda op: op.pk)
    started = next((op for op in owed if op.started_at), None)
    queued = [op for op in owed if op is not started]
    content = blob or next((Blob.of(op) for op in reversed(queued) if op.blob), None)
    kinds = _owed_kinds(node, started, has_content=content is not None)

    # The oldest is kept, with its place in the queue. A create and a revision can each become the other.
    kept = {
        kind: next((op for op in queued if op.kind == kind or (op.blob and kind in UPLOADS)), None) for kind in kinds
    }
    drop([op for op in queued if op not in kept.values()])
    now = clock.now()
    for kind, op in kept.items():
        changes: dict[str, object] = {"kind": kind, "path": node.path}
        if content and kind in UPLOADS:
            changes |= {"blob": content.name, "size": content.size, "sha256": content.sha256}
        ready_at = now + DEBOUNCE if kind == Kind.REVISION else now
        if op is None:
            PendingOp.objects.create(remote_id=node.remote_id, node=node, **changes | _fresh(node, kind, ready_at))
            continue
        if op.blob and op.blob != changes["blob"]:
            staging.release([op.blob])
        is_rewritten = bool(blob) if kind == Kind.REVISION else moved or (bool(blob) and kind == Kind.CREATE)
        if is_rewritten or op.kind != kind or op.is_held != _is_held(node, kind):
            # A rewritten revision is debounced again. Other operations keep their place in the queue.
            ready_at = ready_at if is_rewritten and kind == Kind.REVISION else op.ready_at
            changes |= _fresh(node, kind, ready_at)
        if op.kind == kind == Kind.REVISION:
            # Keep the failures, or a file that is saved often and always refused would never need attention.
            changes |= {"attempts": op.attempts, "last_error": op.last_error, "alarm_at": op.alarm_at}
        op.write(**changes)
        if moved:
            # Operations that wait for this folder to be created must still wait, and there may be many.
            unblock(PendingOp.objects.filter(blocked_by=op).exclude(waits_for=WaitsFor.FOLDER))
    if kinds or queued:
        wake(DRAIN)


def _owed_kinds(node: Node, started: PendingOp | None, *, has_content: bool) -> list[str]:
    """The operations that are needed after the started one succeeds. If it fails, the node is reconciled again."""
    folder_id, name = node.remote_parent_id, node.remote_name
    if started and started.kind != Kind.REVISION:
        folder_id, name = started.target_folder_id, started.target_name
    if node.removed_at:
        # A node in a removed folder is trashed with that folder.
        return [Kind.TRASH] if Node.objects.filter(pk=folder_id or 0, removed_at=None).exists() else []
    if folder_id is None:
        return [Kind.MKDIR if node.is_folder else Kind.CREATE]
    misplaced = (folder_id, name) != (node.parent_id, node.name)
    return [kind for kind, is_owed in ((Kind.REVISION, has_content), (Kind.RENAME, misplaced)) if is_owed]


def _is_held(node: Node, kind: str) -> bool:
    return node.held and kind in {Kind.CREATE, Kind.MKDIR}


def _fresh(node: Node, kind: str, ready_at: datetime) -> dict[str, object]:
    """The changes that clear an operation's backoff and whatever it waited for, except a hold."""
    due_at, waits_for = (None, WaitsFor.RELEASE) if _is_held(node, kind) else (ready_at, "")
    cleared = {"attempts": 0, "last_error": "", "alarm_at": None, "blocked_by_id": None}
    return {"ready_at": ready_at, "due_at": due_at, "waits_for": waits_for, **cleared}


def drop(ops: Sequence[PendingOp]) -> None:
    end(ops, PendingOp.State.DROPPED)


def end(ops: Sequence[PendingOp], state: str) -> None:
    """Finish operations, release their blobs, and unblock the operations that waited for them."""
    ending = PendingOp.ending(state, clock.now())
    PendingOp.objects.write((op, ending) for op in ops)
    staging.release([op.blob for op in ops if op.blob])
    for some in bulk.chunks(ops):
        unblock(PendingOp.objects.filter(blocked_by__in=some))


def unblock(ops: QuerySet[PendingOp]) -> None:
    """Make blocked operations due again, in their original order."""
    ops.update(blocked_by=None, waits_for="", due_at=F("ready_at"))
