"""Messages as a kind of work."""

import math
import time
from collections.abc import Sequence
from datetime import datetime, timedelta

from django.db import transaction
from django.utils.translation import gettext as _

from outbox import signals
from outbox.core import clock, db, log
from outbox.core.announcements import announce
from outbox.core.backoff import RetryPolicy
from outbox.core.budget import Budget
from outbox.core.jobs import Counts
from outbox.core.outcomes import Done, Refused, Retry, Wait
from outbox.core.times import moment
from outbox.engine import executor
from outbox.engine.dispatcher import LOOK_EVERY
from outbox.engine.kinds import Kind, Reason, Try, Turn, register
from outbox.engine.results import Result, result_of
from outbox.messages import queue
from outbox.models import Heartbeat, Message, Remote
from outbox.remotes.lookup import DRAIN
from outbox.transport.client import Client

ASSIST = "outbox.assist"
# Unused rate that may be caught up, so that a high limit does not need a turn for each message.
BURST = timedelta(seconds=0.05)
GONE = 410


@register
class Messages(Kind[Message]):
    """Lock order: the remote, then its messages. Every change to a remote's messages holds the remote's lock."""

    name, model, job = "messages", Message, DRAIN
    counted_as = {Done: "delivered", Retry: "failed", Wait: "deferred", Refused: "parked"}

    def __init__(self) -> None:
        self._shared: set[int] = set()
        self._shared_until = time.monotonic() + LOOK_EVERY

    def perform(self, message: Message, client: Client) -> Result:
        reply = client.post(message.path, bytes(message.body or b""), webhook_id=message.webhook_id)
        return result_of(reply, permanent=reply.status == GONE)

    def retry_policy(self, remote: Remote) -> RetryPolicy:
        return remote.config.retry_policy

    def due_times(self) -> dict[int, datetime]:
        return queue.due_times()

    def room(self, turn: Turn) -> int:
        concurrency = turn.remote.config.concurrency
        in_flight, some_fell_due = queue.count(turn.remote, turn.now)
        if some_fell_due and not queue.sort_due(turn.remote, turn.now):
            # The most urgent message may be among those that are not sorted yet.
            turn.again_in = 0.0
            return 0
        share = math.ceil(concurrency / 2) if self.is_shared(turn.remote) else concurrency
        return min(share - turn.running, concurrency - in_flight)

    def is_shared(self, remote: Remote) -> bool:
        """Whether the assisting job is sending this remote's messages too."""
        if time.monotonic() > self._shared_until:
            self._shared = queue.busy_remotes() if Heartbeat.is_running(ASSIST) else set()
            self._shared_until = time.monotonic() + LOOK_EVERY / 2
        return remote.pk in self._shared

    def select(self, turn: Turn, limit: int) -> list[Message]:
        remote, now = turn.remote, turn.now
        if not remote.config.rate_limit:
            return queue.take_probe(remote) if turn.is_probe else queue.take_next(remote, limit)
        gap = timedelta(seconds=1 / remote.config.rate_limit)
        start = max(remote.paced_until or now, now - BURST)
        allowed = min(limit, max(math.floor((now - start) / gap) + 1, 0))
        # One more than is allowed, to learn whether any is left.
        ready = queue.take_probe(remote) if turn.is_probe else queue.take_next(remote, allowed + 1)
        remote.write(paced_until=(next_start := start + gap * len(ready[:allowed])))
        if ready[allowed:] and next_start - now <= queue.SOON:
            turn.again_in = max((next_start - now).total_seconds(), 0.0)
        return ready[:allowed]

    def apply(self, turn: Turn, tries: Sequence[Try[Message]]) -> None:
        written = Message.objects.record([(each.row, each.outcome) for each in tries if each.is_leased], turn.now)
        for message in written:
            if message.state == Message.State.PARKED:
                log.warning("message.parked", id=message.pk, remote=turn.remote.name, error=message.last_error)
                announce(signals.message_parked, Message, message=message)
            elif message.finished_at:
                announce(signals.message_delivered, Message, message=message)
        queue.advance_streams(message for message in written if message.finished_at)

    def end_backoffs(self, turn: Turn) -> None:
        """End only the short waits that the outage itself caused."""
        soon = turn.now + timedelta(seconds=executor.FREE_RETRY)
        waiting = turn.remote.messages.filter(line="timed", due_at__range=(turn.now, soon), lease=None)
        waiting.exclude(tried_at=None).update(due_at=turn.now)

    def blocked_by(self, message: Message) -> Reason | None:
        if message.state == Message.State.PARKED:
            return _("Parked after: %s. It waits for a person.") % message.last_error.rstrip("."), None
        if message.line == Message.Queue.BEHIND:
            return _("Behind an earlier message of its stream."), getattr(message, "stream_head", None)
        if message.is_scheduled:
            return _("Not before %s.") % moment(message.owed_from), None
        remote = message.remote
        if (
            message.line == Message.Queue.READY
            and remote.config.rate_limit
            and not (remote.is_down or remote.is_waiting)
        ):
            return _("Due, and waiting its turn under the rate limit."), remote
        return None


class _Assisting(Messages):
    def is_shared(self, remote: Remote) -> bool:
        return True


def drain(budget: Budget) -> Counts:
    return executor.run([Messages()], budget)


def assist(budget: Budget) -> Counts:
    """Take half of each large backlog, in a second worker, because one process can use only one core."""
    return executor.run([_Assisting()], budget, only=queue.busy_remotes)


def flush(*, timeout: float = 10.0) -> Counts | None:
    """Send what is due now from this process, starting nothing after `timeout` seconds.

    Returns the counts; inside a transaction, None, because it waits for the commit.
    """
    if db.in_transaction():
        transaction.on_commit(lambda: _flush(timeout), robust=True)
        return None
    return _flush(timeout)


def _flush(timeout: float) -> Counts:
    with log.correlated():
        return drain(Budget(timeout))


def flush_remote(remote: Remote, *, timeout: float) -> Counts:
    """Like `flush`, for one remote, and outside any transaction."""
    with log.correlated():
        return executor.run([Messages()], Budget(timeout), only=lambda: {remote.pk})


def next_assist_due() -> datetime | None:
    return clock.now() if queue.busy_remotes() else None
