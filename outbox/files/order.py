"""Whether an operation may start, and on which remote paths. All of this runs with the drive locked.

An operation that must wait loses its due time and names the one that will wake it. So picking the next
never passes over waiting ones, however many there are.
"""

import secrets
from dataclasses import dataclass
from datetime import datetime

from django.db.models import QuerySet

from outbox.core import bulk
from outbox.files import names, queue, tree
from outbox.files.backends.base import TRASH
from outbox.files.models import Node, PendingOp

Kind, WaitsFor = PendingOp.Kind, PendingOp.WaitsFor


@dataclass(frozen=True)
class _Wait:
    reason: str
    blocker: PendingOp


class Order:
    """For one turn."""

    def __init__(self, remote_id: int, now: datetime) -> None:
        self.now = now
        self.places = tree.Places()
        self.started = list(PendingOp.objects.started().filter(remote_id=remote_id))

    def start(self, op: PendingOp) -> bool:
        """Fix a queued operation to its remote paths, or else block it."""
        node = self.places.node(op.node_id)
        placing = op.kind in {Kind.CREATE, Kind.MKDIR, Kind.RENAME}
        folder = self.places.node(node.parent_id or 0) if placing else None
        source = self.places.path(node.pk)
        target = names.join(self.places.path(folder.pk), node.name) if folder and folder.is_on_remote else ""
        # A trash that settles a conflict also reads the side that was kept.
        kept = self.places.path(op.settles.kept_id) if op.settles and op.settles.kept_id else ""

        wait = self._in_flight(op, source, target, kept) or self._earlier(op, folder) or self._needed(op, node, folder)
        if wait and not (self._closes_circle(op, wait) or self._holds_name_up(op, wait)):
            op.write(due_at=None, waits_for=wait.reason, blocked_by_id=wait.blocker.pk)
            if wait.reason != WaitsFor.FLIGHT:
                # Mere order gives way to a need, so that it never closes a circle.
                queue.unblock(PendingOp.objects.filter(blocked_by=op, waits_for=WaitsFor.ORDER))
            if wait.reason == WaitsFor.NAME and self._is_behind_hold(wait.blocker.waits_for, wait.blocker.blocked_by):
                queue.unblock(PendingOp.objects.filter(pk=wait.blocker.pk))
            return False
        if wait:
            folder = self.places.node(node.remote_parent_id or 0)
            aside = names.marked(node.remote_name, f" (moving {secrets.token_hex(4)})", is_folder=node.is_folder)
            target = names.join(self.places.path(folder.pk), aside)
        elif op.kind == Kind.REVISION:
            target = source
        elif op.kind == Kind.TRASH:
            target = f"{TRASH}/{int(self.now.timestamp())}-{secrets.token_hex(4)}-{names.shortened(node.name, 200)}"
        op.write(started_at=self.now, source=source, target=target, target_folder_id=folder and folder.pk)
        self.started.append(op)
        return True

    def _in_flight(self, op: PendingOp, *paths: str) -> _Wait | None:
        for other in self.started:
            theirs = [path for path in (other.source, other.target) if path]
            if other.node_id == op.node_id or any(names.overlap(a, b) for a in paths if a for b in theirs):
                return _Wait(WaitsFor.FLIGHT, other)
        return None

    def _earlier(self, op: PendingOp, folder: Node | None) -> _Wait | None:
        """An older operation on the node or a folder above it. A steady stream must not starve a folder's rename."""
        above = self.places.chain(op.node_id) + (self.places.chain(folder.pk) if folder else [])
        misplaced = [each.pk for each in above if _is_misplaced(each) and not each.removed_at]
        if not misplaced:
            return None
        for other in PendingOp.objects.owed().filter(node__in=misplaced):
            if other.pk < op.pk and other.waits_for in {"", WaitsFor.FLIGHT}:
                return _Wait(WaitsFor.ORDER, other)
        return None

    def _needed(self, op: PendingOp, node: Node, folder: Node | None) -> _Wait | None:
        """What the remote must have done before this can be."""
        if folder and not folder.is_on_remote:
            return _Wait(WaitsFor.FOLDER, _mover(folder))
        if folder and node.is_folder and node in (above := self.places.chain(folder.pk)):
            # On the remote, its new folder is still inside it.
            return _Wait(WaitsFor.MOVE_OUT, _mover(next(filter(_is_misplaced, reversed(above)))))
        occupants = self.places.occupants(folder.pk, node.name) if folder else []
        for occupant in sorted(occupants, key=lambda each: each.remote_name != node.name):
            # The remote may take another spelling for the same name, so wait for that to be free too if it will be.
            if occupant.remote_name == node.name or (occupant != node and _moves().filter(node=occupant).exists()):
                return _Wait(WaitsFor.NAME, _mover(occupant))
        if op.kind == Kind.TRASH:
            inside = tree.beneath(node, "remote_parent")
            removed = {each.pk for each in [node, *inside] if each.removed_at}
            leaving = [each.pk for each in inside if not each.removed_at and each.remote_parent_id in removed]
            movers = [op for some in bulk.chunks(leaving) for op in _moves().filter(node__in=some)]
            if movers:
                # The newest, so that the folder is seldom walked twice.
                return _Wait(WaitsFor.MOVE_OUT, max(movers, key=lambda each: each.pk))
        return None

    def _closes_circle(self, op: PendingOp, wait: _Wait) -> bool:
        """Whether waiting would close a circle, as in a swap, that this node can open by giving up its name.

        Every circle has an operation that waits for a name. The one whose node has that name steps aside.
        """
        if wait.reason in {WaitsFor.FLIGHT, WaitsFor.ORDER} or not PendingOp.objects.filter(blocked_by=op).exists():
            return False
        reason, link, seen = wait.reason, wait.blocker, set()
        holder = wait.blocker
        while link.blocked_by and link.pk != op.pk and link.pk not in seen:
            seen.add(link.pk)
            holder = link if reason == WaitsFor.NAME else holder
            reason, link = link.waits_for, link.blocked_by
        if link.pk != op.pk:
            return False
        if reason != WaitsFor.NAME:
            queue.unblock(PendingOp.objects.filter(pk=holder.pk))
        return reason == WaitsFor.NAME

    def _holds_name_up(self, op: PendingOp, wait: _Wait) -> bool:
        """Whether it waits for a held folder, which may be for ever, while another waits for its node's name."""
        waiters = PendingOp.objects.filter(blocked_by=op, waits_for=WaitsFor.NAME)
        return (
            op.kind in {Kind.RENAME, Kind.TRASH}
            and self._is_behind_hold(wait.reason, wait.blocker)
            and waiters.exists()
        )

    def _is_behind_hold(self, reason: str, blocker: PendingOp | None) -> bool:
        pk = blocker.node_id if blocker and reason in {WaitsFor.FOLDER, WaitsFor.MOVE_OUT} else None
        while pk and not ((node := self.places.node(pk)).held and not node.is_on_remote):
            pk = node.parent_id
        return pk is not None


def _is_misplaced(node: Node) -> bool:
    return (node.remote_parent_id, node.remote_name) != (node.parent_id, node.name)


def _moves() -> QuerySet[PendingOp]:
    return PendingOp.objects.owed().exclude(kind=Kind.REVISION)


def _mover(node: Node) -> PendingOp:
    """The operation that next changes where the remote has a node."""
    return min(_moves().filter(node=node), key=lambda op: op.pk)
