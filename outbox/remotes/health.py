"""A remote's health: a circuit breaker for each kind of work, and the `Retry-After` that all kinds obey.

Each kind has its own breaker because one path of a remote can be down while another works. The remote is down while
any of its breakers is open. Whoever changes its health holds the remote's lock.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from django.conf import settings

from outbox import signals
from outbox.core import clock, log, sql
from outbox.core.announcements import announce
from outbox.core.backoff import Backoff
from outbox.core.leases import differing
from outbox.models import Remote

FAILURES_TO_OPEN = 3
# An open breaker closes on one success, or on this many answers in a row that are not those of an outage.
ANSWERS_TO_CLOSE = 3
PROBES = Backoff(base=1, cap=60)
_TIMES = ("probe_at", "failed_at", "succeeded_at")


@dataclass(kw_only=True)
class Breaker:
    # Failures in a row that look like an outage, and the last one's text and time.
    failures: int = 0
    error: str = ""
    failed_at: datetime | None = None
    # The primary key of the row that had all of those failures, if one row did. That row may be the cause.
    suspect: int | None = None
    # Other answers in a row, while it is open.
    answers: int = 0
    # Set while it is open: when the next probe may start, or when the lease of the probe in flight ends.
    probe_at: datetime | None = None
    probing: bool = False
    # When the first request that succeeded after a failure was started.
    succeeded_at: datetime | None = None

    @property
    def is_open(self) -> bool:
        return self.probe_at is not None

    def close(self) -> None:
        self.failures, self.answers, self.suspect, self.probe_at, self.probing = 0, 0, None, None, False


def breakers_of(stored: dict[str, Any]) -> dict[str, Breaker]:
    """Read `Remote.breakers`. A kind has an entry from its first outage on."""
    return {
        kind: Breaker(**values | {name: _moment(values.get(name)) for name in _TIMES})
        for kind, values in stored.items()
    }


def _moment(seconds: float | None) -> datetime | None:
    # Times are stored as Unix seconds, which mean the same if USE_TZ is changed.
    return datetime.fromtimestamp(seconds, UTC if settings.USE_TZ else None) if seconds else None


def _stored(breaker: Breaker) -> dict[str, Any]:
    return {name: value.timestamp() if name in _TIMES else value for name, value in vars(breaker).items() if value}


class Health:
    """Collects what one kind's requests show of a locked remote. Nothing is written until `save`."""

    def __init__(self, remote: Remote, kind: str, now: datetime | None = None) -> None:
        self.remote, self.now = remote, now or clock.now()
        self._breakers = breakers_of(remote.breakers)
        self.breaker = self._breakers.setdefault(kind, Breaker())
        self._changes: dict[str, Any] = {}

    def succeeded(self, started_at: datetime) -> None:
        breaker = self.breaker
        if breaker.is_open:
            # The remote is back, so the other kinds need not wait for their next probes.
            self.probe_now()
        breaker.close()
        if breaker.failed_at and not (breaker.succeeded_at and breaker.succeeded_at > breaker.failed_at):
            breaker.succeeded_at = max(started_at, breaker.succeeded_at or started_at)
        self._changes["last_success_at"] = self.now
        self._note_error("")

    def answered(self, error: str, *, probe: bool) -> None:
        """The remote has rejected a request in a way that shows it to be up."""
        self._note_error(error)
        self.breaker.answers += probe
        if not self.breaker.is_open or self.breaker.answers >= ANSWERS_TO_CLOSE:
            self.breaker.close()
        elif probe:
            self.probe_in(PROBES.base)

    def failed(
        self, error: str, row: int | None, *, probe: bool, to_open: int = FAILURES_TO_OPEN, probes: Backoff = PROBES
    ) -> None:
        """A request has failed in a way that looks like an outage."""
        breaker = self.breaker
        breaker.suspect = row if not breaker.failures or breaker.suspect == row else None
        breaker.error, breaker.failed_at, breaker.answers = error, self.now, 0
        self._changes["last_error"] = error
        # Requests that were already in flight when it opened do not lengthen the wait.
        if probe or not breaker.is_open:
            breaker.failures += 1
            if breaker.failures >= to_open:
                self.probe_in(probes.delay(breaker.failures - to_open + 1))

    def hold(self, error: str, seconds: float) -> None:
        """Send the remote nothing, of any kind, for this long."""
        until = self._changes.get("held_until") or self.remote.held_until or self.now
        self._changes |= {"last_error": error, "held_until": max(until, self.now + timedelta(seconds=seconds))}

    def _note_error(self, error: str) -> None:
        """Set the remote's last error. During a Retry-After wait, keep the error that explains the wait."""
        if not (self.remote.is_waiting or "held_until" in self._changes):
            self._changes["last_error"] = error

    def probe_in(self, seconds: float, *, probing: bool = False) -> None:
        self.breaker.probe_at, self.breaker.probing = self.now + timedelta(seconds=seconds), probing

    def probe_now(self) -> None:
        """Have each of the remote's open breakers probe at once, unless its probe is in flight."""
        for breaker in self._breakers.values():
            if breaker.probe_at and not breaker.probing:
                breaker.probe_at = min(breaker.probe_at, self.now)

    def forget_all_but(self, kinds: Collection[str]) -> None:
        self._breakers = {kind: breaker for kind, breaker in self._breakers.items() if kind in kinds}

    def save(self) -> None:
        save_all([self])

    def _take_changes(self) -> dict[str, Any]:
        remote, changes, self._changes = self.remote, self._changes, {}
        stored = {kind: values for kind, each in self._breakers.items() if (values := _stored(each))}
        opened = [each for each in self._breakers.values() if each.is_open]
        if opened and not changes.get("last_error", remote.last_error):
            changes["last_error"] = opened[0].error
        probe_at = min((each.probe_at for each in opened if each.probe_at), default=None)
        changes |= {
            "breakers": stored,
            "probe_at": probe_at,
            "down_since": probe_at and (remote.down_since or self.now),
        }
        return differing(remote, changes)


def save_all(healths: Iterable[Health]) -> None:
    """Write the health of several remotes, with one statement for all that change alike."""
    alike: dict[str, tuple[dict[str, Any], list[int]]] = {}
    for health in healths:
        remote, was_down, changes = health.remote, health.remote.is_down, health._take_changes()
        if changes:
            alike.setdefault(repr(changes), (changes, []))[1].append(remote.pk)
            vars(remote).update(changes)
        if remote.is_down and not was_down:
            log.warning("breaker.opened", remote=remote.name, error=remote.last_error)
            announce(signals.breaker_opened, Remote, remote=remote)
        elif was_down and not remote.is_down:
            log.info("breaker.closed", remote=remote.name)
            announce(signals.breaker_closed, Remote, remote=remote)
    for changes, pks in alike.values():
        sql.update(Remote, pks, changes)
