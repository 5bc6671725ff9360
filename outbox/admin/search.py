"""The overview's search box. Each app lists the models that it searches in `Panel.lookups`."""

import re
from collections.abc import Iterator
from typing import Any

from django.contrib.admin.utils import display_for_field, display_for_value, label_for_field, lookup_field
from django.db.models import Max, Model, Q
from django.utils.text import capfirst

from outbox.admin.base import Page
from outbox.admin.display import linked
from outbox.admin.viewer import Viewer
from outbox.core.parsing import trimmed
from outbox.core.text import is_storable
from outbox.monitoring import panels
from outbox.monitoring.panels import Lookup

# The most rows to show of one model, and the most columns of its list.
ROWS = 10
COLUMNS = 5
# An index finds only the usual spellings of a name, so this many of a model's newest rows are compared in any case.
RECENT = 50_000
MAX_LENGTH = 1000


def search(viewer: Viewer, text: str) -> list[dict[str, Any]]:
    """For admin/outbox/board/search.html: a table for each model that has matches, and that the viewer may list."""
    term = trimmed(text)
    if not term or len(term) > MAX_LENGTH or not is_storable(term):
        return []
    lookups = (each for panel in panels.registry.values() for each in panel.lookups if viewer.list_url(each.model))
    return [table for lookup in lookups if (table := _table(viewer, lookup, term))]


def _table(viewer: Viewer, lookup: Lookup, term: str) -> dict[str, Any] | None:
    page: Any = viewer.site.get_model_admin(lookup.model)
    every = page.get_queryset(viewer.request)
    pks, more_url = set(), ""
    for spelling, matches in _matches(viewer, page, lookup, term):
        pks.update(found := list(matches.values_list("pk", flat=True)[: ROWS + 1]))
        if spelling and len(found) > ROWS:
            more_url = more_url or viewer.list_url(lookup.model, q=spelling)
    chosen = every.filter(pk__in=pks).order_by("-pk")
    rows = list(page.listed(chosen) if isinstance(page, Page) else chosen) if pks else []
    if not rows:
        return None
    if isinstance(page, Page):
        page.prepare(rows[:ROWS])
    columns = page.get_list_display(viewer.request)[:COLUMNS]
    return {
        "name": lookup.model._meta.model_name,
        "title": capfirst(lookup.model._meta.verbose_name_plural),
        "headings": [capfirst(str(label_for_field(name, lookup.model, page))) for name in columns],
        "rows": [
            [
                linked(_cell(page, row, columns[0]), viewer.row_url(row)),
                *(_cell(page, row, name) for name in columns[1:]),
            ]
            for row in rows[:ROWS]
        ],
        "has_more": len(rows) > ROWS,
        "more_url": more_url,
    }


def _matches(viewer: Viewer, page: Any, lookup: Lookup, term: str) -> Iterator[tuple[str, Any]]:
    """Querysets that use an index or read a bounded range. Each has the text by which the list finds it, if any."""
    rows = lookup.model._base_manager.order_by()
    spellings = dict.fromkeys([term, term.lower(), term.upper(), term.title()])
    if lookup.indexed:
        yield "", rows.filter(Q.create([(f"{name}__in", list(spellings)) for name in lookup.indexed], Q.OR))
    for spelling in () if lookup.indexed else spellings:
        yield spelling, page.get_search_results(viewer.request, rows, spelling)[0].order_by()
    if lookup.by_number and re.fullmatch("#?[0-9]{1,18}", term):
        yield "", rows.filter(pk=int(term.lstrip("#")))
    if lookup.names and (newest := rows.aggregate(pk=Max("pk"))["pk"]):
        # On SQLite, and on PostgreSQL in the C locale, iexact knows only the cases of ASCII.
        how, value = ("iexact", term) if term.isascii() else ("regex", _in_any_case(term))
        is_named = Q.create([(f"{name}__{how}", value) for name in lookup.names], Q.OR)
        yield "", rows.filter(is_named, pk__range=(newest - RECENT + 1, newest)).order_by("-pk")


def _in_any_case(term: str) -> str:
    cases = ("|".join(map(re.escape, sorted({letter, letter.lower(), letter.upper()}))) for letter in term)
    return "^" + "".join(f"(?:{each})" for each in cases) + "$"


def _cell(page: Any, row: Model, name: str) -> Any:
    field, _column, value = lookup_field(name, row, page)
    return display_for_field(value, field, "-") if field else display_for_value(value, "-")
