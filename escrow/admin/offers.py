from collections.abc import Callable
from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from escrow import steering
from escrow.crossings import Terms
from escrow.models import BadRow, Crossing, Feed, Order, Transfer
from outbox.admin import messages as message_pages
from outbox.admin.base import Page, WholeValueSearch, badge, may, moment, standing, time_column
from outbox.admin.logs import attempts_of
from outbox.models import Message, Remote

_TONES = {"settled": "good", "answered": "good", "review": "bad", "refused": "quiet", "closed": "quiet"}


class AttentionFilter(admin.SimpleListFilter):
    title = gettext_lazy("attention")
    parameter_name = "attention"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("needed", _("Needs attention")), ("owed", _("Owed"))]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return {"needed": queryset.needing_attention, "owed": queryset.owed}.get(self.value() or "", queryset.all)()


class _Steered(Page):
    def each(
        self, request: HttpRequest, rows: QuerySet[Any], steer: Callable[..., bool], question: str, effect: str
    ) -> HttpResponse:
        def act(reason: str) -> str:
            count = sum(steer(row, actor=request.user, reason=reason) for row in rows)
            return ngettext("%d was changed.", "%d were changed.", count) % count

        return self.confirmed(request, rows, act, question=question, effect=effect)

    def has_review_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("escrow.review_crossing")


class _OfferedAdmin(WholeValueSearch, _Steered):
    list_filter = [AttentionFilter, "state", "remote", "offered_at"]
    search_fields = ["guid"]
    ordering = ["-pk"]
    offered = time_column("offered_at", gettext_lazy("first offered"))

    def why(self, row: Any) -> str:
        """Why an undecided row, or an order's verdict, is not moving."""
        if row.is_in_flight:
            return _("Being worked on now.")
        if row.remote.mode != Remote.Mode.ACTIVE:
            return _("Its remote is not active.")
        error = row.last_error.rstrip(".")
        if row.due_at and error:
            return _("Backing off until %(time)s after: %(error)s.") % {"time": moment(row.due_at), "error": error}
        if error:
            return _("Waiting to be offered again after: %(error)s.") % {"error": error}
        return _("Due, and waiting its turn.")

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
            "may_view_payload": may(request, "view_payload"),
        }


class CrossingAdmin(_OfferedAdmin):
    list_display = ["guid", "standing", "sum", "kind", "account_name", "offered"]
    list_select_related = ["remote", "message__remote"]
    search_fields = ["guid", "account_name"]
    search_help_text = gettext_lazy("A whole guid or account.")
    actions = ["approve", "decline", "dismiss"]
    fields = ["state_badge", "remote", "guid", "account_name", "kind", "sum", "reason", "repeats"]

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
            return f"{moved} {message_pages.why(row.message)}"
        return "" if row.decided_at or row.state == Crossing.State.CLOSED else super().why(row)

    def story(self, request: HttpRequest, row: Crossing) -> dict[str, Any]:
        buttons = {"approve": _("Approve"), "decline": _("Decline")} if row.state == Crossing.State.REVIEW else {}
        return super().story(request, row) | {
            "buttons": buttons | ({"dismiss": _("Dismiss the flag")} if row.flag else {}),
            "transfer_link": row.transfer and self.link(row.transfer, Transfer, row.transfer_id),
            "message_link": row.message and self.link(row.message.get_state_display(), Message, row.message_id),
            "verdict_attempts": row.message and attempts_of(request, row.message),
        }

    def _review(
        self, request: HttpRequest, rows: QuerySet[Crossing], steer: Callable[..., bool], question: str, effect: str
    ) -> HttpResponse | None:
        # Over a whole filter, a crossing that arrived after the question would be decided unseen.
        if request.POST.get("select_across") == "1":
            self.message_user(request, _("Choose each crossing that you have reviewed."), "error")
            return None
        waiting = rows.filter(state=Crossing.State.REVIEW)
        terms = "; ".join(str(Terms.of(row)) for row in waiting) or _("None is waiting for review")
        return self.each(request, waiting, steer, question % waiting.count(), f"{terms}. {effect}")

    @admin.action(description=gettext_lazy("Approve"), permissions=["review"])
    def approve(self, request: HttpRequest, rows: QuerySet[Crossing]) -> HttpResponse | None:
        effect = _("Each is claimed again, and money moves only if the remote still holds it on these terms.")
        return self._review(request, rows, steering.approve, _("Approve %d?"), effect)

    @admin.action(description=gettext_lazy("Decline"), permissions=["review"])
    def decline(self, request: HttpRequest, rows: QuerySet[Crossing]) -> HttpResponse | None:
        effect = _("No money moves, and the remote is told so. This cannot be undone.")
        return self._review(request, rows, steering.decline, _("Decline %d?"), effect)

    @admin.action(description=gettext_lazy("Dismiss the flag"), permissions=["review"])
    def dismiss(self, request: HttpRequest, rows: QuerySet[Crossing]) -> HttpResponse:
        question = _("Dismiss the flags of %d?") % rows.exclude(flag="").count()
        return self.each(request, rows, steering.dismiss, question, _("A flag returns if such an offer does."))


class OrderAdmin(_OfferedAdmin):
    list_display = ["guid", "standing", "status", "remote", "offered"]
    list_select_related = ["remote"]
    search_help_text = gettext_lazy("A whole guid.")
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

    def has_retry_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("escrow.retry_order")

    @admin.action(description=gettext_lazy("Retry now"), permissions=["retry"])
    def retry(self, request: HttpRequest, rows: Any) -> HttpResponse:
        effect = _("A handler runs again only if the remote still offers the order. A verdict is sent again.")
        return self.each(request, rows, steering.retry_order, _("Retry %d?") % rows.owed().count(), effect)


class FeedAdmin(Page):
    list_display = ["remote", "path", "health", "polled", "last_error"]
    list_display_links = None
    list_select_related = ["remote"]
    fields = list_display
    polled = time_column("polled_at", gettext_lazy("last polled"))

    @admin.display(description=gettext_lazy("state"))
    def health(self, feed: Feed) -> str:
        return badge("bad", _("Failing")) if feed.last_error else badge("good", _("Answering"))


class BadRowAdmin(_Steered):
    list_display = ["problem", "feed", "seen", "dismissed"]
    list_filter = ["dismissed"]
    list_select_related = ["feed__remote"]
    ordering = ["-pk"]
    actions = ["dismiss"]
    seen = time_column("seen_at", gettext_lazy("first seen"))

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        return [*self.list_display, *(["text"] if may(request, "view_payload") else [])]

    @admin.action(description=gettext_lazy("Dismiss"), permissions=["review"])
    def dismiss(self, request: HttpRequest, rows: QuerySet[BadRow]) -> HttpResponse:
        question = _("Dismiss %d?") % rows.filter(dismissed=False).count()
        return self.each(request, rows, steering.dismiss, question, _("The same row is not shown again."))
