from collections.abc import Callable, Iterable
from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from escrow import api
from escrow.crossings import Terms, ahead_of
from escrow.models import Account, BadRow, Crossing, Feed, Order, Transfer
from outbox.admin.base import Page, WholeValueSearch, may, permission
from outbox.admin.display import badge, grouped, standing, time_column
from outbox.admin.filters import ChoiceFilter
from outbox.admin.logs import attempts_of
from outbox.core.times import moment
from outbox.engine import reasons
from outbox.errors import OutboxError
from outbox.models import Message

_TONES = {"settled": "good", "answered": "good", "review": "bad", "refused": "quiet", "closed": "quiet"}


class AttentionFilter(ChoiceFilter):
    title = gettext_lazy("attention")
    parameter_name = "attention"
    labels = {"needed": gettext_lazy("Needs attention"), "owed": gettext_lazy("Owed")}

    def narrow(self, rows: Any, choice: str) -> Any:
        every = rows.model.objects
        return rows.filter(pk__in=(every.needing_attention() if choice == "needed" else every.owed()).values("pk"))


class _Steered(Page):
    def steer(
        self, request: HttpRequest, rows: QuerySet[Any], change: Callable[..., int], question: str, effect: str
    ) -> HttpResponse:
        """`question` has a place for the number of rows, and `change` returns how many it changed."""

        def act(reason: str) -> str:
            count = change(rows, actor=request.user, reason=reason)
            return ngettext("%s was changed.", "%s were changed.", count) % grouped(count)

        count = rows.count()
        name = self.opts.verbose_name if count == 1 else self.opts.verbose_name_plural
        return self.confirmed(request, rows, act, question=question % f"{grouped(count)} {name}", effect=effect)

    has_review_permission = permission("review_crossing")


class _OfferedAdmin(WholeValueSearch, _Steered):
    list_filter = [AttentionFilter, "state", "remote", "offered_at"]
    search_fields = ["guid", "correlation_id"]
    ordering = ["-offered_at", "-pk"]
    csv_payload_fields = ["offer", "verdict"]
    offered = time_column("offered_at", gettext_lazy("first offered"))

    def why(self, row: Any) -> str:
        """Why an undecided row, or an order's verdict, is not moving."""
        if row.is_in_flight:
            return _("Being worked on now.")
        if stopped := reasons.of_remote(row.remote):
            return self.because(stopped, row.remote)
        error = row.last_error.rstrip(".")
        if row.due_at and row.due_at > timezone.now() and error:
            return _("Backing off until %(time)s after: %(error)s.") % {"time": moment(row.due_at), "error": error}
        if not row.due_at:
            text = _("Waiting to be offered again after: %(error)s.") if error else _("Waiting to be offered again.")
            return self.because(text % {"error": error}, row.remote)
        if earlier := self.earlier(row):
            return self.because(_("Behind an earlier crossing of its account."), earlier)
        return _("Due, and waiting its turn.")

    def earlier(self, row: Any) -> Crossing | None:
        return None

    @admin.display(description=gettext_lazy("state"))
    def state_badge(self, row: Crossing | Order) -> str:
        return badge(_TONES.get(row.state, "warn"), row.get_state_display())

    @admin.display(description=gettext_lazy("state"))
    def standing(self, row: Crossing | Order) -> str:
        return standing(self.state_badge(row), self.why(row))

    def story(self, request: HttpRequest, row: Any) -> dict[str, Any]:
        return {
            "notice": self.why(row),
            "attempts": attempts_of(request, row),
            "verdict": row.verdict and bytes(row.verdict).decode(),
        }


class CrossingAdmin(_OfferedAdmin):
    list_display = ["guid", "standing", "sum", "kind", "account_name", "offered"]
    list_select_related = ["remote", "message__remote"]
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

    def earlier(self, row: Crossing) -> Crossing | None:
        return ahead_of(row)

    @admin.display(description=gettext_lazy("amount"))
    def sum(self, crossing: Crossing) -> str:
        return "-" if crossing.amount is None else f"{crossing.amount:,}"

    def why(self, row: Crossing) -> str:
        if row.flag:
            return row.flag
        if row.state == Crossing.State.REVIEW:
            return _("Waiting for staff to approve or decline it.")
        if row.message and not row.message.finished_at:
            moved = _("Money has moved, and the remote has not heard.") if row.transfer_id else _("Not heard yet.")
            sentence, blocker = reasons.of_row(row.message)
            return self.because(f"{moved} {sentence}", blocker or row.message)
        if row.message and row.message.state == Message.State.DISCARDED:
            return _("Its verdict was abandoned, so the remote has not heard it.")
        return "" if row.decided_at or row.state == Crossing.State.CLOSED else super().why(row)

    def story(self, request: HttpRequest, row: Crossing) -> dict[str, Any]:
        buttons = {"approve": _("Approve"), "decline": _("Decline")} if row.state == Crossing.State.REVIEW else {}
        if row.message and not row.message.finished_at and not row.message.is_in_flight:
            buttons["retry"] = _("Send the verdict now")
        if row.message and row.message.state == Message.State.PARKED:
            buttons["abandon"] = _("Abandon the verdict")
        return super().story(request, row) | {
            "buttons": buttons | ({"dismiss": _("Dismiss the flag")} if row.flag else {}),
            "transfer_link": row.transfer and self.link(row.transfer, Transfer, row.transfer_id),
            "message_link": row.message and self.link(row.message.get_state_display(), Message, row.message_id),
            "verdict_attempts": row.message and attempts_of(request, row.message),
        }

    def _review(
        self, request: HttpRequest, rows: QuerySet[Crossing], decide: Callable[..., bool], question: str, effect: str
    ) -> HttpResponse | None:
        # Over a whole filter, a crossing that arrived after the question would be decided unseen.
        if request.POST.get("select_across") == "1":
            self.message_user(request, _("Choose each crossing that you have reviewed."), messages.ERROR)
            return None
        waiting = rows.filter(state=Crossing.State.REVIEW)
        terms = "; ".join(str(Terms.of(row)) for row in waiting) or _("None is waiting for review")

        def each(rows: Iterable[Crossing], **who: Any) -> int:
            return sum(decide(row, **who) for row in rows)

        return self.steer(request, waiting, each, question, f"{terms}. {effect}")

    @admin.action(description=gettext_lazy("Approve"), permissions=["review"])
    def approve(self, request: HttpRequest, rows: QuerySet[Crossing]) -> HttpResponse | None:
        effect = _("Each is claimed again, and money moves only if the remote still holds it on these terms.")
        return self._review(request, rows, api.approve, _("Approve %s?"), effect)

    @admin.action(description=gettext_lazy("Decline"), permissions=["review"])
    def decline(self, request: HttpRequest, rows: QuerySet[Crossing]) -> HttpResponse | None:
        effect = _("No money moves, and the remote is told so. This cannot be undone.")
        return self._review(request, rows, api.decline, _("Decline %s?"), effect)

    @admin.action(description=gettext_lazy("Dismiss the flag"), permissions=["review"])
    def dismiss(self, request: HttpRequest, rows: QuerySet[Crossing]) -> HttpResponse:
        effect = _("A flag returns if such an offer does.")
        return self.steer(request, rows.exclude(flag=""), api.dismiss, _("Dismiss the flag of %s?"), effect)

    @admin.action(description=gettext_lazy("Send the verdict now"), permissions=["review"])
    def retry(self, request: HttpRequest, rows: QuerySet[Crossing]) -> HttpResponse:
        unheard = rows.filter(message__in=Message.objects.owed().not_in_flight())
        effect = _("No money moves. A parked verdict gets all of its attempts again.")
        return self.steer(request, unheard, api.retry_verdicts, _("Send the verdict of %s now?"), effect)

    @admin.action(description=gettext_lazy("Abandon the verdict"), permissions=["review"])
    def abandon(self, request: HttpRequest, rows: QuerySet[Crossing]) -> HttpResponse | None:
        if not (row := self.only_one(request, rows)):
            return None

        def act(reason: str) -> str:
            if not api.abandon_verdict(row, actor=request.user, reason=reason):
                raise OutboxError(_("Only a parked verdict can be abandoned."))
            return _("The verdict is abandoned.")

        moved = _("The money has moved, and stays moved.") if row.transfer_id else _("No money has moved.")
        effect = _("Do this once the remote has dropped the crossing. It is told again only if it offers it again.")
        question = _("Abandon the verdict on the %s?") % Terms.of(row)
        return self.confirmed(request, rows, act, question=question, effect=f"{moved} {effect}", needs_reason=True)


class OrderAdmin(_OfferedAdmin):
    list_display = ["guid", "standing", "status", "remote", "offered"]
    list_select_related = ["remote"]
    search_help_text = gettext_lazy("A whole guid or correlation id.")
    empty_text = gettext_lazy("No remote has offered an order yet.")
    csv_fields = ["guid", "remote", "state", "status", "accepted", "last_error", "offered_at", "decided_at"]
    actions = ["retry"]
    fields = ["state_badge", "remote", "guid", "status", "accepted"]

    def why(self, row: Order) -> str:
        return super().why(row) if row.state in {Order.State.OFFERED, Order.State.DECIDED} else ""

    def story(self, request: HttpRequest, row: Order) -> dict[str, Any]:
        transfers = row.transfers.select_related("payer", "payee").order_by("pk")
        return super().story(request, row) | {
            "buttons": {"retry": _("Retry now")} if self.why(row) else {},
            "transfers": [(transfer, self.link(transfer, Transfer, transfer.pk)) for transfer in transfers],
        }

    has_retry_permission = permission("retry_order")

    @admin.action(description=gettext_lazy("Retry now"), permissions=["retry"])
    def retry(self, request: HttpRequest, rows: Any) -> HttpResponse:
        effect = _("A handler runs again only if the remote still offers the order. A verdict is sent again.")
        return self.steer(request, rows.owed().not_in_flight(), api.retry_orders, _("Retry %s?"), effect)


class FeedAdmin(Page):
    list_display = ["remote", "path", "health", "polled", "last_error"]
    list_display_links = None
    list_select_related = ["remote"]
    fields = list_display
    empty_text = gettext_lazy("Nothing has been polled yet. Name a remote in the escrow settings.")
    polled = time_column("polled_at", gettext_lazy("last polled"))

    @admin.display(description=gettext_lazy("state"))
    def health(self, feed: Feed) -> str:
        return badge("bad", _("Failing")) if feed.last_error else badge("good", _("Answering"))


class BadRowAdmin(_Steered):
    list_display = ["problem", "feed", "seen", "dismissed"]
    list_filter = ["dismissed", "feed__remote", "seen_at"]
    list_select_related = ["feed__remote"]
    ordering = ["-pk"]
    actions = ["dismiss"]
    empty_text = gettext_lazy("Every row that was offered could be read.")
    csv_payload_fields = ["text"]
    seen = time_column("seen_at", gettext_lazy("first seen"))

    def story(self, request: HttpRequest, row: BadRow) -> dict[str, Any]:
        if row.dismissed:
            return {"notice": _("It has been dismissed.")}
        return {"notice": _("It gets no answer until the remote mends it."), "buttons": {"dismiss": _("Dismiss")}}

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        return [*self.list_display, *(["text"] if may(request, "view_payload") else [])]

    @admin.action(description=gettext_lazy("Dismiss"), permissions=["review"])
    def dismiss(self, request: HttpRequest, rows: QuerySet[BadRow]) -> HttpResponse:
        effect = _("The same row is not shown again.")
        return self.steer(request, rows.filter(dismissed=False), api.dismiss, _("Dismiss %s?"), effect)
