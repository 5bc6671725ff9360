"""What callers do to the tree. All of this runs with the drive locked, and uses no network."""

from collections.abc import Callable, Sequence

from django.db.models import F
from django.utils import timezone

from outbox.core import bulk
from outbox.files import names, queue, staging, tree
from outbox.files.errors import AlreadyExists, InvalidPath, IsAFolder, NotAFolder, NotFound
from outbox.files.models import Node, PendingOp
from outbox.files.staging import Blob

Path = Sequence[str]


def shown(path: Path) -> str:
    return repr(names.join(*path) or "/")


def write(remote_id: int, path: Path, blob: Blob, *, hold: bool) -> Node:
    staging.confirm(blob)
    folder = make_folders(remote_id, path[:-1], hold=hold)
    node = tree.child(folder, path[-1])
    if node is None:
        node = _add(folder, path[-1], hold=hold, size=blob.size)
    elif node.is_folder:
        raise IsAFolder(f"{shown(path)} is a folder.")
    else:
        node.write(size=blob.size, modified_at=timezone.now())
    queue.align(node, blob=blob)
    return node


def make_folders(remote_id: int, path: Path, *, hold: bool = True, meant_new: bool = False) -> Node:
    """The folder at a path, made with its parents where they are not known.

    One that is made in an unlisted folder may be on the remote already, so its content is unknown too,
    unless the caller has asked for a new folder by name.
    """
    nodes = tree.walk(remote_id, path)
    folder = nodes[-1]
    if not folder.is_folder:
        raise NotAFolder(f"{shown(path[: len(nodes) - 1])} is a file.")
    for name in path[len(nodes) - 1 :]:
        folder = _add(folder, name, hold=hold, is_folder=True, listed=folder.listed or meant_new)
        queue.align(folder)
    return folder


def _add(folder: Node, name: str, *, hold: bool, **values: object) -> Node:
    held, now = hold and names.is_transient(name), timezone.now()
    return Node.objects.create(
        remote_id=folder.remote_id, parent=folder, name=name, held=held, modified_at=now, **values
    )


def rename(remote_id: int, old: Path, new: Path, check: Callable[[Path], object]) -> Node:
    node = existing(remote_id, old)
    if old == new:
        return node
    if node.is_folder and node in tree.walk(remote_id, new[:-1]):
        raise InvalidPath(f"The folder {shown(old)} cannot be moved into itself.")
    if len(new) > len(old) or len(names.join(*new).encode()) > len(names.join(*old).encode()):
        _check_contents(node, new, check)
    folder = make_folders(remote_id, new[:-1])
    if (there := tree.child(folder, new[-1])) and there != node:
        if there.is_folder or node.is_folder:
            raise AlreadyExists(f"{shown(new)} exists. Only a file can replace a file.")
        if pass_bytes(node, there):
            return there
        remove(there)
    move(node, folder, new[-1])
    return node


def existing(remote_id: int, path: Path) -> Node:
    if node := tree.at(remote_id, path):
        return node
    raise NotFound(f"There is no {shown(path)}.")


def _check_contents(folder: Node, path: Path, check: Callable[[Path], object]) -> None:
    paths = {folder.pk: list(path)}
    for node in tree.beneath(folder, "parent"):
        paths[node.pk] = [*paths[node.parent_id or 0], node.name]
        check(paths[node.pk])


def pass_bytes(draft: Node, file: Node) -> bool:
    """An editor's save: a draft that the remote never had becomes a revision, so the name is never missing."""
    ops = list(PendingOp.objects.owed().filter(node=draft))
    if draft.is_on_remote or any(op.started_at for op in ops):
        return False
    remove(draft)
    file.write(size=draft.size, modified_at=draft.modified_at)
    queue.align(file, blob=Blob.of(ops[0]))
    return True


def move(node: Node, folder: Node, name: str) -> None:
    # A change of spelling alone leaves the old one leading to the node.
    alias = node.name if (node.parent_id, node.alias) == (folder.pk, name) else ""
    node.parent = folder
    node.write(parent_id=folder.pk, name=name, alias=alias, held=names.is_transient(name))
    queue.align(node, moved=True)


def trash(node: Node) -> None:
    """A caller's trash covers what listings have shown it, even where it has not read that content."""
    for some in bulk.chunks([each.pk for each in remove(node) if each.seen_version != each.base_version]):
        Node.objects.filter(pk__in=some).update(base_version=F("seen_version"), base_sha256="")


def remove(top: Node) -> list[Node]:
    """Take a node and all beneath it out of the callers' tree, and return them."""
    nodes, now = [top, *tree.beneath(top, "parent")], timezone.now()
    # In the remote's tree most lie beneath the top, and go with it. The rest need a trash of their own.
    apart = {node.pk for node in nodes if node is top or node.remote_parent_id not in {None, node.parent_id}}
    for some in bulk.chunks([node.pk for node in nodes]):
        Node.objects.filter(pk__in=some).update(removed_at=now)
        owed = list(PendingOp.objects.owed().filter(node__in=some))
        queue.drop([op for op in owed if not op.started_at])
        apart |= {op.node_id for op in owed if op.started_at}
    # What was trashed earlier, from a folder that now goes too, no longer needs one.
    for some in bulk.chunks([node.pk for node in nodes if node.is_folder]):
        trashed = Node.objects.filter(remote_parent__in=some, removed_at__isnull=False)
        queue.drop(list(PendingOp.objects.queued().filter(node__in=trashed)))
    for some in bulk.chunks(sorted(apart)):
        for node in Node.objects.filter(pk__in=some):
            queue.align(node)
    return nodes
