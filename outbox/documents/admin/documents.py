from collections import Counter
from datetime import datetime
from typing import Any

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext_lazy

from outbox.admin.base import TIMELINE, permission
from outbox.admin.display import badge, state_cell, time_column
from outbox.admin.logs import attempts_of
from outbox.documents import actions, reasons, states
from outbox.documents.admin.base import DocumentsPage
from outbox.documents.admin.envelopes import envelope_badge
from outbox.documents.models import Document, Envelope, Session
from outbox.models import Remote

State = Document.State
# A page lists up to SESSIONS sessions, which it finds among the document's RECENT newest deliveries.
RECENT = 1000
SESSIONS = 10
_TONES = {"proposed": "busy", "active": "good", "stalled": "bad"}


class DocumentAdmin(DocumentsPage):
    list_display = ["title", "state_cell", "peer", "created"]
    list_filter = ["state", "setback", "peer", "created_at"]
    list_select_related = ["peer", "repair"]
    search_fields = ["folded_title", "correlation_id"]
    search_help_text = gettext_lazy("A whole title, id or correlation id.")
    empty_text = gettext_lazy("No documents yet. One starts with a proposal, from this side or from a peer.")
    uid_field = "uid"
    ordering = ["-pk"]
    actions = ["resume", "retry", "close"]
    fields = ["state_badge", "uid", "its_peer", "last_seen", "node", "proposer", "ack_timeout", "created"]
    csv_fields = ["uid", "title", "peer__name", "state", "reason", "setback", "last_error", "created_at"]
    created = time_column("created_at", gettext_lazy("created"))

    @admin.display(description=gettext_lazy("state"))
    def state_badge(self, document: Document) -> str:
        tone = _TONES.get(document.state, "quiet")
        is_failing = document.setback or (hasattr(document, "repair") and document.repair.last_error)
        return badge("warn" if is_failing and tone != "bad" else tone, document.get_state_display())

    @admin.display(description=gettext_lazy("state"))
    def state_cell(self, document: Document) -> str:
        return state_cell(self.state_badge(document), self.because(*reasons.of_document(document)))

    @admin.display(description=gettext_lazy("peer"))
    def its_peer(self, document: Document) -> str:
        return self.link(document.peer, Remote, document.peer_id)

    @admin.display(description=gettext_lazy("proposed by"))
    def proposer(self, document: Document) -> str:
        return document.node if document.proposed_here else document.peer_node

    @admin.display(description=gettext_lazy("last seen"))
    def last_seen(self, document: Document) -> str:
        return reasons.last_seen(document)

    def row_context(self, request: HttpRequest, row: Document) -> dict[str, Any]:
        buttons = {}
        if row.state == State.STALLED:
            buttons["resume"] = _("Resume")
        if _failed(Document.objects.filter(pk=row.pk)).exists():
            buttons["retry"] = _("Retry now")
        if not row.is_over:
            buttons["close"] = _("Close")
        return {
            "notice": self.because(*reasons.of_document(row)) or _("Nothing is owed to its peer."),
            "buttons": buttons,
            "attempts": attempts_of(request, row),
            "sessions": _sessions(row),
            **(self._envelopes(row) if request.user.has_perm("outbox_documents.view_envelope") else {}),
        }

    def _envelopes(self, document: Document) -> dict[str, Any]:
        newest = document.envelopes.defer("update").order_by("-pk")[:TIMELINE]
        return {
            "envelopes": [
                (
                    each,
                    self.link(each, Envelope, each.pk),
                    state_cell(envelope_badge(each), self._why(each)),
                )
                for each in newest
            ],
            "all_envelopes": self.link(_("All its envelopes"), Envelope, query=f"?q={document.uid}"),
        }

    def _why(self, envelope: Envelope) -> str:
        sentence, blocker = reasons.of_envelope(envelope)
        return self.because(sentence, None if isinstance(blocker, Document) else blocker)

    def _confirm_each(self, request: HttpRequest, rows: QuerySet[Document], name: str, **asking: Any) -> HttpResponse:
        shown = {pk: _as_shown(state, since) for pk, state, since in rows.values_list("pk", "state", "changed_at")}
        return self.confirm_change(
            request, rows, change_shown, arguments={"name": name}, shown=shown, batch=1, **asking
        )

    has_resume_permission = permission("resume_document")
    has_retry_permission = permission("retry_document")
    has_close_permission = permission("close_document")

    @admin.action(description=gettext_lazy("Resume"), permissions=["resume"])
    def resume(self, request: HttpRequest, rows: QuerySet[Document]) -> HttpResponse:
        question = ngettext_lazy("Resume %(count)s stalled document?", "Resume %(count)s stalled documents?", "count")
        effect = _("Publishing works again, and each unanswered envelope is sent up to five more times.")
        done = ngettext_lazy("%(count)s document was resumed.", "%(count)s documents were resumed.", "count")
        rows = rows.filter(state=State.STALLED)
        return self._confirm_each(request, rows, "resume", done=done, question=question, effect=effect)

    @admin.action(description=gettext_lazy("Retry now"), permissions=["retry"])
    def retry(self, request: HttpRequest, rows: QuerySet[Document]) -> HttpResponse:
        question = ngettext_lazy("Retry %(count)s document?", "Retry %(count)s documents?", "count")
        effect = _("Their backoffs end, and a peer that is down is probed.")
        done = ngettext_lazy("%(count)s document is due now.", "%(count)s documents are due now.", "count")
        return self.confirm_change(request, _failed(rows), retry, batch=1, done=done, question=question, effect=effect)

    @admin.action(description=gettext_lazy("Close"), permissions=["close"])
    def close(self, request: HttpRequest, rows: QuerySet[Document]) -> HttpResponse:
        rows = rows.exclude(state__in=[State.DECLINED, State.CLOSED])
        question = ngettext_lazy("Close %(count)s document?", "Close %(count)s documents?", "count")
        effect = _("Envelopes with no answer are abandoned, and neither side can add any more. This cannot be undone.")
        done = ngettext_lazy("%(count)s document was closed.", "%(count)s documents were closed.", "count")
        asking = {"question": question, "effect": effect, "needs_reason": True}
        return self._confirm_each(request, rows, "close", done=done, **asking)


def _as_shown(state: str, since: datetime) -> list[object]:
    return [state, since.isoformat()]


def change_shown(rows: QuerySet[Document], name: str, shown: dict[int, list[object]], **who: Any) -> bool:
    """Resume or close a batch of one document, if it is still in the state in which staff saw it."""
    if not (document := rows.first()):
        return False
    row, action = states.lock(document), {"resume": actions.resume, "close": actions.close}[name]
    return _as_shown(row.state, row.changed_at) == shown[row.pk] and action(row, **who)


def retry(rows: QuerySet[Document], **who: Any) -> int:
    return sum(actions.retry(document, **who) for document in rows)


def _failed(rows: QuerySet[Document]) -> QuerySet[Document]:
    """Those that Retry would change."""
    return rows.filter(~Q(last_error="") & Q(lease=None) | Q(repair__last_error__gt="", repair__lease=None))


def _sessions(document: Document) -> list[tuple[Session, int]]:
    """The hinted session and then the newest, each with its number of this document's deliveries."""
    carried = Counter(document.deliveries.order_by("-pk").values_list("session", flat=True)[:RECENT])
    pks = [pk for pk in dict.fromkeys([document.hinted_session_id, *carried]) if pk][:SESSIONS]
    found = Session.objects.in_bulk(pks)
    return [(found[pk], carried[pk]) for pk in pks if pk in found]
