from typing import Any

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.defaultfilters import filesizeformat
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext_lazy

from outbox.admin.base import WholeValueSearch, may, permission
from outbox.admin.display import badge, state_cell, time_column
from outbox.admin.filters import ChoiceFilter
from outbox.admin.logs import attempts_of
from outbox.core import clock
from outbox.engine import reasons
from outbox.files import actions, locks, queue, tree
from outbox.files.links import download_url
from outbox.files.models import Node, PendingOp


def state_badge(op: PendingOp) -> str:
    if op.finished_at:
        return badge("good" if op.state == PendingOp.State.DONE else "quiet", op.get_state_display())
    if op.is_in_flight:
        return badge("busy", _("In flight"))
    if op.alarm_at and op.alarm_at <= clock.now():
        return badge("bad", _("Failing"))
    return badge("quiet", _("Held")) if op.is_held else badge("warn", op.get_state_display())


def may_download(request: HttpRequest) -> bool:
    return may(request, "view_payload") and request.user.has_perm("outbox_files.view_node")


class OwedFilter(ChoiceFilter):
    """The operations that each count of a drive stands for."""

    title = gettext_lazy("owed")
    parameter_name = "owed"
    labels = {"uploads": gettext_lazy("Uploads"), "changes": gettext_lazy("Changes"), "held": gettext_lazy("Held")}

    def narrow(self, rows: Any, choice: str) -> Any:
        if choice == "held":
            return rows.held()
        upload = Q(kind__in=queue.UPLOADS)
        return (
            rows.owed().exclude(waits_for=PendingOp.WaitsFor.RELEASE).filter(upload if choice == "uploads" else ~upload)
        )


class PendingOpAdmin(WholeValueSearch):
    list_display = ["path", "kind", "state_cell", "attempts", "remote", "created"]
    list_filter = ["state", OwedFilter, "remote", "created_at"]
    list_select_related = ["remote", "blocked_by"]
    search_fields = ["path", "correlation_id"]
    search_help_text = gettext_lazy("A name, a whole path such as photos/cat.jpg, or a correlation id.")
    ordering = ["-pk"]
    actions = ["retry", "release"]
    fields = ["state_badge", "kind", "file", "remote", "attempts", "created", "finished"]

    created = time_column("created_at", gettext_lazy("created"))
    finished = time_column("finished_at", gettext_lazy("finished"))

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        moved = ["source", "target"] if obj and obj.source not in {"", obj.target} else []
        return [*self.fields, *moved, *(["staged", "sha256"] if obj and obj.blob else [])]

    def matches(self, term: str) -> list[QuerySet[Any]]:
        return [*super().matches(term), self.keys(Q(node__in=tree.named(term)))]

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        return super().get_search_results(request, queryset, search_term.strip().strip("/"))

    @admin.display(description=gettext_lazy("state"))
    def state_badge(self, op: PendingOp) -> str:
        return state_badge(op)

    @admin.display(description=gettext_lazy("state"))
    def state_cell(self, op: PendingOp) -> str:
        return state_cell(state_badge(op), self.because(*reasons.of_row(op)))

    @admin.display(description=gettext_lazy("file"))
    def file(self, op: PendingOp) -> str:
        return self.link(op.node.path, Node, op.node_id)

    @admin.display(description=gettext_lazy("size"))
    def staged(self, op: PendingOp) -> str:
        return filesizeformat(op.size)

    def row_context(self, request: HttpRequest, row: PendingOp) -> dict[str, Any]:
        buttons = {"release": _("Release")} if row.is_held else {}
        if actions.retriable(PendingOp.objects.filter(pk=row.pk)).exists():
            buttons["retry"] = _("Retry now")
        has_bytes = row.blob and not row.finished_at and not row.node.removed_at and may_download(request)
        return {
            "notice": self.because(*reasons.of_row(row)),
            "buttons": buttons,
            "download": has_bytes and download_url(self.admin_site.name, row.remote.name, row.node.path),
            "attempts": attempts_of(request, row),
        }

    has_retry_permission = permission("retry_pendingop")
    has_release_permission = permission("release_pendingop")

    @admin.action(description=gettext_lazy("Retry now"), permissions=["retry"])
    def retry(self, request: HttpRequest, rows: Any) -> HttpResponse:
        return self.confirm_change(
            request,
            actions.retriable(rows),
            actions.retry,
            question=ngettext_lazy("Retry %(count)s operation?", "Retry %(count)s operations?", "count"),
            effect=_(
                "Backoffs end, and a remote that is down or full is tried at once. Other waits are not shortened."
            ),
            done=ngettext_lazy("%(count)s operation is due now.", "%(count)s operations are due now.", "count"),
        )

    @admin.action(description=gettext_lazy("Release"), permissions=["release"])
    def release(self, request: HttpRequest, rows: Any) -> HttpResponse:
        return self.confirm_change(
            request,
            rows.held(),
            release_shown,
            question=ngettext_lazy("Release %(count)s held operation?", "Release %(count)s held operations?", "count"),
            effect=_("Each goes to the remote under its transient name, though its program may not have finished it."),
            done=ngettext_lazy("%(count)s operation was released.", "%(count)s operations were released.", "count"),
            shown=_contents(rows.held()),
        )


def _contents(rows: QuerySet[PendingOp]) -> dict[int, list[str]]:
    """A held operation keeps its row when its file is written again or renamed."""
    return {pk: [path, sha256] for pk, path, sha256 in rows.values_list("pk", "path", "sha256")}


def release_shown(rows: QuerySet[PendingOp], shown: dict[int, list[str]], **who: Any) -> int:
    locks.nodes(rows.values_list("node", flat=True), locks.Lock.UPDATE, wait=True)
    return actions.release(rows.filter(pk__in=[pk for pk, now in _contents(rows).items() if now == shown[pk]]), **who)
