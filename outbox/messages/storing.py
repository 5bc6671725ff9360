"""Writing checked messages in the caller's transaction."""

import functools
import secrets
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from django.db import DEFAULT_DB_ALIAS, transaction

from outbox.core import clock, db, log, sql
from outbox.engine.cluster import wake
from outbox.models import Message, Remote, StreamLock
from outbox.remotes.lookup import DRAIN, accepting

# The most for one statement.
BATCH = 500
BATCH_BYTES = 4 * 1024 * 1024
_COLUMNS = ("path", "body", "key", "stream", "priority", "line", "created_at", "due_at", "owed_from")
# These are written only if they differ from the database's defaults.
_OPTIONAL = {
    name: Message._meta.get_field(name).get_default()  # type: ignore[union-attr]
    for name in ("method", "content_type", "headers", "traceparent", "expires_at")
}
_REQUEST = attrgetter("path", "method", "content_type", "headers")
_FRESH = {"state": "pending", "attempts": 0, "last_error": ""}
# A repeat is skipped, because an error would break the caller's transaction.
_UNLESS_REPEATED = 'ON CONFLICT ("key", remote_id, namespace) DO NOTHING'
_RELOCK = "ON CONFLICT (remote_id, stream) DO UPDATE SET locked_at = excluded.locked_at"


def store_directly(remote: str | Remote, message: Message) -> bool:
    """The usual emit, in one statement that also finds the remote. If this returns False, call `store()`."""
    name = remote.name if isinstance(remote, Remote) else remote
    connection = transaction.get_connection()
    # On its own, it would wait for SQLite's write lock even to queue nothing.
    fit = connection.features.can_return_columns_from_insert and (connection.vendor != "sqlite" or db.in_transaction())
    if not fit or message.stream is not None or not (taking := accepting(name)):
        return False
    values = _FRESH | {"namespace": "", "uid": message.uid.hex} | {each: vars(message)[each] for each in _COLUMNS}
    values |= {name: value for name, default in _OPTIONAL.items() if (value := vars(message)[name]) != default}
    then = "" if message.key == message.webhook_id else _UNLESS_REPEATED
    with transaction.atomic(savepoint=False):
        written = sql.run(
            f"{_insert_from_remote(*values)} WHERE {taking} {then} RETURNING id, remote_id",
            [*values.values(), name],
        )
        for pk, remote_id in written:
            sql.saved(message, id=pk, remote_id=remote_id)
            wake(DRAIN)
    return bool(written)


@functools.cache
def _insert_from_remote(*columns: str) -> str:
    marks = ", %s" * len(columns)
    return f"INSERT INTO outbox_message (remote_id, {sql.quoted(columns)}) SELECT id{marks} FROM outbox_remote"


def store(remote: Remote, drafts: list[Message], *, namespace: str = "") -> list[Message]:
    """Write drafts whatever the remote's mode, and return the row of each, which for a repeated key is the first.

    Waybill's other apps call this with a namespace of their own, which no application can reach.
    """
    keyed = any(message.key != message.webhook_id for message in drafts)
    shared = _FRESH | {"remote_id": remote.pk, "namespace": namespace}
    stored = {}
    with transaction.atomic(savepoint=False):
        _lock_streams(remote, drafts)
        for batch in batches(_in_insertion_order(drafts) if keyed else drafts):
            ids = _insert(shared, batch, keyed=keyed)
            for message in batch:
                if pk := ids.get(message.uid.hex):
                    stored[message.key] = sql.saved(message, id=pk, **shared)
            if repeats := [message for message in batch if message.uid.hex not in ids]:
                stored |= _originals_of(remote, namespace, repeats)
        wake(DRAIN)
    for message in stored.values():
        Message.remote.field.set_cached_value(message, remote)
    return [stored[message.key] for message in drafts]


def store_copies(remotes: Sequence[int], draft: Message, *, discarded: str = "") -> None:
    """Write a copy of a draft for each remote, in one statement. None of them may have its key yet.

    Call `lock_stream` first. With `discarded`, the copies are not owed, and have that text as their last error.
    """
    if not remotes:
        return
    shared = _FRESH | {"namespace": ""} | {name: vars(draft)[name] for name in _COLUMNS}
    shared |= {name: value for name, default in _OPTIONAL.items() if (value := vars(draft)[name]) != default}
    if discarded:
        shared |= {"state": "discarded", "line": "", "due_at": None}
        shared |= {"finished_at": draft.created_at, "last_error": discarded}
    # The first half of a uid is its time and version. The second is its variant and 62 random bits.
    rows = [{"remote_id": pk, "uid": f"{draft.uid.hex[:16]}{2 << 62 | secrets.randbits(62):x}"} for pk in remotes]
    sql.insert(Message, shared, rows)
    if not discarded:
        wake(DRAIN)


def lock_stream(remotes: Sequence[int], stream: str | None) -> None:
    """Lock one stream of several remotes, until the open transaction ends."""
    if remotes and stream is not None:
        rows = [{"remote_id": pk} for pk in sorted(remotes)]
        sql.insert(StreamLock, {"stream": stream, "locked_at": clock.now()}, rows, then=_RELOCK)


def _lock_streams(remote: Remote, drafts: list[Message]) -> None:
    # In one order, so that two batches cannot deadlock.
    if streams := sorted({message.stream for message in drafts if message.stream is not None}):
        sql.insert(
            StreamLock,
            {"remote_id": remote.pk, "locked_at": clock.now()},
            [{"stream": stream} for stream in streams],
            then=_RELOCK,
        )


def _in_insertion_order(drafts: list[Message]) -> list[Message]:
    """Two PostgreSQL transactions that insert the same keys in different orders deadlock.

    So take ids in the caller's order, which is the order of sending, and insert in the order of keys.
    """
    if transaction.get_connection().vendor != "postgresql" or len(drafts) == 1:
        return drafts
    sequence = "(SELECT pg_get_serial_sequence('outbox_message', 'id'))"
    ids = sql.run(f"SELECT nextval({sequence}) FROM generate_series(1, %s) ORDER BY 1", [len(drafts)])
    for message, (pk,) in zip(drafts, ids, strict=True):
        message.id = pk
    return sorted(drafts, key=lambda message: message.key)


def batches(drafts: Iterable[Message]) -> Iterator[list[Message]]:
    batch: list[Message] = []
    size = 0
    for message in drafts:
        batch.append(message)
        size += len(message.body or b"")
        if len(batch) == BATCH or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _insert(shared: dict[str, Any], batch: list[Message], *, keyed: bool) -> dict[str, int]:
    """Returns the id of each row that is new, by its uid."""
    first = vars(batch[0])
    used = [name for name, default in _OPTIONAL.items() if any(vars(row)[name] != default for row in batch)]
    names = (*_COLUMNS, *used)
    # A column that has the same value in every row is converted and sent only once.
    shared = shared | {name: first[name] for name in names if all(vars(row)[name] is first[name] for row in batch)}
    columns = [name for name in (*names, *["id"] * (first["id"] is not None)) if name not in shared]
    rows = [{"uid": message.uid.hex} | {name: vars(message)[name] for name in columns} for message in batch]
    then = _UNLESS_REPEATED if keyed else ""
    if transaction.get_connection().vendor == "postgresql":
        return dict(sql.insert(Message, shared, rows, then=f"{then} RETURNING replace(uid::text, '-', ''), id"))
    sql.insert(Message, shared, rows, then=then)
    uids = [row["uid"] for row in rows]
    return dict(sql.run(f"SELECT uid, id FROM outbox_message WHERE uid IN {sql.marks(len(uids))}", uids))


def _originals_of(remote: Remote, namespace: str, repeats: list[Message]) -> dict[str, Message]:
    rows = Message.objects.filter(remote=remote, namespace=namespace, key__in=[message.key for message in repeats])
    firsts = {row.key: row for row in rows.using(DEFAULT_DB_ALIAS)}
    for message in repeats:
        first = firsts[message.key]
        if first.body is not None and (bytes(first.body), _REQUEST(first)) != (message.body, _REQUEST(message)):
            log.warning("message.repeat_differs", remote=remote.name, key=message.key, id=first.pk)
    return firsts
