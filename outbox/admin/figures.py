"""The rows behind a panel's figures, as a filter that every list has."""

from collections.abc import Iterator
from typing import Any

from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from outbox import panels
from outbox.models import Remote
from outbox.panels import Figure, Panel


def _figures(panel: Panel) -> Iterator[Figure]:
    yield from (*panel.troubles, *panel.figures)
    if owed := panel.owed:
        yield Figure(name="owed", title=_("Owed"), rows=owed, remote=panel.remote)
        for name, title, which in (
            ("waiting", _("Waiting"), panel.waiting()),
            ("in_flight", _("In flight"), panel.in_flight()),
        ):
            yield Figure(name=name, title=title, rows=owed().filter(which).all, remote=panel.remote)


class FigureFilter(admin.SimpleListFilter):
    """`?figure=messages.parked`, or `messages.parked.crm` for one remote's. It shows only while it is in use."""

    title = _("figure")
    parameter_name = "figure"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        if not (value := self.value()):
            return []
        kind, name, remote = [*value.split(".", 2), "", ""][:3]
        panel = panels.registry.get(kind)
        found = [each for each in _figures(panel) if each.name == name] if panel else []
        if not found or found[0].rows().model is not model_admin.model:
            raise IncorrectLookupParameters
        figure, self.rows = found[0], found[0].rows()
        if remote:
            if not figure.remote or not remote.isprintable():
                raise IncorrectLookupParameters
            self.rows = self.rows.filter(**{figure.remote: Remote.objects.filter(name=remote).first() or 0})
        return [(value, f"{figure.title}: {remote}" if remote else str(figure.title))]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(pk__in=self.rows.values("pk"))
