from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext, ngettext_lazy

from escrow import actions, api
from escrow.admin.review import Reviewed, why_in_review
from escrow.crossings import Terms
from escrow.kinds.polls import CrossingPolls, OrderPolls
from escrow.models import Account, BadRow, Crossing, Entry, Feed, Order, Transfer
from escrow.models.offers import in_any_case
from outbox.admin.base import Page, WholeValueSearch, may, permission
from outbox.admin.display import badge, grouped, state_cell, text_column, time_column
from outbox.admin.filters import ChoiceFilter
from outbox.admin.logs import attempts_of
from outbox.core.english import gettext_noop, translated
from outbox.core.leases import from_now
from outbox.engine import reasons
from outbox.errors import OutboxError
from outbox.models import Message
from outbox.transport.urls import without_query

_TONES = {"settled": "good", "answered": "good", "review": "bad"}
_TONES |= dict.fromkeys(["refused", "duplicate", "closed"], "quiet")
# The most flags that a confirmation page lists.
_FLAGS_SHOWN = 20
# Seconds after its due time from which a poll's last answer is no longer news.
_POLL_OVERDUE = 60


class AttentionFilter(ChoiceFilter):
    title = gettext_lazy("attention")
    parameter_name = "attention"
    labels = {"needed": gettext_lazy("Needs attention"), "owed": gettext_lazy("Owed")}

    def narrow(self, rows: Any, choice: str) -> Any:
        every = rows.model.objects
        return rows.filter(pk__in=(every.needing_attention() if choice == "needed" else every.owed()).values("pk"))


class OutcomeFilter(ChoiceFilter):
    title = gettext_lazy("outcome")
    parameter_name = "outcome"
    labels = {"accepted": gettext_lazy("Accepted"), "bounced": gettext_lazy("Bounced")}

    def narrow(self, rows: Any, choice: str) -> Any:
        # With `in`, every version of Django spells it so that SQLite uses the index.
        return rows.filter(accepted__in=[choice == "accepted"])


class AccountFilter(admin.SimpleListFilter):
    """It is shown only on a list that an account's page has linked to."""

    title = gettext_lazy("account")
    parameter_name = "account"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(name, name)] if (name := self.value()) else []

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(pk__in=Crossing.objects.filter(account_name=self.value()).values("pk"))


class _OfferedAdmin(WholeValueSearch, Reviewed):
    list_filter = [AttentionFilter, "state", "remote", "offered_at"]
    search_fields = ["guid", "correlation_id"]
    ordering = ["-offered_at", "-pk"]
    csv_payload_fields = ["offer", "verdict"]
    offered = time_column("offered_at", gettext_lazy("first offered"))

    def matches(self, term: str) -> list[QuerySet[Any]]:
        return [*super().matches(term), self.keys(in_any_case("guid", term))]

    def why(self, row: Any) -> str:
        """Why an undecided row, or an order's verdict, is not moving."""
        return self.because(*reasons.of_row(row))

    def waits_for_staff(self, row: Crossing | Order) -> str:
        waiting = _("Waiting for staff to approve or decline it.")
        return self.because(f"{why_in_review(row)} {waiting}", row.original)

    @admin.display(description=gettext_lazy("state"))
    def state_badge(self, row: Crossing | Order) -> str:
        if isinstance(row, Order) and row.state == Order.State.ANSWERED and not row.accepted:
            return badge("quiet", _("Duplicate") if row.is_duplicate else _("Bounced"))
        return badge(_TONES.get(row.state, "warn"), row.get_state_display())

    @admin.display(description=gettext_lazy("state"))
    def state_cell(self, row: Crossing | Order) -> str:
        return state_cell(self.state_badge(row), self.why(row))

    def row_context(self, request: HttpRequest, row: Any) -> dict[str, Any]:
        return {
            "notice": self.why(row),
            "attempts": attempts_of(request, row),
            "verdict": row.verdict and bytes(row.verdict).decode(),
        }


class CrossingAdmin(_OfferedAdmin):
    list_display = ["guid", "state_cell", "sum", "kind", "account_name", "offered"]
    list_filter = [*_OfferedAdmin.list_filter, AccountFilter]
    list_select_related = ["remote", "message__remote", "original__remote"]
    search_fields = ["guid", "account_name", "correlation_id"]
    search_help_text = gettext_lazy("A whole guid, account or correlation id.")
    empty_text = gettext_lazy("No remote has offered a crossing yet.")
    actions = ["approve", "decline", "retry", "abandon", "dismiss"]
    fields = ["state_badge", "remote", "guid", "account", "kind", "sum", "reason", "repeats"]
    csv_fields = [
        "guid",
        "remote",
        "state",
        "kind",
        "account_name",
        "amount",
        "reason",
        "flag",
        "offered_at",
        "decided_at",
    ]
    csv_payload_fields = ["offer", "claim", "verdict"]

    @admin.display(description=gettext_lazy("account"))
    def account(self, crossing: Crossing) -> str:
        account = Account.objects.filter(name=crossing.account_name, system=False).first()
        return self.link(account, Account, account.pk) if account else crossing.account_name or "-"

    @admin.display(description=gettext_lazy("amount"))
    def sum(self, crossing: Crossing) -> str:
        return "-" if crossing.amount is None else grouped(crossing.amount)

    def why(self, row: Crossing) -> str:
        if row.state == Crossing.State.REVIEW:
            return self.waits_for_staff(row)
        if row.flag:
            return translated(row.flag)
        if row.message and not row.message.finished_at:
            moved = (
                _("Money has moved, and the remote has not heard.")
                if row.transfer_id
                else _("The remote has not heard the verdict yet.")
            )
            sentence, blocker = reasons.of_row(row.message)
            return self.because(f"{moved} {sentence}", blocker or row.message)
        if row.message and row.message.state == Message.State.DISCARDED:
            return _("Its verdict was abandoned, so the remote has not heard it.")
        if row.is_duplicate:
            return self.because(_("It moved nothing, and got the verdict of another remote's crossing."), row.original)
        if row.decided_at or row.state == Crossing.State.CLOSED:
            return ""
        return super().why(row)

    def row_context(self, request: HttpRequest, row: Crossing) -> dict[str, Any]:
        buttons = {"approve": _("Approve"), "decline": _("Decline")} if row.state == Crossing.State.REVIEW else {}
        if row.message and not row.message.finished_at and not row.message.is_in_flight:
            buttons["retry"] = _("Send the verdict now")
        if row.message and row.message.state == Message.State.PARKED:
            buttons["abandon"] = _("Abandon the verdict")
        return super().row_context(request, row) | {
            "buttons": buttons | ({"dismiss": _("Dismiss the flag")} if row.flag else {}),
            "transfer_link": row.transfer and self.link(row.transfer, Transfer, row.transfer_id),
            "message_link": row.message and self.link(row.message.get_state_display(), Message, row.message_id),
            "verdict_attempts": row.message and attempts_of(request, row.message),
        }

    @admin.action(description=gettext_lazy("Dismiss the flag"), permissions=["review"])
    def dismiss(self, request: HttpRequest, rows: QuerySet[Crossing]) -> HttpResponse:
        flags = dict(rows.exclude(flag="").order_by("pk").values_list("pk", "flag"))
        said = [*map(translated, dict.fromkeys(flags.values()))]
        rest = len(said[_FLAGS_SHOWN:])
        more = (
            [ngettext("There is %(count)s more.", "There are %(count)s more.", rest) % {"count": grouped(rest)}]
            if rest
            else []
        )
        effect = " ".join(
            [*said[:_FLAGS_SHOWN], *more, _("One that is offered on other terms again is flagged again.")]
        )
        return self.confirm_change(
            request,
            rows.exclude(flag=""),
            actions.dismiss_shown,
            question=ngettext_lazy(
                "Dismiss the flag of %(count)s crossing?", "Dismiss the flags of %(count)s crossings?", "count"
            ),
            effect=effect,
            done=ngettext_lazy("%(count)s flag was dismissed.", "%(count)s flags were dismissed.", "count"),
            shown=flags,
        )

    @admin.action(description=gettext_lazy("Send the verdict now"), permissions=["review"])
    def retry(self, request: HttpRequest, rows: QuerySet[Crossing]) -> HttpResponse:
        unheard = rows.filter(message__in=Message.objects.retryable().not_in_flight())
        effect = _("No money moves. A parked verdict gets all of its attempts again.")
        return self.confirm_change(
            request,
            unheard,
            actions.retry_verdicts,
            question=ngettext_lazy(
                "Send the verdict of %(count)s crossing now?", "Send the verdicts of %(count)s crossings now?", "count"
            ),
            effect=effect,
            done=ngettext_lazy("%(count)s verdict is due now.", "%(count)s verdicts are due now.", "count"),
            audited="message",
        )

    @admin.action(description=gettext_lazy("Abandon the verdict"), permissions=["review"])
    def abandon(self, request: HttpRequest, rows: QuerySet[Crossing]) -> HttpResponse | None:
        if not (row := self.only_one(request, rows)):
            return None
        parked = rows.filter(message__state=Message.State.PARKED)

        def act(reason: str) -> str:
            if not api.abandon_verdict(row, actor=request.user, reason=reason):
                raise OutboxError(gettext_noop("Only a parked verdict can be abandoned."))
            return _("The verdict is abandoned.")

        moved = _("The money has moved, and stays moved.") if row.transfer_id else _("No money has moved.")
        effect = _("Do this once the remote has dropped the crossing. It is told again only if it offers it again.")
        question = _("Abandon the verdict on the %(terms)s?") % {"terms": translated(Terms.of(row))}
        return self.confirmed(request, parked, act, question=question, effect=f"{moved} {effect}", needs_reason=True)


class OrderAdmin(_OfferedAdmin):
    list_display = ["guid", "state_cell", "status", "buyer", "remote", "offered"]
    list_filter = [AttentionFilter, OutcomeFilter, "state", "remote", "offered_at"]
    list_select_related = ["remote", "original__remote"]
    search_help_text = gettext_lazy("A whole guid, buyer, account or correlation id.")
    empty_text = gettext_lazy("No remote has offered an order yet.")
    csv_fields = [
        "guid",
        "remote",
        "state",
        "buyer",
        "status",
        "accepted",
        "detail",
        "last_error",
        "offered_at",
        "decided_at",
    ]
    actions = ["approve", "decline", "retry"]
    fields = ["state_badge", "remote", "guid", "buyer", "status", "accepted"]

    def matches(self, term: str) -> list[QuerySet[Any]]:
        charged = Entry.objects.filter(account__name=term, account__system=False).values("transfer__order")
        return [*super().matches(term), self.keys(in_any_case("buyer", term)), charged]

    def why(self, row: Order) -> str:
        if row.state == Order.State.REVIEW:
            return self.waits_for_staff(row)
        if row.state in {Order.State.OFFERED, Order.State.DECIDED}:
            return super().why(row)
        repeated = _("Its handler did not run. It got the verdict of another remote's order.")
        return self.because(repeated, row.original) if row.is_duplicate else translated(row.detail)

    def row_context(self, request: HttpRequest, row: Order) -> dict[str, Any]:
        transfers = row.transfers.select_related("payer", "payee").order_by("pk")
        buttons = {"approve": _("Approve"), "decline": _("Decline")} if row.state == Order.State.REVIEW else {}
        if Order.objects.retryable().filter(pk=row.pk).exists():
            buttons["retry"] = _("Retry now")
        return super().row_context(request, row) | {
            "buttons": buttons,
            "transfers": [(transfer, self.link(transfer, Transfer, transfer.pk)) for transfer in transfers],
        }

    has_retry_permission = permission("retry_order")

    @admin.action(description=gettext_lazy("Retry now"), permissions=["retry"])
    def retry(self, request: HttpRequest, rows: Any) -> HttpResponse:
        effect = _("A handler runs again only if the remote still offers the order. A verdict is sent again.")
        return self.confirm_change(
            request,
            rows.retryable(),
            actions.retry_orders,
            question=ngettext_lazy("Retry %(count)s order?", "Retry %(count)s orders?", "count"),
            effect=effect,
            done=ngettext_lazy("%(count)s order is due now.", "%(count)s orders are due now.", "count"),
        )


class FeedAdmin(Page):
    list_display = ["remote", "shown_path", "health", "polled", "error"]
    list_display_links = None
    list_select_related = ["remote"]
    fields = list_display
    empty_text = gettext_lazy("Nothing has been polled yet. Name a remote in the escrow settings.")
    polled = time_column("polled_at", gettext_lazy("last polled"))
    error = text_column("last_error", gettext_lazy("last error"))

    @admin.display(description=gettext_lazy("path"), ordering="path")
    def shown_path(self, feed: Feed) -> str:
        return without_query(feed.path)

    @admin.display(description=gettext_lazy("state"))
    def health(self, feed: Feed) -> str:
        source = (CrossingPolls().sources() | OrderPolls().sources()).get((feed.remote.name, feed.path))
        if stopped := reasons.of_remote(feed.remote):
            return state_cell(badge("quiet", _("Not polled")), stopped)
        if source is None:
            return state_cell(badge("quiet", _("Not polled")), _("No setting or order handler names it any more."))
        if feed.last_error:
            return badge("bad", _("Failing"))
        if feed.remote.is_waiting:
            return state_cell(badge("warn", _("Waiting")), reasons.of_row(feed)[0])
        if feed.polled_at is None or (feed.due_at and feed.due_at < from_now(-_POLL_OVERDUE)):
            return badge("warn", _("Not polled lately"))
        if feed.is_missing:
            why = _("The remote answers 404: it does not have this feature yet, or the path is wrong.")
            return state_cell(badge("quiet", _("Not found")), why)
        return badge("good", _("Answering"))


class BadRowAdmin(Page):
    list_display = ["shown_problem", "feed", "seen", "dismissed"]
    list_filter = ["dismissed", "feed__remote", "seen_at"]
    list_select_related = ["feed__remote"]
    ordering = ["-pk"]
    actions = ["dismiss"]
    empty_text = gettext_lazy("Every row that was offered could be read.")
    csv_payload_fields = ["text"]
    seen = time_column("seen_at", gettext_lazy("first seen"))
    shown_problem = text_column("problem", gettext_lazy("problem"))
    has_review_permission = permission("review_crossing")

    def row_context(self, request: HttpRequest, row: BadRow) -> dict[str, Any]:
        if row.dismissed:
            return {"notice": _("It has been dismissed.")}
        return {"notice": _("It gets no answer until the remote fixes it."), "buttons": {"dismiss": _("Dismiss")}}

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        return [*self.list_display, *(["text"] if may(request, "view_payload") else [])]

    @admin.action(description=gettext_lazy("Dismiss"), permissions=["review"])
    def dismiss(self, request: HttpRequest, rows: QuerySet[BadRow]) -> HttpResponse:
        effect = _("The same row is not shown again.")
        return self.confirm_change(
            request,
            rows.filter(dismissed=False),
            actions.dismiss,
            question=ngettext_lazy("Dismiss %(count)s bad row?", "Dismiss %(count)s bad rows?", "count"),
            effect=effect,
            done=ngettext_lazy("%(count)s bad row was dismissed.", "%(count)s bad rows were dismissed.", "count"),
        )
