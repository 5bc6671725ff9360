"""Giving up messages whose `expires_at` has passed."""

from datetime import datetime

from outbox.core import clock, log, sql
from outbox.core.db import write_transaction
from outbox.messages import queue
from outbox.models import Message, Remote

BATCH = 1000
# A leased message is left to its worker. A message that has a stored reply was sent in time.
_EXPIRED = (
    "state = 'pending' AND expires_at IS NOT NULL AND expires_at <= %s AND lease IS NULL AND unhandled_reply IS NULL"
)


def is_expired(message: Message, now: datetime) -> bool:
    return bool(message.expires_at and message.expires_at <= now and not (message.lease or message.unhandled_reply))


def expire(remote: Remote, now: datetime) -> int:
    """Give up some of a locked remote's expired messages, which frees their streams. Returns how many."""
    found = sql.run(
        f"""SELECT id, stream FROM outbox_message WHERE remote_id = %s AND {_EXPIRED}
        ORDER BY expires_at LIMIT {BATCH}{sql.locking(skip_locked=True)}""",
        [remote.pk, now],
    )
    if found:
        sql.update(
            Message, [pk for pk, _ in found], {"state": "expired", "line": "", "due_at": None, "finished_at": now}
        )
        queue.advance_streams(Message(pk=pk, stream=stream) for pk, stream in found)
        log.warning("message.expired", remote=remote.name, count=len(found))
    return len(found)


def expire_due() -> int:
    """Expire the messages of every remote. This includes paused and down remotes, whose messages are not claimed."""
    count, now = 0, clock.now()
    for (pk,) in sql.run(f"SELECT DISTINCT remote_id FROM outbox_message WHERE {_EXPIRED}", [now]):
        expired = BATCH
        while expired == BATCH:
            with write_transaction():
                # A remote that is locked is left for the next time.
                expired = sum(expire(remote, now) for remote in sql.take(Remote, "WHERE id = %s", [pk]))
            count += expired
    return count
