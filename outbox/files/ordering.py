"""Deciding whether an operation may start, and on which remote paths.

A blocked operation has no due time, and points at the operation that will unblock it. So the query for due
operations never reads blocked ones, however many there are.
"""

import secrets
from dataclasses import dataclass
from datetime import datetime

from django.db.models import QuerySet

from outbox.core import bulk, sql
from outbox.core.leases import Changes
from outbox.files import names, queue, rows, tree
from outbox.files.backends.base import TRASH
from outbox.files.backends.spellings import fold
from outbox.files.locks import Busy
from outbox.files.models import Node, PendingOp

Kind, WaitsFor = PendingOp.Kind, PendingOp.WaitsFor

_OPS, _NODES = PendingOp._meta.db_table, Node._meta.db_table
_NEEDED = ("id", "node_id", "source", "target")
_STARTED = f"SELECT {sql.quoted(_NEEDED)} FROM {_OPS} WHERE remote_id = %s AND started_at IS NOT NULL"
# How many due operations `block_creates` looks at.
WINDOW = 256
_NEXT_DUE = f"""SELECT id, kind, node_id, (SELECT parent_id FROM {_NODES} WHERE id = op.node_id) FROM {_OPS} op
WHERE remote_id = %s AND due_at <= %s ORDER BY due_at, id LIMIT {WINDOW}"""


@dataclass(frozen=True)
class _Wait:
    reason: str
    blocker: PendingOp


class Ordering:
    """The state of a drive's operations during one turn."""

    def __init__(self, remote_id: int, now: datetime) -> None:
        self.remote_id, self.now = remote_id, now
        self.remote_tree = tree.RemoteTree()
        self._unsaved: list[tuple[PendingOp, Changes]] = []
        self._mkdirs: dict[int, PendingOp] = {}
        started = [
            sql.instance(PendingOp, dict(zip(_NEEDED, row, strict=True))) for row in sql.run(_STARTED, [remote_id])
        ]
        self.started = [(op, _prefixes(op.source, op.target)) for op in started]

    def start(self, op: PendingOp) -> bool:
        """Start a queued operation by storing its remote paths. If it must wait, block it and return False.

        Its node must be locked. Raises Busy if the operation has to be looked at again later.
        """
        node = self.remote_tree.node(op.node_id)
        around = [node, *(self.remote_tree.node(pk) for pk in (node.parent_id, node.remote_parent_id) if pk)]
        if node.is_folder and op.kind == Kind.RENAME:
            # A second node for the folder can be merged only while both have the same place on the remote.
            around += self.remote_tree.occupants(node.remote_parent_id or 0, node.remote_name)
        if any(each.is_provisional for each in around):
            raise Busy
        if op.kind == Kind.TRASH and not queue.needs_trash(node.remote_parent_id):
            # One transaction trashed the node while another trashed its folder on the remote.
            queue.drop([op])
            return False
        placing = op.kind in {Kind.CREATE, Kind.MKDIR, Kind.RENAME}
        folder = self.remote_tree.node(node.parent_id or 0) if placing else None
        source = self.remote_tree.path(node.pk)
        target = names.join(self.remote_tree.path(folder.pk), node.name) if folder and folder.is_on_remote else ""
        # A trash that settles a conflict also reads the side that was kept.
        kept = self.remote_tree.path(op.settles.kept_id) if op.settles and op.settles.kept_id else ""

        wait = self._in_flight(op, source, target, kept) or self._earlier(op, folder) or self._needed(op, node, folder)
        if wait and not (self._can_break_cycle(op, wait) or self._blocks_a_name(op, wait)):
            self._block(op, wait)
            return False
        if wait:
            # Move the node to a temporary name, which frees its old name for the operation that waits for it.
            folder = self.remote_tree.node(node.remote_parent_id or 0)
            temporary = names.marked(node.remote_name, f" (moving {secrets.token_hex(4)})", is_folder=node.is_folder)
            target = names.join(self.remote_tree.path(folder.pk), temporary)
        elif op.kind == Kind.REVISION:
            target = source
        elif op.kind == Kind.TRASH:
            target = f"{TRASH}/{int(self.now.timestamp())}-{secrets.token_hex(4)}-{names.shortened(node.name, 200)}"
        self._write(op, started_at=self.now, source=source, target=target, target_folder_id=folder and folder.pk)
        self.started.append((op, _prefixes(source, target)))
        return True

    def _block(self, op: PendingOp, wait: _Wait) -> None:
        blocker = wait.blocker
        if wait.reason != WaitsFor.FLIGHT and _may_block(op):
            # Unblock operations that wait only for order, to avoid a dependency cycle.
            queue.unblock(PendingOp.objects.filter(blocked_by=op, waits_for=WaitsFor.ORDER))
        if wait.reason == WaitsFor.NAME and self._waits_for_held_folder(blocker.waits_for, blocker.blocked_by):
            queue.unblock(PendingOp.objects.filter(pk=blocker.pk))
        self._write(op, due_at=None, waits_for=wait.reason, blocked_by_id=blocker.pk)

    def _write(self, op: PendingOp, **changes: object) -> None:
        if op.kind == Kind.CREATE:
            vars(op).update(changes)
            self._unsaved.append((op, changes))
        else:
            op.write(**changes)

    def save(self) -> None:
        """Write the creates together. There are often many, and no other decision reads their rows."""
        rows.write_many(self._unsaved)
        self._unsaved = []

    def block_creates(self) -> None:
        """Block the next creates whose folder is yet to be made, as `start` would, but without reading their rows."""
        # These are plain look-ups by key, because PostgreSQL plans a join badly for a backlog that has just arrived.
        due = sql.run(_NEXT_DUE, [self.remote_id, self.now])
        creates = {node: (pk, folder) for pk, kind, node, folder in due if kind == Kind.CREATE}
        folders, _ = sql.among({folder for _, folder in creates.values()})
        is_owed_mkdir = f"kind = '{Kind.MKDIR}' AND state = '{PendingOp.State.PENDING}'"
        ops = sql.run(f"SELECT node_id, id, {is_owed_mkdir} FROM {_OPS} WHERE node_id IN {folders}")
        mkdirs = {folder: pk for folder, pk, is_wanted in ops if is_wanted}
        nodes, _ = sql.among([node for node, (_, folder) in creates.items() if folder in mkdirs])
        waiting: dict[int, list[int]] = {}
        locked = f"SELECT id, parent_id FROM {_NODES} WHERE id IN {nodes}{sql.locking(skip_locked=True)}"
        for node, folder in sql.run(locked):
            if folder in mkdirs:
                waiting.setdefault(mkdirs[folder], []).append(creates[node][0])
        for mkdir, pks in waiting.items():
            changes = "due_at = NULL, waits_for = %s, blocked_by_id = %s"
            # The CASE keeps PostgreSQL from reading through the index of all that is due.
            is_queued = "CASE WHEN started_at IS NULL AND due_at IS NOT NULL THEN 1 END = 1"
            statement = f"UPDATE {_OPS} SET {changes} WHERE id IN {sql.among(pks)[0]} AND {is_queued}"
            sql.do(statement, [WaitsFor.FOLDER, mkdir])

    def _in_flight(self, op: PendingOp, *paths: str) -> _Wait | None:
        """Wait for an operation on the same path, or above or beneath it, on a remote that may ignore spelling."""
        ours = _prefixes(*paths)
        for other, theirs in self.started:
            if other.node_id == op.node_id:
                return _Wait(WaitsFor.FLIGHT, other)
            for path in ours:
                for their_path in theirs:
                    if path.startswith(their_path) or their_path.startswith(path):
                        return _Wait(WaitsFor.FLIGHT, other)
        return None

    def _earlier(self, op: PendingOp, folder: Node | None) -> _Wait | None:
        """Wait for an older operation on the node or its folders, so that new writes cannot starve a rename."""
        above = self.remote_tree.chain(op.node_id) + (self.remote_tree.chain(folder.pk) if folder else [])
        misplaced = [each.pk for each in above if _is_misplaced(each) and not each.removed_at]
        if not misplaced:
            return None
        for other in PendingOp.objects.owed().filter(node__in=misplaced):
            if other.pk < op.pk and other.waits_for in {"", WaitsFor.FLIGHT}:
                return _Wait(WaitsFor.ORDER, other)
        return None

    def _needed(self, op: PendingOp, node: Node, folder: Node | None) -> _Wait | None:
        """Wait for an operation that this one depends on, such as the mkdir of its folder."""
        if folder and not folder.is_on_remote:
            if op.kind != Kind.CREATE or folder.pk not in self._mkdirs:
                self._mkdirs[folder.pk] = _next_move(folder)
            return _Wait(WaitsFor.FOLDER, self._mkdirs[folder.pk])
        if folder and node.is_folder and node in (above := self.remote_tree.chain(folder.pk)):
            # On the remote, the destination is still inside the folder that is being moved.
            return _Wait(WaitsFor.MOVE_OUT, _next_move(next(filter(_is_misplaced, reversed(above)))))
        occupants = self.remote_tree.occupants(folder.pk, node.name) if folder else []
        for occupant in sorted(occupants, key=lambda each: each.remote_name != node.name):
            # The remote may treat another spelling as the same name, so also wait for such a node to move away.
            if occupant.remote_name == node.name or (occupant != node and _moves().filter(node=occupant).exists()):
                return _Wait(WaitsFor.NAME, _next_move(occupant))
        if op.kind == Kind.TRASH:
            inside = tree.descendants(node, "remote_parent")
            removed = {each.pk for each in [node, *inside] if each.removed_at}
            leaving = [each.pk for each in inside if not each.removed_at and each.remote_parent_id in removed]
            movers = [op for some in bulk.chunks(leaving) for op in _moves().filter(node__in=some)]
            if movers:
                # Wait for the newest, so that the folder seldom has to be scanned again.
                return _Wait(WaitsFor.MOVE_OUT, max(movers, key=lambda each: each.pk))
        return None

    def _can_break_cycle(self, op: PendingOp, wait: _Wait) -> bool:
        """Whether waiting would form a dependency cycle, as in a swap, that this node can break by freeing its name.

        In every cycle, some operation waits for a name. If another node has that name, its operation is unblocked,
        and breaks the cycle when it is next examined.
        """
        if wait.reason in {WaitsFor.FLIGHT, WaitsFor.ORDER} or not _may_block(op):
            return False
        reason, link, seen = wait.reason, wait.blocker, set()
        owner = wait.blocker
        while link.blocked_by and link.pk != op.pk and link.pk not in seen:
            seen.add(link.pk)
            owner = link if reason == WaitsFor.NAME else owner
            reason, link = link.waits_for, link.blocked_by
        if link.pk != op.pk:
            return False
        if reason != WaitsFor.NAME:
            queue.unblock(PendingOp.objects.filter(pk=owner.pk))
        return reason == WaitsFor.NAME

    def _blocks_a_name(self, op: PendingOp, wait: _Wait) -> bool:
        """Whether it waits for a held folder, possibly for ever, while another operation waits for its name."""
        return (
            op.kind in {Kind.RENAME, Kind.TRASH}
            and self._waits_for_held_folder(wait.reason, wait.blocker)
            and PendingOp.objects.filter(blocked_by=op, waits_for=WaitsFor.NAME).exists()
        )

    def _waits_for_held_folder(self, reason: str, blocker: PendingOp | None) -> bool:
        pk = blocker.node_id if blocker and reason in {WaitsFor.FOLDER, WaitsFor.MOVE_OUT} else None
        while pk and not ((node := self.remote_tree.node(pk)).held and not node.is_on_remote):
            pk = node.parent_id
        return pk is not None


def _may_block(op: PendingOp) -> bool:
    """Nothing waits for a create that has not started, since its file is nowhere on the remote."""
    return op.kind != Kind.CREATE and bool(queue.blocking([op]))


def _prefixes(*paths: str) -> list[str]:
    return [f"{fold(path)}/" for path in paths if path]


def _is_misplaced(node: Node) -> bool:
    return (node.remote_parent_id, node.remote_name) != (node.parent_id, node.name)


def _moves() -> QuerySet[PendingOp]:
    return PendingOp.objects.owed().exclude(kind=Kind.REVISION)


def _next_move(node: Node) -> PendingOp:
    """The operation that next changes where the remote has a node."""
    moves = [op for op in queue.owed_for(node) if op.kind != Kind.REVISION]
    if not moves and not _is_misplaced(Node.objects.get(pk=node.pk)):
        # A transaction has put it in its place since the node was read.
        raise Busy
    return min(moves, key=lambda op: op.pk)
