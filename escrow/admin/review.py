"""Approving and declining crossings and orders, on exactly what staff were shown."""

from collections.abc import Callable
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html, format_html_join
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext_lazy

from escrow import actions, api
from escrow.crossings import Terms, exceeds_exposure, exposure, same_original, why_held
from escrow.kinds.crossings import why_unpolled
from escrow.models import Crossing, Order
from escrow.orders import refusal_for, repeats_original
from escrow.values import to_units
from outbox.admin.actions import counted
from outbox.admin.base import TIMELINE, Page, permission
from outbox.admin.display import grouped
from outbox.core.english import translated
from outbox.core.times import moment
from outbox.models import AuditEntry

# The states in which a crossing can be repeated, as they are written inside a sentence.
_STATES = {"settled": gettext_lazy("settled"), "refused": gettext_lazy("refused")}


class Changed(Exception):
    """Raised by an action that finds, under its lock, that what it showed has changed. It then asks again."""


def why_in_review(row: Crossing | Order) -> str:
    """Why a row is in review."""
    if row.original is None:
        assert isinstance(row, Crossing)
        return translated(row.flag) or why_held(row)
    if isinstance(row.original, Crossing):
        state = _STATES.get(row.original.state) or row.original.get_state_display()
        outcome = f"{state}, {translated(Terms.of(row.original))}"
    else:
        same, different = _("%(status)s, with the same offer"), _("%(status)s, with a different offer")
        outcome = (same if row.original.offer == row.offer else different) % {"status": row.original.status}
    text = _("Its guid was decided under %(remote)s (%(outcome)s), which may be the same service by another name.")
    return text % {"remote": row.original.remote, "outcome": outcome}


def _if_approved(row: Crossing | Order) -> list[str]:
    if isinstance(row, Order):
        return [_("Approve it only if it is a different order: its handler will run, and may charge, a second time.")]
    said = [_("Approve it only if it is a different crossing: its money moves as well.")] if row.original else []
    if exceeds_exposure(row):
        if row.held_for != Crossing.ReviewReason.EXPOSURE:
            said.append(str(Crossing.ReviewReason.EXPOSURE.label))
        said.append(_("Without it, the exposure is %(count)s.") % {"count": grouped(to_units(exposure(row.remote)))})
    if stopped := why_unpolled(row):
        said += [stopped, _("It cannot settle until that changes.")]
    return said


def _if_declined(row: Crossing | Order) -> list[str]:
    if repeats_original(row) if isinstance(row, Order) else same_original(row):
        return [_("Decline it if it is the same one: the remote is told that first verdict again.")]
    if isinstance(row, Order):
        status = refusal_for(row)
        return [
            _("The remote is told %(status)r.") % {"status": status}
            if status
            else _("It cannot be declined: its handler has no refusals.")
        ]
    return [_("The remote is told that it is declined.")]


def _why_not_in_review(row: Crossing | Order) -> str:
    facts = {"guid": row.guid, "state": row.get_state_display()}
    last = AuditEntry.objects.about(row).filter(action__in=["approved", "declined"]).order_by("pk").last()
    if last is None:
        return _("%(guid)s is not in review. Its state is: %(state)s.") % facts
    approved = _("%(actor)s approved %(guid)s first, at %(time)s. Its state is: %(state)s.")
    declined = _("%(actor)s declined %(guid)s first, at %(time)s. Its state is: %(state)s.")
    return (approved if last.action == "approved" else declined) % (
        facts | {"actor": last.actor, "time": moment(last.at)}
    )


class Reviewed(Page):
    has_review_permission = permission("review_crossing")

    def _review(
        self,
        request: HttpRequest,
        rows: QuerySet[Any],
        decide: Callable[..., bool],
        question: Any,
        outcome: Callable[[Any], list[str]],
        effect: str,
        done: Any,
    ) -> HttpResponse | None:
        if request.POST.get("select_across") == "1":
            text = _("Choose each %(row)s that you have reviewed.") % {"row": self.opts.verbose_name}
            self.message_user(request, text, messages.ERROR)
            return None
        decided: list[int] = vars(request).setdefault("escrow_decided", [])
        waiting = rows.filter(state="review")
        seen = list(waiting.select_related("remote", "original__remote").order_by("pk"))

        # The list's filter may no longer match a row that has left review, so the chosen keys are used.
        chosen = self.model._default_manager.filter(pk__in=request.POST.getlist(ACTION_CHECKBOX_NAME)[:TIMELINE])
        for gone in chosen.exclude(state="review").exclude(pk__in=decided).order_by("pk"):
            self.message_user(request, _why_not_in_review(gone), messages.WARNING)

        def said(mine: list[Any]) -> str:
            return f"{counted(done, len(mine))} ({', '.join(row.guid for row in mine)})"

        def act(reason: str) -> str:
            mine = [row.pk for row in seen if decide(row, actor=request.user, reason=reason)]
            if len(mine) == len(seen):
                return said(seen)
            if mine:
                self.message_user(request, said([row for row in seen if row.pk in mine]), messages.SUCCESS)
            decided.extend(mine)
            raise Changed

        def line(row: Crossing | Order) -> tuple[object, ...]:
            name = translated(Terms.of(row)) if isinstance(row, Crossing) else row.guid
            return name, row.remote, " ".join([why_in_review(row), *outcome(row)])

        lines = format_html_join("", "<strong>{}</strong> ({})<br>{}<br><br>", map(line, seen))
        try:
            return self.confirmed(
                request,
                waiting.filter(pk__in=[row.pk for row in seen]),
                act,
                question=lambda count: counted(question, count),
                effect=format_html("{}{}", lines, effect),
                shown=[actions.under_review(row) for row in seen],
                explains=False,
            )
        except Changed:
            return self._review(request, rows, decide, question, outcome, effect, done)

    @admin.action(description=gettext_lazy("Approve"), permissions=["review"])
    def approve(self, request: HttpRequest, rows: QuerySet[Any]) -> HttpResponse | None:
        effect = _("Each is claimed again, and money moves only if the remote still has it on these terms.")
        question = ngettext_lazy("Approve %(count)s crossing?", "Approve %(count)s crossings?", "count")
        done = ngettext_lazy("Approved %(count)s crossing.", "Approved %(count)s crossings.", "count")
        if self.model is Order:
            effect = _("A handler runs only if the remote still offers the order.")
            question = ngettext_lazy("Approve %(count)s order?", "Approve %(count)s orders?", "count")
            done = ngettext_lazy("Approved %(count)s order.", "Approved %(count)s orders.", "count")
        return self._review(request, rows, api.approve, question, _if_approved, effect, done)

    @admin.action(description=gettext_lazy("Decline"), permissions=["review"])
    def decline(self, request: HttpRequest, rows: QuerySet[Any]) -> HttpResponse | None:
        effect = _("No money moves. This cannot be undone.")
        question = ngettext_lazy("Decline %(count)s crossing?", "Decline %(count)s crossings?", "count")
        done = ngettext_lazy("Declined %(count)s crossing.", "Declined %(count)s crossings.", "count")
        if self.model is Order:
            question = ngettext_lazy("Decline %(count)s order?", "Decline %(count)s orders?", "count")
            done = ngettext_lazy("Declined %(count)s order.", "Declined %(count)s orders.", "count")
        return self._review(request, rows, api.decline, question, _if_declined, effect, done)
