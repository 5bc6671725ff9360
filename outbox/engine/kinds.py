"""A kind of work says what is particular to it. The executor does the rest."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from django.db.models import Min, Model

from outbox.core.backoff import Backoff, RetryPolicy
from outbox.core.leases import LEASE_MARGIN, Leased
from outbox.core.outcomes import Done, Outcome, Refused, Retry, Wait
from outbox.engine.results import Result
from outbox.models import Remote
from outbox.remotes import health, lookup
from outbox.transport.base import BaseClient
from outbox.transport.client import client_for
from outbox.transport.reply import Reply

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise

Row = TypeVar("Row", bound=Leased)
# A sentence on why a row is not moving, and the row that it waits for.
Reason = tuple[str, Model | None]


@dataclass
class Turn:
    """One remote's part in a short transaction that holds its lock. It records results, and then claims."""

    remote: Remote
    now: datetime
    # How many of the remote's rows this run has in flight, or has claimed ahead.
    running: int = 0
    # The name of this run in its leases.
    holder: str = ""
    # How many of the rows that are selected will start at once. Any others are claimed ahead.
    at_once: int = 0
    # Whether the breaker is open, so that the one row that is selected will be its probe.
    is_probe: bool = False
    # `select` sets this where a limit, and not a lack of work, stopped it: seconds until another turn is worthwhile.
    again_in: float | None = None
    # The primary keys of locked rows that the kind has skipped. The next turn is then on a thread that can wait.
    skipped: set[int] = field(default_factory=set)
    # The remote's rows that `unblocked_by` has returned in this transaction. They may be selected.
    unblocked: list[Any] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    # Whatever `select` has worked out that `prepare` needs.
    data: Any = None


@dataclass(kw_only=True, slots=True)
class Try(Generic[Row]):
    """A finished try, for `apply` to record. It may change `outcome`, `counted_as` and `entries`."""

    # As it was when it was claimed. A failed transaction is tried again with it, so it must not be changed.
    row: Row
    # What `prepare` made of the row. None if the result is that of a worker that was lost.
    task: Any
    started_at: datetime | None
    result: Result
    outcome: Outcome
    # False for a late answer: the lease has gone to someone else, and the row must not be written.
    is_leased: bool
    # The name to count it under: None for that of its outcome, and empty for none.
    counted_as: str | None = None
    # What goes in the attempt log: None for one entry on this row.
    entries: Sequence[tuple[Model, Outcome, Reply | None]] | None = None


class Kind(Generic[Row]):
    """Only `name`, `model`, `retry` and `perform` are required. The defaults expect an `Owed` row with a `remote`."""

    # Lower case with underscores. Breakers, metrics and alerts are stored under it, so it never changes.
    name: ClassVar[str]
    model: type[Row]
    retry: RetryPolicy
    # The job that runs it. With none, it gets a job of its own, named after its app and itself.
    job: ClassVar[str] = ""
    counted_as: ClassVar[Mapping[type[Outcome], str]] = {
        Done: "done",
        Retry: "failed",
        Wait: "deferred",
        Refused: "refused",
    }
    # Work that is done again on a schedule of its own, whatever its outcome. A breaker never brings it forward.
    is_periodic: ClassVar[bool] = False
    # Whether a run that has nothing left to do waits a second for more, which suits work that comes in bursts.
    lingers: ClassVar[bool] = True
    failures_to_open: ClassVar[int] = health.FAILURES_TO_OPEN
    probes: ClassVar[Backoff] = health.PROBES
    # A request that shows whether the remote is back. Without one, the probe is a row.
    probe: Callable[[Any], Result] | None = None
    # Whether `perform` can take longer than a lease. `renew` is then called every few seconds while it runs.
    renews_leases: ClassVar[bool] = False
    # Seconds after which the lease is left to run out, so that work that hangs is tried again, or ends before a person.
    renewed_for: ClassVar[float] = math.inf
    # Whether the rows that one turn claims are performed together. `prepare` then returns one task, each row gets its
    # result, `room` and the limit of `select` count tasks, and an outage is never blamed on one row.
    is_batched: ClassVar[bool] = False
    # Whether it is tuned for throughput. Rows are then claimed ahead, many remotes share a transaction, and successes
    # are applied before the remote's lock is taken. It needs the hooks that end in `_many`.
    is_high_volume: ClassVar[bool] = False

    def __repr__(self) -> str:
        return self.name

    def perform(self, task: Any, client: Any, /) -> Result:
        """Make the request. It runs on a thread with no transaction open, and queries only within `borrow()`."""
        raise NotImplementedError

    def can_start(self, task: Any, client: Any, /) -> bool:
        """Whether `start` can take the place of `perform`, so that the request needs no thread."""
        return False

    def start(self, task: Any, client: Any, then: Callable[[Result | Exception], object], /) -> None:
        """Begin the request without blocking, and call `then` when it ends."""
        raise NotImplementedError

    def client_for(self, remote: Remote) -> BaseClient:
        return client_for(lookup.with_url(remote).get_endpoint())

    @property
    def title(self) -> "StrOrPromise":
        return self.model._meta.verbose_name_plural or self.name

    @property
    def job_name(self) -> str:
        return self.job or f"{self.model._meta.app_label}.{self.name}"

    @property
    def rows(self) -> Any:
        return self.model._default_manager

    def owns(self, row: Any, /) -> bool:
        """Kinds that share a model say here which rows are theirs."""
        return isinstance(row, self.model)

    def of_remote(self, remote: Remote) -> Any:
        return self.rows.filter(remote=remote)

    def remote_of(self, row: Any, /) -> Remote:
        remote: Remote = row.remote
        return remote

    def due_times(self) -> Mapping[int, datetime]:
        """When each remote's next row is due, by its primary key. The executor allows for the remote's state."""
        return dict(self.rows.filter(due_at__isnull=False).values_list("remote_id").annotate(Min("due_at")))

    def due_time(self, remote: Remote) -> datetime | None:
        return self.due_times().get(remote.pk)

    def new_work(self) -> Iterable[int] | None:
        """The remotes that have been given rows since the last call, if that is cheaper to find than `due_times`."""
        return None

    def lock(self, remote: int) -> Remote:
        """Take the locks that begin a turn. A kind that needs others before the remote's states their order here."""
        return lookup.lock(remote)

    def room(self, turn: Turn) -> int:
        """How many more rows may be in flight, counting those of every process."""
        return int(turn.remote.config.concurrency - self.of_remote(turn.remote).in_flight().count())

    def select(self, turn: Turn, limit: int) -> Sequence[Row]:
        """Lock up to `limit` rows that are due. A lost worker's rows are due too, and still have their lease."""
        due = self.of_remote(turn.remote).filter(due_at__lte=turn.now)
        return list(due.order_by("due_at", "pk").take(limit))

    def lease_seconds(self, remote: Remote) -> float:
        return remote.config.timeout + LEASE_MARGIN

    def prepare(self, turn: Turn, rows: Sequence[Row]) -> Sequence[Any]:
        """What `perform` is given for each row that has just been claimed."""
        return rows

    def renew(self, task: Any, remote: Remote) -> None:
        task.renew(self.lease_seconds(remote))

    def retry_policy(self, remote: Remote) -> RetryPolicy:
        return self.retry

    def locked_elsewhere(self, turn: Turn, rows: Sequence[Row]) -> Sequence[Row]:
        """Those of the finished rows that another transaction has locked. Their results are kept for a later turn.

        By default their locks are waited for, which suits rows that the application's transactions never lock.
        """
        return ()

    def apply(self, turn: Turn, tries: Sequence[Try[Row]]) -> None:
        """Write the outcomes, and end the leases."""
        self.rows.record([(each.row, each.outcome) for each in tries if each.is_leased], turn.now)

    def unblocked_by(self, tries: Sequence[Try[Row]]) -> Sequence[Row]:
        """Lock the rows that waited for those that have just been applied. The remotes' locks are held."""
        return ()

    def unblock(self, rows: Sequence[Row]) -> None:
        """Let those rows go. The turn may have claimed some of them already, which saves a write for each."""

    def lock_many(self, remotes: Sequence[int]) -> Sequence[Remote]:
        """Remotes that are left out, because they are locked, get a later turn."""
        try:
            return [self.lock(pk) for pk in remotes]
        except Remote.DoesNotExist:
            return []

    def room_many(self, turns: Sequence[Turn]) -> Sequence[int]:
        return [self.room(turn) for turn in turns]

    def select_many(self, limits: Sequence[tuple[Turn, int]]) -> Sequence[Sequence[Row]]:
        return [self.select(turn, limit) for turn, limit in limits]

    def apply_many(self, applied: Sequence[tuple[Turn, Sequence[Try[Row]]]]) -> None:
        for turn, tries in applied:
            self.apply(turn, tries)

    def ask_for_help(self) -> None:
        """A run that claims ahead has little time to spare, so a second process would raise the rate."""

    def end_backoffs(self, turn: Turn) -> None:
        """The remote is back after an outage. By default rows keep their backoffs.

        A kind that gives rows up must keep them, or an unsteady remote could use up their attempts in seconds.
        """

    def blocked_by(self, row: Row, /) -> Reason | None:
        """What a row waits for that the executor does not know of, such as an earlier row."""
        return None


registry: dict[str, Kind[Any]] = {}
K = TypeVar("K", bound=type[Kind[Any]])


def register(kind: K) -> K:
    """A class decorator, for an app's `kinds` module."""
    if kind.name in registry:
        raise ValueError(f"There is already a kind of work named {kind.name!r}.")
    registry[kind.name] = kind()
    return kind


def kind_of(model: type[Model]) -> Kind[Any]:
    return next(kind for kind in registry.values() if issubclass(model, kind.model))
