"""List filters. They reject unknown values, because ignoring one would widen a bulk action."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from outbox.core import clock
from outbox.core.times import read_time
from outbox.models import Remote
from outbox.monitoring import naming

_SPANS = {
    "hour": (_("Last hour"), timedelta(hours=1)),
    "day": (_("Last 24 hours"), timedelta(days=1)),
    "week": (_("Last 7 days"), timedelta(days=7)),
    "month": (_("Last 30 days"), timedelta(days=30)),
}


class ChoiceFilter(admin.SimpleListFilter):
    """A filter with fixed `labels`. `narrow` selects the rows for the chosen one."""

    labels: dict[str, Any]

    def narrow(self, rows: Any, choice: str) -> Any:
        raise NotImplementedError

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return list(self.labels.items())

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> Any:
        if not (choice := self.value()):
            return queryset
        if choice not in self.labels:
            raise IncorrectLookupParameters
        return self.narrow(queryset, choice)


class RemoteFilter(admin.RelatedFieldListFilter):
    """It offers only the remotes that monitoring names. Any other is chosen by a link on that remote's page."""

    def field_choices(self, field: Any, request: HttpRequest, model_admin: Any) -> Any:
        given = [int(text) for text in self.lookup_val or () if text.isascii() and text.isdigit() and len(text) < 19]
        remotes = [*naming.named(), *Remote.objects.filter(pk__in=given[:1])]
        return list({remote.pk: remote.name for remote in remotes}.items())

    def has_output(self) -> bool:
        # A filter with no output is not applied.
        return bool(self.used_parameters) or super().has_output()


class TimeFilter(admin.FieldListFilter):
    """The last hour, day, week or month, or from one time until another."""

    def __init__(self, field: Any, request: HttpRequest, params: Any, model: Any, page: Any, field_path: str) -> None:
        self.within, self.since, self.until = (f"{field_path}__{end}" for end in ("within", "gte", "lt"))
        self.given = {name: text for name in self.expected_parameters() if (text := request.GET.get(name, "").strip())}
        super().__init__(field, request, params, model, page, field_path)
        try:
            self.bounds = {name: read_time(text) for name, text in self.given.items() if name != self.within}
            self.span = _SPANS[self.given[self.within]][1] if self.within in self.given else None
        except (KeyError, ValueError):
            raise IncorrectLookupParameters from None
        self.others = [
            (name, value)
            for name, values in request.GET.lists()
            for value in values
            if name not in {*self.expected_parameters(), "p"}
        ]

    def expected_parameters(self) -> list[Any]:
        return [self.within, self.since, self.until]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        recent = {self.since: clock.now() - self.span} if self.span else {}
        return queryset.filter(**self.bounds).filter(**recent)

    def choices(self, changelist: Any) -> Iterator[Any]:
        for name, label in ((None, _("Any time")), *((name, label) for name, (label, _span) in _SPANS.items())):
            yield {
                "selected": not self.bounds and self.given.get(self.within) == name,
                "query_string": changelist.get_query_string({self.within: name}, self.expected_parameters()),
                "display": label,
            }

    def inputs(self) -> list[tuple[str, Any, datetime | None]]:
        return [
            (name, text, self.bounds.get(name)) for name, text in ((self.since, _("From")), (self.until, _("Until")))
        ]
