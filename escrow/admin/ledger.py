import uuid
from decimal import Decimal
from typing import Any
from urllib.parse import urlencode

from django import forms
from django.contrib import admin, messages
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from escrow import accounts, api, ledger, wallets
from escrow.admin import statements
from escrow.admin.review import Changed
from escrow.errors import InvalidTransfer, UnknownAccount
from escrow.models import Account, Crossing, Entry, Hold, Order, Transfer
from escrow.models.offers import in_any_case
from escrow.options import options
from escrow.values import read_amount, to_cents, to_units
from outbox.admin.base import TIMELINE, Page, WholeValueSearch, may, permission
from outbox.admin.display import grouped, time_column
from outbox.admin.lists import NearPaginator
from outbox.core import log
from outbox.core.db import write_transaction
from outbox.core.english import translated


class CorrectionForm(forms.Form):
    # Plain text: a browser's number field drops a comma or a typographic minus sign silently.
    amount = forms.CharField(
        label=gettext_lazy("Amount"), help_text=gettext_lazy("Such as 12.50, or -12.50 to take it away.")
    )
    debt = forms.BooleanField(label=gettext_lazy("It may leave the account below zero"), required=False)

    def __init__(self, data: Any, available: int) -> None:
        super().__init__(data)
        self.available = available

    def clean_amount(self) -> Decimal:
        try:
            amount = read_amount(self.cleaned_data["amount"])
        except InvalidTransfer as error:
            raise forms.ValidationError(translated(error)) from None
        if not amount:
            raise forms.ValidationError(_("The amount must not be zero."))
        return amount

    def clean(self) -> None:
        cents = to_cents(self.cleaned_data.get("amount", 0))
        if cents < 0 and self.available + cents < 0 and not self.cleaned_data["debt"]:
            self.add_error("amount", _("That would take it below zero. Tick the box to allow it."))


class AccountAdmin(Page):
    list_display = ["name", "shown_balance", "kind", "opened"]
    list_filter = ["system"]
    list_select_related = ["remote"]
    search_fields = ["name"]
    ordering = ["-system", "name"]
    sortable_by = ["name", "shown_balance"]
    actions = ["correct"]
    empty_text = gettext_lazy("No accounts yet. The first transfer to a name opens its account.")
    csv_fields = ["name", "system", "balance", "created_at"]
    fields = ["name", "shown_balance", "kind", "opened"]
    opened = time_column("created_at", gettext_lazy("opened"))

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        """A whole name is found by its index. Only a search for part of a name reads every account."""
        whole = queryset.filter(name=search_term.strip())
        if search_term and whole.exists():
            return whole, False
        return super().get_search_results(request, queryset, search_term)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Account]:
        return Account.objects.filter(part_of=None).order_by(*self.ordering)

    def listed(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        """`migrate` opens a system account, which is of no interest until it is used."""
        return rows.filter(Q(system=False) | Q(Exists(Entry.objects.filter(account=OuterRef("pk")))))

    def get_sortable_by(self, request: HttpRequest) -> Any:
        """The balances in an application's wallet cannot be sorted here."""
        return ["name"] if options().wallet else self.sortable_by

    def balance(self, account: Account) -> Decimal | None:
        return wallets.balance_of(account)

    @admin.display(description=gettext_lazy("balance"), ordering="cents")
    def shown_balance(self, account: Account) -> str:
        return _("Not in the wallet") if (balance := self.balance(account)) is None else grouped(balance)

    @admin.display(description=gettext_lazy("kind"))
    def kind(self, account: Account) -> str:
        if account.remote:
            return _("System, for the remote %(count)s") % {"count": account.remote}
        return _("System") if account.system else _("Ordinary")

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        period = statements.PeriodForm(request.GET)
        if "export" in request.GET and period.is_valid() and (account := self.get_object(request, object_id)):
            log.info("list.exported", list="escrow.entry", user=request.user.get_username(), payloads=False)
            return statements.as_csv(self, request, account, **period.cleaned_data)
        return super().change_view(request, object_id, *args, **kwargs)

    def row_context(self, request: HttpRequest, account: Account) -> dict[str, Any]:
        entries = account.entries.select_related("transfer").order_by("-pk")
        page = NearPaginator(entries, TIMELINE, request.GET.get("page")).current
        posted_by = statements.correctors(request, account)
        lines = [
            (
                entry,
                self.link(entry.transfer, Transfer, entry.transfer_id),
                posted_by.get(entry.transfer_id),
                to_units(after),
            )
            for entry, after in zip(page, statements.balances(account, list(page)), strict=True)
        ]
        context = {
            "statement": page,
            "lines": lines,
            "period": statements.PeriodForm(request.GET if "export" in request.GET else None),
        }
        if account.system:
            return context
        return context | {
            "buttons": {"correct": _("Post a correction")},
            "links": self._links(request, account),
            "holds": Hold.objects.pending().filter(account=account).order_by("expires_at")[:TIMELINE],
            "reserved": to_units(ledger.reserved_cents(account.name)),
        }

    def _links(self, request: HttpRequest, account: Account) -> list[str]:
        """To the account's rows that the statement does not show, because they have moved no money."""
        links = []
        if may(request, "escrow.view_crossing"):
            for state, text in (
                ("review", _("Crossings in review (%(count)s)")),
                ("refused", _("Refused crossings (%(count)s)")),
            ):
                count = Crossing.objects.filter(account_name=account.name, state=state).count()
                query = urlencode({"account": account.name, "state__exact": state})
                links.append(self.link(text % {"count": grouped(count)}, Crossing, query=f"?{query}"))
        if may(request, "escrow.view_order"):
            links.append(self.link(_("Orders"), Order, query=f"?{urlencode({'q': account.name})}"))
        return links

    has_correct_permission = permission("correct_account")

    @admin.action(description=gettext_lazy("Post a correction"), permissions=["correct"])
    def correct(self, request: HttpRequest, rows: QuerySet[Account]) -> HttpResponse | None:
        if not (account := self.only_one(request, rows)):
            return None
        if account.system:
            self.message_user(request, _("Choose an account that is not a system account."), messages.ERROR)
            return None
        try:
            cents = wallets.cents_of(account.name)
        except UnknownAccount as error:
            self.message_user(request, translated(error), messages.ERROR)
            return None

        available = cents - ledger.reserved_cents(account.name)
        form = CorrectionForm(request.POST if "amount" in request.POST else None, available)
        if form.is_valid():
            try:
                return self._confirm_correction(request, rows, account, cents, **form.cleaned_data)
            except Changed:
                return self.correct(request, rows)
        title = _("Correct %(name)s, whose balance is %(balance)s") % {
            "name": account,
            "balance": self.shown_balance(account),
        }
        context = {"title": title, "form": form, "account": account, "from_row": "from_row" in request.POST}
        request.current_app = self.admin_site.name
        context |= self.admin_site.each_context(request) | {"opts": self.opts, "media": self.media}
        return TemplateResponse(request, "admin/escrow/account/correction.html", context | {"back": self.back(request)})

    def _confirm_correction(
        self, request: HttpRequest, rows: QuerySet[Account], account: Account, cents: int, amount: Decimal, debt: bool
    ) -> HttpResponse:
        def act(reason: str) -> str:
            with write_transaction():
                accounts.lock(account.name)
                if wallets.cents_of(account.name) != cents:
                    raise Changed
                api.correct(
                    account.name, amount, external_id=str(uuid.uuid4()), actor=request.user, reason=reason, debt=debt
                )
            return _("The correction is posted. The balance after it was %(after)s.") % figures

        after = to_units(cents + to_cents(amount))
        figures = {
            "name": account,
            "amount": grouped(amount.copy_abs()),
            "before": grouped(to_units(cents)),
            "after": grouped(after),
        }
        question = _("Add %(amount)s to %(name)s?") if amount > 0 else _("Take %(amount)s from %(name)s?")
        effect = _(
            "Its balance goes from %(before)s to %(after)s. "
            "A correction is a new transfer. It cannot be edited or deleted, only corrected in turn."
        )
        shown = [amount, debt, cents]
        response = self.confirmed(
            request, rows, act, question=question % figures, effect=effect % figures, shown=shown, needs_reason=True
        )
        if isinstance(response, TemplateResponse) and response.context_data:
            response.context_data["kept"] += [("amount", str(amount)), *[("debt", "on")] * debt]
        return response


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

    def matches(self, term: str) -> list[QuerySet[Any]]:
        return [self.keys(in_any_case("external_id", term))]

    @admin.display(description=gettext_lazy("amount"))
    def moved(self, transfer: Transfer) -> str:
        return grouped(transfer.amount)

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
