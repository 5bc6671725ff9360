"""The overview and the needs-attention list. They are registered as the change lists of two proxy models."""

from typing import Any

from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.http import Http404, HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.decorators import method_decorator
from django.utils.text import capfirst
from django.utils.translation import gettext as _
from django.views.decorators.http import require_safe

from outbox.admin import search
from outbox.admin.base import Page
from outbox.admin.board import Board
from outbox.admin.display import grouped
from outbox.admin.figures import remote_named
from outbox.admin.refusals import staff_view
from outbox.admin.viewer import Viewer
from outbox.models import Alert, Attempt, Attention, Heartbeat, Overview, Remote
from outbox.monitoring import panels


class _BoardAdmin(Page):
    """It has no permission of its own: it is open to staff who may view some part of it."""

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        viewer = Viewer(request, self.admin_site)
        return any(viewer.may_view(panel.model) for panel in panels.registry.values()) or bool(viewer.panels())

    def get_urls(self) -> list[URLPattern]:
        # Under ATOMIC_REQUESTS, each refresh would take SQLite's write lock.
        view = transaction.non_atomic_requests(staff_view(self.admin_site, self.changelist_view))
        return [path("", view, name=f"outbox_{self.opts.model_name}_changelist")]

    @method_decorator(require_safe)
    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        viewer, kind = Viewer(request, self.admin_site), request.GET.get("kind", "")
        if self.model is Overview and (term := request.GET.get("q", "").strip()):
            found = {"term": term, "found": search.search(viewer, term), "recent": grouped(search.RECENT)}
            return self._page(request, "search", {"title": _("Search"), **found, **(extra_context or {})})
        remote = remote_named(name := request.GET.get("remote", ""))
        if (name and not remote) or (kind and kind not in panels.registry):
            raise Http404
        context = {
            "board": Board(viewer, remote=remote, kind=kind),
            "title": capfirst(self.opts.verbose_name),
            "only": [each for each in (kind and panels.registry[kind].title, remote) if each],
            "overview_url": viewer.list_url(Overview),
            "attention_url": viewer.list_url(Attention),
            "body": f"admin/outbox/board/{self.opts.model_name}.html",
        }
        if "refresh" in request.GET:
            return TemplateResponse(request, "admin/outbox/board/live.html", context)
        return self._page(request, "page", context | (extra_context or {}))

    def _page(self, request: HttpRequest, name: str, context: dict[str, Any]) -> HttpResponse:
        request.current_app = self.admin_site.name
        shared = self.admin_site.each_context(request) | {"opts": self.opts, "has_search": self.model is Overview}
        return TemplateResponse(request, f"admin/outbox/board/{name}.html", shared | context)


class OverviewAdmin(_BoardAdmin):
    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        parts = (Remote, Attempt, Heartbeat, Alert)
        return any(map(Viewer(request, self.admin_site).may_view, parts)) or super().has_view_permission(request)


class AttentionAdmin(_BoardAdmin):
    pass
