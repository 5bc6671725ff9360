"""Sending messages: the engine's pump, with a lane for each remote."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db import transaction
from django.utils import timezone

from outbox import breaker, remotes, signals
from outbox.engine import db, log
from outbox.engine.budget import Budget
from outbox.engine.jobs import Counts
from outbox.engine.outcomes import Done, Outcome, Refused, Retry, Wait
from outbox.engine.pump import LOOK_EVERY, Claimed, Finished, pump
from outbox.engine.rows import LEASE_MARGIN, from_now, twin
from outbox.errors import UnusableRemote
from outbox.messages import lines, rules
from outbox.models import Attempt, Heartbeat, Message, Remote
from outbox.text import our_fault
from outbox.transport.client import client_for
from outbox.transport.endpoint import Endpoint
from outbox.transport.reply import Reply

ASSIST = "outbox.assist"
# Unused rate that may be caught up, so that a high limit needs no turn for each message.
BURST = timedelta(seconds=0.05)
COUNTED_AS = {Done: "delivered", Retry: "failed", Wait: "deferred", Refused: "parked"}


def drain(budget: Budget) -> Counts:
    return pump(_Messages(), budget)


def assist(budget: Budget) -> Counts:
    """Take half of each large backlog, in a second worker: one process is bound by its one core."""
    return pump(_Backlogs(), budget)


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
        return pump(_OneRemote(remote.pk), Budget(timeout))


def next_due() -> datetime | None:
    return min(lines.due_times().values(), default=None)


def next_assist_due() -> datetime | None:
    return timezone.now() if lines.clearing() else None


@dataclass(frozen=True)
class _Send:
    message: Message
    # Or why there is none.
    endpoint: Endpoint | str
    probe: bool


class _Messages:
    def __init__(self) -> None:
        # The remotes whose concurrency we share with the assisting pass, and until when that is trusted.
        self._shared: set[int] = set()
        self._shared_until = time.monotonic() + LOOK_EVERY

    def due_times(self) -> dict[int, datetime]:
        if time.monotonic() > self._shared_until:
            self._shared = lines.clearing() if Heartbeat.is_running(ASSIST) else set()
            self._shared_until = time.monotonic() + LOOK_EVERY / 2
        return lines.due_times()

    def open(self, key: int) -> "_Lane":
        return _Lane(remotes.lock(key), shared=key in self._shared)

    def perform(self, item: _Send) -> Reply | None:
        """Returns None where the message was not sent, because its lease would not outlast the request."""
        message, endpoint = item.message, item.endpoint
        if isinstance(endpoint, str):
            return Reply(url="", problem=endpoint)
        if message.due_at is None or message.due_at < from_now(endpoint.timeout):
            return None
        return client_for(endpoint).post(message.path, bytes(message.body or b""), webhook_id=message.webhook_id)


class _OneRemote(_Messages):
    def __init__(self, pk: int) -> None:
        super().__init__()
        self._pk = pk

    def due_times(self) -> dict[int, datetime]:
        return {pk: due_at for pk, due_at in super().due_times().items() if pk == self._pk}


class _Backlogs(_Messages):
    def due_times(self) -> dict[int, datetime]:
        return dict.fromkeys(lines.clearing(), timezone.now())

    def open(self, key: int) -> "_Lane":
        return _Lane(remotes.lock(key), shared=True)


class _Lane:
    """One turn with a remote's lock held, which is what makes its limits hold across processes."""

    def __init__(self, remote: Remote, *, shared: bool) -> None:
        self.remote = remote
        self.config = remote.config
        self.share = math.ceil(self.config.concurrency / (2 if shared else 1))
        self.now = timezone.now()
        self.counts: Counter[str] = Counter()

    def record(self, finished: Sequence[Finished[_Send, Reply | None]]) -> None:
        seen = twin(self.remote)
        tries = [(each.item.message, *self._judge(each, seen)) for each in finished]
        held = {id(message) for message in Message.objects.still_held([each.item.message for each in finished])}
        self._settle([(message, outcome) for message, outcome, _ in tries if id(message) in held])
        if breaker.save(self.remote, seen):
            # The breaker holds them from here on: any may be the probe, and all are due when it closes.
            lines.cut_backoffs(self.remote, self.now)
        # A late answer is logged too, though it no longer changes its message.
        Attempt.log(self.remote, tries, self.now)

    def _judge(self, finished: Finished[_Send, Reply | None], seen: Remote) -> tuple[Outcome, Reply | None]:
        message, reply = finished.item.message, finished.result
        if reply is None:
            return Wait(error="The worker stalled before sending"), None
        if isinstance(reply, Exception):
            return rules.spend_attempt(message, our_fault(reply), seen), None
        outcome = rules.judge(message, reply, seen)
        rules.observe(seen, reply, self.now, probe=finished.item.probe)
        return outcome, reply

    def _settle(self, outcomes: Sequence[tuple[Message, Outcome]]) -> None:
        written = Message.objects.record(outcomes, self.now)
        for message in written:
            if message.state == Message.State.PARKED:
                log.warning("message.parked", id=message.pk, remote=self.remote.name, error=message.last_error)
                db.announce(signals.message_parked, Message, message=message)
            elif message.finished_at:
                db.announce(signals.message_delivered, Message, message=message)
        lines.call_forward(message for message in written if message.finished_at)
        self.counts.update(COUNTED_AS[type(outcome)] for _, outcome in outcomes)

    def claim(self, room: int, running: int) -> Claimed[_Send]:
        remote, now = self.remote, self.now
        if remote.mode != Remote.Mode.ACTIVE or remote.is_held or (remote.probe_at and remote.probe_at > now):
            return Claimed()
        in_flight, some_fell_due = lines.count(remote, now)
        if some_fell_due and not lines.sort_due(remote, now):
            # The most urgent may be among the rest.
            return Claimed(again_in=0.0)
        room = min(room, self.share - running, self.config.concurrency - in_flight)
        if room <= 0:
            return Claimed(again_in=LOOK_EVERY)
        if self.config.rate_limit:
            return self._claim_at_pace(room, timedelta(seconds=1 / self.config.rate_limit))
        return self._claim(room)

    def _claim_at_pace(self, room: int, gap: timedelta) -> Claimed[_Send]:
        remote, now = self.remote, self.now
        start = max(remote.paced_until or now, now - BURST)
        allowed = max(math.floor((now - start) / gap) + 1, 0)
        sends = self._claim(min(room, allowed)).items if allowed else []
        remote.write(paced_until=(next_start := start + gap * len(sends)))
        if next_start - now > lines.SOON or not lines.take_next(remote, 1):
            return Claimed(sends)
        return Claimed(sends, again_in=max((next_start - now).total_seconds(), 0.0))

    def _claim(self, room: int) -> Claimed[_Send]:
        remote = self.remote
        taken = lines.take_probe(remote) if remote.is_down else lines.take_next(remote, room)
        for message in taken:
            Message.remote.field.set_cached_value(message, remote)
        messages = self._sift_crashed(taken)
        if not messages:
            return Claimed(again_in=0.0 if taken else None)
        Message.objects.claim(messages, seconds=self.config.timeout + LEASE_MARGIN)
        if remote.is_down:
            remote.write(probe_at=messages[0].due_at)
        endpoint: Endpoint | str
        try:
            endpoint = remote.endpoint()
        except UnusableRemote as error:
            # No fault of the messages: it counts as an outage, and they wait for the fix.
            endpoint = str(error)
        sends = [_Send(message, endpoint, probe=remote.is_down) for message in messages]
        return Claimed(sends, again_in=LOOK_EVERY if len(taken) == room else None)

    def _sift_crashed(self, taken: list[Message]) -> list[Message]:
        """Log the tries that a dead worker left unrecorded, and return the messages that may go now."""
        lost = {message: rules.judge_lost(message, self.remote) for message in taken if message.lease}
        if not lost:
            return taken
        Attempt.log(self.remote, [(message, outcome, None) for message, outcome in lost.items()], self.now)
        held_back = {message: each for message, each in lost.items() if isinstance(each, Refused) or each.delay}
        self._settle(list(held_back.items()))
        return [message for message in taken if message not in held_back]
