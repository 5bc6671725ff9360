"""Admin pages. They register on Django's default site; call `register` for a site of your own."""

from django.contrib import admin

from outbox.admin.base import register_pages
from outbox.documents.admin.documents import DocumentAdmin
from outbox.documents.admin.envelopes import EnvelopeAdmin
from outbox.documents.models import Document, Envelope

__all__ = ["register"]


def register(site: admin.AdminSite) -> None:
    register_pages(site, {Document: DocumentAdmin, Envelope: EnvelopeAdmin})


register(admin.site)
