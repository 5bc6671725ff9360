"""A remote's three queues of pending messages: timed, behind and ready. The column `line` says which.

Every change here needs the remote's lock. So does a claim, which is the only other way out of "behind", so no message
can be left waiting for one that has just finished. Each condition of a search is that of a partial index.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, timedelta

from django.db import connection

from outbox.core import clock, sql
from outbox.core.leases import from_now
from outbox.engine import tokens
from outbox.models import Message, Remote

_IN_TURN = "priority DESC, id"
_READY, _TIMED, _BEHIND, _LEASED = "line = 'ready'", "line = 'timed'", "line = 'behind'", "lease IS NOT NULL"
# The first owed message in the stream of the message `m`. Equality is written as a range so that only the
# stream's index gives the order: PostgreSQL would otherwise walk the primary key through all of history.
ITS_HEAD = """(SELECT head.id FROM outbox_message head
    WHERE head.remote_id = m.remote_id AND head.stream >= m.stream AND head.stream <= m.stream
    AND head.stream IS NOT NULL AND head.state IN ('pending', 'parked') ORDER BY head.stream, head.id LIMIT 1)"""
# A message that the rate limit will let go within this time counts as due, and is waited for.
SOON = timedelta(seconds=1)
# A backlog of any size is sorted in transactions of this many, so that none keeps the lock for long.
SORTED_AT_ONCE = 2000
# A longer body is read only when its message can start at once, so that claiming ahead takes little memory.
SMALL_BODY = 16 * 1024


def _remotes_with(condition: str, order: str) -> str:
    """A table `r` of the remotes that have such a message. It steps through an index from one remote to the next."""
    following = f"SELECT remote_id FROM outbox_message WHERE {condition} {{}} ORDER BY remote_id, {order} LIMIT 1"
    return f"""WITH RECURSIVE r (id) AS (SELECT ({following.format("")})
        UNION ALL SELECT ({following.format("AND remote_id > r.id")}) FROM r WHERE r.id IS NOT NULL)"""


def _first_due(condition: str, order: str) -> str:
    return f"(SELECT due_at FROM outbox_message WHERE remote_id = r.id AND {condition} ORDER BY {order} LIMIT 1)"


def due_times(only: int | None = None) -> dict[int, datetime]:
    """For each remote with a message that is ready or timed, or for only one: when a message can next go."""
    paced = "(SELECT paced_until FROM outbox_remote WHERE id = r.id)"
    ready, timed = (
        f"""SELECT * FROM ({_remotes_with(*each) if only is None else f"WITH r (id) AS (SELECT {only:d})"}
        SELECT id, {paced}, {_first_due(*each)}, {index} FROM r) AS found"""
        for index, each in enumerate([(_READY, _IN_TURN), (_TIMED, "due_at")])
    )
    now, due = clock.now(), dict[int, datetime]()
    for pk, paced_until, at, is_timed in sql.run(f"{ready} UNION ALL {timed}"):
        if first := sql.moment(at):
            # A ready message may go now, even if the clock has been set back since it fell due.
            first = first if is_timed else min(first, now)
            first = max(first, until - SOON) if (until := paced_until and sql.moment(paced_until)) else first
            due[pk] = min(first, due.get(pk, first))
    return due


def last_id() -> int:
    return int(sql.run("SELECT max(id) FROM outbox_message")[0][0] or 0)


def remotes_after(pk: int) -> dict[int, int]:
    """The remotes of the messages that are newer than one, each with its last. A long burst takes several calls."""
    newer = "SELECT id, remote_id FROM outbox_message WHERE id > %s ORDER BY id LIMIT 5000"
    return dict(sql.run(f"SELECT remote_id, max(id) FROM ({newer}) AS newer GROUP BY remote_id", [pk]))


def quick_remotes(*, with_more: bool = False) -> set[int]:
    """The remotes whose messages are being claimed ahead. `with_more` leaves out those that have no other ready."""
    has_more = f" AND {_first_due(_READY, _IN_TURN)} IS NOT NULL" if with_more else ""
    rows = sql.run(
        f"""{_remotes_with(_LEASED, "due_at")} SELECT id FROM r WHERE (
            SELECT lease FROM outbox_message WHERE remote_id = r.id AND {_LEASED} AND due_at > %s
            ORDER BY due_at DESC LIMIT 1) LIKE %s{has_more}""",
        [clock.now(), f"%{tokens.AHEAD}%"],
    )
    return {pk for (pk,) in rows}


def waiting_remotes() -> set[int]:
    """The remotes that are active and not down, and have had a message ready for a second."""
    is_up = "EXISTS (SELECT 1 FROM outbox_remote WHERE id = r.id AND probe_at IS NULL AND mode = 'active')"
    waiting = f"SELECT id FROM r WHERE {_first_due(_READY, _IN_TURN)} < %s AND {is_up}"
    return {pk for (pk,) in sql.run(f"{_remotes_with(_READY, _IN_TURN)} {waiting}", [from_now(-1)])}


def survey(remotes: Collection[int], now: datetime) -> tuple[Mapping[int, list[tuple[str, int]]], set[int]]:
    """Each remote's leases with their numbers of messages, and the remotes whose timed messages have fallen due."""
    listed = sql.among(remotes)[0]
    rows = sql.run(
        f"""SELECT remote_id, lease, count(*) FROM outbox_message
        WHERE remote_id IN {listed} AND {_LEASED} AND due_at > %s GROUP BY remote_id, lease
        UNION ALL SELECT id, NULL, 0 FROM outbox_remote r
        WHERE id IN {listed} AND {_first_due(_TIMED, "due_at")} <= %s""",
        [now, now],
    )
    leases = defaultdict(list)
    for remote, lease, count in rows:
        if lease:
            leases[remote].append((lease, count))
    return leases, {remote for remote, lease, _ in rows if not lease}


def sort_due(remote: Remote, now: datetime) -> bool:
    """Move messages whose time has come: behind, if their stream has an earlier one; else to ready.

    Returns whether that was all of them.
    """
    moved = sql.do(
        f"""UPDATE outbox_message AS m
        SET line = CASE WHEN m.stream IS NOT NULL AND {ITS_HEAD} < m.id THEN 'behind' ELSE 'ready' END
        WHERE id IN (
            SELECT id FROM outbox_message WHERE remote_id = %s AND {_TIMED} AND due_at <= %s
            ORDER BY due_at LIMIT %s)""",
        [remote.pk, now, SORTED_AT_ONCE],
    )
    return moved < SORTED_AT_ONCE


def advance_streams(finished: Iterable[Message]) -> None:
    """Make ready the new head of each stream in which a message has finished."""
    make_ready(take_new_heads(finished))


def take_new_heads(finished: Iterable[Message]) -> list[Message]:
    """Lock the message that was behind each of these. The caller must claim it or make it ready before it commits."""
    if not (pks := [message.pk for message in finished if message.stream is not None]):
        return []
    # Without the limit, PostgreSQL looks for each head twice.
    heads = f"SELECT {ITS_HEAD} FROM outbox_message m WHERE m.id IN {sql.among(pks)[0]} LIMIT {len(pks)}"
    return sql.instances(Message, sql.run(f"{_select()} WHERE {_BEHIND} AND id IN ({heads}){sql.locking()}"))


def make_ready(heads: Iterable[Message]) -> None:
    """Make ready those of the new heads that are still behind."""
    if behind := [message for message in heads if message.line == Message.Queue.BEHIND]:
        listed = sql.among([message.pk for message in behind])[0]
        sql.do(f"UPDATE outbox_message SET {_READY} WHERE {_BEHIND} AND id IN {listed}")
        for message in behind:
            message.line = Message.Queue.READY


def _select() -> str:
    """The start of a query for messages to claim. A body over SMALL_BODY is left out, as None."""
    columns = sql.columns(Message).replace('"body"', f"CASE WHEN length(body) <= {SMALL_BODY} THEN body END AS body")
    # The claim sets a new due time, and reading a time is slow.
    columns = columns.replace('"due_at"', "NULL AS due_at")
    return f"SELECT {columns} FROM outbox_message"


def take_next(limits: Mapping[int, int]) -> dict[int, list[Message]]:
    """Lock each remote's next messages, up to its limit."""
    query = f"{_select()} WHERE remote_id = {{}} AND {_READY} ORDER BY {_IN_TURN} LIMIT {{}}"
    query += sql.locking(skip_locked=True)
    if connection.vendor == "postgresql" and len(limits) > 1:
        wanted = ", ".join(f"({remote:d}, {limit:d})" for remote, limit in limits.items())
        found = sql.run(f"SELECT m.* FROM (VALUES {wanted}) AS w (r, n), LATERAL ({query.format('w.r', 'w.n')}) AS m")
    else:
        found = [row for each in limits.items() for row in sql.run(query.format("%s", "%s"), each)]
    taken: dict[int, list[Message]] = {remote: [] for remote in limits}
    for message in sql.instances(Message, found):
        taken[message.remote_id].append(message)
    return taken


def read_bodies(messages: Iterable[Message]) -> None:
    """Read the bodies that were left out."""
    if missing := {message.pk: message for message in messages if message.body is None}:
        for pk, body in sql.run(f"SELECT id, body FROM outbox_message WHERE id IN {sql.among(missing)[0]}"):
            missing[pk].body = body


def take_probe(remote: Remote) -> list[Message]:
    """The message that has gone longest untried, so that one that always fails cannot keep the breaker open."""
    ready = f"WHERE remote_id = %s AND {_READY}"
    untried = sql.take(Message, f"{ready} AND tried_at IS NULL ORDER BY {_IN_TURN} LIMIT 1", [remote.pk])
    return untried or sql.take(Message, f"{ready} ORDER BY tried_at, id LIMIT 1", [remote.pk])
