"""Admin pages. They register on Django's default site; call `register` for a site of your own."""

from django.contrib import admin

from outbox.admin.base import register_pages
from outbox.files.admin.browser import NodeAdmin
from outbox.files.admin.conflicts import ConflictAdmin
from outbox.files.admin.operations import PendingOpAdmin
from outbox.files.models import Conflict, Node, PendingOp

__all__ = ["register"]


def register(site: admin.AdminSite) -> None:
    register_pages(site, {Node: NodeAdmin, PendingOp: PendingOpAdmin, Conflict: ConflictAdmin})


register(admin.site)
