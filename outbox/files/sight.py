"""Learning what the remote has, while the drain may be changing it.

A request is made with no lock held. Its answer is believed only about nodes that were at rest both before
and after it, since for the others it may show either side of a step.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from posixpath import basename
from typing import TypeVar

from django.conf import settings
from django.db.models import Q
from django.utils import timezone

from outbox.files import matching, names, queue, tree
from outbox.files.availability import check_root
from outbox.files.backends.base import Backend, Entry, Failed
from outbox.files.backends.spellings import fold, interim_path
from outbox.files.models import Node, PendingOp

T = TypeVar("T")
TRIES = 8


def routes(node_id: int) -> list[str]:
    """Where the remote may have a node: several paths while it or a folder above it is being moved; none if nowhere."""
    places = tree.Places()
    if not places.node(node_id).is_on_remote:
        return []
    chain, path = places.chain(node_id), places.path(node_id)
    moves = PendingOp.objects.started().filter(node__in=chain, target_folder__isnull=False)
    # By depth, since a folder above may have been given another spelling since the operation started.
    return [
        path,
        *(names.join(top, *path.split("/")[op.source.count("/") + 1 :]) for op in moves for top in _stops(op)),
    ]


def _stops(op: PendingOp) -> list[str]:
    """The paths that a started operation may give its node."""
    return [op.target, interim_path(op.source, op.target)] if fold(op.source) == fold(op.target) else [op.target]


def ask(node_id: int, request: Callable[[str], T | None]) -> tuple[list[str], T | None]:
    """Make a request about a node at its remote path, again if it was moved meanwhile. Returns its routes too."""
    for _ in range(TRIES):
        before = routes(node_id)
        answer = next((answer for answer in map(request, before) if answer is not None), None)
        after = routes(node_id)
        if before == after or (answer is not None and before[:1] == after[:1]):
            return after, answer
    raise Failed("It keeps being moved")


def found(folder: Node, name: str, entry: Entry, *, trusting: bool) -> Node:
    """An unsaved node for what the remote has. With `trusting`, a caller has seen it, and may replace it."""
    place = {"parent": folder, "name": name, "remote_parent": folder, "remote_name": name}
    node = Node(remote_id=folder.remote_id, is_folder=entry.is_folder, **place)
    vars(node).update(seen(node, entry, trusting=trusting), remote_key=names.key(name))
    return node


def seen(node: Node, entry: Entry, *, trusting: bool) -> dict[str, object]:
    """What an entry changes in its node."""
    changes: dict[str, object] = {}
    if not entry.is_folder and entry.version != node.seen_version:
        shown = {"size": entry.size, "modified_at": _local(entry.modified_at)}
        changes |= {name: value for name, value in shown.items() if getattr(node, name) != value}
        if trusting or not node.seen_version:
            changes["seen_version"] = entry.version
    if not entry.is_folder and trusting and not node.base_version:
        changes["base_version"] = entry.version
    return changes


def _local(moment: datetime | None) -> datetime | None:
    return moment if settings.USE_TZ or moment is None else timezone.make_naive(moment)


class _Folder:
    """What our rows say of a folder's children, or of one name in it."""

    def __init__(self, folder_id: int, only: str | None) -> None:
        placed, wanted = Q(remote_parent=folder_id), Q(parent=folder_id, removed_at=None)
        if only is not None:
            placed, wanted = placed & Q(remote_name=only), wanted & Q(name=only)
        self.node = Node.objects.get(pk=folder_id)
        self.arriving = {
            basename(path) for op in PendingOp.objects.filter(target_folder=folder_id) for path in _stops(op)
        }
        self.placed = {node.remote_name: node for node in Node.objects.filter(placed)}
        self.wanted = {node.name: node for node in Node.objects.filter(wanted)}
        owed = PendingOp.objects.owed().filter(node__in=Node.objects.filter(placed))
        self.busy = set(owed.values_list("node", flat=True))


@dataclass
class _News:
    added: list[Node] = field(default_factory=list)
    changed: list[tuple[Node, dict[str, object]]] = field(default_factory=list)
    # Our own folders that the remote turns out to have.
    adopted: list[Node] = field(default_factory=list)
    lost: list[Node] = field(default_factory=list)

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
    trusting: bool,
    also: Sequence[str] = (),
    is_stored: bool = False,
) -> dict[str, Entry] | None:
    """Bring the nodes in a folder, or the one of a name, up to date. None if the remote has nothing there.

    Returns the names, of ours or in `also`, that a listing showed under another spelling, each with its entry.
    """
    matches: dict[str, Entry] = {}

    def look_up(path: str, name: str) -> dict[str, Entry] | None:
        if not (entry := backend.stat(names.join(path, name))):
            return None
        is_new = not is_stored and name not in before.placed
        if is_new and (tree.Places().occupants(folder.pk, name) or matching.has_other_spellings(backend, path, name)):
            raise Ambiguous(name)
        return {name: entry}

    def request(path: str) -> dict[str, Entry] | None:
        nonlocal matches
        if only is not None:
            return look_up(path, only)
        if (listed := backend.listdir(path)) is None:
            return None
        # nginx leaves names that start with a dot out of its listings, so ask about those that we know.
        hidden = {name for name in [*before.placed, *also] if name.startswith(".")} - {each.name for each in listed}
        above = path.split("/") if path else []
        entries = {each.name: each for each in listed if not names.problem([*above, each.name])}
        ours = before.placed.keys() | before.arriving
        unsent = [name for name, node in before.wanted.items() if not node.is_on_remote]
        matches = matching.stored_as(backend, path, [*ours, *unsent, *also], entries)
        entries |= {name: each for name in hidden - matches.keys() if (each := backend.stat(names.join(path, name)))}
        # Our own files are compared under the spellings that their rows have.
        for name in matches.keys() & ours:
            entries[name] = matches[name]
            if matches[name].name not in ours:
                entries.pop(matches[name].name, None)
        return entries

    before = _Folder(folder.pk, only)
    paths, entries = ask(folder.pk, request)
    if entries is None and (only is None or before.placed):
        check_root(backend)

    def news() -> _News:
        # A folder that is half moved shows only a part of itself.
        whole = len(paths) == 1 and routes(folder.pk) == paths
        now = _Folder(folder.pk, only)
        news = _compare(before, now, entries or {}, whole=whole, trusting=trusting)
        if whole and only is None and not now.node.listed:
            news.changed.append((now.node, {"listed": True}))
        return news

    # Most looks find nothing new, and a lock would last as long as the caller's transaction.
    if news():
        with tree.locked(folder.remote_id):
            _apply(news())
    return None if entries is None else matches


def _compare(before: _Folder, now: _Folder, entries: Mapping[str, Entry], *, whole: bool, trusting: bool) -> _News:
    news = _News()
    if now.node.removed_at or not now.node.is_on_remote:
        return news
    busy = before.busy | now.busy
    for name, node in now.placed.items():
        was, entry = before.placed.get(name), entries.get(name)
        if not was or was != node or was.seen_version != node.seen_version or node.pk in busy or node.removed_at:
            continue
        if entry and entry.is_folder == node.is_folder:
            if changes := seen(node, entry, trusting=trusting):
                news.changed.append((node, changes))
        elif whole and (lost := tree.at_rest(node)):
            news.lost += lost
            news.added += [found(now.node, name, entry, trusting=trusting)] if entry else []
    ours = before.placed.keys() | now.placed.keys() | before.arriving | now.arriving
    for name in entries.keys() - ours:
        if own := now.wanted.get(name):
            if entries[name].is_folder and own.is_folder and not own.is_on_remote and not _has_started(own):
                news.adopted.append(own)
        elif name not in before.wanted:
            news.added.append(found(now.node, name, entries[name], trusting=trusting))
    return news


def _has_started(node: Node) -> bool:
    return PendingOp.objects.started().filter(node=node).exists()


def _apply(news: _News) -> None:
    tree.forget(news.lost)
    Node.objects.bulk_create(news.added, batch_size=500)
    for node, changes in news.changed:
        node.write(**changes)
    for node in news.adopted:
        node.write(remote_parent_id=node.parent_id, remote_name=node.name, listed=False, held=False)
        queue.align(node)
