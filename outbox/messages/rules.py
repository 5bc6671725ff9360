"""What a reply means for its message, and for its remote's breaker."""

import random
from datetime import datetime, timedelta

from outbox import breaker
from outbox.engine.outcomes import Done, Outcome, Refused, Retry, Wait
from outbox.models import Message, Remote
from outbox.transport.reply import Reply

# With no reply at all, these say more about the remote than about the message.
OUTAGE_STATUSES = {None, 401, 502, 503, 504}
GONE = 410
# Seconds before a failure that cost nothing is tried again: soon, so that an outage opens the breaker.
FREE_RETRY = 1.0
LOST = "The worker stopped before it recorded an outcome"


def judge(message: Message, reply: Reply, remote: Remote) -> Outcome:
    """What happens to a message, given the remote as it stood before this reply."""
    if reply.ok:
        return Done()
    if reply.status == GONE:
        return Refused(error=reply.error)
    if (seconds := reply.retry_after) is not None:
        # Turned away twice running, it lets the others go first when the hold ends, or it could starve them.
        return Wait(error=reply.error, delay=seconds + FREE_RETRY if message.last_error == reply.error else 0)
    if remote.is_down:
        return Wait(error=reply.error)
    if reply.status in OUTAGE_STATUSES and not _others_have_succeeded(message, remote):
        return Wait(error=reply.error, delay=FREE_RETRY)
    return spend_attempt(message, reply.error, remote)


def judge_lost(message: Message, remote: Remote) -> Retry | Refused:
    """What happens to a message whose worker died while it was in flight."""
    if message.attempts >= remote.config.retry_attempts:
        return Refused(error=LOST)
    # Messages that keep dying together are scattered, so that the one at fault dies alone.
    return Retry(error=LOST, delay=random.uniform(0, 4) if message.attempts >= 3 else 0)


def spend_attempt(message: Message, error: str, remote: Remote) -> Retry | Refused:
    config = remote.config
    if message.attempts >= config.retry_attempts:
        return Refused(error=error)
    return Retry(error=error, delay=config.backoff.delay(message.attempts))


def _others_have_succeeded(message: Message, remote: Remote) -> bool:
    last_try, last_success = message.tried_at, remote.last_success_at
    return last_try is not None and last_success is not None and last_success > last_try


def observe(remote: Remote, reply: Reply, now: datetime, *, probe: bool) -> None:
    """Move the breaker of a remote's instance for one reply. The caller saves it."""
    remote.last_error = reply.error
    if reply.ok:
        breaker.succeeded(remote, now)
    elif (seconds := reply.retry_after) is not None:
        remote.held_until = max(remote.held_until or now, now + timedelta(seconds=seconds))
        if probe and remote.is_down:
            remote.probe_at = now
    elif reply.status not in OUTAGE_STATUSES and not remote.is_down:
        remote.outage_failures = 0
    elif probe or not remote.is_down:
        breaker.failed(remote, reply.error, now)
