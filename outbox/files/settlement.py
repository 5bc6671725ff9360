"""Keeping one side of a conflict, and moving the other to the trash.

A conflict's row records both sides as they were last shown. They are compared with the remote when someone chooses,
and again by the drain just before the trash. If they differ, no file is touched, and the conflict is left open.
"""

from dataclasses import dataclass, replace

from outbox.core import bulk, clock, db
from outbox.core.english import gettext_noop
from outbox.files import changes, conflicts, locks, names, queue, sides, staging, tree
from outbox.files.errors import FileError, StagingError
from outbox.files.locks import Lock
from outbox.files.models import Conflict, Node, PendingOp
from outbox.files.reader import Reader
from outbox.files.sides import Choice, Side
from outbox.models.logs import audit

Keep, Cause = Conflict.Keep, Conflict.Cause
OURS, THEIRS = gettext_noop("Our copy"), gettext_noop("Theirs")
ALREADY_SETTLED = gettext_noop("Someone else has just settled it.")


@dataclass(frozen=True)
class CurrentSide:
    """One side as it is now."""

    node: Node | None = None
    side: Side | None = None


def current_sides(conflict: Conflict, reader: Reader) -> tuple[CurrentSide, CurrentSide]:
    """Return our copy, and whatever has the original name now. Raises Unavailable if the remote is offline."""
    copy = Node.objects.filter(pk=conflict.ours_id or 0, removed_at=None).first()
    ours = _current_side(reader, names.split(copy.path)) if copy else CurrentSide()
    theirs = _current_side(reader, _current_path(conflict))
    return ours if ours.node == copy else CurrentSide(), CurrentSide() if copy and theirs.node == copy else theirs


def _current_path(conflict: Conflict) -> list[str]:
    """The conflict's path, allowing for a rename of its folder."""
    folder = Node.objects.filter(pk=conflict.folder_id or 0, removed_at=None).first()
    return names.split(names.join(folder.path, conflict.name) if folder else conflict.path)


def _current_side(reader: Reader, path: list[str]) -> CurrentSide:
    node, side = reader.side(path)
    if node and side and not node.is_folder:
        sha256 = side.sha256 or (node.base_sha256 if side.version == node.base_version else "")
        side = replace(side, sha256=sha256, is_own=bool(sha256) and node.ops.filter(sha256=sha256).exists())
    return CurrentSide(node, side)


def refresh(conflict: Conflict, reader: Reader) -> None:
    """Bring an open conflict's row and instance up to date, for a page that is about to show it."""
    ours, theirs = current_sides(conflict, reader)
    if change := _change(conflict, ours, theirs):
        _record(conflict, ours, theirs, change=change)
    elif theirs.node and not conflict.theirs_id:
        _record(conflict, ours, theirs)


def _change(conflict: Conflict, ours: CurrentSide, theirs: CurrentSide) -> str:
    """How the sides differ from what this instance shows; empty if they do not."""
    sentences = []
    for label, stored, now in ((OURS, conflict.ours_shown, ours), (THEIRS, conflict.theirs_shown, theirs)):
        shown = sides.load(stored)
        if shown and shown.is_folder and not shown.version and now.node:
            # Our folder was still being filled when the conflict was found. It is unchanged if all in it is ours.
            shown = sides.known(now.node)
        if not sides.same(shown, now.side):
            sentences.append(sides.what_changed(label, now.side))
    return " ".join(sentences)


def _record(conflict: Conflict, ours: CurrentSide, theirs: CurrentSide, **values: object) -> None:
    values |= {"ours_shown": sides.dump(ours.side), "theirs_shown": sides.dump(theirs.side)}
    values |= {"theirs_id": theirs.node.pk} if theirs.node else {}
    if Conflict.objects.needing_attention().filter(pk=conflict.pk).update(**values):
        vars(conflict).update(values)


def missing(conflict: Conflict, keep: str) -> str:
    """Why the side to keep cannot be kept, going by what the conflict shows; empty if it can."""
    if conflict.cause == Cause.SPARED or keep == Keep.BOTH:
        return ""
    if keep == Keep.OURS:
        return "" if conflict.ours_shown else sides.what_changed(OURS, None)
    # If the conflict is that they deleted the file, keeping theirs accepts the deletion.
    is_deletion = conflict.cause == Cause.LOST and conflict.theirs_id is None
    return "" if conflict.theirs_shown or is_deletion else sides.what_changed(THEIRS, None)


def _unreadable(kept: Node | None) -> str:
    """Why the staged bytes of the side to keep cannot be uploaded; empty if they can, or if there are none."""
    nodes = [kept, *tree.descendants(kept, "parent")] if kept else []
    try:
        for node in nodes:
            if blob := staging.staged_blob(node):
                staging.open_blob(blob).close()
    except StagingError as error:
        return str(error)
    return ""


def keep_one(conflict: Conflict, keep: str, reader: Reader, *, actor: object, reason: str) -> str:
    """Keep "ours" or "theirs", if both are as this instance shows them. Returns why it was not done, or ""."""
    try:
        ours, theirs = current_sides(conflict, reader)
    except FileError as error:
        return str(error)
    with db.write_transaction():
        path = _current_path(conflict)
        _lock_sides(conflict.remote_id, [path, *([names.split(ours.node.path)] if ours.node else [])])
        if not Conflict.objects.needing_attention().filter(pk=conflict.pk).select_for_update(no_key=True):
            return ALREADY_SETTLED
        copy = locks.nodes([conflict.ours_id], Lock.EXCLUSIVE, wait=True).get(conflict.ours_id or 0)
        copy = None if copy and copy.removed_at else copy
        there = tree.at(conflict.remote_id, path := _current_path(conflict), Lock.EXCLUSIVE)
        if (copy, None if there == copy else there) != (ours.node, theirs.node):
            return gettext_noop("The application changed it just now. Look at it again.")
        discarded = copy if keep == Keep.THEIRS else None if there == copy else there
        if discarded and not tree.idle_subtree(discarded):
            if discarded == copy:
                return gettext_noop("Our copy is not on the remote yet, so the trash could not keep it.")
            return gettext_noop("It has been written again, and that is not on the remote yet.")
        if change := _change(conflict, ours, theirs):
            _record(conflict, ours, theirs, change=change)
            return change
        if why := missing(conflict, keep) or _unreadable(copy if keep == Keep.OURS else there):
            return why
        if copy and keep == Keep.OURS:
            folder = tree.at(conflict.remote_id, path[:-1])
            if not folder or not folder.is_folder or copy in tree.walk(conflict.remote_id, path[:-1]):
                return gettext_noop("Its folder is gone. Keep both, and move our copy where it should be.")
            if discarded and discarded in tree.walk(conflict.remote_id, names.split(copy.path)):
                return gettext_noop("Our copy is inside theirs. Keep both, or move it out first.")
        if discarded:
            changes.remove(discarded)
            PendingOp.objects.queued().filter(node=discarded).update(settles=conflict)
        if copy and keep == Keep.OURS and folder:
            changes.move(copy, folder, path[-1])
        _record(conflict, ours, theirs, settled_at=clock.now(), kept=keep)
        audit([(conflict, {})], f"kept {keep}", actor=actor, reason=reason)
    return ""


def _lock_sides(remote_id: int, paths: list[list[str]]) -> None:
    """Lock the paths and their nodes, in the same order as a rename does."""
    locks.paths(remote_id, paths)
    for path in sorted(paths):
        tree.walk(remote_id, path, Lock.EXCLUSIVE)


def choice_of(conflict: Conflict, trashed: Node, remote_tree: tree.RemoteTree) -> Choice:
    """What the drain must find before it trashes the side that was not kept."""
    shown = {OURS: sides.load(conflict.ours_shown), THEIRS: sides.load(conflict.theirs_shown)}
    kept, discarded = (OURS, THEIRS) if conflict.kept == Keep.OURS else (THEIRS, OURS)
    inside = sides.known_inside(trashed)
    choice = Choice(discarded=discarded, discarded_side=shown[discarded], kept=kept, in_discarded=inside)
    node = Node.objects.filter(pk=conflict.kept_id or 0).first()
    if node is None:
        return choice
    if node.removed_at:
        return replace(choice, kept_is_gone=True)
    # Staged content needs no check on the remote, and the application may have written more since the choice.
    if staging.staged_blob(node) or not node.is_on_remote:
        return choice
    path, kept_sides = remote_tree.path(node.pk), [shown[kept], sides.known(node)]
    return replace(choice, kept_path=path, kept_sides=kept_sides, in_kept=sides.known_inside(node))


def reopen(op: PendingOp, change: str) -> None:
    """Undo a choice whose trash was not carried out."""
    tree.lock_subtrees([op.node_id, Conflict.objects.get(pk=op.settles_id or 0).ours_id])
    conflict, discarded = Conflict.objects.get(pk=op.settles_id or 0), Node.objects.get(pk=op.node_id)
    queue.drop([op, *PendingOp.objects.queued().filter(node=discarded)])
    ours = conflict.ours
    if conflict.kept == Keep.OURS and ours and ours.parent and not ours.removed_at and ours.name == conflict.name:
        changes.move(ours, ours.parent, conflicts.name_for_copy(ours, ours.parent))
    _restore(discarded)
    conflict.settled_at, conflict.kept, conflict.change = (
        None,
        "",
        gettext_noop("Nothing was moved to the trash. {why}", why=change),
    )
    audit([(conflict, {})], "reopened", actor=queue.DRAIN, reason=change)
    conflicts.report(conflict)


def _restore(top: Node) -> None:
    """Restore a removed node. If its path has been taken, forget it, so that it counts as someone else's file."""
    nodes = [top, *tree.descendants(top, "remote_parent")]
    removed = [node for node in nodes if node.removed_at == top.removed_at]
    if top.parent is None or top.parent.removed_at or tree.child(top.parent, top.name):
        tree.forget(removed)
        return
    for some in bulk.chunks([node.pk for node in removed]):
        Node.objects.filter(pk__in=some).update(removed_at=None)
    top.removed_at = None
    queue.reconcile(top, moved=True)
