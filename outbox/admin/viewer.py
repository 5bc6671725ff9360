"""Which panels one member of staff may see on one admin site, and the URLs of their rows."""

import dataclasses
from typing import Any
from urllib.parse import urlencode

from django.contrib.admin import AdminSite
from django.contrib.auth import get_permission_codename
from django.db.models import Model
from django.http import HttpRequest

from outbox.admin.display import admin_url
from outbox.models import Remote
from outbox.monitoring import panels
from outbox.monitoring.panels import Panel


class Viewer:
    def __init__(self, request: HttpRequest, site: AdminSite) -> None:
        self.request, self.site = request, site
        self._lists: dict[type[Model], str] = {}

    def may_view(self, model: type[Model]) -> bool:
        if self.site.is_registered(model):
            return self.site.get_model_admin(model).has_view_or_change_permission(self.request)
        return self.request.user.has_perm(f"{model._meta.app_label}.{get_permission_codename('view', model._meta)}")

    def panels(self) -> list[Panel]:
        """The panels, each without what this viewer may not see."""
        kept = []
        for panel in panels.registry.values():
            troubles = [each for each in panel.troubles if self.may_view(each.rows().model)]
            figures = [each for each in panel.figures if self.may_view(each.rows().model)]
            if self.may_view(panel.model):
                kept.append(dataclasses.replace(panel, troubles=troubles, figures=figures))
            elif troubles or figures:
                kept.append(dataclasses.replace(panel, troubles=troubles, figures=figures, owed=None))
        return kept

    def list_url(self, model: type[Model], **query: Any) -> str:
        """Empty where the site has no such list, or the viewer may not open it."""
        if model not in self._lists:
            self._lists[model] = admin_url(self.site, model) if self.may_view(model) else ""
        given = urlencode({name: value for name, value in query.items() if value is not None})
        return f"{self._lists[model]}?{given}" if given and self._lists[model] else self._lists[model]

    def row_url(self, row: Model) -> str:
        return self.list_url(type(row)) and admin_url(self.site, type(row), row.pk)

    def figure_url(self, panel: Panel, name: str, remote: Remote | None = None) -> str:
        named = [each.rows().model for each in (*panel.troubles, *panel.figures) if each.name == name]
        figure = ".".join([panel.name, name, *([remote.name] if remote else [])])
        return self.list_url(named[0] if named else panel.model, figure=figure)
