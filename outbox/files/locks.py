"""The locks on a drive's rows. They matter only on PostgreSQL, since SQLite has one writer at a time.

A node's row lock covers its operations too. The application's transactions may stay open for long, so they lock only
what they change: first its path, and then the nodes along that path from the top down. The drain never waits for them.
It leaves a locked node for later, and goes on with the others.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum

from django.db import IntegrityError, OperationalError, connection, transaction

from outbox.core import bulk, sql
from outbox.files.models import Node, PathLock


class Lock(StrEnum):
    # Stops the node from being moved or removed. It is taken on the folders above a change.
    SHARE = "FOR KEY SHARE"
    # Stops others from changing the node or its operations. Changes inside a folder can go on.
    UPDATE = "FOR NO KEY UPDATE"
    # Needed to move or remove the node.
    EXCLUSIVE = "FOR UPDATE"


class Busy(Exception):
    """Another transaction has locked something that is needed."""


def are_needed() -> bool:
    return connection.vendor == "postgresql"


def nodes(pks: Iterable[int | None], lock: Lock | None = None, *, wait: bool = False) -> dict[int, Node]:
    """Read nodes and lock them. Unless `wait` is set, those that another transaction has locked are left out."""
    clause = f"ORDER BY id {lock}{'' if wait else ' SKIP LOCKED'}" if lock and are_needed() else ""
    found: dict[int, Node] = {}
    for some in bulk.chunks(sorted({pk for pk in pks if pk})):
        listed, params = sql.among(some)
        found |= {node.pk: node for node in sql.select(Node, f"WHERE id IN {listed} {clause}", params)}
    return found


def available(pks: Iterable[int | None], lock: Lock = Lock.UPDATE) -> dict[int, Node]:
    """Lock those of the nodes that can be changed without waiting, even at the commit, which checks their folders."""
    found = nodes(pks, lock)
    if not are_needed():
        return found
    above = {node.pk: {node.parent_id, node.remote_parent_id} - {None} for node in found.values()}
    kept = shared(set().union(*above.values()))
    return {pk: node for pk, node in found.items() if above[pk] <= kept}


def shared(pks: Iterable[int | None]) -> set[int]:
    """Take a shared lock on those of the nodes that allow it without waiting, and return their keys."""
    wanted = {pk for pk in pks if pk}
    if not (wanted and are_needed()):
        return wanted
    statement = f"SELECT id FROM {Node._meta.db_table} WHERE id IN {sql.among(wanted)[0]} {Lock.SHARE} SKIP LOCKED"
    return {pk for (pk,) in sql.run(statement)}


def require(pks: Iterable[int | None], lock: Lock = Lock.UPDATE) -> None:
    """Lock all of the nodes without waiting, or raise Busy."""
    wanted = {pk for pk in pks if pk}
    if are_needed() and len(available(wanted, lock)) < len(wanted):
        raise Busy


@contextmanager
def or_busy() -> Iterator[None]:
    """A savepoint that raises Busy if another transaction holds a row or a name, or has just taken the name."""
    try:
        with transaction.atomic():
            yield
    except (IntegrityError, OperationalError) as error:
        # These are lock_not_available and unique_violation.
        if getattr(error.__cause__, "sqlstate", None) in {"55P03", "23505"}:
            raise Busy from error
        raise


def paths(remote_id: int, places: Iterable[Sequence[str]]) -> None:
    """Wait for other transactions that change these paths, which may have no node that we can see."""
    keys = [hashlib.sha256(ascii([remote_id, *place]).encode()).hexdigest()[:32] for place in sorted(map(list, places))]
    for some in bulk.chunks(list(dict.fromkeys(keys)) if are_needed() else []):
        # Whoever inserts the same key waits for this transaction. Advisory locks would run out in a large import.
        sql.do(f"INSERT INTO {PathLock._meta.db_table} VALUES {', '.join(['(%s)'] * len(some))}", some)
        sql.do(f"DELETE FROM {PathLock._meta.db_table} WHERE key IN {sql.marks(len(some))}", some)
