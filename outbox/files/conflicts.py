"""When someone else has written where we meant to: theirs stays, and ours takes another name."""

import itertools
import time
from collections.abc import Mapping

from outbox.engine import db, log
from outbox.files import names, queue, sight, signals, tree
from outbox.files.backends.base import Entry
from outbox.files.models import Conflict, Node, PendingOp
from outbox.files.steps import Clash
from outbox.text import storable

Kind = PendingOp.Kind
# The most conflicts that one trash of a folder reports.
MAX_SPARED = 100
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
    path, name = node.path, node.name
    node.write(name=new_name or _free_name(folder, name, is_folder=node.is_folder), held=False)
    theirs = _adopt(folder, name, clash.theirs) if clash.theirs else None
    # Its conflict name may be taken as well, which is still the same conflict.
    if not (names.is_in_conflict(name) and Conflict.objects.needing_attention().filter(ours=node).exists()):
        _report(Conflict(remote_id=node.remote_id, cause=clash.cause, path=path, ours=node, theirs=theirs))


def _free_name(folder: Node, name: str, *, is_folder: bool) -> str:
    candidates = (names.in_conflict(name, at, is_folder=is_folder) for at in itertools.count(int(time.time())))
    return next(each for each in candidates if each != name and _is_free(folder, each))


def _is_free(folder: Node, name: str) -> bool:
    return not tree.child(folder, name) and not tree.occupant(folder.pk, name)


def _adopt(folder: Node, name: str, entry: Entry) -> Node | None:
    """Theirs gets a baseline that nothing matches, so that a caller who has not opened it cannot overwrite it."""
    if folder.removed_at or not _is_free(folder, name):
        return None
    node = sight.found(folder, name, entry, trusting=False)
    node.base_version = "" if node.is_folder else UNREAD
    node.save()
    return node


def note_spared(op: PendingOp, folder_id: int, spared: Mapping[str, Entry]) -> None:
    """Report what a trash has left. Listings find it again by themselves."""
    folder = Node.objects.get(pk=folder_id) if spared else None
    for path, entry in itertools.islice(spared.items(), MAX_SPARED):
        theirs = _adopt(folder, entry.name, entry) if folder and path == op.source else None
        _report(Conflict(remote_id=op.remote_id, cause=Conflict.Cause.SPARED, path=storable(path, 2000), theirs=theirs))
    if folder and op.source not in spared:
        _adopt(folder, name := op.source.rpartition("/")[2], Entry(name=name, is_folder=True))


def _report(conflict: Conflict) -> None:
    conflict.save()
    log.warning("files.conflict_found", id=conflict.pk, cause=str(conflict.cause), path=conflict.path)
    db.announce(signals.conflict_found, Conflict, conflict=conflict)
