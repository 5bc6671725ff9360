"""Messages as a kind of work."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from itertools import takewhile

from django.db import transaction
from django.utils.translation import gettext as _

from outbox import signals
from outbox.core import db, log, sql
from outbox.core.announcements import announce
from outbox.core.backoff import RetryPolicy
from outbox.core.budget import Budget
from outbox.core.english import translated
from outbox.core.jobs import Counts
from outbox.core.leases import from_now
from outbox.core.outcomes import Done, Refused, Retry, Wait
from outbox.core.times import moment
from outbox.engine import deciding, executor, tokens
from outbox.engine.cluster import wake
from outbox.engine.finder import LOOK_EVERY
from outbox.engine.judging import FREE_RETRY, LOST
from outbox.engine.kinds import Kind, Reason, Try, Turn, register
from outbox.engine.lanes import AHEAD_SECONDS
from outbox.engine.results import Result
from outbox.messages import expiry, handlers, queue
from outbox.models import Heartbeat, Message, Remote
from outbox.remotes.lookup import DRAIN
from outbox.transport import signing
from outbox.transport.base import Request
from outbox.transport.curl import CurlClient
from outbox.transport.endpoint import Endpoint
from outbox.transport.reply import MAX_JSON_BYTES

ASSIST = "outbox.assist"
# Unused rate that may be caught up, so that a high limit does not need a turn for each message.
BURST = timedelta(seconds=0.05)


@register
class Messages(Kind[Message]):
    """Lock order: the remote, then its messages. Only the record of a success may come before the remote's lock."""

    name, model, job = "messages", Message, DRAIN
    counted_as = {Done: "delivered", Retry: "failed", Wait: "deferred", Refused: "parked"}
    is_high_volume = renews_leases = True
    renewed_for = 600

    def __init__(self) -> None:
        # The remotes that the assisting job is sending to as well, and when that was last asked.
        self._shared: set[int] = set()
        self._shared_at = time.monotonic()
        self._last_id: int | None = None

    def client_for(self, remote: Remote) -> CurlClient:
        return CurlClient(remote.get_endpoint())

    def perform(self, message: Message, client: CurlClient) -> Result:
        if message.unhandled_reply:
            return handlers.with_stored_reply(message)
        if client.endpoint.handler:
            return handlers.call_handler(message, client.endpoint.handler)
        if handlers.reads_replies(message):
            return handlers.after_request(message, client.send(_request(message, client.endpoint, MAX_JSON_BYTES)))
        return handlers.usual_result(client.send(_request(message, client.endpoint)))

    def can_start(self, message: Message, client: CurlClient) -> bool:
        return client.can_start and not (
            client.endpoint.handler or message.unhandled_reply or handlers.reads_replies(message)
        )

    def start(self, message: Message, client: CurlClient, then: Callable[[Result | Exception], object]) -> None:
        request = _request(message, client.endpoint)
        client.start(
            request, lambda reply: then(reply if isinstance(reply, Exception) else handlers.usual_result(reply))
        )

    def renew(self, message: Message, remote: Remote) -> None:
        # Its handler may have locked it, and waiting for that would let the other leases run out.
        unlocked = f"SELECT id FROM outbox_message WHERE id = %s AND lease = %s{sql.locking(skip_locked=True)}"
        until = from_now(self.lease_seconds(remote))
        sql.do(f"UPDATE outbox_message SET due_at = %s WHERE id = ({unlocked})", [until, message.pk, message.lease])

    def retry_policy(self, remote: Remote) -> RetryPolicy:
        return remote.config.retry_policy

    def due_times(self) -> dict[int, datetime]:
        return queue.due_times()

    def due_time(self, remote: Remote) -> datetime | None:
        return queue.due_times(remote.pk).get(remote.pk)

    def new_work(self) -> Iterable[int] | None:
        if self._last_id is None:
            self._last_id = queue.last_id()
            return None
        found = queue.remotes_after(self._last_id)
        self._last_id = max(found.values(), default=self._last_id)
        return found

    def lock_many(self, remotes: Sequence[int]) -> list[Remote]:
        return sql.take(Remote, f"WHERE id IN {sql.among(remotes)[0]}", [], wait=len(remotes) == 1)

    def room_many(self, turns: Sequence[Turn]) -> list[int]:
        leases, fallen_due = queue.survey([turn.remote.pk for turn in turns], turns[0].now)
        rooms = []
        for turn in turns:
            remote, concurrency = turn.remote, turn.remote.config.concurrency
            is_shared = self.is_shared(remote, has_leases=bool(leases[remote.pk]))
            share = math.ceil(concurrency / 2) if is_shared else concurrency
            share = min(share, deciding.PER_REMOTE) if remote.config.handler else share
            places = min(share, concurrency - tokens.used_by_others(turn.holder, leases[remote.pk]))
            if remote.pk in fallen_due and not queue.sort_due(remote, turn.now):
                # The most urgent message may be among those that are not sorted yet.
                turn.again_in, places = 0.0, 0
            rooms.append(places - turn.running)
        return rooms

    def is_shared(self, remote: Remote, *, has_leases: bool) -> bool:
        if time.monotonic() > self._shared_at + LOOK_EVERY:
            if not has_leases:
                # Only a remote that is claimed ahead is shared, so a lone message need not wait for the query.
                return False
            self._shared = queue.quick_remotes(with_more=True) if Heartbeat.is_running(ASSIST) else set()
            self._shared_at = time.monotonic()
        return remote.pk in self._shared

    def ask_for_help(self) -> None:
        if not Heartbeat.is_running(ASSIST) and Heartbeat.objects.filter(job=ASSIST).update(requested=True):
            wake(ASSIST)

    def select_many(self, limits: Sequence[tuple[Turn, int]]) -> list[list[Message]]:
        plain = {
            turn.remote.pk: limit for turn, limit in limits if not (turn.is_probe or turn.remote.config.rate_limit)
        }
        taken, selected = queue.take_next(plain), []
        for turn, limit in limits:
            rows = taken[turn.remote.pk] if turn.remote.pk in plain else self._select_paced(turn)
            if turn.unblocked and turn.remote.pk in plain:
                rows = sorted([*rows, *turn.unblocked], key=lambda row: (-row.priority, row.pk))[:limit]
            if expired := [row for row in rows if row.expires_at and expiry.is_expired(row, turn.now)]:
                turn.counts["expired"] += expiry.expire(turn.remote, turn.now)
                rows, turn.again_in = [row for row in rows if row not in expired], 0.0
            selected.append([*rows[: turn.at_once], *takewhile(_may_be_claimed_ahead, rows[turn.at_once :])])
        queue.read_bodies(row for rows in selected for row in rows)
        return selected

    def _select_paced(self, turn: Turn) -> list[Message]:
        remote, now = turn.remote, turn.now
        queue.make_ready(turn.unblocked)
        if not remote.config.rate_limit:
            return queue.take_probe(remote)
        gap = timedelta(seconds=1 / remote.config.rate_limit)
        start = max(remote.paced_until or now, now - BURST)
        allowed = min(turn.at_once, max(math.floor((now - start) / gap) + 1, 0))
        # One more than is allowed, to learn whether any is left.
        ready = queue.take_probe(remote) if turn.is_probe else queue.take_next({remote.pk: allowed + 1})[remote.pk]
        remote.write(paced_until=(next_start := start + gap * len(ready[:allowed])))
        if ready[allowed:] and allowed < turn.at_once and next_start - now <= queue.SOON:
            turn.again_in = max((next_start - now).total_seconds(), 0.0)
        return ready[:allowed]

    def apply_many(self, applied: Sequence[tuple[Turn, Sequence[Try[Message]]]]) -> None:
        leased = [each for _turn, tries in applied for each in tries if each.is_leased]
        handled = [each.row.pk for each in leased if each.result.data is handlers.REPLY_HANDLED]
        sql.update(Message, handled, {"unhandled_reply": None})
        outcomes = [(each.row, each.outcome) for each in leased]
        is_heard = signals.message_delivered.has_listeners(Message)
        for message in Message.objects.record(outcomes, applied[0][0].now):
            if message.finished_at:
                if is_heard:
                    announce(signals.message_delivered, Message, message=message)
            elif message.state == Message.State.PARKED:
                log.warning("message.parked", id=message.pk, remote=message.remote.name, error=message.last_error)
                announce(signals.message_parked, Message, message=message)

    def unblocked_by(self, tries: Sequence[Try[Message]]) -> list[Message]:
        return queue.take_new_heads(each.row for each in tries if each.is_leased and isinstance(each.outcome, Done))

    def unblock(self, rows: Sequence[Message]) -> None:
        queue.make_ready(rows)

    def end_backoffs(self, turn: Turn) -> None:
        """End only the short waits that the outage itself caused."""
        soon = turn.now + timedelta(seconds=FREE_RETRY)
        waiting = turn.remote.messages.filter(line="timed", due_at__range=(turn.now, soon), lease=None)
        waiting.exclude(tried_at=None).update(due_at=turn.now)

    def blocked_by(self, message: Message) -> Reason | None:
        if message.state == Message.State.PARKED:
            return _("Parked after: %(error)s. It waits for a person.") % {
                "error": translated(message.last_error.rstrip("."))
            }, None
        if message.unhandled_reply and message.last_error:
            return _("Its reply has come, and waits for the reply handler: %(error)s.") % {
                "error": translated(message.last_error.rstrip("."))
            }, None
        if message.line == Message.Queue.BEHIND:
            return _("Behind an earlier message of its stream."), getattr(message, "stream_head", None)
        if message.is_scheduled:
            return _("Not before %(time)s.") % {"time": moment(message.owed_from)}, None
        remote = message.remote
        if (
            message.line == Message.Queue.READY
            and remote.config.rate_limit
            and not (remote.is_down or remote.is_waiting)
        ):
            return _("Due, and waiting its turn under the rate limit."), remote
        return None


def _request(message: Message, endpoint: Endpoint, limit: int = 0) -> Request:
    body = bytes(message.body or b"")
    headers = signing.webhook_headers(message.webhook_id, body, endpoint.signing_secrets)
    if message.content_type:
        headers["Content-Type"] = message.content_type
    # A guarded remote is someone else's, so it is not told the ids of our traces.
    if message.traceparent and endpoint.guard is None:
        headers["traceparent"] = message.traceparent
    headers |= message.headers or {}
    return Request(message.method, message.path, body if message.content_type else None, headers, limit)


def _may_be_claimed_ahead(message: Message) -> bool:
    """Not one that is large, that could expire while it waits, or whose attempt must count as it may kill a worker."""
    if message.expires_at and message.expires_at < from_now(2 * AHEAD_SECONDS):
        return False
    return message.body is not None and not message.unhandled_reply and message.last_error != LOST


def drain(budget: Budget) -> Counts:
    counts = Counter(expired=expiry.expire_due())
    counts.update(executor.run([Messages()], budget))
    return dict(+counts)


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
        return executor.run([Messages()], Budget(timeout), only=lambda: {remote.pk: Messages().due_time(remote)})
