"""A remote's three queues of pending messages: timed, behind and ready. The column `line` says which.

Every change here needs the remote's lock. Only these functions move a message into or out of "behind", so none
can be left waiting for a message that has just finished. Each condition is that of a partial index.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta

from outbox.core import clock, sql
from outbox.core.leases import from_now
from outbox.models import Message, Remote

_IN_TURN = "ORDER BY priority DESC, id"
# The first owed message in the stream of the message `m`. Equality is written as a range so that only the
# stream's index gives the order: PostgreSQL would otherwise walk the primary key through all of history.
ITS_HEAD = """(SELECT head.id FROM outbox_message head
    WHERE head.remote_id = m.remote_id AND head.stream >= m.stream AND head.stream <= m.stream
    AND head.stream IS NOT NULL AND head.state IN ('pending', 'parked') ORDER BY head.stream, head.id LIMIT 1)"""
# A message that the rate limit will let go within this time counts as due, and is waited for.
SOON = timedelta(seconds=1)
# A backlog of any size is sorted in transactions of this many, so that none keeps the lock for long.
SORTED_AT_ONCE = 2000


def due_times() -> dict[int, datetime]:
    """For each remote with a message that is ready or timed: when one can next go."""
    rows = sql.run(
        f"""SELECT id, paced_until,
            (SELECT id FROM outbox_message WHERE remote_id = r.id AND line = 'ready' {_IN_TURN} LIMIT 1),
            (SELECT due_at FROM outbox_message WHERE remote_id = r.id AND line = 'timed' ORDER BY due_at LIMIT 1)
        FROM outbox_remote r WHERE mode = 'active'"""
    )
    now, due = clock.now(), {}
    for pk, paced, ready, timed in rows:
        if first := now if ready else sql.moment(timed):
            due[pk] = max(first, paced_until - SOON) if (paced_until := sql.moment(paced)) else first
    return due


def busy_remotes() -> set[int]:
    """The remotes that are taking messages as fast as we send them, and still have a queue."""
    rows = sql.run(
        f"""SELECT id FROM outbox_remote r
        WHERE mode = 'active' AND concurrency > 1 AND rate_limit IS NULL AND last_success_at > %s
        AND (SELECT due_at FROM outbox_message WHERE remote_id = r.id AND line = 'ready' {_IN_TURN} LIMIT 1) < %s""",
        [from_now(-1)] * 2,
    )
    return {pk for (pk,) in rows}


def count(remote: Remote, now: datetime) -> tuple[int, bool]:
    """How many messages are in flight, and whether any timed one has fallen due."""
    [(in_flight, due)] = sql.run(
        """SELECT (SELECT count(*) FROM outbox_message WHERE remote_id = %s AND lease IS NOT NULL AND due_at > %s),
            EXISTS (SELECT 1 FROM outbox_message WHERE remote_id = %s AND line = 'timed' AND due_at <= %s)""",
        [remote.pk, now] * 2,
    )
    return in_flight, bool(due)


def sort_due(remote: Remote, now: datetime) -> bool:
    """Move messages whose time has come: behind, if their stream has an earlier one; else to ready.

    Returns whether that was all of them.
    """
    moved = sql.change(
        f"""UPDATE outbox_message AS m
        SET line = CASE WHEN m.stream IS NOT NULL AND {ITS_HEAD} < m.id THEN 'behind' ELSE 'ready' END
        WHERE id IN (
            SELECT id FROM outbox_message WHERE remote_id = %s AND line = 'timed' AND due_at <= %s
            ORDER BY due_at LIMIT %s)""",
        [remote.pk, now, SORTED_AT_ONCE],
    )
    return moved < SORTED_AT_ONCE


def advance_streams(finished: Iterable[Message]) -> None:
    """Make ready the new head of each stream in which a message has finished."""
    if pks := [message.pk for message in finished if message.stream is not None]:
        sql.do(
            f"""UPDATE outbox_message SET line = 'ready' WHERE line = 'behind' AND id IN (
                SELECT {ITS_HEAD} FROM outbox_message m WHERE m.id IN {sql.marks(len(pks))})""",
            pks,
        )


def take_next(remote: Remote, limit: int) -> list[Message]:
    return sql.take(Message, f"WHERE remote_id = %s AND line = 'ready' {_IN_TURN} LIMIT %s", [remote.pk, limit])


def take_probe(remote: Remote) -> list[Message]:
    """The message that has gone longest untried, so that one that always fails cannot keep the breaker open."""
    untried = sql.take(
        Message, f"WHERE remote_id = %s AND line = 'ready' AND tried_at IS NULL {_IN_TURN} LIMIT 1", [remote.pk]
    )
    return untried or sql.take(
        Message, "WHERE remote_id = %s AND line = 'ready' ORDER BY tried_at, id LIMIT 1", [remote.pk]
    )
