"""What the pages of documents and of envelopes share."""

from collections.abc import Callable
from typing import Any
from uuid import UUID

from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from outbox.admin.base import WholeValueSearch
from outbox.core.bulk import batches
from outbox.documents.models.log import folded
from outbox.errors import OutboxError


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

    def confirm_each(
        self,
        request: HttpRequest,
        rows: QuerySet[Any],
        apply: Callable[[int, str], bool],
        done: Any,
        *,
        question: Any,
        **asking: Any,
    ) -> HttpResponse:
        """Confirm an action, and `apply` it to each row's key. `question` and `done` are plurals that take a count."""

        def act(reason: str) -> str:
            pks = list(rows.values_list("pk", flat=True))
            count = sum(apply(pk, reason) for keys in batches(pks) for pk in keys)
            if not count:
                raise OutboxError(_("Nothing was done: someone else, or the peer, got there first."))
            if left := len(pks) - count:
                text = ngettext("%d had changed, and was left alone.", "%d had changed, and were left alone.", left)
                self.message_user(request, text % left, messages.WARNING)
            return str(done % count)

        return self.confirmed(request, rows, act, question=lambda count: str(question % count), **asking)
