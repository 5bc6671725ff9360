"""Snapshots: whole and fresh, or not sent at all."""

import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TypeVar

from django.db import transaction
from django.utils import timezone

from outbox import payloads, remotes
from outbox.engine import db, log
from outbox.engine.budget import Budget
from outbox.engine.jobs import Counts
from outbox.engine.pump import Claimed, Finished, pump
from outbox.engine.rows import LEASE_MARGIN
from outbox.errors import InvalidMessage, OutboxError
from outbox.models import Remote, Snapshot
from outbox.spelling import dotted_name
from outbox.text import our_fault
from outbox.transport.client import client_for
from outbox.transport.urls import without_query

# The name of a remote, and a path.
Target = tuple[str, str]
F = TypeVar("F", bound=Callable[[], object])


@dataclass(frozen=True)
class Provider:
    build: Callable[[], object]
    interval: float


@dataclass(frozen=True)
class _Pushed:
    error: str
    size: int | None = None


providers: dict[Target, Provider] = {}


def snapshot_provider(remote: str, path: str, *, interval: float = 120) -> Callable[[F], F]:
    """Decorate a function that returns the whole present state, to have it pushed every `interval` seconds.

    It idles while the remote is unknown, paused or off.
    """
    target = (remote, payloads.clean_path(path))
    if not isinstance(remote, str):
        raise InvalidMessage(f"The remote must be given by its name, not as a {type(remote).__name__}.")
    if not 1 <= interval <= 365 * 86_400:
        raise InvalidMessage(f"The interval must be from one second to one year, not {interval!r}.")

    def register(build: F) -> F:
        if target in providers and dotted_name(providers[target].build) != dotted_name(build):
            raise InvalidMessage(f"{dotted_name(providers[target].build)} already provides {path!r} for {remote!r}.")
        providers[target] = Provider(build, interval)
        return build

    return register


def push_snapshot(remote: str | Remote, path: str, payload: object) -> bool:
    """Send a snapshot now, and return whether it landed. One that does not is dropped."""
    row = remotes.get_http_remote(remote)
    path, body = payloads.clean_path(path), payloads.freeze(payload)
    with db.write_transaction():
        snapshot = _claim(row, path, only_if_due=False)
    if snapshot is None:
        return False
    pushed = _send(snapshot, body)
    db.patiently(lambda: _record(snapshot, pushed))
    return not pushed.error


def push_due(budget: Budget) -> Counts:
    """Push the snapshot of each provider whose interval has passed."""
    for remote, _ in providers:
        # A remote that was declared since the last `migrate` has no row yet.
        remotes.find_remote(remote)
    return pump(_Provided(), budget)


def next_due() -> datetime | None:
    return min(_Provided().due_times().values(), default=None)


class _Provided:
    """A lane for each provider."""

    def due_times(self) -> dict[Target, datetime]:
        if not providers:
            return {}
        active = Remote.objects.filter(mode=Remote.Mode.ACTIVE, name__in={name for name, _ in providers})
        rows = active.values_list("name", "snapshots__path", "snapshots__due_at")
        due_at = {(name, path): moment for name, path, moment in rows}
        names, now = {name for name, _ in due_at}, timezone.now()
        return {target: due_at.get(target) or now for target in providers if target[0] in names}

    def open(self, key: Target) -> "_Lane":
        return _Lane(key)

    def perform(self, item: Snapshot) -> _Pushed:
        seconds = _lease_seconds(item.remote)
        try:
            with db.meanwhile(lambda: item.renew(seconds), every=LEASE_MARGIN / 2):
                body = payloads.freeze(providers[item.remote.name, item.path].build())
        except Exception as error:
            log.exception("snapshot.provider_failed", remote=item.remote.name, path=without_query(item.path))
            # An exception's text may quote the private state; ours never does.
            return _Pushed(
                str(error) if isinstance(error, OutboxError) else f"The provider raised {type(error).__name__}"
            )
        return _send(item, body) if item.renew(seconds) else _Pushed("A newer push has started")


class _Lane:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.counts: Counter[str] = Counter()

    def record(self, finished: Sequence[Finished[Snapshot, _Pushed]]) -> None:
        for each in finished:
            result = each.result
            pushed = _Pushed(our_fault(result)) if isinstance(result, Exception) else result
            _record(each.item, pushed)
            self.counts["dropped" if pushed.error else "pushed"] += 1

    def claim(self, room: int, running: int) -> Claimed[Snapshot]:
        name, path = self.target
        snapshot = _claim(Remote.objects.get(name=name), path, only_if_due=True) if room else None
        return Claimed([snapshot] if snapshot else [])


def _lease_seconds(remote: Remote) -> float:
    return remote.config.timeout + LEASE_MARGIN


def _claim(remote: Remote, path: str, *, only_if_due: bool) -> Snapshot | None:
    """Lease a snapshot's row, so that two pushes of it never overlap."""
    if remote.mode != Remote.Mode.ACTIVE:
        return None
    row = Snapshot.objects.filter(remote=remote, path=path)
    if not row.exists():
        Snapshot.objects.bulk_create([Snapshot(remote=remote, path=path)], ignore_conflicts=True)
    taken = (row.exclude(due_at__gt=timezone.now()) if only_if_due else row.not_in_flight()).take(1)
    if not taken:
        return None
    Snapshot.objects.claim(taken, seconds=_lease_seconds(remote))
    taken[0].remote = remote
    return taken[0]


def _send(snapshot: Snapshot, body: bytes) -> _Pushed:
    try:
        client = client_for(snapshot.remote.endpoint())
    except OutboxError as error:
        return _Pushed(str(error))
    # The reply is not kept either: it may quote the body.
    return _Pushed(client.post(snapshot.path, body, webhook_id=f"snap_{uuid.uuid4().hex}").error, len(body))


def _record(snapshot: Snapshot, pushed: _Pushed) -> None:
    remote, now = snapshot.remote, timezone.now()
    provider = providers.get((remote.name, snapshot.path))
    if pushed.error and pushed.error != snapshot.last_error:
        log.warning("snapshot.dropped", remote=remote.name, path=without_query(snapshot.path), error=pushed.error)
    snapshot.write_if_held(
        lease=None,
        due_at=now + timedelta(seconds=provider.interval) if provider else None,
        pushed_at=now,
        landed=not pushed.error,
        size=pushed.size,
        last_error=pushed.error,
    )
    if not pushed.error:
        transaction.on_commit(lambda: remotes.note_success(remote), robust=True)
