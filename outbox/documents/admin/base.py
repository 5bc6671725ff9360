"""What the pages of documents and of envelopes share."""

from typing import Any
from uuid import UUID

from django.db.models import QuerySet
from django.http import HttpRequest

from outbox.admin.base import WholeValueSearch
from outbox.documents.models.log import folded


class DocumentsPage(WholeValueSearch):
    """Its search ignores case, and also finds rows by their document's id."""

    uid_field: str

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        try:
            return queryset.filter(**{self.uid_field: UUID(search_term.strip())}), False
        except ValueError:
            return super().get_search_results(request, queryset, folded(search_term.strip()))
