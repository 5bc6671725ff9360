"""The application's changes to the local tree. Each runs within `make`, and none uses the network."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from django.db import IntegrityError
from django.db.models import F

from outbox.core import bulk, clock, db, sql
from outbox.files import locks, names, observations, queue, rows, sweeping, tree
from outbox.files.errors import AlreadyExists, InvalidPath, IsAFolder, NotAFolder, NotFound
from outbox.files.locks import Lock
from outbox.files.models import Node, PendingOp
from outbox.files.staging import Blob

T = TypeVar("T")
Path = Sequence[str]
TRIES = 3


def make(remote_id: int, paths: Sequence[Path], change: Callable[[], T]) -> T:
    """Make a change in the caller's transaction, after any other transaction that changes one of the paths."""

    def once() -> T:
        with db.write_transaction():
            locks.paths(remote_id, paths)
            return change()

    for _ in range(TRIES - 1):
        # A listing or the drain may add a node under the name just before we do.
        with contextlib.suppress(IntegrityError):
            return once()
    return once()


def shown(path: Path) -> str:
    return repr(names.join(*path) or "/")


def write(remote_id: int, path: Path, blob: Blob, *, hold: bool) -> Node:
    return write_many(remote_id, path[:-1], {path[-1]: blob}, hold=hold)[0]


def create(remote_id: int, path: Path, blob: Blob) -> Node:
    """Write a new file, which is never held. Raises AlreadyExists if the path is taken once its folder is locked."""
    folder = make_folders(remote_id, path[:-1], hold=False)
    if tree.child(folder, path[-1]):
        raise AlreadyExists(f"{shown(path)} exists.")
    sweeping.confirm([blob])
    return _add_files(folder, {path[-1]: blob}, hold=False)[path[-1]]


def write_many(remote_id: int, path: Path, blobs: Mapping[str, Blob], *, hold: bool) -> list[Node]:
    """Write files by name into the folder at a path."""
    folder, nodes = make_folders(remote_id, path, hold=hold), {}
    sweeping.confirm(blobs.values())
    for name in sorted(tree.taken(folder, list(blobs))):
        if node := _only(tree.child(folder, name, Lock.EXCLUSIVE)):
            if node.is_folder:
                raise IsAFolder(f"{shown([*path, name])} is a folder.")
            node.write(size=blobs[name].size, modified_at=clock.now())
            queue.reconcile(node, blob=blobs[name])
            nodes[name] = node
    if new := {name: blob for name, blob in blobs.items() if name not in nodes}:
        nodes |= _add_files(folder, new, hold=hold)
    return [nodes[name] for name in blobs]


def _add_files(folder: Node, blobs: Mapping[str, Blob], *, hold: bool) -> dict[str, Node]:
    nodes = {name: _new(folder, name, hold=hold, size=blobs[name].size) for name in sorted(blobs)}
    rows.insert_many(list(nodes.values()))
    files = f"parent_id = %s AND removed_at IS NULL AND NOT is_provisional AND name IN {sql.marks(len(nodes))}"
    for pk, name in sql.run(f"SELECT id, name FROM {Node._meta.db_table} WHERE {files}", [folder.pk, *nodes]):
        sql.saved(nodes[name], id=pk)
    queue.add_creates([(nodes[name], blob) for name, blob in blobs.items()])
    return nodes


def mkdir(remote_id: int, path: Path) -> Node:
    if (node := tree.at(remote_id, path)) and not node.is_folder:
        raise AlreadyExists(f"{shown(path)} is a file.")
    folder = make_folders(remote_id, path, meant_new=True)
    if folder.parent and folder.is_in_place and tree.is_outdated(folder):
        # A listing has found the folder while it was being moved away, and the drain will forget that node.
        return _add_folder(folder.parent, folder.name, hold=True, listed=True)
    return folder


def make_folders(remote_id: int, path: Path, *, hold: bool = True, meant_new: bool = False) -> Node:
    """Return the folder at a path, creating it and its parents where they are not known.

    A folder that is created inside an unlisted one may already exist on the remote, so it counts as unlisted too.
    `meant_new` says that the application has asked for a new folder, which counts as empty.
    """
    nodes = tree.walk(remote_id, path, Lock.SHARE)
    folder = nodes[-1]
    if not folder.is_folder:
        raise NotAFolder(f"{shown(path[: len(nodes) - 1])} is a file.")
    for name in path[len(nodes) - 1 :]:
        folder = _add_folder(folder, name, hold=hold, listed=folder.listed or meant_new)
    return folder


def _add_folder(parent: Node, name: str, *, hold: bool, listed: bool) -> Node:
    folder = rows.insert(_new(parent, name, hold=hold, is_folder=True, is_provisional=True, listed=listed))
    queue.reconcile(folder)
    return folder


def _new(folder: Node, name: str, *, hold: bool, **values: object) -> Node:
    held, now = hold and names.is_transient(name), clock.now()
    return Node(
        remote_id=folder.remote_id, parent=folder, name=name, held=held, created_at=now, modified_at=now, **values
    )


def _only(node: Node | None) -> Node | None:
    """Get a locked file ready to be changed. If two transactions have both discovered it, one node is kept."""
    if node is None or node.is_folder:
        return node
    observations.save([node, *node.twins])
    for twin in node.twins:
        tree.forget_twin(twin, node)
    if tree.has_moved_twin(node) and not node.is_owed:
        tree.forget([node])
        return None
    return node


def rename(remote_id: int, old: Path, new: Path, check: Callable[[Path], object]) -> Node:
    # Lock in the order of the paths, so that two renames cannot deadlock.
    for path in sorted([list(old), list(new)]):
        tree.walk(remote_id, path, Lock.EXCLUSIVE)
    node = existing(remote_id, old)
    if old == new:
        return node
    if node.is_folder and node in tree.walk(remote_id, new[:-1]):
        raise InvalidPath(f"The folder {shown(old)} cannot be moved into itself.")
    if len(new) > len(old) or len(names.join(*new).encode()) > len(names.join(*old).encode()):
        _check_contents(node, new, check)
    folder = make_folders(remote_id, new[:-1])
    if (there := _only(tree.child(folder, new[-1], Lock.EXCLUSIVE))) and there != node:
        if there.is_folder or node.is_folder:
            raise AlreadyExists(f"{shown(new)} exists. Only a file can replace a file.")
        if save_draft_as(node, there):
            return there
        remove(there)
    for each in [node, *node.twins] if node.is_folder else [node]:
        move(each, folder, new[-1])
    return node


def existing(remote_id: int, path: Path) -> Node:
    if node := _only(tree.at(remote_id, path, Lock.EXCLUSIVE)):
        return node
    raise NotFound(f"There is no {shown(path)}.")


def _check_contents(folder: Node, path: Path, check: Callable[[Path], object]) -> None:
    paths = {each.pk: list(path) for each in (folder, *folder.twins)}
    for node in tree.descendants(folder, "parent"):
        paths[node.pk] = [*paths[node.parent_id or 0], node.name]
        check(paths[node.pk])


def save_draft_as(draft: Node, file: Node) -> bool:
    """Turn a draft that was never uploaded into a revision of the file that it replaces. False if that is too late.

    Editors save by renaming a draft onto the file. As a revision, the file is never missing from the remote.
    """
    ops = list(PendingOp.objects.owed().filter(node=draft))
    if draft.is_on_remote or any(op.started_at for op in ops):
        return False
    remove(draft)
    file.write(size=draft.size, modified_at=draft.modified_at)
    queue.reconcile(file, blob=Blob.of(ops[0]))
    return True


def move(node: Node, folder: Node, name: str) -> None:
    # If only the spelling changes, the old spelling becomes the node's alias.
    alias = node.name if (node.parent_id, node.alias) == (folder.pk, name) else ""
    node.parent = folder
    node.write(parent_id=folder.pk, name=name, alias=alias, held=names.is_transient(name))
    queue.reconcile(node, moved=True)


def move_into(node: Node, folder: Node) -> None:
    """Move a node because its folder is merged into another. It keeps its name, and is held only if it was."""
    node.parent = folder
    node.write(parent_id=folder.pk, alias="")
    queue.reconcile(node, moved=True)


def trash(node: Node) -> None:
    """Remove a node. The application may trash any version that it has seen in a listing, even without reading it."""
    for some in bulk.chunks([each.pk for each in remove(node) if each.seen_version != each.base_version]):
        Node.objects.filter(pk__in=some).update(base_version=F("seen_version"), base_sha256="")


def remove(top: Node) -> list[Node]:
    """Remove a node, which is locked exclusively, and its descendants from the local tree. Returns them all."""
    tops = [top, *top.twins] if top.is_folder else [top]
    nodes, now = [*tops, *tree.descendants(top, "parent", lock=True)], clock.now()
    observations.save(nodes)
    # Descendants that are inside the folder on the remote too are trashed with it. Others need their own operation.
    apart = {node.pk for node in nodes if node in tops or node.remote_parent_id not in {None, node.parent_id}}
    for some in bulk.chunks([node.pk for node in nodes]):
        Node.objects.filter(pk__in=some).update(removed_at=now)
        owed = list(PendingOp.objects.owed().filter(node__in=some))
        queue.drop([op for op in owed if not op.started_at])
        apart |= {op.node_id for op in owed if op.started_at}
    # Drop the queued trash of anything inside these folders, since it now goes with its folder.
    for some in bulk.chunks([node.pk for node in nodes if node.is_folder]):
        trashed = Node.objects.filter(remote_parent__in=some, removed_at__isnull=False)
        queue.drop(PendingOp.objects.queued().filter(node__in=trashed).take())
    for some in bulk.chunks(sorted(apart)):
        for node in Node.objects.filter(pk__in=some):
            queue.reconcile(node)
    return nodes
