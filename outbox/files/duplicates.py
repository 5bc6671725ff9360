"""Keeping one node for each file, on a remote that treats several spellings as the same name.

A node takes the name that the remote stores, and keeps the last other spelling that was used for it as its alias.
Only `_add_alias` waits for a lock. The rest raises Busy, and is done by a later listing or attempt.
"""

import contextlib
from collections.abc import Mapping

from django.db.models import Q

from outbox.core import clock, db
from outbox.engine.cluster import wake
from outbox.files import changes, conflicts, discovery, locks, names, queue, staging, tree
from outbox.files.backends.base import Backend, Entry
from outbox.files.locks import Busy, Lock
from outbox.files.models import Node, PendingOp

Kind = PendingOp.Kind


def refresh(backend: Backend, folder: Node, only: str | None, *, for_application: bool) -> bool:
    """Update a folder's nodes from the remote, or only the one named `only`. False if the remote has nothing there."""
    try:
        matches = discovery.refresh(backend, folder, only, for_application=for_application)
    except discovery.Ambiguous as ambiguous:
        # The application asked about one name, so the other files in this listing get no baseline.
        matches = discovery.refresh(backend, folder, None, for_application=False, also=[ambiguous.name]) or {}
        _store_spellings(
            folder, {name: matches[name] for name in matches if discovery.may_lock(name, [ambiguous.name])}
        )
        stored = matches[ambiguous.name].name if ambiguous.name in matches else ambiguous.name
        if not tree.occupant(folder.pk, stored):
            # The listing has added all that is new, so this is one of our files under another spelling.
            return True
        return discovery.refresh(backend, folder, stored, for_application=for_application, is_stored=True) is not None
    _store_spellings(folder, matches or {})
    return matches is not None


def _store_spellings(folder: Node, matches: Mapping[str, Entry]) -> None:
    for name, entry in matches.items():
        with contextlib.suppress(Busy), db.write_transaction(), locks.or_busy():
            _store_spelling(folder, name, entry)


def _store_spelling(folder: Node, name: str, entry: Entry) -> None:
    node, existing, own = tree.occupant(folder.pk, name), tree.occupant(folder.pk, entry.name), tree.child(folder, name)
    if node:
        tree.lock_subtrees([node.pk, existing.pk if existing else None])
        if (current := tree.occupant(folder.pk, name)) and current == node:
            _respell(current, entry)
    elif existing and existing.is_in_place and own is None:
        _add_alias(folder, existing, name)
    elif existing and own and own != existing:
        own, existing = _locked(own.pk, existing.pk)
        is_unsent = (own.parent_id, own.name) == (folder.pk, name) and not (own.is_on_remote or own.removed_at)
        if existing.is_in_place and is_unsent and not own.held:
            _merge_into(own, existing)


def _add_alias(folder: Node, existing: Node, name: str) -> None:
    """Without the alias, the caller could not find the node under its spelling. So this waits for a locked file."""
    if not (locked := locks.nodes([existing.pk], Lock.UPDATE, wait=not existing.is_folder).get(existing.pk)):
        # The other transaction may be using other files in the folder, so a twin carries the alias instead.
        twin = discovery.new_node(
            folder, existing.name, Entry(name=existing.name, is_folder=True), for_application=False
        )
        twin.alias = name
        twin.save()
        wake(queue.DRAIN)
    elif locked.is_in_place:
        locked.write(alias=name)


def _locked(node_id: int, existing_id: int) -> tuple[Node, Node]:
    """Lock a node that is to be merged into an existing one. Changes inside the existing one can go on."""
    tree.lock_subtrees([node_id])
    locks.require([existing_id])
    nodes = locks.nodes([node_id, existing_id])
    return nodes[node_id], nodes[existing_id]


def _respell(node: Node, entry: Entry) -> None:
    """Give a node the name that the remote stores."""
    if existing := tree.occupant(node.remote_parent_id or 0, entry.name):
        newer, older = sorted([node, existing], key=lambda each: -each.pk)
        kept, extra = (older, newer) if tree.idle_subtree(newer) else (newer, older)
        if not _forget_duplicate(extra, kept, entry.version) or kept != node:
            return
    _take_name(node, entry.name)


def _take_name(node: Node, name: str) -> None:
    """Rename a node, unless it is being moved or uploaded, or the name is taken. A later listing tries again."""
    is_taken = Node.objects.filter(parent=node.parent_id, name=name, removed_at=None).exists()
    is_taken = is_taken or bool(tree.occupant(node.parent_id or 0, name))
    if node.is_in_place and not is_taken and not PendingOp.objects.started().filter(node=node).exists():
        node.write(name=name, remote_name=name, alias=node.name)


def _forget_duplicate(extra: Node, kept: Node, version: str) -> bool:
    """Forget the second row for one file, unless work is owed for it. `version` is the file's current version."""
    if not (nodes := tree.idle_subtree(extra)):
        return False
    tree.forget(nodes)
    if kept.removed_at:
        return True
    if extra.base_version == version != kept.base_version and not staging.staged_blob(kept):
        # The application has seen this content under the other spelling.
        fields = ("base_version", "base_size", "base_sha256", "seen_version")
        kept.write(**{field: getattr(extra, field) for field in fields})
    if kept.is_in_place and kept.parent_id == extra.parent_id and kept.name != extra.name:
        kept.write(alias=extra.name)
    return True


def possible_duplicates(op: PendingOp, remote_tree: tree.RemoteTree) -> dict[str, Node]:
    """Return, by remote path, the other nodes that may be this operation's file and that `drop_duplicate` accepts."""
    rows = remote_tree.spelled_like(op.node_id)
    return {remote_tree.path(row.pk): row for row in rows if tree.idle_subtree(row) or _takes_precedence(row, op)}


def _takes_precedence(row: Node, op: PendingOp) -> bool:
    """A file that is being moved or revised under one spelling must not be trashed under another."""
    return op.kind == Kind.TRASH and not row.removed_at


def drop_duplicate(op: PendingOp, other_id: int, entry: Entry) -> None:
    """An operation's node and another are one file on the remote, so one of the two rows must go."""
    tree.lock_subtrees([op.node_id, other_id])
    node, other = (Node.objects.get(pk=pk) for pk in (op.node_id, other_id))
    if not other.is_on_remote or _forget_duplicate(other, node, entry.version):
        _take_name(node, entry.name)
    elif _takes_precedence(other, op):
        queue.drop(list(PendingOp.objects.owed().filter(node=node)))
        tree.forget([node, *tree.descendants(node, "remote_parent")])


def merge_with_target(op: PendingOp, twin_id: int) -> None:
    """Merge a requeued operation's node with the existing node whose name its target spells, or make a conflict."""
    node, existing = _locked(op.node_id, twin_id)
    is_still_so = existing.is_in_place and (node.parent_id, node.name) == (existing.parent_id, op.target_name)
    if is_still_so and not node.removed_at and existing.parent and not _merge_into(node, existing):
        conflicts.collide(node, existing.parent, existing)


def _merge_into(node: Node, existing: Node) -> bool:
    """Apply the application's change as if it had used the existing node's spelling. False if it is a conflict."""
    ops = list(PendingOp.objects.owed().filter(node=node).exclude(kind=Kind.REVISION))
    if node.is_folder != existing.is_folder or len(ops) != 1 or ops[0].started_at:
        return False
    if node.is_folder:
        if node.is_on_remote:
            return False
        _move_contents(node, existing)
        changes.remove(node)
    elif (node.base_version == conflicts.UNREAD and not node.is_on_remote) or not _may_replace(ops[0], existing):
        return False
    elif not changes.save_draft_as(node, existing):
        changes.remove(existing)
        return True
    if node.name != existing.name:
        existing.write(alias=node.name)
    return True


def _may_replace(op: PendingOp, existing: Node) -> bool:
    """A change may replace only a file that was known and fully uploaded by then. Two queued files are both kept."""
    later = existing.ops.filter(Q(finished_at=None) | Q(finished_at__gte=op.created_at))
    # A time in the future is from before the clock was set back, and tells nothing until it has been moved.
    was_known = existing.created_at < op.created_at <= clock.now()
    return was_known and not later.exists() and not names.is_in_conflict(existing.name)


def _move_contents(folder: Node, existing: Node) -> None:
    for node in Node.objects.filter(parent=folder, removed_at=None):
        if there := tree.child(existing, node.name):
            merge_or_collide(node.pk, there.pk)
        else:
            changes.move_into(node, existing)


def merge_or_collide(node_id: int, there_id: int) -> None:
    """A node's folder is being merged into one that has a node of the same name."""
    node, there = _locked(node_id, there_id)
    if there.removed_at or not there.parent:
        raise Busy
    if not _merge_into(node, there):
        conflicts.collide(node, there.parent, there)
    elif not Node.objects.get(pk=node.pk).removed_at:
        changes.move_into(node, there.parent)
