"""When someone else has written where we meant to: theirs stays, and ours takes another name."""

import itertools
import time

from outbox.core import log
from outbox.core.announcements import announce
from outbox.core.text import storable
from outbox.files import names, queue, sides, sight, signals, tree
from outbox.files.backends.base import Entry
from outbox.files.models import Conflict, Node, PendingOp
from outbox.files.step_results import Clash, Landed

Kind = PendingOp.Kind
UNREAD = "(unread)"


def give_way(op: PendingOp, clash: Clash) -> None:
    """With the drive locked. The caller then aligns the operation's node."""
    if clash.folder:
        _folder_gives_way(op, clash)
        return
    node = Node.objects.get(pk=op.node_id)
    folder = Node.objects.get(pk=op.target_folder_id or node.remote_parent_id or 0)
    if op.kind == Kind.REVISION:
        # What is on the remote is no longer this node, which is now to be created.
        node.write(**tree.OFF_REMOTE, **tree.NO_BASELINE, seen_version="", held=False)
    # Unless a caller has moved or trashed it meanwhile.
    if not node.removed_at and (node.parent_id, node.name) == (folder.pk, op.target_name):
        _rename(node, folder, clash)


def _folder_gives_way(op: PendingOp, clash: Clash) -> None:
    """A file has taken the place of a folder that we are filling. The folder is made again beside it."""
    places = tree.Places()
    for node in places.chain(op.target_folder_id or 0):
        if places.path(node.pk) == clash.folder:
            folder, name = places.node(node.remote_parent_id or 0), node.remote_name
            node.write(remote_name=_free_name(folder, name, is_folder=True))
            if not node.removed_at and (node.parent_id, node.name) == (folder.pk, name):
                _rename(node, folder, clash, node.remote_name)
            queue.unblock(PendingOp.objects.filter(blocked_by__node=node))
            queue.align(node, moved=True)
            return


def _rename(node: Node, folder: Node, clash: Clash, new_name: str = "") -> None:
    name, theirs = node.name, None
    node.write(name=new_name or _free_name(folder, name, is_folder=node.is_folder), held=False)
    if clash.theirs:
        theirs = _adopt(folder, clash.theirs.name, clash.theirs, alias=name)
    _note(node, folder, name, clash.cause, theirs, clash.side)


def collide(node: Node, folder: Node, twin: Node) -> None:
    """The remote takes a node's name in this folder for that of another node, which stays."""
    name = node.name
    node.write(parent_id=folder.pk, name=_free_name(folder, name, is_folder=node.is_folder), held=False)
    if name != twin.name:
        twin.write(alias=name)
    _note(node, folder, name, Conflict.Cause.TAKEN, twin, sides.known(twin))
    queue.align(Node.objects.get(pk=node.pk), moved=True)


def _note(node: Node, folder: Node, name: str, cause: str, theirs: Node | None, side: sides.Side | None) -> None:
    # Its conflict name may be taken as well, which is still the same conflict.
    if not (names.is_in_conflict(name) and Conflict.objects.needing_attention().filter(ours=node).exists()):
        conflict = Conflict(remote_id=node.remote_id, cause=cause, path=names.join(folder.path, name), folder=folder)
        conflict.ours, conflict.theirs, conflict.theirs_shown = node, theirs, sides.dump(side)
        conflict.ours_shown = sides.dump(sides.Side(is_folder=True) if node.is_folder else sides.known(node))
        report(conflict)


def name_for_copy(node: Node, folder: Node) -> str:
    """A conflict name for a node, and if possible the one that it still has on the remote."""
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
    """Theirs gets a baseline that nothing matches, so that a caller who has not opened it cannot overwrite it."""
    if folder.removed_at or not _is_free(folder, name):
        return None
    node = sight.found(folder, name, entry, trusting=False)
    node.base_version = "" if node.is_folder else UNREAD
    node.alias = "" if alias == name else alias
    node.save()
    return node


def note_spared(op: PendingOp, folder_id: int, result: Landed) -> None:
    """Report what a trash has left. Listings find it again by themselves."""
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


def report(conflict: Conflict) -> None:
    conflict.save()
    log.warning("files.conflict_found", id=conflict.pk, cause=str(conflict.cause), path=conflict.path)
    announce(signals.conflict_found, Conflict, conflict=conflict)
