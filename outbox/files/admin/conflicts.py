from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from outbox.admin.base import WholeValueSearch, permission
from outbox.admin.display import badge, standing, time_column
from outbox.admin.filters import ChoiceFilter
from outbox.files import steering
from outbox.files.admin.operations import may_download
from outbox.files.links import download_url
from outbox.files.models import Conflict, Node

Keep = Conflict.Keep


class StateFilter(ChoiceFilter):
    title = gettext_lazy("state")
    parameter_name = "state__exact"
    labels = {"open": gettext_lazy("Open"), "settled": gettext_lazy("Settled")}

    def narrow(self, rows: Any, choice: str) -> Any:
        return rows.filter(settled_at__isnull=choice == "open")


class ConflictAdmin(WholeValueSearch):
    list_display = ["path", "standing", "remote", "created"]
    list_filter = [StateFilter, "remote", "created_at"]
    list_select_related = ["remote"]
    search_fields = ["path"]
    search_help_text = gettext_lazy("A whole path, such as photos/cat.jpg.")
    ordering = ["-pk"]
    actions = ["keep_both", "keep_ours", "keep_theirs"]
    fields = ["state_badge", "path", "remote", "created", "settled"]

    created = time_column("created_at", gettext_lazy("created"))
    settled = time_column("settled_at", gettext_lazy("settled"))

    @admin.display(description=gettext_lazy("state"))
    def state_badge(self, conflict: Conflict) -> str:
        kept = {"both": _("Kept both"), "ours": _("Kept ours"), "theirs": _("Kept theirs")}
        return badge("good", kept[conflict.kept]) if conflict.kept else badge("bad", _("Open"))

    @admin.display(description=gettext_lazy("state"))
    def standing(self, conflict: Conflict) -> str:
        return standing(self.state_badge(conflict), conflict.get_cause_display())

    def story(self, request: HttpRequest, row: Conflict) -> dict[str, Any]:
        buttons = {"keep_both": _("Keep both"), "keep_ours": _("Keep ours"), "keep_theirs": _("Keep theirs")}
        if row.cause == Conflict.Cause.SPARED:
            buttons = {"keep_theirs": _("Leave it")} | ({"keep_ours": _("Trash it after all")} if row.theirs else {})
        sides = [(_("Ours"), row.ours), (_("Theirs"), row.theirs)]
        return {
            "notice": row.get_cause_display(),
            "buttons": {} if row.kept else buttons,
            "sides": [self._side(request, row, title, node) for title, node in sides if node],
        }

    def _side(self, request: HttpRequest, conflict: Conflict, title: str, node: Node) -> dict[str, Any]:
        has_bytes = not node.is_folder and not node.removed_at and may_download(request)
        return {
            "title": title,
            "node": node,
            "link": self.link(node.path, Node, node.pk),
            "download": has_bytes and download_url(self.admin_site.name, conflict.remote.name, node.path),
        }

    has_settle_permission = permission("settle_conflict")

    def _settle(self, request: HttpRequest, rows: Any, keep: str, effect: str) -> HttpResponse:
        def act(reason: str) -> str:
            count = steering.settle(rows, keep, actor=request.user, reason=reason)
            return ngettext("%d conflict was settled.", "%d conflicts were settled.", count) % count

        count = rows.needing_attention().count()
        question = ngettext("Settle %d conflict?", "Settle %d conflicts?", count) % count
        return self.confirmed(request, rows, act, question=question, effect=effect)

    @admin.action(description=gettext_lazy("Keep both"), permissions=["settle"])
    def keep_both(self, request: HttpRequest, rows: Any) -> HttpResponse:
        return self._settle(request, rows, Keep.BOTH, _("No file changes."))

    @admin.action(description=gettext_lazy("Keep ours"), permissions=["settle"])
    def keep_ours(self, request: HttpRequest, rows: Any) -> HttpResponse:
        effect = _("Theirs goes to the remote's trash, and our copy, if there is one, gets its name back.")
        return self._settle(request, rows, Keep.OURS, effect)

    @admin.action(description=gettext_lazy("Keep theirs"), permissions=["settle"])
    def keep_theirs(self, request: HttpRequest, rows: Any) -> HttpResponse:
        effect = _("Our copy, if there is one, goes to the remote's trash.")
        return self._settle(request, rows, Keep.THEIRS, effect)
