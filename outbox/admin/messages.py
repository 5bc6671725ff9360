import contextlib
import json
import uuid
from typing import Any

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from outbox import api
from outbox.admin.base import Page, badge, may, moment, standing, time_column
from outbox.admin.logs import attempts_of
from outbox.models import Attempt, Message, Remote

_TONES = {"pending": "warn", "delivered": "good", "parked": "bad", "discarded": "quiet"}
MAX_SHOWN = 100_000


def why(message: Message) -> str:
    """Why an owed message is not moving, in a sentence."""
    remote, error = message.remote, message.last_error.rstrip(".")
    if message.finished_at:
        return ""
    if message.due_at is None:
        return _("Parked after: %(error)s.") % {"error": error}
    if message.is_in_flight:
        return _("Being sent now.")
    if remote.mode != Remote.Mode.ACTIVE:
        return _("Its remote is paused.") if remote.mode == Remote.Mode.PAUSED else _("Its remote is off.")
    if message.line == Message.Line.BEHIND:
        return _("Behind an earlier message of its stream.")
    if message.due_at > timezone.now():
        text = _("Backing off until %(time)s after: %(error)s.") if error else _("Not before %(time)s.")
        return text % {"time": moment(message.due_at), "error": error}
    if remote.is_held:
        return _("Its remote asked for nothing more until %(time)s.") % {"time": moment(remote.held_until)}
    if remote.is_down:
        return _("Its remote is down: %(error)s.") % {"error": remote.last_error.rstrip(".")}
    return _("Due, and waiting its turn.")


def formatted(body: bytes) -> str:
    """The payload for reading. It is indented only where that changes no number and drops no member."""
    text = body[:MAX_SHOWN].decode(errors="backslashreplace")
    if len(body) > MAX_SHOWN:
        return text + "…"
    with contextlib.suppress(ValueError, RecursionError):
        indented = json.dumps(json.loads(text), indent=2, ensure_ascii=False)
        if "".join(indented.split()) == "".join(text.split()):
            return indented
    return text


class MessageAdmin(Page):
    list_display = ["key", "standing", "attempts", "remote", "created", "path"]
    list_filter = ["state", "remote", "created_at"]
    list_select_related = ["remote"]
    search_fields = ["key"]
    search_help_text = gettext_lazy("A whole key, webhook id or correlation id, or the stream of an owed message.")
    ordering = ["-pk"]
    actions = ["retry", "discard"]
    fields = [
        "state_badge",
        "remote",
        "path",
        "key",
        "webhook",
        "stream",
        "priority",
        "attempts",
        "created",
        "finished",
    ]
    readonly_fields = fields

    created = time_column("created_at", gettext_lazy("created"))
    finished = time_column("finished_at", gettext_lazy("finished"))

    def get_queryset(self, request: HttpRequest) -> QuerySet[Message]:
        return Message.objects.defer("body")

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Message], search_term: str
    ) -> tuple[QuerySet[Message], bool]:
        term = search_term.strip()
        if not term:
            return queryset, False
        tried = Attempt.objects.filter(correlation_id=term, subject_type=self.opts.label_lower).values("subject_id")
        ways = [Q(key__in={term, search_term}), Q(stream=term, finished_at__isnull=True)]
        with contextlib.suppress(ValueError):
            ways.append(Q(uid=uuid.UUID(term.removeprefix("msg_"))))
        # A union, since one WHERE with OR would read the whole table.
        return queryset.filter(pk__in=tried.union(*(Message.objects.filter(way).values("pk") for way in ways))), False

    @admin.display(description=gettext_lazy("state"))
    def state_badge(self, message: Message) -> str:
        if message.is_in_flight:
            return badge("busy", _("In flight"))
        return badge(_TONES[message.state], message.get_state_display())

    @admin.display(description=gettext_lazy("state"))
    def standing(self, message: Message) -> str:
        return standing(self.state_badge(message), why(message))

    @admin.display(description=gettext_lazy("webhook id"))
    def webhook(self, message: Message) -> str:
        return message.webhook_id

    def story(self, request: HttpRequest, row: Message) -> dict[str, Any]:
        buttons = {}
        if row.finished_at is None and not row.is_in_flight:
            buttons = {"retry": _("Retry now")} | ({} if row.namespace else {"discard": _("Discard")})
        stream = Message.objects.owed().filter(remote=row.remote, stream=row.stream)
        head = stream.order_by("pk").first() if row.line == Message.Line.BEHIND else None
        may_view_payload = may(request, "view_payload")
        return {
            "notice": why(row),
            "blocker": head and self.link(head, Message, head.pk),
            "buttons": buttons,
            "may_view_payload": may_view_payload,
            "payload": formatted(bytes(row.body or b"")) if may_view_payload else "",
            "attempts": attempts_of(request, row),
        }

    def has_retry_permission(self, request: HttpRequest) -> bool:
        return may(request, "retry_message")

    def has_discard_permission(self, request: HttpRequest) -> bool:
        return may(request, "discard_message")

    @admin.action(description=gettext_lazy("Retry now"), permissions=["retry"])
    def retry(self, request: HttpRequest, rows: Any) -> HttpResponse:
        def act(reason: str) -> str:
            count = api.retry(rows, actor=request.user, reason=reason)
            return ngettext("%d message is due now.", "%d messages are due now.", count) % count

        count = rows.owed().not_in_flight().count()
        question = ngettext("Retry %d message?", "Retry %d messages?", count) % count
        effect = _("Parked messages get all of their attempts again. Finished ones, and any in flight, are left alone.")
        return self.confirmed(request, rows, act, question=question, effect=effect)

    @admin.action(description=gettext_lazy("Discard"), permissions=["discard"])
    def discard(self, request: HttpRequest, rows: Any) -> HttpResponse:
        def act(reason: str) -> str:
            count = api.discard(rows, actor=request.user, reason=reason)
            return ngettext("%d message was discarded.", "%d messages were discarded.", count) % count

        count = rows.discardable().not_in_flight().count()
        question = ngettext("Discard %d message?", "Discard %d messages?", count) % count
        effect = _("A discarded message is never sent, and its stream moves on. Verdicts, and any in flight, are left.")
        return self.confirmed(request, rows, act, question=question, effect=effect, needs_reason=True)
