"""Confirming provisional nodes, and merging those that two transactions have both added.

The database does not keep the name of such a node unique, because the second transaction to add it would have to wait
for the first. Until the drain has merged such twins, `tree.child` shows them as one.
"""

import contextlib

from django.db.models import Q, QuerySet

from outbox.core import sql
from outbox.files import changes, conflicts, discovery, duplicates, locks, queue, tree
from outbox.files.backends.base import Entry
from outbox.files.locks import Busy, Lock
from outbox.files.models import Node, PendingOp

Kind = PendingOp.Kind

# The most nodes that one turn looks at.
BATCH = 200


def confirm(remote_id: int) -> bool:
    """Confirm or merge provisional nodes, from the top down. Returns whether more may be ready."""
    seen, confirmed = [0], 0
    while pks := _next(remote_id, seen):
        seen += pks
        for pk in pks:
            with contextlib.suppress(Busy), locks.or_busy():
                confirmed += _confirm(pk)
    return len(seen) > BATCH and confirmed > 0


def _next(remote_id: int, seen: list[int]) -> list[int]:
    """The provisional nodes that are not in a provisional folder."""
    table = Node._meta.db_table
    above = f"SELECT is_provisional FROM {table} WHERE id = coalesce(node.remote_parent_id, node.parent_id)"
    statement = f"""SELECT id FROM {table} node WHERE remote_id = %s AND {sql.is_true("is_provisional")}
        AND id NOT IN {sql.among(seen)[0]} AND (parent_id IS NULL OR NOT ({above})) LIMIT %s"""
    return sorted(pk for (pk,) in sql.run(statement, [remote_id, BATCH + 1 - len(seen)]))


def _confirm(pk: int) -> bool:
    if not (folder := locks.available([pk]).get(pk)):
        raise Busy
    local = None if folder.removed_at else _other(folder, parent_id=folder.parent_id, name=folder.name, removed_at=None)
    heir = local if folder.parent_id is None else None
    if folder.remote_parent_id:
        heir = _other(folder, remote_parent_id=folder.remote_parent_id, remote_name=folder.remote_name)
    if not (local or heir):
        folder.write(is_provisional=False)
        return True

    if not folder.is_folder:
        _merge_file(folder, heir, local)
        return True
    if heir and not _have_one_path(folder, heir):
        _keep_one(heir, folder)
        return _confirm(pk)
    if local and not folder.is_on_remote and local.is_in_place and tree.is_outdated(local):
        # The other node is about to be forgotten, and this folder must not go with it.
        raise Busy
    is_arriving = not heir and folder.remote_parent_id and not folder.is_in_place
    if folder.is_on_remote and not is_arriving:
        _leave_remote(folder, heir, local)
    if local and local.is_folder and not is_arriving:
        return _merge(folder, local)
    if local and folder.parent:
        locks.require([local.pk])
        locks.require([pk], Lock.EXCLUSIVE)
        conflicts.collide(folder, folder.parent, local)
    folder.write(is_provisional=False)
    return True


def _merge_file(file: Node, heir: Node | None, local: Node | None) -> None:
    """A confirmed node has the file's place on the remote (`heir`), or its local name, or both."""
    locks.require([file.pk], Lock.EXCLUSIVE)
    if not file.is_owed:
        if heir and file.base_version and not heir.base_version:
            locks.require([heir.pk])
            heir = Node.objects.get(pk=heir.pk)
        tree.forget_twin(file, heir or file)
    else:
        if heir and not _forget_if_idle(heir):
            _keep_one(heir, file)
        file = Node.objects.get(pk=file.pk)
        local = None if file.removed_at else _other(file, parent_id=file.parent_id, name=file.name, removed_at=None)
        if local and file.parent:
            locks.require([local.pk])
            conflicts.collide(file, file.parent, local)
    file.write(is_provisional=False)


def _other(folder: Node, **place: object) -> Node | None:
    """The confirmed node whose columns have these values."""
    where = " AND ".join(f"{name} IS NULL" if value is None else f"{name} = %s" for name, value in place.items())
    values = [value for value in place.values() if value is not None]
    found = sql.select(Node, f"WHERE {where} AND remote_id = %s AND NOT is_provisional", [*values, folder.remote_id])
    return next(iter(found), None)


def _leave_remote(folder: Node, heir: Node | None, local: Node | None) -> None:
    """Give a folder's place on the remote, and what it has there, to the confirmed node for the same folder."""
    if not heir and local and local.is_folder and not local.is_on_remote and folder.is_in_place:
        locks.require([local.pk])
        if PendingOp.objects.started().filter(node=local).exists():
            raise Busy
        discovery.adopt(heir := Node.objects.get(pk=local.pk))
    locks.require([heir.pk if heir else None], Lock.SHARE)
    inside = list(Node.objects.filter(remote_parent=folder).values_list("pk", flat=True))
    locks.require(inside)
    for node in locks.nodes(inside).values():
        if not (heir and heir.is_folder):
            _detach(node)
        elif _has_room(heir, node):
            node.write(remote_parent_id=heir.pk)
            queue.reconcile(node)
    if folder.parent_id:
        folder.write(**tree.OFF_REMOTE)
        queue.reconcile(folder)


def _has_room(heir: Node, node: Node) -> bool:
    """Of two nodes for one remote file, keep the one that has work owed."""
    if node.is_provisional or not (other := _other(node, remote_parent_id=heir.pk, remote_name=node.remote_name)):
        return True
    return (node.is_owed and _forget_if_idle(other)) or _keep_one(other, node) == node


def _have_one_path(node: Node, other: Node) -> bool:
    return not (node.removed_at or other.removed_at) and node.path == other.path


def _move(node: Node) -> PendingOp | None:
    """The rename or trash that is owed for a node."""
    return next((op for op in queue.owed_for(node) if op.kind in {Kind.RENAME, Kind.TRASH}), None)


def _keep_one(first: Node, second: Node) -> Node:
    """Of two nodes for one place on the remote, leave it to one that is renamed, or else trashed, or else the first."""
    tree.lock_subtrees(pks := [first.pk, second.pk])
    nodes = locks.nodes(pks)
    kinds = {pk: op.kind for pk in pks if (op := _move(nodes[pk]))}
    pks.sort(key=lambda pk: (kinds.get(pk) != Kind.RENAME, pk not in kinds))
    kept, extra = (nodes[pk] for pk in pks)
    if PendingOp.objects.started().filter(Q(node=extra) | Q(target_folder=extra) | Q(node=kept, blob="")).exists():
        raise Busy
    if (kept.removed_at and extra.removed_at) or _have_one_path(kept, extra):
        # The kept node makes the same change, so this is no conflict.
        queue.drop([op] if (op := _move(extra)) else [])
    if kept.is_folder and extra.is_folder:
        _hand_over(extra, kept)
    _detach(extra)
    if extra.is_folder and not _contents(extra).exists():
        tree.forget([extra])
        queue.reconcile(Node.objects.get(pk=extra.pk))
    return kept


def _hand_over(extra: Node, kept: Node) -> None:
    """Carry the renames and trashes inside a folder over to the node that is kept for it."""
    for node in Node.objects.filter(remote_parent=extra).order_by("pk"):
        other = tree.occupant(kept.pk, name := node.remote_name)
        if not other and not _move(node):
            if not node.is_folder or tree.idle_subtree(node):
                _detach(node)
                continue
            other = discovery.new_node(kept, name, Entry(name=name, is_folder=True), for_application=False)
            other.removed_at, other.listed = kept.removed_at, bool(kept.removed_at)
            other.save()
        if not other or _keep_one(other, node) == node:
            node.write(remote_parent_id=kept.pk)
            queue.reconcile(Node.objects.get(pk=node.pk))


def _forget_if_idle(other: Node) -> bool:
    """Forget a node, unless work is owed for it."""
    tree.lock_subtrees([other.pk])
    tree.forget(idle := tree.idle_subtree(other))
    return bool(idle)


def _detach(top: Node) -> None:
    """Forget where a node is on the remote. Staged bytes become a new file, so nothing is lost or overwritten."""
    tree.lock_subtrees([top.pk])
    if idle := tree.idle_subtree(top):
        tree.forget(idle)
        return
    for node in [top, *tree.descendants(top, "remote_parent")]:
        if any(op.started_at for op in queue.owed_for(node)):
            raise Busy
        if op := _move(node):
            conflicts.note_overtaken(op)
        if node.is_folder or node.ops.filter(finished_at=None).exclude(blob="").exists():
            node.write(**tree.OFF_REMOTE, **tree.NO_BASELINE, seen_version="")
        else:
            tree.forget([node])
        queue.reconcile(Node.objects.get(pk=node.pk))


def _contents(folder: Node) -> QuerySet[Node]:
    return Node.objects.filter(parent=folder, removed_at=None)


def _merge(twin: Node, folder: Node) -> bool:
    """Move what is not locked from a twin into the confirmed folder, and remove the twin once it is unused."""
    locks.require([folder.pk], Lock.SHARE)
    for node in locks.available(_contents(twin).values_list("pk", flat=True)).values():
        with contextlib.suppress(Busy), locks.or_busy():
            if node.removed_at or node.parent_id != twin.pk:
                continue
            if not node.is_provisional and (
                there := _other(node, parent_id=folder.pk, name=node.name, removed_at=None)
            ):
                duplicates.merge_or_collide(node.pk, there.pk)
            else:
                changes.move_into(node, folder)
    if not locks.available([twin.pk], Lock.EXCLUSIVE) or _contents(twin).exists():
        return False
    if Node.objects.filter(remote_parent=twin).exists():
        # A listing has added these to a second root since `_leave_remote`.
        return False
    # A second root gets a parent, so that it is a removed folder like any other.
    twin.write(parent_id=twin.parent_id or folder.pk)
    changes.remove(twin)
    twin.write(is_provisional=False)
    return True
