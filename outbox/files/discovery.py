"""Updating nodes from the remote's contents, while the drain may be changing them.

Requests are made without any lock. An answer is applied only to nodes that had no operation owed before or
after the request. For other nodes, it could show the state either before or after an operation.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from posixpath import basename
from typing import TypeVar

from django.conf import settings
from django.db.models import Q
from django.utils import timezone

from outbox.core import clock, db
from outbox.core.english import gettext_noop
from outbox.engine.cluster import wake
from outbox.files import locks, matching, names, observations, queue, tree
from outbox.files.availability import check_root
from outbox.files.backends.base import Backend, Entry, Failed
from outbox.files.backends.spellings import fold, interim_path
from outbox.files.locks import Busy, Lock
from outbox.files.models import Node, PendingOp

T = TypeVar("T")
TRIES = 8


def possible_paths(node_id: int) -> list[str]:
    """The paths that a node may have on the remote. There are several while it or one of its folders is being moved."""
    remote_tree = tree.RemoteTree()
    if not remote_tree.node(node_id).is_on_remote:
        return []
    chain, path = remote_tree.chain(node_id), remote_tree.path(node_id)
    moves = PendingOp.objects.started().filter(node__in=chain, target_folder__isnull=False)
    # Cut the path by depth and not by prefix, because a folder's spelling may have changed since the move started.
    return [
        path,
        *(names.join(top, *path.split("/")[op.source.count("/") + 1 :]) for op in moves for top in _destinations(op)),
    ]


def _destinations(op: PendingOp) -> list[str]:
    """The paths that a started operation may give its node."""
    return [op.target, interim_path(op.source, op.target)] if fold(op.source) == fold(op.target) else [op.target]


def request_at(node_id: int, request: Callable[[str], T | None]) -> tuple[list[str], T | None]:
    """Make a request at a node's remote path, and repeat it if the node moved. Returns its possible paths too."""
    for _ in range(TRIES):
        before = possible_paths(node_id)
        answer = next((answer for answer in map(request, before) if answer is not None), None)
        after = possible_paths(node_id)
        if before == after or (answer is not None and before[:1] == after[:1]):
            return after, answer
    raise Failed(gettext_noop("It was moved during each of several requests"))


def new_node(folder: Node, name: str, entry: Entry, *, for_application: bool) -> Node:
    """Build an unsaved node for a remote entry. With `for_application` it gets a baseline, and can be replaced."""
    place = {"parent": folder, "name": name, "remote_parent": folder, "remote_name": name, "created_at": clock.now()}
    node = Node(remote_id=folder.remote_id, is_folder=entry.is_folder, is_provisional=entry.is_folder, **place)
    vars(node).update(changes_from(node, entry, for_application=for_application), remote_key=names.key(name))
    return node


def changes_from(node: Node, entry: Entry, *, for_application: bool) -> dict[str, object]:
    """The changes that bring a node up to date with a remote entry."""
    changes: dict[str, object] = {}
    if not entry.is_folder and entry.version != node.seen_version:
        shown = {"size": entry.size, "modified_at": _local(entry.modified_at)}
        changes |= {name: value for name, value in shown.items() if getattr(node, name) != value}
        if for_application or not node.seen_version:
            changes["seen_version"] = entry.version
    if not entry.is_folder and for_application and not node.base_version:
        changes |= {"base_version": entry.version, "created_at": clock.now()}
    return changes


def _local(moment: datetime | None) -> datetime | None:
    return moment if settings.USE_TZ or moment is None else timezone.make_naive(moment)


class _Folder:
    """A snapshot of the rows for a folder's children, or for one name in it."""

    def __init__(self, folder_id: int, only: str | None) -> None:
        remote, local = Q(remote_parent=folder_id), Q(parent=folder_id, removed_at=None)
        if only is not None:
            remote, local = remote & Q(remote_key=names.key(only), remote_name=only), local & Q(name=only)
        self.node = Node.objects.get(pk=folder_id)
        self.arriving = {
            basename(path) for op in PendingOp.objects.filter(target_folder=folder_id) for path in _destinations(op)
        }
        self.remote = _by("remote_name", Node.objects.filter(remote))
        self.local = _by("name", Node.objects.filter(local))
        owed = PendingOp.objects.owed().filter(node__in=Node.objects.filter(remote))
        observations.show([self.node, *self.remote.values()])
        self.busy = set(owed.values_list("node", flat=True))


def _by(name: str, nodes: Iterable[Node]) -> dict[str, Node]:
    """Of twins, this keeps the same one as `tree.occupant`."""
    return {getattr(node, name): node for node in sorted(nodes, key=lambda n: (n.is_provisional, n.pk), reverse=True)}


@dataclass
class _Differences:
    added: list[Node] = field(default_factory=list)
    changed: list[tuple[Node, dict[str, object]]] = field(default_factory=list)
    # Our own folders that the remote turns out to have.
    adopted: list[Node] = field(default_factory=list)
    # Each is a node with its descendants.
    lost: list[list[Node]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass
class Ambiguous(Exception):
    """The remote has something under a new name, but may store it under another spelling."""

    name: str


def refresh(
    backend: Backend,
    folder: Node,
    only: str | None,
    *,
    for_application: bool,
    also: Sequence[str] = (),
    is_stored: bool = False,
) -> dict[str, Entry] | None:
    """Update a folder's nodes from the remote, or only the one named `only`. None if the remote has nothing there.

    Returns the names, of ours or in `also`, that a listing showed under another spelling, each with its entry.
    """
    matches: dict[str, Entry] = {}

    def look_up(path: str, name: str) -> dict[str, Entry] | None:
        if not (entry := backend.stat(names.join(path, name))):
            return None
        is_new = not is_stored and name not in before.remote
        if is_new and (
            tree.RemoteTree().occupants(folder.pk, name) or matching.has_other_spellings(backend, path, name)
        ):
            raise Ambiguous(name)
        return {name: entry}

    def request(path: str) -> dict[str, Entry] | None:
        nonlocal matches
        if only is not None:
            return look_up(path, only)
        if (listed := backend.listdir(path)) is None:
            return None
        unlisted = {*before.remote, *also} - {each.name for each in listed}
        above = path.split("/") if path else []
        entries = {each.name: each for each in listed if not names.problem([*above, each.name])}
        ours = before.remote.keys() | before.arriving
        unsent = [name for name, node in before.local.items() if not node.is_on_remote]
        matches = matching.stored_as(backend, path, [*ours, *unsent, *also], entries)
        entries |= matching.hidden(backend, path, unlisted - matches.keys())
        # Our own files are compared under the spellings that their rows have.
        for name in matches.keys() & ours:
            entries[name] = matches[name]
            if matches[name].name not in ours:
                entries.pop(matches[name].name, None)
        return entries

    before = _Folder(folder.pk, only)
    paths, entries = request_at(folder.pk, request)
    if entries is None and (only is None or before.remote):
        check_root(backend)

    def differences() -> _Differences:
        # A folder that is half moved shows only a part of itself.
        whole = len(paths) == 1 and possible_paths(folder.pk) == paths
        now = _Folder(folder.pk, only)
        differences = _compare(before, now, entries or {}, whole=whole, for_application=for_application)
        if whole and only is None and not now.node.listed:
            differences.changed.append((now.node, {"listed": True}))
        return differences

    if observations.are_deferred():
        _store_in_transaction(folder, differences, also)
    else:
        _store(folder, differences)
    return None if entries is None else matches


def may_lock(name: str, asked: Sequence[str]) -> bool:
    """If a transaction has listed a folder only to look up some names, it must not lock the other files in it."""
    return not (asked and observations.are_deferred()) or names.key(name) in map(names.key, asked)


def _store(folder: Node, differences: Callable[[], _Differences], asked: Sequence[str] = ()) -> None:
    if found := differences():
        with db.write_transaction():
            locks.nodes([folder.pk], Lock.SHARE, wait=True)
            locked = _lock(found, asked)
            _apply(differences(), locked)
        if any(node.is_provisional for node in found.added):
            wake(queue.DRAIN)


def _store_in_transaction(folder: Node, differences: Callable[[], _Differences], asked: Sequence[str]) -> None:
    """Locks would last until the caller commits, so this only adds provisional nodes and forgets idle ones."""
    changed: list[tuple[Node, dict[str, object]]] = []

    def without_locks() -> _Differences:
        found = differences()
        changed[:] = found.changed
        # The drain gives the place of such a twin to the folder whose mkdir is queued.
        twins = [
            new_node(own.parent or folder, own.name, Entry(name=own.name, is_folder=True), for_application=False)
            for own in found.adopted
        ]
        for node in found.added:
            node.is_provisional = True
        return _Differences(added=[*found.added, *twins], lost=found.lost)

    _store(folder, without_locks, asked)
    if changed:
        observations.record(changed)


def _compare(
    before: _Folder, now: _Folder, entries: Mapping[str, Entry], *, whole: bool, for_application: bool
) -> _Differences:
    differences = _Differences()
    if now.node.removed_at or not now.node.is_on_remote:
        return differences
    busy = before.busy | now.busy
    for name, node in now.remote.items():
        was, entry = before.remote.get(name), entries.get(name)
        if not was or was != node or was.seen_version != node.seen_version or node.pk in busy or node.removed_at:
            continue
        if entry and entry.is_folder == node.is_folder:
            if changes := changes_from(node, entry, for_application=for_application):
                differences.changed.append((node, changes))
        elif whole and (lost := tree.idle_subtree(node)):
            differences.lost.append(lost)
            differences.added += [new_node(now.node, name, entry, for_application=for_application)] if entry else []
    ours = before.remote.keys() | now.remote.keys() | before.arriving | now.arriving
    for name in entries.keys() - ours:
        if own := now.local.get(name):
            if entries[name].is_folder and own.is_folder and not own.is_on_remote and not _has_started(own):
                differences.adopted.append(own)
        elif name not in before.local:
            differences.added.append(new_node(now.node, name, entries[name], for_application=for_application))
    return differences


def _has_started(node: Node) -> bool:
    return PendingOp.objects.started().filter(node=node).exists()


def _lock(differences: _Differences, asked: Sequence[str]) -> set[int]:
    """Lock the nodes that differ. One that another transaction has locked is left to it, or to a later request."""
    locked = set(locks.available(node.pk for node in [*dict(differences.changed), *differences.adopted]))
    for top, *_ in differences.lost:
        if may_lock(top.remote_name, asked):
            with contextlib.suppress(Busy), locks.or_busy():
                tree.lock_subtrees([top.pk])
                locked.add(top.pk)
    return locked


def _apply(differences: _Differences, locked: set[int]) -> None:
    tree.forget([node for nodes in differences.lost if nodes[0].pk in locked for node in nodes])
    staying = {nodes[0].name for nodes in differences.lost if nodes[0].pk not in locked}
    # Two listings that discover the same files insert them in the same order, and so cannot deadlock.
    added = sorted((node for node in differences.added if node.name not in staying), key=lambda node: node.name)
    Node.objects.bulk_create(added, batch_size=500, ignore_conflicts=True)
    for node, changes in differences.changed:
        if node.pk in locked:
            node.write(**changes)
    for node in differences.adopted:
        if node.pk in locked:
            # Nothing is confirmed on the remote inside a provisional folder.
            node.write(is_provisional=node.is_provisional or Node.objects.get(pk=node.parent_id or 0).is_provisional)
            adopt(node)


def adopt(folder: Node) -> None:
    """Note that the remote already has a folder whose mkdir is queued."""
    folder.write(remote_parent_id=folder.parent_id, remote_name=folder.name, listed=False, held=False)
    queue.reconcile(folder)
