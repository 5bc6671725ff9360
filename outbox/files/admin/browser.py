"""Browsing a drive. The list shows the roots, and a folder's page its content."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import FileResponse, HttpRequest, HttpResponse
from django.template.defaultfilters import filesizeformat
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.html import format_html
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy
from django.views.decorators.http import require_safe

from outbox.admin.base import Page
from outbox.admin.display import badge, grouped, state_cell, time_column
from outbox.admin.refusals import staff_view
from outbox.core.english import translated
from outbox.core.text import printable
from outbox.engine import reasons
from outbox.errors import OutboxError
from outbox.files import availability, locks, names, tree
from outbox.files.admin.operations import may_download, state_badge
from outbox.files.drives import Pending
from outbox.files.errors import FileError, StagingError, Unavailable
from outbox.files.links import DOWNLOAD, download_url
from outbox.files.models import Conflict, Node, PendingOp
from outbox.files.reader import Reader
from outbox.models import Remote
from outbox.remotes.lookup import get_remote

PER_PAGE = 200


class NodeAdmin(Page):
    list_display = ["drive", "drive_state", "uploads", "changes", "held_count", "staged"]
    ordering = ["remote__name"]
    empty_text = gettext_lazy("A remote shows here once its files have been used, as by `manage.py files ls REMOTE`.")
    search_fields = ["name"]
    search_help_text = gettext_lazy("The name of a file or a folder that has been written or listed, such as cat.jpg.")
    fields = ["node_state", "length", "modified"]

    modified = time_column("modified_at", gettext_lazy("modified"))

    def get_queryset(self, request: HttpRequest) -> QuerySet[Node]:
        return Node.objects.select_related("remote")

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        return ["found", "drive", "node_state", "modified"] if request.GET.get("q", "").strip() else self.list_display

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[QuerySet[Any], bool]:
        if not (name := search_term.strip()):
            return queryset & tree.roots(), False
        found = tree.named(name.strip("/").rpartition("/")[2]).filter(removed_at=None)
        return found.select_related("remote").order_by("remote__name", "pk"), False

    def prepare(self, rows: Iterable[Any]) -> None:
        _note_owed([node for node in rows if node.parent_id])

    @admin.display(description=gettext_lazy("path"))
    def found(self, node: Node) -> str:
        return node.path

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        return [] if obj and obj.is_folder else self.fields

    def get_urls(self) -> list[URLPattern]:
        view = staff_view(self.admin_site, require_safe(self.download))
        return [path("download/", view, name=DOWNLOAD), *super().get_urls()]

    def download(self, request: HttpRequest) -> Any:
        """Always send an attachment. HTML that was displayed on this origin could act as the user who opened it."""
        if not may_download(request):
            raise PermissionDenied
        try:
            place = names.split(request.GET.get("path", ""))
            file = Reader(get_remote(request.GET.get("remote", "")), for_application=False).open(place)
        except (Unavailable, StagingError) as error:
            return self._download_failed(request, error, status=503)
        except OutboxError as error:
            return self._download_failed(request, error, status=404)
        name = printable(place[-1], "_")
        response = FileResponse(file, as_attachment=True, filename=name, content_type="application/octet-stream")
        response["X-Content-Type-Options"] = "nosniff"
        return response

    def _download_failed(self, request: HttpRequest, error: Exception, *, status: int) -> HttpResponse:
        request.current_app = self.admin_site.name
        context = {"title": _("The file could not be downloaded"), "cause": translated(error), "drives": self.url(Node)}
        template = "admin/outbox_files/node/download_failed.html"
        return TemplateResponse(request, template, self.admin_site.each_context(request) | context, status=status)

    @admin.display(description=gettext_lazy("drive"))
    def drive(self, root: Node) -> str:
        return root.remote.name

    @admin.display(description=gettext_lazy("state"))
    def drive_state(self, root: Node) -> str:
        remote = root.remote
        if remote.mode != Remote.Mode.ACTIVE:
            return badge("quiet", remote.get_mode_display())
        if remote.is_down or availability.is_full(remote):
            return state_cell(badge("bad", _("Down") if remote.is_down else _("Full")), translated(remote.last_error))
        if remote.is_waiting:
            return state_cell(badge("warn", _("Throttled")), translated(remote.last_error))
        if PendingOp.objects.needing_attention().filter(remote=remote).exists():
            return badge("bad", _("Operations are failing"))
        if Conflict.objects.needing_attention().filter(remote=remote).exists():
            return badge("bad", _("Conflicts are open"))
        pending = self._pending(root)
        if pending.held and not (pending.uploads or pending.changes):
            return badge("quiet", _("Only held files are left"))
        return badge("warn", _("Catching up")) if pending.uploads or pending.changes else badge("good", _("Up to date"))

    def _pending(self, root: Node) -> Pending:
        if "pending" not in vars(root):
            vars(root)["pending"] = Pending.of(root.remote)
        return vars(root)["pending"]  # type: ignore[no-any-return]

    def _owed(self, root: Node, which: str) -> str:
        count, query = getattr(self._pending(root), which), f"?owed={which}&remote__id__exact={root.remote_id}"
        return self.link(grouped(count), PendingOp, query=query) if count else "0"

    @admin.display(description=gettext_lazy("uploads"))
    def uploads(self, root: Node) -> str:
        return self._owed(root, "uploads")

    @admin.display(description=gettext_lazy("changes"))
    def changes(self, root: Node) -> str:
        return self._owed(root, "changes")

    @admin.display(description=gettext_lazy("held"))
    def held_count(self, root: Node) -> str:
        return self._owed(root, "held")

    @admin.display(description=gettext_lazy("staged"))
    def staged(self, root: Node) -> str:
        return filesizeformat(self._pending(root).staged_bytes)

    @admin.display(description=gettext_lazy("state"))
    def node_state(self, node: Node) -> str:
        if "owed" not in vars(node):
            _note_owed([node])
        if op := vars(node)["owed"]:
            state = badge("warn", _("To be trashed")) if node.removed_at and not op.alarm_at else state_badge(op)
            link = self.link(_("See the operation"), PendingOp, op.pk)
            return state_cell(state, format_html("{} {}", reasons.of_row(op)[0], link))
        if node.removed_at:
            return (
                badge("warn", _("To be trashed with its folder")) if node.is_on_remote else badge("quiet", _("Removed"))
            )
        if vars(node)["is_owed_inside"]:
            return badge("warn", _("Changes inside are owed"))
        # Only a node that the remote has just been asked about is known to be there.
        return (
            badge("good", _("On the remote"))
            if vars(node).get("is_checked")
            else badge("quiet", _("Last seen on the remote"))
        )

    @admin.display(description=gettext_lazy("size"))
    def length(self, node: Node) -> str:
        return filesizeformat(node.size)

    def row_context(self, request: HttpRequest, row: Node) -> dict[str, Any]:
        trail, node = [row], row
        while node.parent:
            trail.insert(0, node := node.parent)
        extra: dict[str, Any] = {"trail": [self.link(each.name or row.remote, Node, each.pk) for each in trail]}
        # Browsing by staff must not let the application replace files that it has never seen.
        reader, nodes = Reader(row.remote, for_application=False, hurried=True), []
        try:
            if row.is_folder and not row.removed_at:
                nodes = reader.listdir(names.split(row.path))
            elif not row.removed_at:
                reader.find(names.split(row.path), fresh=True)
            if reader.offline and not row.removed_at:
                extra["notice"] = _("The remote is unavailable, so this is how it was last seen. %(error)s") % {
                    "error": translated(reader.offline)
                }
        except FileError as error:
            nodes, extra["notice"] = (
                tree.children(row),
                _("There may be more than is shown. %(error)s") % {"error": translated(error)},
            )
        row.refresh_from_db()
        for each in [row, *nodes]:
            vars(each)["is_checked"] = "notice" not in extra
        if row.removed_at:
            waits = _("It has been removed here, and is still on the remote until the drain trashes it.")
            return extra | {"notice": waits if row.is_on_remote else _("It has been removed.")}

        def download(node: Node, path: str) -> str:
            is_offered = not (node.is_folder or node.removed_at) and may_download(request)
            return download_url(self.admin_site.name, row.remote.name, path) if is_offered else ""

        if not row.is_folder:
            return extra | {"download": download(row, row.path)}
        nodes += Node.objects.filter(parent=row, removed_at__isnull=False, remote_parent__isnull=False)
        nodes.sort(key=lambda each: (not each.is_folder, each.name))
        page, folder = Paginator(nodes, PER_PAGE).get_page(request.GET.get("p")), row.path
        _note_owed(list(page))
        extra["listing"] = page
        extra["entries"] = [
            {
                "node": each,
                "link": self.link(each.name + "/" * each.is_folder, Node, each.pk),
                "state": self.node_state(each),
                "download": download(each, names.join(folder, each.name)),
            }
            for each in page
        ]
        return extra


def _note_owed(nodes: list[Node]) -> None:
    """Give each node its oldest owed operation, and say whether anything inside it is owed."""
    owed = PendingOp.objects.owed()
    oldest = {
        op.node_id: op for op in owed.filter(node__in=nodes).select_related("remote", "blocked_by").order_by("-pk")
    }
    above: set[int | None] = {None}
    places = owed.filter(remote__in={node.remote_id for node in nodes if node.is_folder})
    level: set[int | None] = set(chain(*places.values_list("node__parent", "node__remote_parent").distinct()))
    while level := level - above:
        above |= level
        level = {node.parent_id for node in locks.nodes(level).values()}
    for node in nodes:
        vars(node).update(owed=oldest.get(node.pk), is_owed_inside=node.pk in above)
