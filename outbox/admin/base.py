"""What the admin pages share."""

from collections.abc import Callable, Mapping
from datetime import datetime
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any, ClassVar

from django import forms
from django.contrib import admin, messages
from django.contrib.admin import helpers
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import NoReverseMatch, reverse
from django.utils import formats, timezone
from django.utils.html import format_html
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from outbox.errors import OutboxError
from outbox.models import AuditEntry, Heartbeat

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

# The most entries of a log that a row's page shows.
TIMELINE = 50


def badge(tone: str, text: object) -> str:
    """`tone` is good, busy, warn, bad or quiet."""
    return format_html('<span class="outbox-badge outbox-{}">{}</span>', tone, text)


def standing(state: str, why: str) -> str:
    """For a list: a row's badge, and under it why it waits."""
    return format_html('{}<div class="quiet">{}</div>', state, why)


def moment(value: datetime | None) -> str:
    """A time to the second, which the stock format leaves out."""
    if value is None:
        return "-"
    return formats.date_format(timezone.localtime(value) if timezone.is_aware(value) else value, "Y-m-d H:i:s")


def time_column(field: str, title: Any) -> Any:
    @admin.display(description=title, ordering=field)
    def column(self: object, row: Model) -> str:
        return format_html('<span class="outbox-time">{}</span>', moment(getattr(row, field)))

    return column


def may(request: HttpRequest, codename: str) -> bool:
    return request.user.has_perm(f"outbox.{codename}")


class ReasonForm(forms.Form):
    reason = forms.CharField(label=gettext_lazy("Reason"), max_length=1000, widget=forms.Textarea({"rows": 3}))


class Page(ModelAdmin):
    """Rows that nobody adds, edits or deletes by hand."""

    list_display: list[Any]
    fields: ClassVar[list[Any]]
    # The columns of its CSV export, if not those of its list; and those that only `view_payload` adds.
    csv_fields: ClassVar[list[str]] = []
    csv_payload_fields: ClassVar[list[str]] = []
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER

    class Media:
        css = {"all": ["outbox/admin.css"]}

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest) -> bool:
        # The stock admin filters on any column, which would let a payload be guessed letter by letter.
        names = {getattr(each, "parameter_name", each) for each in self.list_filter}
        return lookup.partition("__")[0] in names and super().lookup_allowed(lookup, value, request)

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        if request.method == "GET" and self.has_view_permission(request):
            stale = [heartbeat.job for heartbeat in Heartbeat.objects.of_every_job() if heartbeat.is_stale]
            if stale:
                text = _("No worker has run %(jobs)s lately, so that work is not moving. Is qcluster running?")
                self.message_user(request, text % {"jobs": ", ".join(stale)}, messages.ERROR)
        title = {"title": str(self.opts.verbose_name_plural).capitalize()}
        return super().changelist_view(request, title | (extra_context or {}))

    def url(self, model: type[Model], pk: object = None) -> str:
        """The model's list, or one row's page, on this admin site; empty where the site has neither."""
        name = f"{self.admin_site.name}:{model._meta.app_label}_{model._meta.model_name}"
        try:
            return reverse(f"{name}_changelist") if pk is None else reverse(f"{name}_change", args=[pk])
        except NoReverseMatch:
            return ""

    def link(self, text: object, model: type[Model], pk: object = None, query: str = "") -> str:
        url = self.url(model, pk)
        return format_html('<a href="{}{}">{}</a>', url, query, text) if url else format_html("{}", text)

    def because(self, sentence: str, blocker: Model | None = None) -> str:
        """Why a row is not moving, with a link to what blocks it. For `standing`, and for a story's `notice`."""
        if blocker is None or not sentence:
            return sentence
        name = f"{str(blocker._meta.verbose_name).capitalize()} {blocker}"
        return format_html("{} {}", sentence, self.link(name, type(blocker), blocker.pk))

    def story(self, request: HttpRequest, row: Any) -> dict[str, Any]:
        """What a row's page shows besides its fields: a `notice`, `buttons` by action, and its template's own."""
        return {}

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        if row := context["original"]:
            story, allowed = self.story(request, row), self.get_actions(request)
            context |= story | {
                "title": str(self.opts.verbose_name).capitalize(),
                "buttons": {name: label for name, label in story.get("buttons", {}).items() if name in allowed},
                "actions_url": self.url(self.model),
            }
            if story and may(request, "view_auditentry"):
                context["audit_trail"] = AuditEntry.objects.about(row).order_by("-pk")[:TIMELINE]
        return super().render_change_form(request, context, *args, **kwargs)

    def confirmed(
        self,
        request: HttpRequest,
        rows: QuerySet[Any],
        act: Callable[..., str],
        *,
        question: str,
        effect: str,
        needs_reason: bool = False,
        form_class: type[ReasonForm] = ReasonForm,
    ) -> HttpResponse:
        """Run an action in two steps: ask, then call `act` with the form's values and show what it says."""
        form = form_class(request.POST if "confirmed" in request.POST else None)
        form.fields["reason"].required = needs_reason
        row = rows.first() if "from_row" in request.POST else None
        back = self.url(self.model, row.pk) if row else request.get_full_path()
        if form.is_valid():
            try:
                self.message_user(request, act(**form.cleaned_data), messages.SUCCESS)
                return HttpResponseRedirect(back)
            except OutboxError as error:
                form.add_error(None, str(error))
        action = request.POST.getlist("action")[0]
        kept = ("action", "select_across", "from_row", helpers.ACTION_CHECKBOX_NAME)
        context = self.admin_site.each_context(request) | {
            "title": question,
            "effect": effect,
            "form": form,
            "opts": self.opts,
            "media": self.media,
            "back": back,
            "button": getattr(self, action).short_description,
            "kept": [(name, value) for name in kept for value in request.POST.getlist(name)],
        }
        request.current_app = self.admin_site.name
        return TemplateResponse(request, "admin/outbox/confirm.html", context)


class WholeValueSearch(Page):
    """Searches `search_fields` for a whole value, forgiving the spaces around a pasted one."""

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        term = search_term.strip()
        if not term:
            return queryset, False
        return queryset.filter(reduce(or_, (Q(**{name: term}) for name in self.search_fields))), False


def register_pages(site: admin.AdminSite, pages: Mapping[Any, type[Page]]) -> None:
    for model, page in pages.items():
        if not site.is_registered(model):
            site.register(model, page)
