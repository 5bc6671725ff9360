"""Sending messages: the engine's pump, with a lane for each remote."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Exists, OuterRef, Subquery
from django.utils import timezone

from outbox import remotes, signals
from outbox.engine import db, log
from outbox.engine.budget import Budget
from outbox.engine.jobs import Counts
from outbox.engine.outcomes import Done, Outcome, Refused, Retry, Wait
from outbox.engine.pump import LOOK_EVERY, Claimed, Finished, pump
from outbox.engine.rows import LEASE_MARGIN
from outbox.errors import UnusableRemote
from outbox.messages import lines, rules
from outbox.models import Attempt, Message, Remote
from outbox.models.message import READY, TIMED
from outbox.transport.client import client_for
from outbox.transport.endpoint import Endpoint
from outbox.transport.reply import Reply, storable

# Seconds of unused rate that may be caught up, so that a high limit needs no turn for each message.
BURST = timedelta(seconds=0.05)
LOST = "The worker stopped before it recorded an outcome"
COUNTED_AS = {Done: "delivered", Retry: "failed", Wait: "deferred", Refused: "parked"}


def drain(budget: Budget) -> Counts:
    return pump(_Messages(), budget)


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


def next_due() -> datetime | None:
    return min(_Messages().due_times().values(), default=None)


@dataclass(frozen=True)
class _Send:
    message: Message
    # Or why there is none.
    endpoint: Endpoint | str
    probe: bool


class _Messages:
    def due_times(self) -> dict[int, datetime]:
        messages = Message.objects.filter(remote_id=OuterRef("pk"))
        active = Remote.objects.filter(mode=Remote.Mode.ACTIVE).values_list(
            "pk",
            Exists(messages.filter(READY)),
            Subquery(messages.filter(TIMED).order_by("due_at").values("due_at")[:1]),
            "held_until",
            "probe_at",
        )
        now = timezone.now()
        return {
            pk: max(moment for moment in (now if ready else timed, *holds) if moment)
            for pk, ready, timed, *holds in active
            if ready or timed
        }

    def open(self, key: int) -> "_Lane | None":
        remote = remotes.try_lock(pk=key)
        return _Lane(remote) if remote else None

    def perform(self, item: _Send) -> Reply | None:
        """Returns None where the message was not sent because its lease would not outlast the request."""
        message, endpoint = item.message, item.endpoint
        if isinstance(endpoint, str):
            return Reply(url="", problem=endpoint)
        if message.due_at is None or message.due_at < timezone.now() + timedelta(seconds=endpoint.timeout):
            return None
        return client_for(endpoint).post(message.path, bytes(message.body or b""), webhook_id=message.webhook_id)


class _Lane:
    """One turn with a remote's lock held, which is what makes its limits hold across processes."""

    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self.now = timezone.now()

    def record(self, finished: Sequence[Finished[_Send, Reply | None]]) -> Counts:
        seen = copy.copy(self.remote)
        outcomes, attempts = [], []
        for each in finished:
            message, reply = each.item.message, each.result
            outcome: Outcome
            if reply is None:
                outcome = Wait(error="The worker stalled before sending")
            elif isinstance(reply, Exception):
                outcome, reply = (rules.spend_attempt(message, f"A fault of ours: {type(reply).__name__}", seen), None)
            else:
                outcome = rules.judge(message, reply, seen)
                rules.observe(seen, reply, self.now, probe=each.item.probe)
            outcomes.append((message, outcome))
            attempts.append(Attempt.of(message, self.remote, outcome, reply, self.now))
        # A late answer is logged, though it no longer changes its message.
        Attempt.objects.bulk_create(attempts)
        held = {id(message) for message in Message.objects.still_held([message for message, _ in outcomes])}
        counts = self._settle([(message, outcome) for message, outcome in outcomes if id(message) in held])
        self._save_breaker(seen)
        return counts

    def _settle(self, outcomes: list[tuple[Message, Outcome]]) -> Counts:
        # Copies, so that the claims are as they were if this transaction fails and is tried again.
        outcomes = [(copy.copy(message), outcome) for message, outcome in outcomes]
        Message.objects.write((message, message.outcome_changes(outcome, self.now)) for message, outcome in outcomes)
        lines.call_forward(self.remote, [message for message, outcome in outcomes if isinstance(outcome, Done)])
        for message, outcome in outcomes:
            if isinstance(outcome, Done):
                db.announce(signals.message_delivered, Message, message=message)
            elif isinstance(outcome, Refused):
                log.warning("message.parked", id=message.pk, remote=self.remote.name, error=outcome.error)
                db.announce(signals.message_parked, Message, message=message)
        return Counter(COUNTED_AS[type(outcome)] for _, outcome in outcomes)

    def _save_breaker(self, seen: Remote) -> None:
        remote, was_down = self.remote, self.remote.is_down
        remote.write(**{name: getattr(seen, name) for name in rules.BREAKER_FIELDS})
        if remote.is_down and not was_down:
            # The breaker holds them from here on: any may be the probe, and all are due when it closes.
            lines.cut_backoffs(remote, self.now)
            log.warning("breaker.opened", remote=remote.name, error=remote.last_error)
            db.announce(signals.breaker_opened, Remote, remote=remote)
        elif was_down and not remote.is_down:
            log.info("breaker.closed", remote=remote.name)
            db.announce(signals.breaker_closed, Remote, remote=remote)

    def claim(self, room: int) -> Claimed[_Send]:
        remote, config, now = self.remote, self.remote.config, self.now
        if remote.mode != Remote.Mode.ACTIVE or remote.is_held or (remote.probe_at and remote.probe_at > now):
            return Claimed()
        lines.sort_due(remote, now)
        room = min(room, config.concurrency - Message.objects.filter(remote_id=remote.pk).in_flight().count())
        if room <= 0:
            return Claimed(again_in=LOOK_EVERY)
        if config.rate_limit:
            gap = timedelta(seconds=1 / config.rate_limit)
            # No later than one gap from now, in case the limit has been raised.
            start = min(max(remote.paced_until or now, now - BURST), now + gap)
            if start > now:
                remote.write(paced_until=start)
                return self._paced(start)
            room = min(room, math.floor((now - start) / gap) + 1)

        taken = lines.take_probe(remote) if remote.is_down else lines.take_next(remote, room)
        messages = self._park_crashed(taken)
        Message.objects.claim(messages, seconds=config.timeout + LEASE_MARGIN)
        sends = self._sends(messages)
        if messages and remote.is_down:
            remote.write(probe_at=messages[0].due_at)
        if messages and config.rate_limit:
            remote.write(paced_until=start + gap * len(messages))
            return Claimed(sends, min(max((start + gap * len(messages) - now).total_seconds(), 0), LOOK_EVERY))
        if len(messages) < len(taken):
            return Claimed(sends, 0)
        return Claimed(sends, LOOK_EVERY if len(messages) == room else None)

    def _paced(self, start: datetime) -> Claimed[_Send]:
        if not Message.objects.filter(READY, remote_id=self.remote.pk).exists():
            return Claimed()
        return Claimed(again_in=min((start - self.now).total_seconds(), 1.0))

    def _park_crashed(self, taken: list[Message]) -> list[Message]:
        """Log the tries that a dead worker left unrecorded, and return the messages that may go again."""
        for message in taken:
            message.remote = self.remote
        lost = [(message, rules.spend_attempt(message, LOST, self.remote)) for message in taken if message.lease]
        if not lost:
            return taken
        Attempt.objects.bulk_create(
            Attempt.of(message, self.remote, outcome, None, self.now) for message, outcome in lost
        )
        spent: list[tuple[Message, Outcome]] = [each for each in lost if isinstance(each[1], Refused)]
        self._settle(spent)
        return [message for message in taken if message not in dict(spent)]

    def _sends(self, messages: list[Message]) -> list[_Send]:
        if not messages:
            return []
        endpoint: Endpoint | str
        try:
            endpoint = self.remote.endpoint()
        except UnusableRemote as error:
            # No fault of the messages: it counts as an outage, and they wait for the fix.
            endpoint = storable(str(error))
        return [_Send(message, endpoint, probe=self.remote.is_down) for message in messages]
