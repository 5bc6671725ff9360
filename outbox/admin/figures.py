"""The rows behind a panel's figures, as a filter that every list has."""

from collections.abc import Iterator
from typing import Any

from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from outbox.models import Remote
from outbox.monitoring import panels
from outbox.monitoring.panels import Figure, Panel, with_remote


def _figures(panel: Panel) -> Iterator[Figure]:
    yield from (*panel.troubles, *panel.figures)
    if panel.owed:
        owed = panel.owed()
        yield Figure(name="owed", title=_("Owed"), rows=owed.all, remote=panel.remote)
        yield Figure(name="waiting", title=_("Waiting"), rows=owed.filter(panel.waiting()).all, remote=panel.remote)
        in_flight = owed.filter(panel.in_flight())
        yield Figure(name="in_flight", title=_("In flight"), rows=in_flight.all, remote=panel.remote)


def remote_named(name: str) -> Remote | None:
    return Remote.objects.filter(name=name).first() if name and name.isprintable() else None


def rows_of(figure: Figure, remote: Remote | None) -> QuerySet[Any]:
    return with_remote(figure.rows(), figure.remote).filter(remote_pk=remote.pk) if remote else figure.rows()


class FigureFilter(admin.SimpleListFilter):
    """`?figure=messages.parked`, or `messages.parked.crm` for one remote's. It shows only while it is in use."""

    title = _("figure")
    parameter_name = "figure"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        if not (value := self.value()):
            return []
        kind, name, remote_name = [*value.split(".", 2), "", ""][:3]
        panel, remote = panels.registry.get(kind), remote_named(remote_name)
        figure = next((each for each in _figures(panel) if each.name == name), None) if panel else None
        if not figure or (remote_name and not remote) or figure.rows().model is not model_admin.model:
            raise IncorrectLookupParameters
        self.rows = rows_of(figure, remote)
        return [(value, f"{figure.title}: {remote}" if remote else str(figure.title))]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(pk__in=self.rows.values("pk"))
