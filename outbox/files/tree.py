"""Queries on a drive's two trees: the local tree, which the application sees, and the tree on the remote."""

from collections.abc import Iterable, Sequence
from typing import Literal

from django.db.models import Min, Q, QuerySet, Value
from django.db.models.functions import Lower

from outbox.core import bulk, clock, sql
from outbox.files import locks, names, observations
from outbox.files.locks import Lock
from outbox.files.models import Node, PendingOp
from outbox.models import Remote

OFF_REMOTE = {"remote_parent_id": None, "remote_name": ""}
NO_BASELINE = {"base_version": "", "base_size": 0, "base_sha256": ""}


def drives() -> QuerySet[Remote]:
    """The remotes whose files have been used."""
    return Remote.objects.filter(pk__in=Node.objects.filter(parent=None).values("remote_id"))


def roots() -> QuerySet[Node]:
    """One root for each drive."""
    every = Node.objects.filter(parent=None)
    return every.filter(pk__in=every.values("remote").annotate(first=Min("pk")).values("first"))


def named(name: str) -> QuerySet[Node]:
    """The nodes of every drive that have a name, in any letter case."""
    return Node.objects.alias(lower=Lower("name")).filter(lower=Lower(Value(name)), parent__isnull=False)


def root(remote_id: int, lock: Lock | None = None) -> Node:
    where = "remote_id = %s AND parent_id IS NULL"
    while not (found := _one_of(where, [remote_id], lock)):
        Node.objects.create(remote_id=remote_id, is_folder=True, is_provisional=True)
    return found


def child(folder: Node, name: str, lock: Lock | None = None) -> Node | None:
    """The node in the local tree that has this name, or has it as its alias."""
    listed, pks = sql.among([each.pk for each in (folder, *folder.twins)])
    inside = f"parent_id IN {listed} AND removed_at IS NULL"
    # The second condition on the alias lets SQLite use the partial index.
    node = _one_of(f"{inside} AND name = %s", [*pks, name], lock) or _one_of(
        f"{inside} AND alias = %s AND alias > ''", [*pks, name], lock
    )
    if node and node.is_provisional and node.is_folder and node.name != name:
        # Its twins may not have the alias.
        node = _one_of(f"{inside} AND name = %s", [*pks, node.name], lock)
    if node and node.parent_id == folder.pk:
        node.parent = folder
    return node


def taken(folder: Node, wanted: Sequence[str]) -> set[str]:
    """Those of the names for which `child` finds a node."""
    listed, pks = sql.among([each.pk for each in (folder, *folder.twins)])
    inside, among = (
        f"FROM {Node._meta.db_table} WHERE parent_id IN {listed} AND removed_at IS NULL",
        sql.marks(len(wanted)),
    )
    by_name, by_alias = f"SELECT name {inside} AND name IN {among}", f"SELECT alias {inside} AND alias IN {among}"
    return {name for (name,) in sql.run(f"{by_name} UNION ALL {by_alias} AND alias > ''", [*pks, *wanted] * 2)}


def _one_of(where: str, params: Sequence[object], lock: Lock | None) -> Node | None:
    """The node at one place, with its twins. Only an exclusive lock is taken on those too, so they can be merged."""
    while rows := sql.select(Node, f"WHERE {where}", params):
        observations.show(rows)
        node = _with_twins(rows)
        if not (lock and locks.are_needed()):
            return node
        wanted = [node, *node.twins] if lock is Lock.EXCLUSIVE else [node]
        listed, pks = sql.among([each.pk for each in wanted])
        current = sql.select(Node, f"WHERE {where} AND id IN {listed} ORDER BY id {lock}", [*params, *pks])
        # Otherwise the transaction that we waited for has moved one of them.
        if len(current) == len(wanted):
            observations.show(current)
            return _with_twins([*current, *(each for each in node.twins if each not in wanted)], first=node)
    return None


def _with_twins(rows: Sequence[Node], first: Node | None = None) -> Node:
    """Choose the node that stands for all at one path: a folder that is on the remote, or a file with newer bytes."""
    if len(rows) == 1:
        return rows[0]

    def rank(node: Node) -> tuple[bool, bool, bool, int]:
        return node != first, not (node.is_on_remote if node.is_folder else node.is_owed), node.is_provisional, node.pk

    node, *others = sorted(rows, key=rank)
    node.twins = [each for each in others if (each.is_folder, each.name) == (node.is_folder, node.name)]
    return node


def children(folder: Node) -> list[Node]:
    """The nodes in a folder of the local tree, sorted by name."""
    named: dict[str, list[Node]] = {}
    observations.show(nodes := list(Node.objects.filter(parent__in=[folder, *folder.twins], removed_at=None)))
    for node in nodes:
        named.setdefault(node.name, []).append(node)
    return [_with_twins(named[name]) for name in sorted(named)]


def occupant(folder_id: int, name: str) -> Node | None:
    """The node in the remote tree that has this name."""
    place = [folder_id, names.key(name), name]
    rows = sql.select(Node, "WHERE remote_parent_id = %s AND remote_key = %s AND remote_name = %s", place)
    return min(rows, key=lambda node: (node.is_provisional, node.pk), default=None)


def walk(remote_id: int, path: Sequence[str], lock: Lock | None = None) -> list[Node]:
    """The root, and then the nodes along a path for as far as they are known.

    `lock` is for the node at the end. With any lock, the folders above it are kept in place.
    """
    above = lock and Lock.SHARE
    nodes = [root(remote_id, above)]
    for depth, name in enumerate(path, start=1):
        if not (node := child(nodes[-1], name, lock if depth == len(path) else above)):
            break
        nodes.append(node)
    return nodes


def at(remote_id: int, path: Sequence[str], lock: Lock | None = None) -> Node | None:
    nodes = walk(remote_id, path, lock)
    return nodes[-1] if len(nodes) > len(path) else None


def descendants(folder: Node, tree: Literal["parent", "remote_parent"], *, lock: bool = False) -> list[Node]:
    """All nodes in a folder at any depth, parents first. The local tree ("parent") leaves out removed nodes."""
    nodes: list[Node] = []
    level = [each.pk for each in (folder, *(folder.twins if tree == "parent" else ())) if each.is_folder]
    rows = Node.objects.filter(removed_at=None) if tree == "parent" else Node.objects.all()
    rows = rows.select_for_update() if lock else rows
    while level:
        found = [node for some in bulk.chunks(level) for node in rows.filter(**{f"{tree}__in": some})]
        nodes += found
        level = [node.pk for node in found if node.is_folder]
    return nodes


def lock_subtrees(tops: Iterable[int | None]) -> None:
    """Lock nodes exclusively, with all that is in them in either tree. This never waits, and raises Busy instead."""
    level, locked = {pk for pk in tops if pk and locks.are_needed()}, set[int]()
    while level:
        locks.require(level, Lock.EXCLUSIVE)
        locked |= level
        inside = (Q(parent__in=some, removed_at=None) | Q(remote_parent__in=some) for some in bulk.chunks(list(level)))
        level = {pk for each in inside for pk in Node.objects.filter(each).values_list("pk", flat=True)} - locked


def remote_paths(top: Node, path: str) -> dict[str, Node]:
    """All that the remote is known to have in a folder at `path`, by its path."""
    paths, nodes = {top.pk: path}, {}
    for node in descendants(top, "remote_parent"):
        paths[node.pk] = names.join(paths[node.remote_parent_id or 0], node.remote_name)
        nodes[paths[node.pk]] = node
    return nodes


def idle_subtree(top: Node) -> list[Node]:
    """A node and then its descendants, or [] if an operation is owed for any, since that would recreate its folders."""
    nodes = list(dict.fromkeys([top, *descendants(top, "parent"), *descendants(top, "remote_parent")]))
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


def forget_twin(twin: Node, kept: Node) -> bool:
    """Forget the second node for one file, unless work is owed for it. A baseline that only it has is kept."""
    forget(idle := idle_subtree(twin))
    is_same = kept.is_on_remote and kept.remote_name == twin.remote_name and not kept.is_folder
    if idle and is_same and twin.base_version and not kept.base_version and not kept.is_owed:
        kept.write(**{name: getattr(twin, name) for name in (*NO_BASELINE, "seen_version")})
    return bool(idle)


def has_moved_twin(file: Node) -> bool:
    """Whether a second node for the same remote file has been moved or trashed, by itself or with its folder."""
    return any(_moved_twins(file)[-1:])


def is_outdated(folder: Node) -> bool:
    """Whether a second node for this folder, or for one above it, has been moved or trashed."""
    return any(_moved_twins(folder))


def _moved_twins(last: Node) -> list[bool]:
    """For each node along a remote path, whether it has a second node that has been moved or trashed."""
    nodes, found = Node.objects.filter(remote_id=last.remote_id), list[bool]()
    if not (locks.are_needed() and last.remote_parent_id and nodes.filter(is_provisional=True).exists()):
        return found
    remote_tree, has_moved = RemoteTree(), dict.fromkeys(nodes.filter(parent=None), False)
    for ours in remote_tree.chain(last.pk):
        has_moved = {
            node: has_moved[folder] or (node != ours and not node.is_in_place)
            for folder in has_moved
            for node in remote_tree.occupants(folder.pk, ours.remote_name)
            if node.remote_name == ours.remote_name
        }
        found.append(any(has_moved.values()))
    return found


class RemoteTree:
    """Looks up nodes and their remote paths, and caches each node."""

    def __init__(self) -> None:
        self._nodes: dict[int, Node] = {}
        self._alike: dict[tuple[int, str], list[Node]] = {}

    def load(self, pks: Sequence[int]) -> None:
        self._nodes |= locks.nodes(pk for pk in pks if pk not in self._nodes)

    def lock(self, pks: Sequence[int]) -> set[int]:
        """Lock those of the nodes that are available, read them afresh, and return their keys."""
        self._nodes |= (locked := locks.available(pks))
        self.load([pk for node in locked.values() for pk in (node.parent_id, node.remote_parent_id) if pk])
        placeable = [node for node in locked.values() if node.parent_id and self.node(node.parent_id).is_on_remote]
        self._load_occupants({(node.parent_id or 0, names.key(node.name)) for node in placeable})
        return set(locked)

    def _load_occupants(self, places: set[tuple[int, str]]) -> None:
        self._alike |= {place: [] for place in places}
        if places:
            (listed, pks), keys = sql.among({folder_id for folder_id, _ in places}), [key for _, key in places]
            where = f"WHERE remote_parent_id IN {listed} AND remote_key IN {sql.marks(len(keys))}"
            for node in sql.select(Node, where, [*pks, *keys]):
                if (place := (node.remote_parent_id or 0, node.remote_key)) in places:
                    self._alike[place].append(node)

    def node(self, pk: int) -> Node:
        if pk not in self._nodes:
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
            self._load_occupants({place})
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
