"""The audit log. In its list, one entry stands for all those of an action on many rows."""

from collections.abc import Iterable, Iterator
from typing import Any

from django.apps import apps
from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import Count, Q, QuerySet
from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.text import capfirst
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from outbox.admin.display import grouped
from outbox.admin.logs import LogAdmin
from outbox.core.english import gettext_noop
from outbox.models import AuditEntry
from outbox.models.logs import FIRST, PART

# Actions are stored in English, and translated when they are shown.
ACTIONS = (
    *(gettext_noop("abandoned its verdict"), gettext_noop("added"), gettext_noop("admitted"), gettext_noop("approved")),
    *(gettext_noop("changed"), gettext_noop("closed"), gettext_noop("corrected"), gettext_noop("declined")),
    *(gettext_noop("deleted"), gettext_noop("deleted the endpoint"), gettext_noop("discarded")),
    *(gettext_noop("dismissed"), gettext_noop("drifted"), gettext_noop("healed"), gettext_noop("kept both")),
    *(gettext_noop("kept ours"), gettext_noop("kept theirs"), gettext_noop("opened the portal")),
    *(gettext_noop("projected"), gettext_noop("recovered"), gettext_noop("rejected"), gettext_noop("released")),
    *(gettext_noop("renamed"), gettext_noop("reopened"), gettext_noop("replayed"), gettext_noop("requested")),
    *(gettext_noop("rescheduled"), gettext_noop("resumed"), gettext_noop("retried"), gettext_noop("started")),
    *(gettext_noop("revealed its secret"), gettext_noop("rotated its secret"), gettext_noop("stopped")),
    *(gettext_noop("sent a test event"), gettext_noop("sent a test message"), gettext_noop("tested")),
    *(gettext_noop("paused"), gettext_noop("enabled"), gettext_noop("disabled"), gettext_noop("stored its charge")),
    *(gettext_noop("switched off"), gettext_noop("retired its old secrets"), gettext_noop("projectionFailed")),
)


class _ColumnFilter(admin.SimpleListFilter):
    """It offers the values that the log has."""

    parameter_name: str

    def label(self, value: str) -> str:
        return gettext(value)

    def _values(self) -> Iterator[str]:
        # One step in the index for each value. DISTINCT would read the whole log.
        column = self.parameter_name
        values, value = AuditEntry.objects.filter(FIRST).order_by(column).values_list(column, flat=True), ""
        while value := values.filter(**{f"{column}__gt": value}).first() or "":
            yield value

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        values = {*self._values(), self.value() or ""} - {""}
        return sorted(((value, capfirst(self.label(value))) for value in values), key=lambda pair: pair[::-1])

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(**{self.parameter_name: self.value()}) if self.value() else queryset


class ActionFilter(_ColumnFilter):
    title = _("action")
    parameter_name = "action"


class KindFilter(_ColumnFilter):
    title = _("kind")
    parameter_name = "subject_type"

    def label(self, value: str) -> str:
        try:
            return str(apps.get_model(value)._meta.verbose_name)
        except (LookupError, ValueError):
            return value


class PartsFilter(admin.SimpleListFilter):
    """Lists all the entries of one action. It shows only while it is in use."""

    title = _("rows")
    parameter_name = "with"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(value, gettext("Each row of one action"))] if (value := self.value()) else []

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        text = self.value() or ""
        if not (text.isascii() and text.isdigit() and len(text) < 19):
            raise IncorrectLookupParameters
        return queryset.filter(Q(pk=text) | Q(PART, part_of=text))


class AuditAdmin(LogAdmin):
    list_display = ["time", "actor", "what", "subjects", "reason"]
    list_filter = [ActionFilter, KindFilter, "at", PartsFilter]
    search_fields = ["actor", "subject_label"]
    search_help_text = _("The whole name of a person, or of a subject: its key, guid or name.")
    empty_text = _("Nobody has changed anything yet.")
    csv_fields = ["at", "actor", "action", "subject_type", "subject_id", "subject_label", "reason", "detail"]
    fields = ["time", "actor", "what", "subject", "reason", "detail"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[AuditEntry]:
        """An export has every entry, and a search for a subject finds that subject's."""
        rows: QuerySet[AuditEntry] = super().get_queryset(request)
        is_list = request.resolver_match and str(request.resolver_match.url_name).endswith("_changelist")
        if not is_list or request.GET.get(PartsFilter.parameter_name):
            return rows
        term = request.GET.get("q", "")
        shown = FIRST | Q(subject_label__in={term, term.strip()}) if term.strip() else FIRST
        return rows.filter(shown).annotate(stands_for_parts=FIRST)

    def prepare(self, rows: Iterable[Any]) -> None:
        firsts = {row.pk: row for row in rows if getattr(row, "stands_for_parts", False)}
        parts = AuditEntry.objects.filter(PART, part_of__in=firsts)
        for pk, count in parts.values_list("part_of").annotate(Count("pk")):
            firsts[pk].parts = count

    @admin.display(description=_("what"))
    def what(self, entry: AuditEntry) -> str:
        return entry.action_name

    @admin.display(description=_("subject"))
    def subjects(self, entry: AuditEntry) -> str:
        if not (count := getattr(entry, "parts", 0)):
            return self.subject(entry)
        more = ngettext("and %(count)s more", "and %(count)s more", count) % {"count": grouped(count)}
        link = self.link(more, AuditEntry, query=f"?{PartsFilter.parameter_name}={entry.pk}")
        return format_html("{} <strong>{}</strong>", self.subject(entry), link)
