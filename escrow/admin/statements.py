"""An account's statement, on its page and as a CSV file."""

from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import admin
from django.db.models import F, Q, Sum, Window
from django.db.models.functions import Coalesce
from django.http import HttpRequest, StreamingHttpResponse
from django.utils import timezone
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from escrow.models import Account, Entry
from escrow.values import exact_cents, to_units
from outbox.admin import export
from outbox.admin.base import Page, may
from outbox.models import AuditEntry


class PeriodForm(forms.Form):
    since = forms.DateField(label=gettext_lazy("First day"), required=False, widget=forms.DateInput({"type": "date"}))
    until = forms.DateField(label=gettext_lazy("Last day"), required=False, widget=forms.DateInput({"type": "date"}))

    def clean(self) -> None:
        since, until = self.cleaned_data.get("since"), self.cleaned_data.get("until")
        if any(day and not 1970 <= day.year < 9999 for day in (since, until)):
            raise forms.ValidationError(_("The year must be from 1970 to 9998."))
        if since and until and since > until:
            raise forms.ValidationError(_("The first day is after the last."))


def correctors(request: HttpRequest, account: Account) -> dict[int, str]:
    """Who posted each of an account's corrections, by the transfer's primary key."""
    if not may(request, "view_auditentry"):
        return {}
    audited = AuditEntry.objects.about(account).filter(action="corrected")
    return {detail.get("transfer"): actor for detail, actor in audited.values_list("detail", "actor")}


def balances(account: Account, entries: Sequence[Entry]) -> list[int]:
    """The balance in cents after each of a run of entries, newest first."""
    if not (account.system and entries):
        return [entry.balance_cents or 0 for entry in entries]
    later = account.entries.filter(pk__gt=entries[0].pk).aggregate(cents=Sum("cents", default=0))["cents"]
    after = [exact_cents(account.balance) - later]
    for entry in entries[:-1]:
        after.append(after[-1] - entry.cents)
    return after


def as_csv(
    page: Page, request: HttpRequest, account: Account, since: date | None, until: date | None
) -> StreamingHttpResponse:
    """The lines of these days in the user's time zone, oldest first."""
    before = Q(transfer__created_at__lt=_start_of(since)) if since else Q(pk=None)
    entries: Any = account.entries.exclude(before).select_related("transfer__payer", "transfer__payee").order_by("pk")
    if until:
        entries = entries.filter(transfer__created_at__lt=_start_of(until + timedelta(days=1)))
    if account.system:
        opening = account.entries.filter(before).aggregate(cents=Sum("cents", default=0))["cents"]
        entries = entries.annotate(running=Window(Sum("cents"), order_by=F("pk").asc()) + opening)
    else:
        entries = entries.annotate(running=Coalesce("wallet_cents", "cents_after"))
    posted_by = correctors(request, account)
    columns: dict[str, Any] = {
        _("Posted"): lambda entry: entry.transfer.created_at,
        _("Transfer"): lambda entry: entry.transfer,
        _("Other account"): lambda entry: entry.transfer.payer if entry.cents > 0 else entry.transfer.payee,
        _("Reason"): lambda entry: entry.transfer.reason,
        _("Posted by"): lambda entry: posted_by.get(entry.transfer_id),
        _("Amount"): lambda entry: entry.amount,
        _("Balance"): lambda entry: to_units(int(entry.running)),
    }
    response = export.as_csv(page, entries, [admin.display(description=name)(read) for name, read in columns.items()])
    response["Content-Disposition"] = f'attachment; filename="statement-{account.pk}.csv"'
    return response


def _start_of(day: date) -> datetime:
    return datetime.combine(day, time(), timezone.get_current_timezone() if settings.USE_TZ else None)
