"""The progress and the results of bulk actions."""

from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from outbox.admin.actions import left_sentences, number_of
from outbox.admin.base import Page, may
from outbox.admin.display import badge, grouped, time_column
from outbox.core.english import translated
from outbox.engine import bulk_actions
from outbox.models import BulkAction, Heartbeat
from outbox.models.heartbeat import Cluster


def _why_waiting(action: BulkAction) -> tuple[str, BulkAction | None]:
    if action.finished_at:
        return "", None
    heartbeat = Heartbeat.objects.filter(job=bulk_actions.JOB).first() or Heartbeat()
    if not heartbeat.is_in_flight and all(cluster.is_stale for cluster in Cluster.objects.all()):
        return _("No cluster is running, so nothing is being done. It goes on when qcluster is started."), None
    if earlier := bulk_actions.unfinished().filter(pk__lt=action.pk).first():
        return _("It waits for an earlier one."), earlier
    if heartbeat.last_error and not heartbeat.is_in_flight:
        return _("The job's last run failed, and it is tried again: %(error)s") % {
            "error": translated(heartbeat.last_error)
        }, None
    return "", None


def _may_stop(request: HttpRequest, action: BulkAction) -> bool:
    return action.actor_id == str(request.user.pk) or request.user.has_perm(action.permission)


class BulkActionAdmin(Page):
    """Everyone may follow and stop their own. Whoever may take an action may also stop another's."""

    list_display = ["what", "state_badge", "progress", "actor", "created"]
    ordering = ["-pk"]
    actions = ["stop"]
    empty_text = gettext_lazy("None lately. An action on very many rows runs in the background, and is listed here.")
    fields = ["what", "state_badge", "actor", "reason", "created", "finished"]
    created = time_column("created_at", gettext_lazy("confirmed"))
    finished = time_column("finished_at", gettext_lazy("finished"))

    def get_queryset(self, request: HttpRequest) -> QuerySet[BulkAction]:
        rows = super().get_queryset(request)
        return rows if may(request, "view_bulkaction") else rows.filter(actor_id=str(request.user.pk))

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return may(request, "view_bulkaction") or self.get_queryset(request).exists()

    @admin.display(description=gettext_lazy("action"))
    def what(self, action: BulkAction) -> str:
        return f"{translated(action.name)}: {number_of(action.subject_model, action.total)}"

    @admin.display(description=gettext_lazy("state"))
    def state_badge(self, action: BulkAction) -> str:
        if action.finished_at is None:
            return badge("warn", _("Waiting")) if _why_waiting(action)[0] else badge("busy", _("Running"))
        if action.state == BulkAction.State.DONE and action.left:
            return badge("warn", _("Done in part") if action.changed else _("Nothing was done"))
        return badge({"done": "good", "stopped": "quiet", "failed": "bad"}[action.state], action.get_state_display())

    @admin.display(description=gettext_lazy("done"))
    def progress(self, action: BulkAction) -> str:
        return _("%(done)s of %(total)s") % {"done": grouped(action.changed), "total": grouped(action.total)}

    def row_context(self, request: HttpRequest, row: BulkAction) -> dict[str, Any]:
        model, rest = row.subject_model, row.total - row.reached
        results = [_("Done: %(rows)s.") % {"rows": number_of(model, row.changed)}, *left_sentences(model, row.left)]
        if rest:
            text = _("Not reached, and left as before: %(rows)s.") if row.finished_at else _("Still to do: %(rows)s.")
            results.append(text % {"rows": number_of(model, rest)})
        running = _("It runs in the background. You can leave this page.")
        return {
            "notice": translated(row.ending) if row.finished_at else self.because(*_why_waiting(row)) or running,
            "buttons": {"stop": _("Stop")} if not row.finished_at and _may_stop(request, row) else {},
            "results": results,
        }

    @admin.action(description=gettext_lazy("Stop"), permissions=["view"])
    def stop(self, request: HttpRequest, rows: QuerySet[BulkAction]) -> HttpResponse:
        for action in rows:
            if not _may_stop(request, action):
                text, level = _("%(action)s was not stopped: you lack the permission for its action."), messages.ERROR
            elif bulk_actions.stop(action, actor=request.user):
                text, level = _("%(action)s was stopped. What it had done stays done."), messages.SUCCESS
            else:
                text, level = _("%(action)s had already ended."), messages.WARNING
            self.message_user(request, text % {"action": action}, level)
        return HttpResponseRedirect(self.back(request))
