"""Queries on a drive's two trees: the local tree, which the application sees, and the tree on the remote."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from django.db.models import QuerySet

from outbox.core import bulk, clock, db, sql
from outbox.files import names
from outbox.files.models import Node, PendingOp
from outbox.models import Remote

OFF_REMOTE = {"remote_parent_id": None, "remote_name": ""}
NO_BASELINE = {"base_version": "", "base_size": 0, "base_sha256": ""}


def drives() -> QuerySet[Remote]:
    """The remotes whose files have been used."""
    return Remote.objects.filter(pk__in=Node.objects.filter(parent=None).values("remote_id"))


def lock(remote_id: int) -> None:
    """Lock a drive until the open transaction ends. Every change to its rows is made under this lock."""
    sql.advisory_lock("outbox.files", remote_id)


@contextmanager
def locked(remote_id: int, *, briefly: bool = False) -> Iterator[None]:
    with db.write_transaction():
        if briefly:
            sql.limit_waits()
        lock(remote_id)
        yield


def root(remote_id: int) -> Node:
    roots = Node.objects.filter(remote_id=remote_id, parent=None)
    if found := list(roots):
        return found[0]
    with locked(remote_id):
        return roots.first() or Node.objects.create(remote_id=remote_id, is_folder=True)


def child(folder: Node, name: str) -> Node | None:
    """The node in the local tree that has this name, or has it as its alias."""
    inside = Node.objects.filter(parent=folder, removed_at=None)
    # The second condition on the alias lets SQLite use the partial index.
    for node in inside.filter(name=name) or inside.filter(alias=name, alias__gt=""):
        node.parent = folder
        return node
    return None


def occupant(folder_id: int, name: str) -> Node | None:
    """The node in the remote tree that has this name."""
    return next(iter(Node.objects.filter(remote_parent=folder_id, remote_name=name)), None)


def walk(remote_id: int, path: Sequence[str]) -> list[Node]:
    """The root, and then the nodes along a path for as far as they are known."""
    nodes = [root(remote_id)]
    for name in path:
        if not (node := child(nodes[-1], name)):
            break
        nodes.append(node)
    return nodes


def at(remote_id: int, path: Sequence[str]) -> Node | None:
    nodes = walk(remote_id, path)
    return nodes[-1] if len(nodes) > len(path) else None


def descendants(folder: Node, tree: Literal["parent", "remote_parent"]) -> list[Node]:
    """All nodes in a folder at any depth, parents first. The local tree ("parent") leaves out removed nodes."""
    nodes: list[Node] = []
    level = [folder.pk] if folder.is_folder else []
    rows = Node.objects.filter(removed_at=None) if tree == "parent" else Node.objects.all()
    while level:
        found = [node for some in bulk.chunks(level) for node in rows.filter(**{f"{tree}__in": some})]
        nodes += found
        level = [node.pk for node in found if node.is_folder]
    return nodes


def remote_paths(top: Node, path: str) -> dict[str, Node]:
    """All that the remote is known to have in a folder at `path`, by its path."""
    paths, nodes = {top.pk: path}, {}
    for node in descendants(top, "remote_parent"):
        paths[node.pk] = names.join(paths[node.remote_parent_id or 0], node.remote_name)
        nodes[paths[node.pk]] = node
    return nodes


def idle_subtree(top: Node) -> list[Node]:
    """A node and its descendants, or [] if an operation is owed for any, since that would recreate its folders."""
    nodes = list({top, *descendants(top, "parent"), *descendants(top, "remote_parent")})
    owed = PendingOp.objects.owed()
    is_owed = any(
        owed.filter(node__in=some).exists() or owed.filter(target_folder__in=some).exists()
        for some in bulk.chunks(nodes)
    )
    return [] if is_owed else nodes


def forget(nodes: Sequence[Node]) -> None:
    """Remove nodes from both trees, because the remote no longer has them. Nothing may be owed for them."""
    for some in bulk.chunks([node.pk for node in nodes]):
        Node.objects.filter(pk__in=some).update(**OFF_REMOTE)
        Node.objects.filter(pk__in=some, removed_at=None).update(removed_at=clock.now())


class RemoteTree:
    """Looks up nodes and their remote paths, and caches each node."""

    def __init__(self) -> None:
        self._nodes: dict[int, Node] = {}
        self._alike: dict[tuple[int, str], list[Node]] = {}

    def load(self, pks: Sequence[int]) -> None:
        self._nodes |= Node.objects.in_bulk(set(pks) - self._nodes.keys())

    def node(self, pk: int) -> Node:
        self.load([pk])
        return self._nodes[pk]

    def chain(self, pk: int) -> list[Node]:
        """A node and the folders above it on the remote, from the top down and without the root."""
        nodes = []
        while (node := self.node(pk)).remote_parent_id is not None:
            nodes.append(node)
            pk = node.remote_parent_id
        return nodes[::-1]

    def occupants(self, folder_id: int, name: str) -> list[Node]:
        """The nodes that the remote has in a folder under any spelling of a name."""
        place = (folder_id, names.key(name))
        if place not in self._alike:
            self._alike[place] = list(Node.objects.filter(remote_parent=folder_id, remote_key=place[1]))
        return self._alike[place]

    def spelled_like(self, pk: int) -> list[Node]:
        """The other nodes whose whole remote path is a spelling of this one's."""
        chain = self.chain(pk)
        level = [self.node(each.remote_parent_id or 0) for each in chain[:1]]
        for each in chain:
            level = [node for folder in level for node in self.occupants(folder.pk, each.remote_name)]
        return [node for node in level if node.pk != pk]

    def path(self, pk: int) -> str:
        return names.join(*(node.remote_name for node in self.chain(pk)))
