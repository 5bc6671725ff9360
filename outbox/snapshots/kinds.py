"""Snapshots as a kind of work, and their providers."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, TypeVar

from outbox.core import clock, log
from outbox.core.backoff import RetryPolicy
from outbox.core.budget import Budget
from outbox.core.connections import borrow
from outbox.core.english import gettext_noop
from outbox.core.jobs import Counts
from outbox.core.outcomes import Done, Refused, Retry, Wait
from outbox.core.text import dotted_name
from outbox.engine import executor
from outbox.engine.kinds import Kind, Try, Turn, register
from outbox.engine.results import Failure, Result, result_of
from outbox.errors import InvalidMessage, OutboxError
from outbox.messages import payloads
from outbox.models import Remote, Snapshot
from outbox.remotes import lookup
from outbox.transport.client import Client
from outbox.transport.urls import without_query

PUSH = "outbox.push"
# The name of a remote, and a path.
Target = tuple[str, str]
F = TypeVar("F", bound=Callable[[], object])


@dataclass(frozen=True)
class Provider:
    build: Callable[[], object]
    interval: float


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

    def add(build: F) -> F:
        if target in providers and dotted_name(providers[target].build) != dotted_name(build):
            raise InvalidMessage(f"{dotted_name(providers[target].build)} already provides {path!r} for {remote!r}.")
        providers[target] = Provider(build, interval)
        return build

    return add


def push_snapshot(remote: str | Remote, path: str, payload: object) -> bool:
    """Send a snapshot now, and return whether the remote accepted it. A failed push is not retried."""
    row = lookup.get_http_remote(remote)
    path, body = payloads.clean_path(path), payloads.freeze(payload)

    def select(turn: Turn) -> list[Snapshot]:
        return list(_rows(turn.remote, [path]).not_in_flight().take())

    return [result.failure for result in executor.run_now(Snapshots(body), row, select)] == [None]


def push_due(budget: Budget) -> Counts:
    """Push the snapshot of each provider whose interval has passed."""
    for remote, _ in providers:
        # A remote that was declared since the last `migrate` has no row yet.
        lookup.find_remote(remote)
    return executor.run([Snapshots()], budget)


def _rows(remote: Remote, paths: list[str]) -> Any:
    """The remote's rows for these paths. Missing rows are created."""
    rows = Snapshot.objects.filter(remote=remote, path__in=paths)
    new = set(paths) - set(rows.values_list("path", flat=True))
    Snapshot.objects.bulk_create([Snapshot(remote=remote, path=path) for path in sorted(new)], ignore_conflicts=True)
    return rows


@register
class Snapshots(Kind[Snapshot]):
    """A row's lease keeps two pushes to one path from overlapping. Lock order: the remote, then its snapshots."""

    name, model, job = "snapshots", Snapshot, PUSH
    # A snapshot is never tried again. The next one is due after its provider's interval.
    retry = RetryPolicy(base=0, cap=0, attempts=1)
    is_periodic = renews_leases = True
    counted_as = {Done: "pushed", Retry: "dropped", Wait: "dropped", Refused: "dropped"}

    def __init__(self, body: bytes | None = None) -> None:
        """With a body, that is sent and no provider is called."""
        self._body = body

    def due_times(self) -> dict[int, datetime]:
        if not providers:
            return {}
        named = Remote.objects.filter(name__in={name for name, _ in providers})
        rows = list(named.values_list("pk", "name", "snapshots__path", "snapshots__due_at"))
        pks = {name: pk for pk, name, _, _ in rows}
        stored = {(name, path): due_at for _, name, path, due_at in rows}
        now, due = clock.now(), dict[int, datetime]()
        for name, path in providers:
            if name in pks:
                at = stored.get((name, path)) or now
                due[pks[name]] = min(at, due.get(pks[name], at))
        return due

    def select(self, turn: Turn, limit: int) -> list[Snapshot]:
        rows = _rows(turn.remote, [path for name, path in providers if name == turn.remote.name])
        return list(rows.exclude(due_at__gt=turn.now).order_by("due_at", "pk").take(limit))

    def perform(self, snapshot: Snapshot, client: Client) -> Result:
        body = self._body
        if body is None:
            with borrow():
                try:
                    body = payloads.freeze(providers[snapshot.remote.name, snapshot.path].build())
                except Exception as error:
                    log.exception("snapshot.provider_failed", **_logged(snapshot))
                    # An exception's text may quote private data, unless it is one of our own errors.
                    said = (
                        str(error)
                        if isinstance(error, OutboxError)
                        else gettext_noop("The provider raised {type}", type=type(error).__name__)
                    )
                    return Result(failure=Failure.INTERNAL, error=said)
                if not snapshot.renew(self.lease_seconds(snapshot.remote)):
                    return Result(failure=Failure.INTERNAL, error=gettext_noop("A newer push has started"))
        reply = client.post(snapshot.path, body, webhook_id=f"snap_{uuid.uuid4().hex}", repeatable=False)
        # The reply's text is not kept, because it may quote the body.
        return result_of(replace(reply, excerpt=""), data=len(body))

    def apply(self, turn: Turn, tries: Sequence[Try[Snapshot]]) -> None:
        for each in tries:
            snapshot, error = each.row, each.result.error
            each.outcome = Refused(error=error) if error else Done()
            each.counted_as = self.counted_as[type(each.outcome)]
            if error and error != snapshot.last_error:
                log.warning("snapshot.dropped", **_logged(snapshot), error=error)
            provider = providers.get((turn.remote.name, snapshot.path))
            # A lost worker's snapshot is overdue by now, so a fresh one is built at once, unless that one is lost too.
            is_overdue = each.result.failure is Failure.LOST and error != snapshot.last_error
            Snapshot.objects.filter(pk=snapshot.pk, lease=snapshot.lease).update(
                lease=None,
                due_at=turn.now + timedelta(seconds=0 if is_overdue else provider.interval) if provider else None,
                pushed_at=turn.now,
                landed=not error,
                size=each.result.data if isinstance(each.result.data, int) else None,
                last_error=error,
            )


def _logged(snapshot: Snapshot) -> dict[str, str]:
    return {"remote": snapshot.remote.name, "path": without_query(snapshot.path)}
