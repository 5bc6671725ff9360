import re
from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.db.models.functions import Length
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from outbox.admin.base import TIMELINE, may, permission
from outbox.admin.display import badge, grouped, state_cell, time_column
from outbox.admin.logs import attempts_of
from outbox.core.decoding import decode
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
        return grouped(Envelope.objects.values_list(Length("update"), flat=True).get(pk=envelope.pk))

    def row_context(self, request: HttpRequest, row: Envelope) -> dict[str, Any]:
        return {
            "buttons": {"admit": _("Admit"), "reject": _("Reject")} if row.state == Envelope.State.UNDECIDED else {},
            "notice": self.because(*reasons.of_envelope(row)),
            "attempts": attempts_of(request, row),
            "deliveries": row.deliveries.select_related("session").order_by("-pk")[:TIMELINE],
            "update": _preview(bytes(row.update)) if may(request, "view_payload") else "",
        }

    def _decide(self, request: HttpRequest, rows: QuerySet[Envelope], *, admits: bool, **asking: Any) -> HttpResponse:
        undecided = rows.filter(state=Envelope.State.UNDECIDED)
        return self.confirm_change(request, undecided, decide, arguments={"admits": admits}, batch=1, **asking)

    has_decide_permission = permission("decide_envelope")

    @admin.action(description=_("Admit"), permissions=["decide"])
    def admit(self, request: HttpRequest, rows: QuerySet[Envelope]) -> HttpResponse:
        question = ngettext_lazy("Admit %(count)s undecided envelope?", "Admit %(count)s undecided envelopes?", "count")
        done = ngettext_lazy("%(count)s envelope was admitted.", "%(count)s envelopes were admitted.", "count")
        effect = _("Each update joins its document's log, and the peer is told. This cannot be undone.")
        return self._decide(request, rows, admits=True, done=done, question=question, effect=effect)

    @admin.action(description=_("Reject"), permissions=["decide"])
    def reject(self, request: HttpRequest, rows: QuerySet[Envelope]) -> HttpResponse:
        question = ngettext_lazy(
            "Reject %(count)s undecided envelope?", "Reject %(count)s undecided envelopes?", "count"
        )
        done = ngettext_lazy("%(count)s envelope was rejected.", "%(count)s envelopes were rejected.", "count")
        effect = _("Each update is left out of both sides' logs, and the peer sees your reason. This cannot be undone.")
        return self._decide(request, rows, admits=False, done=done, question=question, effect=effect, needs_reason=True)


def decide(rows: QuerySet[Envelope], *, admits: bool, **who: Any) -> int:
    """Answer a batch of one envelope."""
    try:
        return sum((actions.admit if admits else actions.reject)(each, **who) for each in rows.defer("update"))
    except (AlreadyAnswered, DocumentClosed):
        return 0


def _preview(update: bytes) -> str:
    """As text if it is text, and otherwise in hex."""
    try:
        text = decode(update)
    except ValueError:
        text = update[:SHOWN_BYTES].hex(" ")
    # A binary update may happen to be valid UTF-8, but it then has control characters other than a terminal's escape.
    if re.search(r"[\x01-\x08\x0e-\x1a\x1c-\x1f]", text):
        text = update[:SHOWN_BYTES].hex(" ")
    return text[:SHOWN_BYTES] + "…" * (len(text) > SHOWN_BYTES)
