from typing import Any

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.defaultfilters import filesizeformat
from django.utils.html import format_html_join
from django.utils.safestring import mark_safe
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext, ngettext_lazy

from outbox.admin.base import WholeValueSearch, permission
from outbox.admin.display import badge, grouped, state_cell, time_column
from outbox.admin.filters import ChoiceFilter
from outbox.core.english import translated
from outbox.files import actions, settlement, sides, tree
from outbox.files.admin.operations import may_download
from outbox.files.errors import FileError
from outbox.files.links import download_url
from outbox.files.models import Conflict, Node
from outbox.files.reader import Reader
from outbox.files.sides import Stored

Keep = Conflict.Keep
# Beyond this many conflicts, only those that have changed are named one by one.
LISTED = 50
# The conflicts in one batch, of which only the first waits for a remote that hangs.
BATCH = 25


def _what_happened(conflict: Conflict) -> str:
    return f"{conflict.get_cause_display()} {'' if conflict.kept else translated(conflict.change)}".strip()


def _content(shown: Stored) -> str:
    if not (side := sides.load(shown)):
        return _("no file")
    if side.is_folder:
        return _("a folder")
    facts = [filesizeformat(side.size), side.sha256 and f"SHA-256 {side.sha256[:8]}"]
    return ", ".join(filter(None, [*facts, _("saved by the application") if side.is_own else ""]))


def _both_sides(conflict: Conflict) -> str:
    values = {"path": conflict.path, "ours": _content(conflict.ours_shown), "theirs": _content(conflict.theirs_shown)}
    return _("%(path)s. Ours: %(ours)s. Theirs: %(theirs)s.") % values + f" {translated(conflict.change)}"


def settle_shown(rows: QuerySet[Conflict], keep: str, shown: dict[int, list[Stored]], **who: Any) -> dict[int, str]:
    conflicts = list(rows.filter(settled_at=None).order_by("pk"))
    for each in conflicts:
        each.ours_shown, each.theirs_shown = shown[each.pk]
    outcomes = actions.settle_each(conflicts, keep, **who)
    # The audit log tells who settled the others.
    return {each.pk: why for each, why in outcomes.items() if why != settlement.ALREADY_SETTLED}


class StateFilter(ChoiceFilter):
    title = gettext_lazy("state")
    parameter_name = "state__exact"
    labels = {"open": gettext_lazy("Open"), "settled": gettext_lazy("Settled")}

    def narrow(self, rows: Any, choice: str) -> Any:
        return rows.filter(settled_at__isnull=choice == "open")


class ConflictAdmin(WholeValueSearch):
    list_display = ["path", "state_cell", "remote", "created"]
    list_filter = [StateFilter, "remote", "created_at"]
    list_select_related = ["remote"]
    search_fields = ["path"]
    search_help_text = gettext_lazy("A name, or a whole path such as photos/cat.jpg.")
    ordering = ["-pk"]
    actions = ["keep_both", "keep_ours", "keep_theirs"]
    fields = ["state_badge", "path", "remote", "created", "settled"]

    created = time_column("created_at", gettext_lazy("created"))
    settled = time_column("settled_at", gettext_lazy("settled"))

    def matches(self, term: str) -> list[QuerySet[Any]]:
        return [
            *super().matches(term),
            *(self.keys(Q(**{side: tree.named(term)})) for side in ("ours__in", "theirs__in")),
        ]

    @admin.display(description=gettext_lazy("state"))
    def state_badge(self, conflict: Conflict) -> str:
        kept = {"both": _("Kept both"), "ours": _("Kept ours"), "theirs": _("Kept theirs")}
        return badge("good", kept[conflict.kept]) if conflict.kept else badge("bad", _("Open"))

    @admin.display(description=gettext_lazy("state"))
    def state_cell(self, conflict: Conflict) -> str:
        return state_cell(self.state_badge(conflict), _what_happened(conflict))

    def row_context(self, request: HttpRequest, row: Conflict) -> dict[str, Any]:
        stale = ""
        if not row.kept:
            try:
                settlement.refresh(row, Reader(row.remote, for_application=False))
            except FileError as error:
                stale = _("The sides are shown as they were last seen. %(error)s") % {"error": translated(error)}
        labels = {Keep.BOTH: _("Keep both"), Keep.OURS: _("Keep ours"), Keep.THEIRS: _("Keep theirs")}
        if row.cause == Conflict.Cause.SPARED:
            labels = {Keep.THEIRS: _("Leave it"), Keep.OURS: _("Trash it after all")}
        buttons = {f"keep_{keep}": label for keep, label in labels.items() if not settlement.missing(row, keep)}
        nodes = Node.objects.in_bulk([row.ours_id or 0, row.theirs_id or 0])
        both = [(_("Ours"), row.ours_id, row.ours_shown), (_("Theirs"), row.theirs_id, row.theirs_shown)]
        return {
            "notice": " ".join(filter(None, [_what_happened(row), stale])),
            "buttons": {} if row.kept else buttons,
            "sides": [
                self._side(request, row, title, nodes.get(pk), shown) for title, pk, shown in both if pk or shown
            ],
        }

    def _side(
        self, request: HttpRequest, conflict: Conflict, title: str, node: Node | None, shown: Stored
    ) -> dict[str, Any]:
        if node is None:
            # Nothing has listed it yet, as with a file that was left in a trashed folder.
            return {"title": title, "content": _content(shown), "link": conflict.path}
        has_bytes = not node.is_folder and not node.removed_at and may_download(request)
        return {
            "title": title,
            "node": node,
            "content": _content(shown),
            "link": self.link(node.path, Node, node.pk),
            "download": has_bytes and download_url(self.admin_site.name, conflict.remote.name, node.path),
        }

    has_settle_permission = permission("settle_conflict")

    def _settle(self, request: HttpRequest, rows: Any, keep: str, effect: str) -> HttpResponse:
        rows = rows.needing_attention()
        conflicts = list(rows.order_by("pk"))

        listed = [each for number, each in enumerate(conflicts) if number < LISTED or each.change]
        lines = [effect, *map(_both_sides, listed)]
        if rest := len(conflicts) - len(listed):
            text = ngettext(
                "And %(count)s more, with no change known since it was found.",
                "And %(count)s more, with no change known since they were found.",
                rest,
            )
            lines.append(text % {"count": grouped(rest)})
        effect = format_html_join(mark_safe("<br>"), "{}", zip(lines))
        done = {
            "both": ngettext_lazy("Kept both in %(count)s conflict.", "Kept both in %(count)s conflicts.", "count"),
            "ours": ngettext_lazy("Kept ours in %(count)s conflict.", "Kept ours in %(count)s conflicts.", "count"),
            "theirs": ngettext_lazy(
                "Kept theirs in %(count)s conflict.", "Kept theirs in %(count)s conflicts.", "count"
            ),
        }
        return self.confirm_change(
            request,
            rows,
            settle_shown,
            question=ngettext_lazy("Settle %(count)s conflict?", "Settle %(count)s conflicts?", "count"),
            effect=effect,
            done=done[keep],
            arguments={"keep": keep},
            shown={each.pk: [each.ours_shown, each.theirs_shown] for each in conflicts},
            # Keeping one side asks the remote about each conflict.
            batch=None if keep == Keep.BOTH else BATCH,
            is_atomic=keep == Keep.BOTH,
        )

    @admin.action(description=gettext_lazy("Keep both"), permissions=["settle"])
    def keep_both(self, request: HttpRequest, rows: Any) -> HttpResponse:
        return self._settle(request, rows, Keep.BOTH, _("No file is changed."))

    @admin.action(description=gettext_lazy("Keep ours"), permissions=["settle"])
    def keep_ours(self, request: HttpRequest, rows: Any) -> HttpResponse:
        effect = _("Theirs goes to the remote's trash, and our copy, if there is one, gets its name back.")
        return self._settle(request, rows, Keep.OURS, effect)

    @admin.action(description=gettext_lazy("Keep theirs"), permissions=["settle"])
    def keep_theirs(self, request: HttpRequest, rows: Any) -> HttpResponse:
        effect = _("Our copy, if there is one, goes to the remote's trash.")
        return self._settle(request, rows, Keep.THEIRS, effect)
