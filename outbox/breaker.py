"""A remote's breaker. It opens in an outage, holds the remote's work, and closes when a probe succeeds.

`succeeded` and `failed` move an unsaved copy of the remote, and `save` writes it to the locked row.
"""

from datetime import datetime, timedelta

from outbox import signals
from outbox.engine import db, log
from outbox.engine.backoff import Backoff
from outbox.models import Remote

FAILURES_TO_OPEN = 3
PROBES = Backoff(base=1, cap=60)
_FIELDS = ("last_error", "last_success_at", "held_until", "outage_failures", "down_since", "probe_at")


def succeeded(seen: Remote, now: datetime) -> None:
    seen.last_error, seen.last_success_at = "", now
    seen.outage_failures, seen.down_since, seen.probe_at = 0, None, None


def failed(seen: Remote, error: str, now: datetime, *, sure: bool = False) -> None:
    """Count a failure that looks like an outage. One that is `sure` opens the breaker by itself."""
    seen.last_error = error
    seen.outage_failures = max(seen.outage_failures + 1, FAILURES_TO_OPEN if sure else 0)
    if seen.outage_failures >= FAILURES_TO_OPEN:
        seen.down_since = seen.down_since or now
        seen.probe_at = now + timedelta(seconds=PROBES.delay(seen.outage_failures - FAILURES_TO_OPEN + 1))


def save(remote: Remote, seen: Remote) -> bool:
    """Returns whether this opened the breaker."""
    was_down = remote.is_down
    remote.write(**{name: getattr(seen, name) for name in _FIELDS})
    if remote.is_down and not was_down:
        log.warning("breaker.opened", remote=remote.name, error=remote.last_error)
        db.announce(signals.breaker_opened, Remote, remote=remote)
    elif was_down and not remote.is_down:
        log.info("breaker.closed", remote=remote.name)
        db.announce(signals.breaker_closed, Remote, remote=remote)
    return remote.is_down and not was_down
