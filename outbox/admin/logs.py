from typing import Any

from django.apps import apps
from django.contrib import admin
from django.db.models import Model
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from outbox.admin.base import TIMELINE, WholeValueSearch, may
from outbox.admin.display import badge, text_column, time_column
from outbox.admin.filters import ChoiceFilter
from outbox.models import Attempt
from outbox.models.logs import FAILED, Entry

_TONES = {"done": "good", "retry": "warn", "wait": "quiet", "refused": "bad"}


def result_badge(attempt: Attempt) -> str:
    # Such as a 404 for something that is gone: the work has ended, but the request did not succeed.
    is_error = attempt.outcome == "done" and (attempt.status or 0) >= 400
    return badge("quiet" if is_error else _TONES[attempt.outcome], attempt.get_outcome_display())


def attempts_of(request: HttpRequest, row: Model) -> list[tuple[Attempt, str]]:
    """For admin/outbox/attempts.html."""
    attempts = Attempt.objects.about(row).order_by("-pk")[:TIMELINE] if may(request, "view_attempt") else ()
    return [(attempt, result_badge(attempt)) for attempt in attempts]


class OutcomeFilter(ChoiceFilter):
    title = _("outcome")
    parameter_name = "outcome__exact"
    labels = {"failed": _("Any failure"), **dict(Attempt.Result.choices)}

    def narrow(self, rows: Any, choice: str) -> Any:
        rows = rows if choice == "done" else rows.filter(FAILED)
        return rows if choice == "failed" else rows.filter(outcome=choice)


class LogAdmin(WholeValueSearch):
    ordering = ["-at", "-pk"]
    time = time_column("at", _("time"))

    @admin.display(description=_("subject"))
    def subject(self, entry: Entry) -> str:
        label = getattr(entry, "subject_name", f"#{entry.subject_id}")
        try:
            model = apps.get_model(entry.subject_type)
        except LookupError:
            return f"{entry.subject_type} {label}"
        return self.link(f"{model._meta.verbose_name} {label}", model, entry.subject_id)


class AttemptAdmin(LogAdmin):
    list_display = ["time", "result", "subject", "shown_error", "remote", "status", "duration_ms"]
    list_filter = [OutcomeFilter, "remote", "at"]
    list_select_related = ["remote"]
    search_fields = ["correlation_id"]
    search_help_text = _("A whole correlation id.")
    empty_text = _("Nothing has been tried yet.")
    csv_fields = [
        *("at", "outcome", "subject_type", "subject_id", "remote"),
        *("url", "status", "duration_ms", "error", "correlation_id"),
    ]
    csv_payload_fields = ["reply"]
    shown_error = text_column("error", _("error"))

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        return [*self.list_display, "url", "correlation_id", *(["reply"] if may(request, "view_payload") else [])]

    @admin.display(description=_("outcome"))
    def result(self, attempt: Attempt) -> str:
        return result_badge(attempt)
