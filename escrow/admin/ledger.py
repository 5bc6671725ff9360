import uuid
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from escrow import api
from escrow.models import Account, Crossing, Transfer
from outbox.admin.base import TIMELINE, Page, WholeValueSearch, permission
from outbox.admin.display import time_column
from outbox.admin.forms import ReasonForm
from outbox.admin.lists import NearPaginator


class CorrectionForm(ReasonForm):
    amount = forms.DecimalField(
        label=gettext_lazy("Amount"), decimal_places=2, help_text=gettext_lazy("With a minus sign to take it away.")
    )
    debt = forms.BooleanField(label=gettext_lazy("It may leave the account below zero"), required=False)
    # Made with the page, so that posting the page twice posts one transfer.
    token = forms.UUIDField(widget=forms.HiddenInput, initial=uuid.uuid4)
    field_order = ["amount", "debt", "reason"]


class AccountAdmin(Page):
    list_display = ["name", "holds", "kind", "opened"]
    list_filter = ["system"]
    search_fields = ["name"]
    ordering = ["-system", "name"]
    sortable_by = ["name", "holds"]
    actions = ["correct"]
    empty_text = gettext_lazy("No accounts yet. The first transfer to a name opens its account.")
    csv_fields = ["name", "system", "balance", "created_at"]
    fields = ["name", "holds", "kind", "opened"]
    opened = time_column("created_at", gettext_lazy("opened"))

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        """A whole name is found by its index. Only a part of one has to read every account."""
        whole = queryset.filter(name=search_term.strip())
        if search_term and whole.exists():
            return whole, False
        return super().get_search_results(request, queryset, search_term)

    @admin.display(description=gettext_lazy("balance"), ordering="cents")
    def holds(self, account: Account) -> str:
        return f"{account.balance:,}"

    @admin.display(description=gettext_lazy("kind"))
    def kind(self, account: Account) -> str:
        return _("System") if account.system else _("Ordinary")

    def story(self, request: HttpRequest, account: Account) -> dict[str, Any]:
        entries = account.entries.select_related("transfer").order_by("-pk")
        page = NearPaginator(entries, TIMELINE, request.GET.get("page")).current
        return {
            "buttons": {} if account.system else {"correct": _("Post a correction")},
            "statement": page,
            "lines": [(entry, self.link(entry.transfer, Transfer, entry.transfer_id)) for entry in page],
        }

    has_correct_permission = permission("correct_account")

    @admin.action(description=gettext_lazy("Post a correction"), permissions=["correct"])
    def correct(self, request: HttpRequest, rows: QuerySet[Account]) -> HttpResponse | None:
        if not (account := self.only_one(request, rows)):
            return None
        if account.system:
            self.message_user(request, _("Choose an account that is not a system account."), messages.ERROR)
            return None

        def act(token: uuid.UUID, **values: Any) -> str:
            transfer = api.correct(account.name, external_id=str(token), actor=request.user, **values)
            return _("The correction is posted. The balance after it was %s.") % transfer.balance_after

        question = _("Correct %(name)s, which holds %(balance)s?") % {"name": account, "balance": account.balance}
        effect = _("A correction is a new transfer. It cannot be edited or deleted, only corrected in turn.")
        return self.confirmed(
            request, rows, act, question=question, effect=effect, needs_reason=True, form_class=CorrectionForm
        )


class TransferAdmin(WholeValueSearch):
    list_display = ["external_id", "moved", "source", "destination", "posted", "scope"]
    list_filter = ["created_at"]
    list_select_related = ["payer", "payee"]
    search_fields = ["external_id"]
    search_help_text = gettext_lazy("A whole external id or guid.")
    empty_text = gettext_lazy("No money has moved yet.")
    ordering = ["-created_at", "-pk"]
    csv_fields = ["created_at", "scope", "external_id", "payer", "payee", "amount", "reason"]
    fields = [*list_display, "reason", "cause"]
    posted = time_column("created_at", gettext_lazy("posted"))

    @admin.display(description=gettext_lazy("amount"))
    def moved(self, transfer: Transfer) -> str:
        return f"{transfer.amount:,}"

    @admin.display(description=gettext_lazy("from"))
    def source(self, transfer: Transfer) -> str:
        return self.link(transfer.payer, Account, transfer.payer_id)

    @admin.display(description=gettext_lazy("to"))
    def destination(self, transfer: Transfer) -> str:
        return self.link(transfer.payee, Account, transfer.payee_id)

    @admin.display(description=gettext_lazy("made for"))
    def cause(self, transfer: Transfer) -> str:
        row = transfer.order or Crossing.objects.filter(transfer=transfer).first()
        return self.link(f"{row._meta.verbose_name} {row}", type(row), row.pk) if row else "-"
