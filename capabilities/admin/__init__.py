"""Admin pages. They register on Django's default site; call `register` for a site of your own."""

from django.contrib import admin

from capabilities.admin.modules import DriftCheckAdmin, ModuleAdmin
from capabilities.models import DriftCheck, ModuleDecision
from outbox.admin.base import register_pages

__all__ = ["register"]


def register(site: admin.AdminSite) -> None:
    register_pages(site, {ModuleDecision: ModuleAdmin, DriftCheck: DriftCheckAdmin})


register(admin.site)
