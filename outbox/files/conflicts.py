"""Creating conflicts. When someone else has written to our target, their file stays and ours gets a conflict name."""

import itertools
import time

from outbox.core import log
from outbox.core.announcements import announce
from outbox.core.english import gettext_noop
from outbox.core.text import storable
from outbox.files import discovery, locks, names, queue, sides, signals, tree
from outbox.files.backends.base import Entry
from outbox.files.models import Conflict, Node, PendingOp
from outbox.files.results import Applied, Collision

Kind = PendingOp.Kind
UNREAD = "(unread)"


def rename_ours(op: PendingOp, collision: Collision) -> None:
    """Give our file a conflict name. The caller reconciles the node afterwards."""
    if collision.folder:
        _rename_our_folder(op, collision)
        return
    locks.require([op.node_id], locks.Lock.EXCLUSIVE)
    node = Node.objects.get(pk=op.node_id)
    folder = Node.objects.get(pk=op.target_folder_id or node.remote_parent_id or 0)
    if op.kind == Kind.REVISION:
        # The file on the remote is theirs now, so our node must be uploaded as a new file.
        node.write(**tree.OFF_REMOTE, **tree.NO_BASELINE, seen_version="", held=False)
    # There is no conflict if the application has moved or trashed the node in the meantime.
    if not node.removed_at and (node.parent_id, node.name) == (folder.pk, op.target_name):
        _rename(node, folder, collision)


def _rename_our_folder(op: PendingOp, collision: Collision) -> None:
    """Someone has replaced one of the target's folders with a file. Create the folder again under a conflict name."""
    remote_tree = tree.RemoteTree()
    for each in remote_tree.chain(op.target_folder_id or 0):
        if remote_tree.path(each.pk) == collision.folder:
            locks.require([each.pk], locks.Lock.EXCLUSIVE)
            node = Node.objects.get(pk=each.pk)
            folder, name = remote_tree.node(node.remote_parent_id or 0), node.remote_name
            node.write(remote_name=_free_name(folder, name, is_folder=True))
            if not node.removed_at and (node.parent_id, node.name) == (folder.pk, name):
                _rename(node, folder, collision, node.remote_name)
            queue.unblock(PendingOp.objects.filter(blocked_by__node=node))
            queue.reconcile(node, moved=True)
            return


def _rename(node: Node, folder: Node, collision: Collision, new_name: str = "") -> None:
    name, theirs = node.name, None
    node.write(name=new_name or _free_name(folder, name, is_folder=node.is_folder), held=False)
    if collision.theirs:
        theirs = _adopt(folder, collision.theirs.name, collision.theirs, alias=name)
    _note(node, folder, name, collision.cause, theirs, collision.side)


def collide(node: Node, folder: Node, existing: Node) -> None:
    """Give a node a conflict name, because the remote treats its name and the existing node's as the same."""
    name = node.name
    node.write(parent_id=folder.pk, name=_free_name(folder, name, is_folder=node.is_folder), held=False)
    if name != existing.name:
        existing.write(alias=name)
    _note(node, folder, name, Conflict.Cause.TAKEN, existing, sides.known(existing))
    queue.reconcile(Node.objects.get(pk=node.pk), moved=True)


def _note(node: Node, folder: Node, name: str, cause: str, theirs: Node | None, side: sides.Side | None) -> None:
    # Its conflict name may be taken as well, which is still the same conflict.
    if not (names.is_in_conflict(name) and Conflict.objects.needing_attention().filter(ours=node).exists()):
        conflict = Conflict(remote_id=node.remote_id, cause=cause, path=names.join(folder.path, name), folder=folder)
        conflict.ours, conflict.theirs, conflict.theirs_shown = node, theirs, sides.dump(side)
        conflict.ours_shown = sides.dump(sides.Side(is_folder=True) if node.is_folder else sides.known(node))
        report(conflict)


def name_for_copy(node: Node, folder: Node) -> str:
    """Return a conflict name for a node, preferring the one that it still has on the remote."""
    name = node.remote_name
    if node.remote_parent_id == folder.pk and names.is_in_conflict(name) and not tree.child(folder, name):
        return name
    return _free_name(folder, node.name, is_folder=node.is_folder)


def _free_name(folder: Node, name: str, *, is_folder: bool) -> str:
    candidates = (names.in_conflict(name, at, is_folder=is_folder) for at in itertools.count(int(time.time())))
    return next(each for each in candidates if each != name and _is_free(folder, each))


def _is_free(folder: Node, name: str) -> bool:
    return not tree.child(folder, name) and not tree.occupant(folder.pk, name)


def _adopt(folder: Node, name: str, entry: Entry, *, alias: str = "") -> Node | None:
    """Add a node for their file. Its baseline matches nothing, so the application must read it before replacing it."""
    if folder.removed_at or not _is_free(folder, name):
        return None
    node = discovery.new_node(folder, name, entry, for_application=False)
    node.base_version = "" if node.is_folder else UNREAD
    node.alias = "" if alias == name else alias
    node.save()
    return node


def note_spared(op: PendingOp, folder_id: int, result: Applied) -> None:
    """Report a conflict for each file that a trash has left in place. Later listings create the missing nodes."""
    spared = result.spared
    folder = Node.objects.get(pk=folder_id) if spared else None
    for path, side in result.spared_sides.items():
        conflict = Conflict(remote_id=op.remote_id, cause=Conflict.Cause.SPARED, path=storable(path, 2000))
        conflict.theirs_shown = sides.dump(side)
        if folder and path == op.source:
            conflict.folder, conflict.theirs = folder, _adopt(folder, spared[path].name, spared[path])
        report(conflict)
    if folder and op.source not in spared:
        _adopt(folder, name := op.source.rpartition("/")[2], Entry(name=name, is_folder=True))


def note_overtaken(op: PendingOp) -> None:
    """Report a rename or trash that cannot be carried out, because of another transaction's change."""
    cause = Conflict.Cause.SPARED if op.kind == Kind.TRASH else Conflict.Cause.LOST
    change = gettext_noop("Another transaction moved or replaced it at the same time, so this change was not made.")
    report(Conflict(remote_id=op.remote_id, cause=cause, path=op.path, change=change))


def note_if_overtaken(op: PendingOp) -> None:
    """An operation's source is gone. Report it if we moved that ourselves, for a transaction that had its own node."""
    if not locks.are_needed():
        return
    parts = op.source.split("/")
    kinds = [Kind.RENAME] if op.kind == Kind.TRASH else [Kind.RENAME, Kind.TRASH]
    moves = PendingOp.objects.filter(remote=op.remote_id, state=PendingOp.State.DONE, kind__in=kinds)
    sources = [names.join(*parts[: depth + 1]) for depth in range(len(parts))]
    if moves.filter(finished_at__gte=op.created_at, source__in=sources).exclude(node=op.node_id).exists():
        note_overtaken(op)


def report(conflict: Conflict) -> None:
    conflict.save()
    log.warning("files.conflict_found", id=conflict.pk, cause=str(conflict.cause), path=conflict.path)
    announce(signals.conflict_found, Conflict, conflict=conflict)
