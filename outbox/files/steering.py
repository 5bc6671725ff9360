"""What people do about operations and conflicts. Each change is audited, and none touches one in flight."""

from collections.abc import Callable
from typing import TypeVar

from django.db.models import Model, QuerySet
from django.utils import timezone

from outbox import bulk, remotes
from outbox.engine.cluster import wake
from outbox.errors import InvalidArgument
from outbox.files import changes, queue, tree
from outbox.files.errors import AlreadyExists, FileError, NotFound
from outbox.files.models import Conflict, Node, PendingOp

M = TypeVar("M", bound=Model)
Keep = Conflict.Keep


def retry(operations: PendingOp | QuerySet[PendingOp], *, actor: object, reason: str = "") -> int:
    """Make operations that are backing off due now, and have a drive that is down or full tried. Counts them."""

    def act(ops: list[PendingOp]) -> None:
        PendingOp.objects.filter(pk__in=[op.pk for op in ops]).update(due_at=timezone.now())
        remote = remotes.lock(ops[0].remote_id)
        remote.write(held_until=None)
        remotes.hurry(remote)
        wake(queue.DRAIN)

    return _each_batch(operations, retriable(PendingOp.objects.all()), act, "retried", actor, reason)


def retriable(operations: QuerySet[PendingOp]) -> QuerySet[PendingOp]:
    """Not a revision that is still settling, whose file may be half saved."""
    return operations.filter(due_at__isnull=False, ready_at__lte=timezone.now()) & PendingOp.objects.not_in_flight()


def release(operations: PendingOp | QuerySet[PendingOp], *, actor: object, reason: str = "") -> int:
    """Lift holds, so that files are uploaded under their transient names. Counts them."""

    def act(ops: list[PendingOp]) -> None:
        Node.objects.filter(pk__in=[op.node_id for op in ops]).update(held=False)
        queue.unblock(PendingOp.objects.filter(pk__in=[op.pk for op in ops]))
        wake(queue.DRAIN)

    return _each_batch(operations, PendingOp.objects.held(), act, "released", actor, reason)


def settle(conflicts: Conflict | QuerySet[Conflict], keep: str, *, actor: object, reason: str = "") -> int:
    """Keep "both", "ours" or "theirs". The side that is not kept goes to the remote's trash. Counts them."""
    if keep not in Keep.values:
        raise InvalidArgument(f"Keep one of {', '.join(Keep.values)}, not {keep!r}.")

    def act(rows: list[Conflict]) -> None:
        for conflict in rows:
            _choose(conflict, keep)
        Conflict.objects.filter(pk__in=[row.pk for row in rows]).update(settled_at=timezone.now(), kept=keep)

    return _each_batch(conflicts, Conflict.objects.needing_attention(), act, f"kept {keep}", actor, reason)


def _choose(conflict: Conflict, keep: str) -> None:
    ours, theirs = (node if node and not node.removed_at else None for node in (conflict.ours, conflict.theirs))
    if keep == Keep.THEIRS and ours:
        if not ours.is_on_remote or ours.is_owed:
            raise FileError(f"Our copy of {conflict.path!r} is not on the remote yet, so the trash could not keep it.")
        changes.trash(ours)
    if keep != Keep.OURS:
        return
    if conflict.cause == Conflict.Cause.SPARED:
        if theirs is None:
            raise NotFound(f"{conflict.path!r} is no longer as it was found. Use `files rm` to trash it.")
        changes.trash(theirs)
        return
    if ours is None or ours.parent is None:
        raise NotFound(f"Our copy of {conflict.path!r} has been removed.")
    name = conflict.path.rpartition("/")[2]
    if (there := tree.child(ours.parent, name)) and there != ours:
        if there != theirs or there.is_owed:
            raise AlreadyExists(f"{conflict.path!r} has been written again since. Keep both, and look at each.")
        changes.trash(there)
    changes.move(ours, ours.parent, name)


def _each_batch(
    given: M | QuerySet[M], fit: QuerySet[M], act: Callable[[list[M]], None], action: str, actor: object, reason: str
) -> int:
    """Act on those of the given rows that are still fit for it once their drive is locked."""
    count = 0
    for remote_id, pks in bulk.by_remote(fit.filter(pk__in=bulk.keys_of(given))):
        with tree.locked(remote_id):
            if batch := list(fit.filter(pk__in=pks)):
                act(batch)
                bulk.audit(((row, {}) for row in batch), action, actor=actor, reason=reason)
        count += len(batch)
    return count
