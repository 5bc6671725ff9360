from typing import Any
from uuid import UUID

from django.contrib import admin
from django.db.models import QuerySet
from django.db.models.functions import Length
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from outbox.admin.base import TIMELINE, WholeValueSearch, may
from outbox.admin.display import badge, state_cell, time_column
from outbox.admin.logs import attempts_of
from outbox.documents import reasons
from outbox.documents.models import Document, Envelope

SHOWN_BYTES = 16 * 1024
_TONES = {"admitted": "good", "rejected": "bad", "abandoned": "quiet", "undecided": "warn"}


def envelope_badge(envelope: Envelope) -> str:
    if envelope.line == Envelope.Queue.AWAITING:
        return badge("warn", _("Awaiting an answer"))
    waiting = "warn" if envelope.last_error else "busy"
    return badge(_TONES.get(envelope.state, waiting), envelope.get_state_display())


class SearchByDocument(WholeValueSearch):
    """Also finds rows by their document's id, however it is spelled."""

    uid_field: str

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        try:
            return queryset.filter(**{self.uid_field: UUID(search_term.strip())}), False
        except ValueError:
            return super().get_search_results(request, queryset, search_term)


class EnvelopeAdmin(SearchByDocument):
    list_display = ["name", "state_cell", "its_document", "created"]
    list_filter = ["state", "document__peer", "created_at"]
    search_fields = ["hash", "correlation_id"]
    search_help_text = _("A whole hash or correlation id, or a document's id.")
    uid_field = "document__uid"
    ordering = ["-pk"]
    actions = None
    fields = ["state_badge", "its_document", "direction", "position", "hash", "previous", "size", "created"]
    csv_fields = ["document__uid", "sender", "position", "hash", "state", "reason", "sends", "created_at"]
    created = time_column("created_at", _("created"))
    answered = time_column("answered_at", _("answered"))

    def get_queryset(self, request: HttpRequest) -> QuerySet[Envelope]:
        return super().get_queryset(request).select_related("document__peer").defer("update")

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        return [*self.fields, "answered", *(["attempts", "sends"] if obj and obj.is_ours else [])]

    @admin.display(description=_("envelope"))
    def name(self, envelope: Envelope) -> str:
        return str(envelope)

    @admin.display(description=_("state"))
    def state_badge(self, envelope: Envelope) -> str:
        return envelope_badge(envelope)

    @admin.display(description=_("state"))
    def state_cell(self, envelope: Envelope) -> str:
        return state_cell(envelope_badge(envelope), self.because(*reasons.of_envelope(envelope)))

    @admin.display(description=_("document"))
    def its_document(self, envelope: Envelope) -> str:
        return self.link(envelope.document, Document, envelope.document_id)

    @admin.display(description=_("bytes"))
    def size(self, envelope: Envelope) -> str:
        return f"{Envelope.objects.values_list(Length('update'), flat=True).get(pk=envelope.pk):,}"

    def row_context(self, request: HttpRequest, row: Envelope) -> dict[str, Any]:
        return {
            "notice": self.because(*reasons.of_envelope(row)),
            "attempts": attempts_of(request, row),
            "deliveries": row.deliveries.select_related("session").order_by("-pk")[:TIMELINE],
            "update": _preview(bytes(row.update)) if may(request, "view_payload") else "",
        }


def _preview(update: bytes) -> str:
    """As text if it is text, and otherwise in hex."""
    try:
        text = update.decode()
    except UnicodeDecodeError:
        text = ""
    if not "".join(text.split()).isprintable() or not text:
        text = update[:SHOWN_BYTES].hex(" ")
    return text[:SHOWN_BYTES] + "…" * (len(text) > SHOWN_BYTES)
