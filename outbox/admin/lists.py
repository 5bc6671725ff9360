"""Lists that cost the same however long their table is."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from django.contrib.admin.views.main import ORDER_VAR, PAGE_VAR, ChangeList
from django.core import paginator
from django.db import connection
from django.db.models import Exists, OuterRef, QuerySet
from django.db.models.lookups import In
from django.db.models.sql import Query
from django.http import HttpRequest
from django.utils.translation import gettext as _

from outbox.admin.display import grouped
from outbox.admin.filters import TimeFilter

if TYPE_CHECKING:
    Paginator = paginator.Paginator[Any]
else:
    Paginator = paginator.Paginator

# Rows are counted no further than this past the start of the page.
COUNT_AHEAD = 1000
MAX_PAGE = 1_000_000


class NearPaginator(Paginator):
    """Counts only the rows near the page that is asked for. A page past the end is the last."""

    def __init__(self, rows: QuerySet[Any], per_page: int, wanted: str | None) -> None:
        super().__init__(rows, per_page)
        self.rows = rows
        try:
            self.wanted = min(max(int(wanted or 1), 1), MAX_PAGE)
        except ValueError:
            self.wanted = 1
        self.count_limit = (self.wanted - 1) * per_page + COUNT_AHEAD

    @cached_property
    def count(self) -> int:
        # Count in the list's order, so that the count uses the same index as the page.
        return self.rows.values("pk")[: self.count_limit + 1].count()

    @cached_property
    def current(self) -> "paginator.Page[Any]":
        return self.get_page(self.wanted)

    def page(self, number: int | str) -> "paginator.Page[Any]":
        return super().page(min(self.wanted, self.num_pages))

    @property
    def is_capped(self) -> bool:
        return self.count > self.count_limit

    @property
    def total(self) -> str:
        return (
            _("more than %(count)s") % {"count": grouped(self.count_limit)} if self.is_capped else grouped(self.count)
        )


class List(ChangeList):
    paginator: Any
    model_admin: Any

    def get_ordering(self, request: HttpRequest, queryset: QuerySet[Any]) -> list[Any]:
        # Django hides the link of an unsortable column, but still sorts by it if the URL asks.
        sortable = {str(at) for at, name in enumerate(self.list_display) if name in (self.sortable_by or ())}
        if not {part.removeprefix("-") for part in str(self.params.get(ORDER_VAR)).split(".")} <= sortable:
            self.params.pop(ORDER_VAR, None)
        timed = [spec for spec in self.filter_specs if isinstance(spec, TimeFilter) and spec.given]
        if timed and ORDER_VAR not in self.params:
            # Order by the filtered time, so that one index serves both the range and the order.
            return [f"-{timed[0].field_path}", "-pk"]
        return super().get_ordering(request, queryset)

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> QuerySet[Any]:
        rows: QuerySet[Any] = self.model_admin.listed(super().get_queryset(request, exclude_parameters))
        conditions = rows.query.where.children
        keys = next(filter(None, map(self._keys, conditions)), None)
        if keys is None or len(conditions) == 1 or connection.vendor != "sqlite":
            return rows
        # A search, or a filter on owed rows, matches few keys. SQLite has no statistics, and may scan a remote's
        # whole history by another filter's index instead. Moving those filters into EXISTS prevents that.
        found = self.root_queryset.filter(Exists(rows.filter(pk=OuterRef("pk"))), pk__in=keys)
        return self.apply_select_related(found).order_by(*rows.query.order_by)

    def _keys(self, condition: Any) -> Query | None:
        """The subquery of a condition `pk__in=subquery`."""
        on_key = isinstance(condition, In) and getattr(condition.lhs, "target", None) is self.opts.pk
        return condition.rhs if on_key and isinstance(condition.rhs, Query) else None

    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        self.model_admin.prepare(self.result_list)

    def filter_choices(self) -> list[tuple[Any, list[Any]]]:
        return [(spec, list(spec.choices(self))) for spec in self.filter_specs]

    def neighbours(self) -> dict[str, str]:
        """The URLs of the pages before and after this one."""
        page = self.paginator.current
        steps = {"previous": page.has_previous() and page.number - 1, "next": page.has_next() and page.number + 1}
        return {name: self.get_query_string({PAGE_VAR: number}) for name, number in steps.items() if number}
