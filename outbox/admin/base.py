"""What the admin pages share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from django.contrib import admin, messages
from django.contrib.admin.exceptions import DisallowedModelAdminLookup, DisallowedModelAdminToField
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.utils import get_fields_from_path
from django.core import checks
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import DateTimeField, Model, Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import URLPattern, path
from django.utils.html import format_html
from django.utils.text import capfirst
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_safe

from outbox.admin import export
from outbox.admin.actions import ActionPage, BadQuery
from outbox.admin.actions import ModelAdmin as ModelAdmin
from outbox.admin.figures import FigureFilter
from outbox.admin.filters import RemoteFilter, TimeFilter
from outbox.admin.lists import List, NearPaginator
from outbox.admin.refusals import explained
from outbox.admin.rendering import for_its_viewer
from outbox.core import log
from outbox.models import Attempt, AuditEntry, Heartbeat, Remote

# The most entries of a log that a row's page shows.
TIMELINE = 50
# The lookups that may follow a filter's name in a URL.
_LOOKUPS = {"", "exact", "id", "id__exact", "isnull", "gte", "lt", "within"}
# Longer than any name that is searched by its parts.
_MAX_TERM = 1000


def may(request: HttpRequest, codename: str) -> bool:
    """Whether the user has a permission. Prefix the codename with its app's label, unless the app is outbox."""
    return request.user.has_perm(codename if "." in codename else f"outbox.{codename}")


def permission(codename: str) -> Callable[["Page", HttpRequest], bool]:
    """A page's `has_<action>_permission`, for a permission of its own app."""

    def has_permission(page: Page, request: HttpRequest) -> bool:
        return may(request, f"{page.opts.app_label}.{codename}")

    # A bulk action's job checks it again, with no request.
    vars(has_permission)["codename"] = codename
    return has_permission


class Page(ActionPage):
    """A read-only ModelAdmin: its rows cannot be added, edited or deleted by hand."""

    list_display: list[Any]
    fields: ClassVar[list[Any]]
    # The CSV export's columns, if they differ from the list's, and the extra ones for users with `view_payload`.
    csv_fields: ClassVar[list[str]] = []
    csv_payload_fields: ClassVar[list[str]] = []
    # Sorting reads every row, so only a table that stays small names columns here.
    sortable_by: ClassVar[Any] = ()
    list_per_page = 50
    list_max_show_all = 0
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER
    # What an empty list says when it is not filtered.
    empty_text: Any = gettext_lazy("Nothing here yet.")

    class Media:
        css = {"all": ["outbox/admin.css"]}
        js = ["outbox/tables.js"]

    def __init__(self, model: type[Model], admin_site: admin.AdminSite) -> None:
        super().__init__(model, admin_site)
        own: str = f"admin/{self.opts.app_label}/{self.opts.model_name}"
        for name, ours in (("change_list", "list"), ("change_form", "row")):
            if not getattr(self, f"{name}_template"):
                setattr(self, f"{name}_template", [f"{own}/{name}.html", f"admin/outbox/{ours}.html"])

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        # The admin resolves a column's name among the model's relations first, and only then among the page's methods.
        columns = {name for name in dir(self) if hasattr(getattr(type(self), name, None), "short_description")}
        return super().check(**kwargs) + [
            checks.Warning(
                f"Its reverse name hides the column {relation.name!r} of the admin's {self.opts.verbose_name_plural}.",
                hint="Give the field another related_name, or '+' for no reverse accessor.",
                obj=relation.field,
                id="outbox.W005",
            )
            for relation in self.opts.related_objects
            if relation.one_to_one and relation.name in columns - set(self.actions or ())
        ]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def log_addition(self, request: HttpRequest, obj: Any, message: Any) -> Any:
        """Skip Django's admin log. The function that made the change has written to our audit log."""

    log_change = log_addition

    def get_urls(self) -> list[URLPattern]:
        name = f"{self.opts.app_label}_{self.opts.model_name}"
        view = self.admin_site.admin_view(require_safe(self.export_view))
        urls = [path("export.csv", view, name=f"{name}_export"), *super().get_urls()]
        for url in urls:
            view = sensitive_post_parameters()(for_its_viewer(self.admin_site, url.callback))
            url.callback = explained(self.admin_site, view)
            if url.name in {f"{name}_changelist", f"{name}_export"}:
                # One transaction around a bulk action would hold a remote's lock from its first batch to its last.
                url.callback = transaction.non_atomic_requests(url.callback)
        return urls

    def link(self, text: object, model: type[Model], pk: object = None, query: str = "") -> str:
        url = self.url(model, pk)
        return format_html('<a href="{}{}">{}</a>', url, query, text) if url else format_html("{}", text)

    def because(self, sentence: str, blocker: Model | None = None) -> str:
        """Why a row is waiting, with a link to the row that blocks it. Use it in a list cell or a page's `notice`."""
        if blocker is None or not sentence:
            return sentence
        name = f"{capfirst(blocker._meta.verbose_name)} {blocker}"
        return format_html("{} {}", sentence, self.link(name, type(blocker), blocker.pk))

    # The list.

    def listed(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        """The rows to show in the list. Other rows can still be opened on their own pages."""
        return rows

    def prepare(self, rows: Iterable[Any]) -> None:
        """Prefetch what the columns of these rows need."""

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[List]:
        return List

    def get_paginator(self, request: HttpRequest, queryset: Any, per_page: int, *args: Any, **kwargs: Any) -> Any:
        return NearPaginator(queryset, per_page, request.GET.get("p"))

    def get_list_filter(self, request: HttpRequest) -> list[Any]:
        def ours(given: object) -> object:
            field = get_fields_from_path(self.model, given)[-1] if isinstance(given, str) else None
            if isinstance(field, DateTimeField):
                return given, TimeFilter
            return (given, RemoteFilter) if field and field.related_model is Remote else given

        return [FigureFilter, *map(ours, super().get_list_filter(request))]

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        # The stock search adds a condition for each word, and SQLite refuses a thousand.
        if len(search_term.strip()) > _MAX_TERM:
            return queryset.none(), False
        return super().get_search_results(request, queryset, search_term)

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest) -> bool:
        # The stock admin filters on any column, which would let a payload be guessed letter by letter.
        filters = (each[0] if isinstance(each, tuple | list) else each for each in self.get_list_filter(request))
        names = [getattr(each, "parameter_name", each) for each in filters]
        return any(lookup == f"{name}__{end}".removesuffix("__") for name in names for end in _LOOKUPS)

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        if any("\0" in text for name, values in request.GET.lists() for text in (name, *values)):
            raise BadQuery
        try:
            return super().get_changelist_instance(request)
        except (IncorrectLookupParameters, DisallowedModelAdminLookup, DisallowedModelAdminToField, OverflowError):
            raise BadQuery from None

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        context = {"title": capfirst(self.opts.verbose_name_plural), "empty_text": self.empty_text}
        try:
            response = super().changelist_view(request, context | (extra_context or {}))
        except BadQuery:
            return self._render(request, "bad_address", {"title": _("This list has no such filter")}, status=400)
        stale = [heartbeat.job for heartbeat in Heartbeat.of_every_job() if heartbeat.is_stale]
        if stale and request.method == "GET":
            text = _("No worker has run %(jobs)s lately, so that work is not moving. Is qcluster running?")
            self.message_user(request, text % {"jobs": ", ".join(stale)}, messages.ERROR)
        return response

    def export_view(self, request: HttpRequest) -> HttpResponseBase:
        if not self.has_view_or_change_permission(request):
            raise PermissionDenied
        rows = self.get_changelist_instance(request).queryset
        private = self.csv_payload_fields if may(request, "view_payload") else []
        log.info("list.exported", list=self.opts.label_lower, user=request.user.get_username(), payloads=bool(private))
        columns = [*(self.csv_fields or self.get_list_display(request)), *private]
        return export.as_csv(self, rows.defer(None) if private else rows, columns)

    # A row's page.

    def row_context(self, request: HttpRequest, row: Any) -> dict[str, Any]:
        """Extra context for a row's page: a `notice`, `buttons` by action name, and what its template needs.

        `audited` is the subject of its audit entries, if that is another row.
        """
        return {}

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Any:
        # Check the permission first, so that the response does not reveal which rows exist.
        if not self.has_view_or_change_permission(request):
            raise PermissionDenied
        return None if "\0" in str(object_id) else super().get_object(request, object_id, from_field)

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        if row := context["original"]:
            extra, allowed = self.row_context(request, row), self.get_actions(request)
            context |= extra | {
                "title": capfirst(self.opts.verbose_name),
                "buttons": {name: label for name, label in extra.get("buttons", {}).items() if name in allowed},
                "actions_url": self.url(self.model),
                "may_view_payload": may(request, "view_payload"),
            }
            if extra and may(request, "view_auditentry"):
                context["audit_trail"] = AuditEntry.objects.about(extra.get("audited", row)).order_by("-pk")[:TIMELINE]
        return super().render_change_form(request, context, *args, **kwargs)


class WholeValueSearch(Page):
    """Searches `search_fields` for a whole value, ignoring spaces around it.

    Each field needs an index. "correlation_id" finds the rows that were tried in that run.
    """

    def matches(self, term: str) -> list[QuerySet[Any]]:
        """The keys of the rows that match a term, as one indexed query for each field."""
        return [
            Attempt.objects.filter(correlation_id=term, subject_type=self.opts.label_lower).values("subject_id")
            if name == "correlation_id" and self.model is not Attempt
            else self.keys(Q(**{name: term}))
            for name in self.search_fields
        ]

    def keys(self, condition: Q) -> QuerySet[Any]:
        keys: QuerySet[Any] = self.model._base_manager.filter(condition).order_by().values("pk")
        return keys

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        if not search_term.strip():
            return queryset, False
        first, *rest = (keys for term in {search_term.strip(), search_term} for keys in self.matches(term))
        # A union, since one WHERE with OR would read the whole table.
        return queryset.filter(pk__in=first.union(*rest)), False


def register_pages(site: admin.AdminSite, pages: Mapping[Any, type[Page]]) -> None:
    for model, page in pages.items():
        if not site.is_registered(model):
            site.register(model, page)
