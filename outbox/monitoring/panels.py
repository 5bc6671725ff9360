"""Panels, in which an app describes its work for monitoring.

An app registers a `Panel` for each kind of work when it loads. The overview, the needs-attention list,
`outbox status`, the metrics, the alerts and retention are all built from the panels. Charts and counters come
from `Attempt.log`. See outbox/panel.py and escrow/panel.py.

Every queryset here is counted every few seconds, so it must use an index and never read finished rows.
A figure links to the admin list of its queryset's model, which needs no filter for that, and only staff
who may view that list see the figure.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from django.db.models import Expression, F, IntegerField, Model, Q, QuerySet, Subquery, Value
from django.utils.text import capfirst, format_lazy
from django.utils.translation import gettext_lazy as _

from outbox.core import clock
from outbox.core.leases import Leased
from outbox.models import Remote

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise

    from outbox.engine.kinds import Kind
    from outbox.monitoring.retention import Trimmer

Rows = Callable[[], QuerySet[Any]]


def with_remote(rows: QuerySet[Any], lookup: str | None) -> Any:
    """Annotate `remote_pk`. Adding 0 stops the planner using the remote's index, which covers finished rows."""
    return rows.annotate(remote_pk=F(lookup) + 0 if lookup else Value(None, IntegerField())).order_by()


@dataclass(frozen=True, kw_only=True)
class Figure:
    """Rows that are counted but need no attention, such as held files."""

    # Lower case with underscores, and unique in its panel. Metrics, alerts and links use it, so it never changes.
    name: str
    # A plural that stands alone: "Parked messages".
    title: "StrOrPromise"
    rows: Rows
    # The lookup from a row to its remote, such as "document__peer". None where rows have no remote.
    remote: str | None = "remote"


@dataclass(frozen=True, kw_only=True)
class Trouble(Figure):
    """Rows that need a person. However many they are, they are one alert. No row is in two troubles."""

    # The lookup of the time since which a row has needed attention, or the closest timestamp that it has.
    since: str
    # What to do about it, in a sentence.
    advice: "StrOrPromise"
    # What is wrong with one row. It is shown with `str(row)`, so have `rows` select what those two read.
    why: Callable[[Any], str] = attrgetter("last_error")
    # Seconds that a row must be in trouble before an alert starts. Use it for problems that often fix themselves.
    alert_after: int = 0
    # Set if such rows exist only while the panel has owed rows. Alerts then skip the query when nothing is owed.
    among_owed: bool = False


@dataclass(frozen=True)
class Lookup:
    """A model that the overview's search box finds, through the search of its admin list."""

    model: type[Model]
    # Text fields that are also compared in any letter case, among the newest rows.
    names: Sequence[str] = ()
    # Indexed fields to use in place of the list's search, if it has none or that reads the whole table.
    indexed: Sequence[str] = ()
    # Whether a number finds the row with that primary key, by which the logs name it.
    by_number: bool = False


@dataclass(frozen=True, kw_only=True)
class Panel:
    """One kind of work."""

    # Lower case with underscores, and unique. It never changes.
    name: str
    title: "StrOrPromise"
    # The model of this work. Its attempts feed the charts and counters, and are kept while their row is owed.
    model: type[Model]
    # None for work that is never owed, like snapshots.
    owed: Rows | None
    # The lookup from a row to its remote, as in `Figure`.
    remote: str | None = "remote"
    # Where rows have no such lookup, the name of the remote that they all go to.
    remote_name: Callable[[], str] | None = None
    # The `Owed` rows that have failed and will be tried again. Too many of them make their remote a failing one.
    # Leave it out if a trouble reports such rows within minutes.
    retrying: Rows | None = None
    # The time from which a row has been owed: a lookup or an expression.
    since: str | Expression = "created_at"
    # The owed rows that will not move until a person acts. They are not counted as waiting.
    stopped: Q | None = None
    # The lookup from a row to the `Leased` row that carries its lease, if that is another row.
    leased: str = ""
    # Other models whose attempts belong to this work.
    also_tried: Sequence[type[Model]] = ()
    troubles: Sequence[Trouble] = ()
    figures: Sequence[Figure] = ()
    lookups: Sequence[Lookup] = ()
    # Removes what is finished and old, within the trimmer's budget. Never owed work, money or audit rows.
    trim: "Callable[[Trimmer], object] | None" = None
    # Why this app still needs a remote that is owed nothing, such as money in it. Empty if it may be deleted.
    in_use: Callable[[Remote], str] | None = None

    def with_remote(self, rows: QuerySet[Any]) -> Any:
        """Annotate rows of this work with `remote_pk`."""
        if self.remote_name:
            return rows.annotate(
                remote_pk=Subquery(Remote.objects.filter(name=self.remote_name()).values("pk"))
            ).order_by()
        return with_remote(rows, self.remote)

    def in_flight(self) -> Q:
        if not self.leased and not issubclass(self.model, Leased):
            return Q(pk__isnull=True)
        prefix = f"{self.leased}__" if self.leased else ""
        return Q(**{f"{prefix}lease__isnull": False, f"{prefix}due_at__gt": clock.now()})

    def waiting(self) -> Q:
        return ~self.in_flight() & ~(self.stopped or Q())

    def subject_types(self) -> list[str]:
        """The labels of this work's models in the attempt log."""
        return [model._meta.label_lower for model in (self.model, *self.also_tried)]


registry: dict[str, Panel] = {}


def register(*panels: Panel) -> None:
    registry.update((panel.name, panel) for panel in panels)


def retrying(owed: Rows) -> Rows:
    """The usual value of `Panel.retrying`."""
    return lambda: owed().exclude(last_error="").exclude(due_at=None)


def default_for(kind: "Kind[Any]") -> Panel:
    """The panel of a kind that declares none. Its model needs a `created_at`."""
    failing = Trouble(
        name="failing",
        title=format_lazy(_("Failing {rows}"), rows=kind.title),
        rows=kind.rows.needing_attention,
        since="created_at",
        advice=_("Each row has its last error. Fix the cause, and retry them."),
        among_owed=True,
    )
    return Panel(
        name=kind.name,
        title=capfirst(kind.title),
        model=kind.model,
        owed=kind.rows.owed,
        retrying=retrying(kind.rows.owed),
        troubles=[failing],
    )
