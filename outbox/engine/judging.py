"""What a result means: for the remote's health, and as an outcome for its row."""

import random
from datetime import datetime
from typing import Any

from outbox.core.english import gettext_noop
from outbox.core.outcomes import Done, Outcome, Refused, Retry, Wait
from outbox.engine import tokens
from outbox.engine.kinds import Kind
from outbox.engine.results import Failure, Result
from outbox.models import Attempt, Remote
from outbox.remotes.health import Health
from outbox.transport.reply import SLOW_DOWN_STATUSES

LOST = gettext_noop("The worker stopped before it recorded an outcome")
# Seconds before a failure that spent no attempt is tried again. It is short, so that an outage soon opens the breaker.
FREE_RETRY = 1.0
# From this many attempts, a row whose worker died may be what kills it, and is no longer tried again at once.
SUSPECT_ATTEMPTS = 3
DONE = Done()


class Judge:
    """For one kind and one locked remote."""

    def __init__(self, kind: Kind[Any], remote: Remote, now: datetime) -> None:
        self.kind, self.remote, self.now = kind, remote, now
        self.health = Health(remote, kind.name, now)
        self.breaker = self.health.breaker

    def observe(self, result: Result, row: Any, started_at: datetime, *, is_probe: bool) -> None:
        """Note what a result shows of the remote. `row` is None unless the request was for exactly one."""
        result = result.evidence or result
        health, probe = self.health, is_probe and self.breaker.is_open
        if result.failure is None:
            health.succeeded(started_at)
        elif result.retry_after is not None:
            health.hold(result.error, result.retry_after)
            if probe:
                health.probe_in(0)
        elif result.failure is Failure.OUTAGE:
            kind = self.kind
            health.failed(result.error, row and row.pk, probe=probe, to_open=kind.failures_to_open, probes=kind.probes)
        elif result.failure is Failure.REJECTED:
            health.answered(result.error, probe=probe)
        elif probe:
            health.probe_in(FREE_RETRY)

    def outcome(self, row: Any, result: Result, *, was_open: bool) -> Outcome:
        error, breaker = result.error, self.breaker
        if result.failure is None:
            return DONE
        if result.failure is Failure.LOCAL:
            return Wait(error=error, delay=FREE_RETRY if result.delay is None else result.delay)
        if result.retry_after is not None:
            # A row that is turned away twice lets the others go first when the hold ends, or it could starve them.
            return Wait(error=error, delay=result.retry_after + FREE_RETRY if row.last_error == error else 0)
        if result.failure is not Failure.INTERNAL and not result.permanent and result.delay is None:
            if breaker.probe_at:
                is_suspect = breaker.suspect == row.pk and not self.kind.probe
                return Wait(error=error, delay=(breaker.probe_at - self.now).total_seconds() if is_suspect else 0)
            if result.reply and result.reply.status in SLOW_DOWN_STATUSES:
                return Wait(error=error, delay=self._doubled_wait(row, error))
            if result.failure is Failure.OUTAGE and (was_open or self.kind.is_batched or not self._fails_alone(row)):
                return Wait(error=error, delay=FREE_RETRY)
        spent = self._spend_attempt(row, error, permanent=result.permanent)
        return (
            Retry(error=error, delay=result.delay) if isinstance(spent, Retry) and result.delay is not None else spent
        )

    def outcome_of_lost(self, row: Any) -> Outcome:
        """For a row whose lease has run out."""
        if tokens.is_ahead(row.lease):
            # It may never have been sent. It is not claimed ahead again, so if it kills its worker, that will count.
            return Wait(error=LOST)
        outcome = self._spend_attempt(row, LOST)
        if isinstance(outcome, Retry) and getattr(row, "attempts", 1) < SUSPECT_ATTEMPTS:
            return Retry(error=LOST, delay=0)
        if isinstance(outcome, Retry) and self.kind.retry_policy(self.remote).attempts:
            # Rows that keep dying together are scattered, so that only the one at fault runs out of attempts.
            return Retry(error=LOST, delay=random.uniform(0, 4))
        return outcome

    def _doubled_wait(self, row: Any, error: str) -> float:
        """For a row that spends no attempt: twice its last wait, if it is failing in the same way."""
        tried_at = getattr(row, "tried_at", None)
        waited = (self.now - tried_at).total_seconds() if tried_at and row.last_error == error else 0
        return min(max(2 * waited, FREE_RETRY), self.kind.probes.cap)

    def _fails_alone(self, row: Any) -> bool:
        """Whether a failure that looks like an outage is the row's own: since its last try, another has succeeded."""
        tried_at, succeeded_at = getattr(row, "tried_at", None), self.breaker.succeeded_at
        if not (tried_at and succeeded_at and succeeded_at > tried_at):
            return False
        if not self.kind.retry_policy(self.remote).is_exhausted(row.attempts):
            return True
        # This may be the start of an outage. The last attempt is spent only on a failure that has happened twice.
        # The entries are sorted here, because with ORDER BY PostgreSQL would read the log backwards to find them.
        _, last = max(Attempt.objects.about(row).values_list("pk", "outcome"), default=(0, ""))
        return last == Wait.name

    def _spend_attempt(self, row: Any, error: str, *, permanent: bool = False) -> Retry | Refused:
        policy, attempts = self.kind.retry_policy(self.remote), getattr(row, "attempts", 1)
        if policy.is_exhausted(attempts) or (permanent and policy.attempts):
            return Refused(error=error)
        # Work that is never given up is tried again at the longest wait, in case the remote relents.
        return Retry(error=error, delay=policy.longest() if permanent else policy.delay(attempts))
