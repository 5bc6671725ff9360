"""Polling a remote for its list of crossings or orders."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from escrow import crossings, orders
from escrow.intake import Intake
from escrow.models import Feed
from escrow.sources import Source
from outbox.core import clock, log
from outbox.core.backoff import RetryPolicy
from outbox.core.db import write_transaction
from outbox.core.leases import from_now
from outbox.core.outcomes import Done, Retry
from outbox.engine.kinds import Kind, Try, Turn, register
from outbox.engine.results import Failure, Result
from outbox.models import Remote
from outbox.transport.client import Client
from outbox.transport.urls import without_query

# After a long list the next poll waits a second for this many rows, so that reading lists stays a small share of
# the work, for us and for the remote.
ROWS_PER_SECOND = 2000


class _Polls(Kind[Feed]):
    """Lock order: the remote, its feed, then the crossings or orders that are listed."""

    model = Feed
    # A poll is never tried again. The next one is due after its interval.
    retry = RetryPolicy(base=0, cap=0, attempts=1)
    is_periodic, lingers = True, False

    def sources(self) -> dict[tuple[str, str], Source]:
        """What is polled, by the remote's name and the path."""
        raise NotImplementedError

    def due_times(self) -> dict[int, datetime]:
        if not (sources := self.sources()):
            return {}
        pks = dict(Remote.objects.filter(name__in={name for name, _path in sources}).values_list("name", "pk"))
        stored = {(pk, path): at for pk, path, at in Feed.objects.values_list("remote_id", "path", "due_at")}
        now, due = clock.now(), dict[int, datetime]()
        for name, path in sources:
            if (pk := pks.get(name)) is not None:
                at = stored.get((pk, path)) or now
                due[pk] = min(at, due.get(pk, at))
        return due

    def room(self, turn: Turn) -> int:
        """Polls do not count toward the remote's concurrency."""
        return len(self.sources())

    def select(self, turn: Turn, limit: int) -> list[Feed]:
        locked, paths = Feed.objects.select_for_update(no_key=True), self._paths(turn.remote)
        feeds = [
            locked.get_or_create(remote=turn.remote, path=path, defaults={"due_at": turn.now})[0] for path in paths
        ]
        due = [feed for feed in feeds if (feed.due_at or turn.now) <= turn.now]
        return sorted(due, key=lambda feed: feed.due_at or turn.now)[:limit]

    def _paths(self, remote: Remote) -> list[str]:
        return [path for name, path in self.sources() if name == remote.name]

    def prepare(self, turn: Turn, rows: Sequence[Feed]) -> list[Intake]:
        return [Intake(self.sources()[turn.remote.name, feed.path], feed, turn.now) for feed in rows]

    def perform(self, intake: Intake, client: Client) -> Result:
        return intake.read(client)

    def apply(self, turn: Turn, tries: Sequence[Try[Feed]]) -> None:
        for each in tries:
            feed, error = each.row, each.result.error
            each.outcome, each.counted_as = Retry(error=error, delay=0) if error else Done(), ""
            # Polls are frequent, so only a new error goes in the attempt log.
            if error in {"", feed.last_error}:
                each.entries = []
            if not each.is_leased:
                continue
            # The result has no intake if the poll never ran or was cut off, and then nothing may be closed.
            if isinstance(each.result.data, Intake):
                turn.counts.update(each.result.data.finish())
            if error and not feed.last_error:
                log.warning("escrow.poll_failing", remote=turn.remote.name, path=without_query(feed.path), error=error)
            elif feed.last_error and not error:
                log.info("escrow.poll_recovered", remote=turn.remote.name, path=without_query(feed.path))
            due_at = turn.now if each.result.failure is Failure.LOST else _next_poll(each.task)
            polled_at = each.started_at or turn.now
            found = {"last_error": error, "is_missing": bool(each.result.reply and each.result.reply.status == 404)}
            Feed.objects.filter(pk=feed.pk).update(lease=None, due_at=due_at, polled_at=polled_at, **found)


def _next_poll(intake: Intake) -> datetime:
    """The interval counts from the poll's start, so that polls keep their pace. A slow remote still gets a pause."""
    pause = max(1, intake.listed / ROWS_PER_SECOND)
    return max(min(intake.started_at, clock.now()) + timedelta(seconds=intake.source.interval), from_now(pause))


@register
class CrossingPolls(_Polls):
    name, job = "crossing_polls", crossings.POLL

    def sources(self) -> dict[tuple[str, str], Source]:
        return {(source.remote, source.path): source for source in crossings.sources()}

    def owns(self, row: object) -> bool:
        return isinstance(row, Feed) and (row.remote.name, row.path) not in orders.handlers

    def bring_forward(self) -> None:
        """The job's ticks set the pace, so a poll that falls due before the next tick goes now."""
        if not (sources := crossings.sources()):
            return
        soon = Feed.objects.filter(path=sources[0].path, lease=None, due_at__lte=from_now(crossings.POLL_EVERY))
        with write_transaction():
            now = clock.now()
            Feed.objects.write((feed, {"due_at": now}) for feed in soon.take())


@register
class OrderPolls(_Polls):
    name, job = "order_polls", orders.ORDERS

    def sources(self) -> dict[tuple[str, str], Source]:
        return {**orders.handlers}

    def owns(self, row: object) -> bool:
        return isinstance(row, Feed) and (row.remote.name, row.path) in orders.handlers
