"""Browsing a drive. The list shows the roots, and a folder's page its content."""

from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import FileResponse, Http404, HttpRequest, HttpResponse, HttpResponseBase
from django.template.defaultfilters import filesizeformat
from django.urls import URLPattern, path
from django.utils.html import format_html
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy
from django.views.decorators.http import require_safe

from outbox.admin.base import Page
from outbox.admin.display import badge, state_cell, time_column
from outbox.engine import reasons
from outbox.errors import OutboxError
from outbox.files import availability, names, tree
from outbox.files.admin.operations import may_download, state_badge
from outbox.files.drives import Pending
from outbox.files.errors import FileError, StagingError, Unavailable
from outbox.files.links import DOWNLOAD, download_url
from outbox.files.models import Node, PendingOp
from outbox.files.reader import Reader
from outbox.models import Remote
from outbox.remotes.lookup import get_remote

PER_PAGE = 200


class NodeAdmin(Page):
    list_display = ["drive", "drive_state", "uploads", "changes", "held_count", "staged"]
    ordering = ["remote__name"]
    empty_text = gettext_lazy("A remote shows here once its files have been used, as by `manage.py files ls REMOTE`.")
    fields = ["node_state", "length", "modified"]

    modified = time_column("modified_at", gettext_lazy("modified"))

    def get_queryset(self, request: HttpRequest) -> QuerySet[Node]:
        return Node.objects.select_related("remote")

    def listed(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        return rows & tree.roots()

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        return [] if obj and obj.is_folder else self.fields

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(require_safe(self.download))
        return [path("download/", view, name=DOWNLOAD), *super().get_urls()]

    def download(self, request: HttpRequest) -> Any:
        """Always send an attachment. HTML that was displayed on this origin could act as the user who opened it."""
        if not may_download(request):
            raise PermissionDenied
        try:
            place = names.split(request.GET.get("path", ""))
            file = Reader(get_remote(request.GET.get("remote", "")), for_application=False).open(place)
        except (Unavailable, StagingError) as error:
            return _plain(HttpResponse(str(error), status=503, content_type="text/plain; charset=utf-8"))
        except OutboxError as error:
            raise Http404(str(error)) from None
        name = "".join(letter if letter.isprintable() else "_" for letter in place[-1])
        return _plain(FileResponse(file, as_attachment=True, filename=name, content_type="application/octet-stream"))

    @admin.display(description=gettext_lazy("drive"))
    def drive(self, root: Node) -> str:
        return root.remote.name

    @admin.display(description=gettext_lazy("state"))
    def drive_state(self, root: Node) -> str:
        remote = root.remote
        if remote.mode != Remote.Mode.ACTIVE:
            return badge("quiet", remote.get_mode_display())
        if remote.is_down or availability.is_full(remote):
            return state_cell(badge("bad", _("Down") if remote.is_down else _("Full")), remote.last_error)
        if remote.is_waiting:
            return state_cell(badge("warn", _("Throttled")), remote.last_error)
        pending = self._pending(root)
        return badge("warn", _("Catching up")) if pending.uploads or pending.changes else badge("good", _("Up to date"))

    def _pending(self, root: Node) -> Pending:
        if "pending" not in vars(root):
            vars(root)["pending"] = Pending.of(root.remote)
        return vars(root)["pending"]  # type: ignore[no-any-return]

    def _owed(self, root: Node, count: int) -> str:
        query = f"?state__exact=pending&remote__id__exact={root.remote_id}"
        return self.link(count, PendingOp, query=query) if count else "0"

    @admin.display(description=gettext_lazy("uploads"))
    def uploads(self, root: Node) -> str:
        return self._owed(root, self._pending(root).uploads)

    @admin.display(description=gettext_lazy("changes"))
    def changes(self, root: Node) -> str:
        return self._owed(root, self._pending(root).changes)

    @admin.display(description=gettext_lazy("held"))
    def held_count(self, root: Node) -> str:
        return self._owed(root, self._pending(root).held)

    @admin.display(description=gettext_lazy("staged"))
    def staged(self, root: Node) -> str:
        return filesizeformat(self._pending(root).staged_bytes)

    @admin.display(description=gettext_lazy("state"))
    def node_state(self, node: Node) -> str:
        return self._state(node, _owed_by_node([node]))

    @admin.display(description=gettext_lazy("size"))
    def length(self, node: Node) -> str:
        return filesizeformat(node.size)

    def _state(self, node: Node, owed: dict[int, PendingOp]) -> str:
        if op := owed.get(node.pk):
            link = self.link(_("See the operation"), PendingOp, op.pk)
            return state_cell(state_badge(op), format_html("{} {}", reasons.of_row(op)[0], link))
        return badge("quiet", _("Removed")) if node.removed_at else badge("good", _("On the remote"))

    def row_context(self, request: HttpRequest, row: Node) -> dict[str, Any]:
        trail, node = [row], row
        while node.parent:
            trail.insert(0, node := node.parent)
        extra: dict[str, Any] = {"trail": [self.link(each.name or row.remote, Node, each.pk) for each in trail]}
        if row.removed_at:
            return extra | {"notice": _("It has been removed.")}

        def download(node: Node, path: str) -> str:
            is_offered = not node.is_folder and may_download(request)
            return download_url(self.admin_site.name, row.remote.name, path) if is_offered else ""

        if not row.is_folder:
            return extra | {"download": download(row, row.path)}

        # Browsing by staff must not let the application replace files that it has never seen.
        reader = Reader(row.remote, for_application=False)
        try:
            nodes = reader.listdir(names.split(row.path))
            if reader.offline:
                extra["notice"] = _("The remote is unavailable, so this is how it was last seen. %s") % reader.offline
        except FileError as error:
            nodes, extra["notice"] = tree.children(row), _("There may be more than is shown. %s") % error
        page = Paginator(sorted(nodes, key=lambda each: not each.is_folder), PER_PAGE).get_page(request.GET.get("p"))
        owed, folder = _owed_by_node(list(page)), row.path
        extra["listing"] = page
        extra["entries"] = [
            {
                "node": each,
                "link": self.link(each.name + "/" * each.is_folder, Node, each.pk),
                "state": self._state(each, owed),
                "download": download(each, names.join(folder, each.name)),
            }
            for each in page
        ]
        return extra


def _owed_by_node(nodes: list[Node]) -> dict[int, PendingOp]:
    """Each node's oldest owed operation."""
    owed = PendingOp.objects.owed().filter(node__in=nodes).select_related("remote", "blocked_by")
    return {op.node_id: op for op in owed.order_by("-pk")}


def _plain(response: HttpResponseBase) -> HttpResponseBase:
    response["X-Content-Type-Options"] = "nosniff"
    return response
