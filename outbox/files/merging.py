"""Keeping one node for each file, on a remote that takes several spellings for one name.

A node takes the name that the remote stores, and keeps the last other spelling that led to it as its alias.
Except for `refresh`, all of this runs with the drive locked.
"""

from collections.abc import Mapping

from django.db.models import Q

from outbox.files import changes, conflicts, names, queue, sight, tree
from outbox.files.backends.base import Backend, Entry
from outbox.files.models import Node, PendingOp

Kind = PendingOp.Kind


def refresh(backend: Backend, folder: Node, only: str | None, *, trusting: bool) -> bool:
    """Bring the nodes in a folder, or the one of a name, up to date. False if the remote has nothing there."""
    try:
        matches = sight.refresh(backend, folder, only, trusting=trusting)
    except sight.Ambiguous as ambiguous:
        # The caller asked about one name, so it has not seen the rest of this listing.
        matches = sight.refresh(backend, folder, None, trusting=False, also=[ambiguous.name]) or {}
        _learn(folder, matches)
        stored = matches[ambiguous.name].name if ambiguous.name in matches else only
        return sight.refresh(backend, folder, stored, trusting=trusting, is_stored=True) is not None
    _learn(folder, matches or {})
    return matches is not None


def _learn(folder: Node, matches: Mapping[str, Entry]) -> None:
    if not matches:
        return
    with tree.locked(folder.remote_id):
        for name, entry in matches.items():
            if node := tree.occupant(folder.pk, name):
                _respell(node, entry)
            elif (twin := tree.occupant(folder.pk, entry.name)) and twin.is_in_place:
                own = tree.child(folder, name)
                if own is None:
                    twin.write(alias=name)
                elif own != twin and not own.held and not own.is_on_remote:
                    _absorb(own, twin)


def _respell(node: Node, entry: Entry) -> None:
    """Give a node the name that the remote stores."""
    if twin := tree.occupant(node.remote_parent_id or 0, entry.name):
        newer, older = sorted([node, twin], key=lambda each: -each.pk)
        kept, extra = (older, newer) if tree.at_rest(newer) else (newer, older)
        if not _forget_duplicate(extra, kept, entry.version) or kept != node:
            return
    _take_name(node, entry.name)


def _take_name(node: Node, name: str) -> None:
    """Not while it is being moved or sent, or another node has that name. A later listing will see to it."""
    is_taken = Node.objects.filter(parent=node.parent_id, name=name, removed_at=None).exists()
    is_taken = is_taken or bool(tree.occupant(node.parent_id or 0, name))
    if node.is_in_place and not is_taken and not PendingOp.objects.started().filter(node=node).exists():
        node.write(name=name, remote_name=name, alias=node.name)


def _forget_duplicate(extra: Node, kept: Node, version: str) -> bool:
    """Forget the second row for one file, unless work is owed for it. `version` is the file's present one."""
    if not (nodes := tree.at_rest(extra)):
        return False
    tree.forget(nodes)
    if kept.removed_at:
        return True
    if extra.base_version == version != kept.base_version:
        # The application has seen this content under the other spelling.
        fields = ("base_version", "base_size", "base_sha256", "seen_version")
        kept.write(**{field: getattr(extra, field) for field in fields})
    if kept.is_in_place and kept.parent_id == extra.parent_id and kept.name != extra.name:
        kept.write(alias=extra.name)
    return True


def possible_duplicates(op: PendingOp, places: tree.Places) -> dict[str, Node]:
    """By remote path, the other rows that may be this operation's file, and that `drop_duplicate` could deal with."""
    rows = places.spelled_like(op.node_id)
    return {places.path(row.pk): row for row in rows if tree.at_rest(row) or _outranks(row, op)}


def _outranks(row: Node, op: PendingOp) -> bool:
    """A file that is being moved or revised under one spelling must not be trashed under another."""
    return op.kind == Kind.TRASH and not row.removed_at


def drop_duplicate(op: PendingOp, other_id: int, entry: Entry) -> None:
    """An operation's node and another are one file on the remote, so one of the two rows must go."""
    node, other = (Node.objects.get(pk=pk) for pk in (op.node_id, other_id))
    if not other.is_on_remote or _forget_duplicate(other, node, entry.version):
        _take_name(node, entry.name)
    elif _outranks(other, op):
        queue.drop(list(PendingOp.objects.owed().filter(node=node)))
        tree.forget([node, *tree.beneath(node, "remote_parent")])


def meet(op: PendingOp, twin_id: int) -> None:
    """An operation's target is another spelling of a known node's name. It is queued again by now."""
    node, twin = (Node.objects.get(pk=pk) for pk in (op.node_id, twin_id))
    is_still_so = twin.is_in_place and (node.parent_id, node.name) == (twin.parent_id, op.target_name)
    if is_still_so and not node.removed_at and twin.parent and not _absorb(node, twin):
        conflicts.collide(node, twin.parent, twin)


def _absorb(node: Node, twin: Node) -> bool:
    """Do what the caller's change would have done under the twin's own spelling. False if it is a conflict."""
    ops = list(PendingOp.objects.owed().filter(node=node).exclude(kind=Kind.REVISION))
    if node.is_folder != twin.is_folder or len(ops) != 1 or ops[0].started_at:
        return False
    if node.is_folder:
        if node.is_on_remote:
            return False
        _move_contents(node, twin)
        changes.remove(node)
    elif not _may_replace(ops[0], twin):
        return False
    elif not changes.pass_bytes(node, twin):
        changes.remove(twin)
        return True
    if node.name != twin.name:
        twin.write(alias=node.name)
    return True


def _may_replace(op: PendingOp, twin: Node) -> bool:
    """Only a file that was known and in step when the change was made. Two queued files were meant to be two."""
    later = twin.ops.filter(Q(finished_at=None) | Q(finished_at__gte=op.created_at))
    return twin.created_at < op.created_at and not later.exists() and not names.is_in_conflict(twin.name)


def _move_contents(folder: Node, twin: Node) -> None:
    for node in Node.objects.filter(parent=folder, removed_at=None):
        there = tree.child(twin, node.name)
        if there and not _absorb(node, there):
            conflicts.collide(node, twin, there)
        elif Node.objects.filter(pk=node.pk, removed_at=None).update(parent=twin, alias=""):
            queue.align(Node.objects.get(pk=node.pk), moved=True)
