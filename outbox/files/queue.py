"""Deriving a node's queued operations from its state. Every function needs the node's lock.

The application changes only a node's local path and content, and the drain only its remote path. `reconcile` derives
the operations from the difference. So a newer change replaces a queued one, or waits for one that is in flight.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

from django.db.models import QuerySet

from outbox.core import bulk, clock, sql
from outbox.engine.cluster import wake
from outbox.files import locks, rows, sweeping
from outbox.files.locks import Busy
from outbox.files.models import Node, PendingOp
from outbox.files.staging import Blob

Kind, WaitsFor = PendingOp.Kind, PendingOp.WaitsFor

DRAIN = "files.drain"
# A revision waits this long, because editors often save several times in a row.
DEBOUNCE = timedelta(seconds=2)
UPLOADS = (Kind.CREATE, Kind.REVISION)


def owed_for(node: Node) -> list[PendingOp]:
    """A node's operations, oldest first."""
    return sorted(sql.select(PendingOp, "WHERE node_id = %s AND finished_at IS NULL", [node.pk]), key=lambda op: op.pk)


def reconcile(node: Node, *, blob: Blob | None = None, moved: bool = False) -> None:
    """Add, rewrite and drop the node's queued operations. `blob` is new content, and `moved` means a new path."""
    owed = owed_for(node)
    if blocked := [op.pk for op in owed if op.blocked_by_id]:
        # The drain unblocks an operation without its node's lock.
        list(PendingOp.objects.filter(pk__in=blocked).select_for_update(no_key=True))
        owed = owed_for(node)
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
            changes |= _fresh(node, kind, ready_at)
            rows.insert(PendingOp(remote_id=node.remote_id, node_id=node.pk, created_at=now, **changes))
            continue
        if op.blob and op.blob != changes["blob"]:
            sweeping.release([op.blob])
        is_rewritten = bool(blob) if kind == Kind.REVISION else moved or (bool(blob) and kind == Kind.CREATE)
        if is_rewritten or op.kind != kind or op.is_held != _is_held(node, kind):
            # A rewritten revision is debounced again. Other operations keep their place in the queue.
            ready_at = ready_at if is_rewritten and kind == Kind.REVISION else op.ready_at
            changes |= _fresh(node, kind, ready_at)
        if op.kind == kind == Kind.REVISION:
            # Keep the failures, or a file that is saved often and always refused would never need attention.
            changes |= {"attempts": op.attempts, "last_error": op.last_error, "alarm_at": op.alarm_at}
        op.write(**changes, unblocks=op.unblocks or moved)
    if kinds or queued:
        wake(DRAIN)


def add_creates(files: Sequence[tuple[Node, Blob]]) -> None:
    """What `reconcile` would do for files that have just been added, in one statement."""
    now, ops = clock.now(), []
    for node, blob in files:
        content = {"blob": blob.name, "size": blob.size, "sha256": blob.sha256, **_fresh(node, Kind.CREATE, now)}
        place = {"remote_id": node.remote_id, "node_id": node.pk, "path": node.path}
        ops.append(PendingOp(kind=Kind.CREATE, created_at=now, **place, **content))
    rows.insert_many(ops)
    wake(DRAIN)


def _owed_kinds(node: Node, started: PendingOp | None, *, has_content: bool) -> list[str]:
    """The operations that are needed after the started one succeeds. If it fails, the node is reconciled again."""
    folder_id, name = node.remote_parent_id, node.remote_name
    if started and started.kind != Kind.REVISION:
        folder_id, name = started.target_folder_id, started.target_name
    if node.removed_at:
        return [Kind.TRASH] if needs_trash(folder_id) else []
    if folder_id is None:
        return [Kind.MKDIR if node.is_folder else Kind.CREATE]
    misplaced = (folder_id, name) != (node.parent_id, node.name)
    return [kind for kind, is_owed in ((Kind.REVISION, has_content), (Kind.RENAME, misplaced)) if is_owed]


def needs_trash(remote_folder_id: int | None) -> bool:
    """Whether a removed node needs an operation of its own. In a removed folder, it is trashed with that folder."""
    return Node.objects.filter(pk=remote_folder_id or 0, removed_at=None).exists()


def _is_held(node: Node, kind: str) -> bool:
    return node.held and kind in {Kind.CREATE, Kind.MKDIR}


def _fresh(node: Node, kind: str, ready_at: datetime) -> dict[str, object]:
    """The changes that clear an operation's backoff and whatever it waited for, except a hold."""
    due_at, waits_for = (None, WaitsFor.RELEASE) if _is_held(node, kind) else (ready_at, "")
    cleared = {"attempts": 0, "last_error": "", "alarm_at": None, "blocked_by_id": None}
    return {"ready_at": ready_at, "due_at": due_at, "waits_for": waits_for, **cleared}


def drop(ops: Sequence[PendingOp]) -> None:
    """The operations that waited for these belong to other nodes, so they are left to `unblock_waiting`."""
    end(ops, PendingOp.State.DROPPED, unblocks=True)
    if ops:
        wake(DRAIN)


def end(ops: Sequence[PendingOp], state: str, **changes: object) -> None:
    """Finish operations, and release their blobs."""
    ending = PendingOp.ending(state, clock.now()) | changes
    PendingOp.objects.write((op, ending) for op in ops)
    sweeping.release([op.blob for op in ops if op.blob])


def blocking(ops: Sequence[PendingOp]) -> list[int]:
    """The keys of those of a turn's operations that others wait for."""
    table, (listed, pks) = PendingOp._meta.db_table, sql.among([op.pk for op in ops])
    waits = f"EXISTS (SELECT 1 FROM {table} WHERE blocked_by_id = op.id)"
    return [pk for (pk,) in sql.run(f"SELECT id FROM {table} op WHERE id IN {listed} AND {waits}", pks)]


def with_work(nodes: Sequence[Node]) -> set[int]:
    """The keys of those of a turn's nodes for which an operation is owed."""
    listed, pks = sql.among([node.pk for node in nodes])
    owed = f"node_id IN {listed} AND finished_at IS NULL"
    return {pk for (pk,) in sql.run(f"SELECT node_id FROM {PendingOp._meta.db_table} WHERE {owed}", pks)}


def unblock_waiting(remote_id: int) -> bool:
    """Unblock what waits for operations that have ended or changed. Returns whether there may be more of those."""
    table, is_flagged = PendingOp._meta.db_table, f"remote_id = %s AND {sql.is_true('unblocks')}"
    statement = f"SELECT id, finished_at IS NOT NULL FROM {table} WHERE {is_flagged} LIMIT %s"
    if not (flagged := dict(sql.run(statement + sql.locking(skip_locked=True), [remote_id, bulk.BATCH]))):
        return False
    # Operations that wait for a folder to be created must still wait after it has moved, and there may be many.
    blockers, ended = sql.among(flagged)[0], sql.among([pk for pk in flagged if flagged[pk]])[0]
    where = f"blocked_by_id IN {blockers} AND (blocked_by_id IN {ended} OR waits_for <> '{WaitsFor.FOLDER}')"
    statement = f"SELECT id, blocked_by_id FROM {table} WHERE {where}"
    waiting = dict(sql.run(statement))
    available = dict(sql.run(statement + sql.locking(skip_locked=True))) if locks.are_needed() else waiting
    _make_due(set(available))
    unfinished = {waiting[pk] for pk in waiting.keys() - available.keys()}
    sql.update(PendingOp, [pk for pk in flagged if pk not in unfinished], {"unblocks": False})
    return len(flagged) == bulk.BATCH > len(unfinished)


def unblock(ops: QuerySet[PendingOp]) -> None:
    """Make blocked operations due again, in their original order. Raises Busy if one is locked, and so is left."""
    if wanted := set(ops.values_list("pk", flat=True)):
        available = ops.select_for_update(skip_locked=True, no_key=True, of=["self"]).values_list("pk", flat=True)
        _make_due(pks := set(available))
        if wanted - pks:
            raise Busy


def _make_due(pks: set[int]) -> None:
    if pks:
        changes = "blocked_by_id = NULL, waits_for = '', due_at = ready_at"
        sql.do(f"UPDATE {PendingOp._meta.db_table} SET {changes} WHERE id IN {sql.among(pks)[0]}")
