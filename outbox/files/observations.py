"""What reads learn about known nodes, such as a new baseline, inside the application's transactions on PostgreSQL.

Writing it at once would lock the nodes until the commit, so two readers could deadlock, and the drain would wait.
So it is kept in memory, shown to the same transaction, and written when that changes the node or has committed.
"""

import contextlib
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from django.db import transaction

from outbox.core import bulk, db, sql
from outbox.files import locks
from outbox.files.locks import Busy, Lock
from outbox.files.models import Node, PendingOp

Changes = Mapping[str, object]


@dataclass(eq=False)
class _Observation:
    # The node's baseline when this was observed. If it has another now, the changes are out of date.
    baseline: tuple[str, str]
    changes: Changes


class _Index(dict[int, list["weakref.ref[_Observation]"]]):
    """One transaction's observations, oldest first. Only its commit hooks keep them, so a rollback drops them."""


_indexes: "weakref.WeakValueDictionary[object, _Index]" = weakref.WeakValueDictionary()


def are_deferred() -> bool:
    return locks.are_needed() and db.in_transaction()


def record(changed: Sequence[tuple[Node, Changes]], *, wait: bool = False) -> None:
    """Change nodes that have not been written since they were read. Unless `wait` is set, locked ones are left."""
    new = {node.pk: _Observation(_baseline(node), changes) for node, changes in changed}

    def write() -> None:
        with db.write_transaction():
            nodes = locks.nodes(new, Lock.UPDATE, wait=True) if wait else locks.available(new)
            _write(nodes.values(), {pk: [each] for pk, each in new.items()})

    if not are_deferred():
        write()
        return
    index = _indexes.setdefault(transaction.get_connection(), _Index())
    for pk, each in new.items():
        index.setdefault(pk, []).append(weakref.ref(each))

    def committed() -> None:
        # Later observations stay, since a hook that runs before theirs may change their nodes.
        for pk, each in new.items():
            index[pk] = [ref for ref in index[pk] if ref() is not each]
        # Wait briefly, for the drain's locks. A longer wait means that a transaction is changing the file, so give up.
        with contextlib.suppress(Busy), locks.or_busy():
            sql.limit_waits()
            write()

    transaction.on_commit(committed, robust=True)


def show(nodes: Iterable[Node]) -> None:
    """Add what this transaction has observed to instances that have just been read."""
    if observed := _observed(nodes := list(nodes)):
        for node, changes in _current(nodes, observed):
            vars(node).update(changes)


def save(nodes: Sequence[Node]) -> None:
    """Write what this transaction has observed of nodes that it has locked, and is about to change."""
    if observed := _observed(nodes):
        written = _write(locks.nodes(observed).values(), observed)
        for node in nodes:
            vars(node).update(written.get(node.pk, {}))


def _observed(nodes: Sequence[Node]) -> dict[int, list[_Observation]]:
    if not (_indexes and (index := _indexes.get(transaction.get_connection()))):
        return {}
    return {node.pk: [each for ref in index[node.pk] if (each := ref())] for node in nodes if node.pk in index}


def _write(nodes: Iterable[Node], observed: Mapping[int, Sequence[_Observation]]) -> dict[int, Changes]:
    current = _current(nodes, observed)
    for node, changes in current:
        node.write(**changes)
    return {node.pk: changes for node, changes in current}


def _current(nodes: Iterable[Node], observed: Mapping[int, Sequence[_Observation]]) -> list[tuple[Node, Changes]]:
    """The changes that still hold for each node. None do once it has been removed, or has new bytes."""
    uploads, found = PendingOp.objects.owed().exclude(blob=""), list[tuple[Node, Changes]]()
    staged = {pk for some in bulk.chunks(list(observed)) for (pk,) in uploads.filter(node__in=some).values_list("node")}
    for node in nodes:
        if node.pk in observed and node.pk not in staged and not node.removed_at:
            changes: dict[str, object] = {}
            for each in observed[node.pk]:
                if each.baseline == _baseline(node, changes):
                    changes |= each.changes
            found.append((node, changes))
    return found


def _baseline(node: Node, changes: Changes | None = None) -> tuple[str, str]:
    values = {**vars(node), **(changes or {})}
    return values["base_version"], values["base_sha256"]
