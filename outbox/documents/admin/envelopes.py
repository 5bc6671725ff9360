import re
from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.db.models.functions import Length
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from outbox.admin.base import TIMELINE, may, permission
from outbox.admin.display import badge, state_cell, time_column
from outbox.admin.logs import attempts_of
from outbox.documents import actions, reasons
from outbox.documents.admin.base import DocumentsPage
from outbox.documents.errors import AlreadyAnswered, DocumentClosed
from outbox.documents.models import Document, Envelope

SHOWN_BYTES = 16 * 1024
_TONES = {"admitted": "good", "rejected": "bad", "abandoned": "quiet", "undecided": "warn"}


def envelope_badge(envelope: Envelope) -> str:
    if envelope.line == Envelope.Queue.AWAITING:
        return badge("warn", _("Awaiting an answer"))
    waiting = "warn" if envelope.last_error else "busy"
    return badge(_TONES.get(envelope.state, waiting), envelope.get_state_display())


class EnvelopeAdmin(DocumentsPage):
    list_display = ["name", "state_cell", "its_document", "created"]
    list_filter = ["state", "document__peer", "created_at"]
    search_fields = ["hash", "correlation_id"]
    search_help_text = _("A whole hash or correlation id, or a document's id.")
    uid_field = "document__uid"
    ordering = ["-pk"]
    actions = ["admit", "reject"]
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
            "buttons": {"admit": _("Admit"), "reject": _("Reject")} if row.state == Envelope.State.UNDECIDED else {},
            "notice": self.because(*reasons.of_envelope(row)),
            "attempts": attempts_of(request, row),
            "deliveries": row.deliveries.select_related("session").order_by("-pk")[:TIMELINE],
            "update": _preview(bytes(row.update)) if may(request, "view_payload") else "",
        }

    def _decide(
        self, request: HttpRequest, rows: QuerySet[Envelope], action: Callable[..., bool], done: Any, **asking: Any
    ) -> HttpResponse:
        def apply(pk: int, reason: str) -> bool:
            try:
                return action(Envelope.objects.defer("update").get(pk=pk), actor=request.user, reason=reason)
            except (AlreadyAnswered, DocumentClosed):
                return False

        undecided = rows.filter(state=Envelope.State.UNDECIDED).order_by("pk")
        return self.confirm_each(request, undecided, apply, done, **asking)

    has_decide_permission = permission("decide_envelope")

    @admin.action(description=_("Admit"), permissions=["decide"])
    def admit(self, request: HttpRequest, rows: QuerySet[Envelope]) -> HttpResponse:
        question = ngettext_lazy("Admit %d undecided envelope?", "Admit %d undecided envelopes?")
        done = ngettext_lazy("%d envelope was admitted.", "%d envelopes were admitted.")
        effect = _("Each update joins its document's log, and the peer is told. This cannot be undone.")
        return self._decide(request, rows, actions.admit, done, question=question, effect=effect)

    @admin.action(description=_("Reject"), permissions=["decide"])
    def reject(self, request: HttpRequest, rows: QuerySet[Envelope]) -> HttpResponse:
        question = ngettext_lazy("Reject %d undecided envelope?", "Reject %d undecided envelopes?")
        done = ngettext_lazy("%d envelope was rejected.", "%d envelopes were rejected.")
        effect = _("Each update is left out of both sides' logs, and the peer sees your reason. This cannot be undone.")
        return self._decide(request, rows, actions.reject, done, question=question, effect=effect, needs_reason=True)


def _preview(update: bytes) -> str:
    """As text if it is text, and otherwise in hex."""
    try:
        text = update.decode()
    except UnicodeDecodeError:
        text = ""
    # Format characters, such as a BOM or a joiner, are a part of text. Other control characters are not.
    if not text or re.search(r"[\x00-\x08\x0b\x0e-\x1f\x7f-\x84\x86-\x9f]", text):
        text = update[:SHOWN_BYTES].hex(" ")
    return text[:SHOWN_BYTES] + "…" * (len(text) > SHOWN_BYTES)
