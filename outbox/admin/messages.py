import contextlib
import io
import json
import uuid
from collections.abc import Iterable
from datetime import datetime
from functools import partial
from typing import Any

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext_lazy

from outbox.admin.base import WholeValueSearch, may, permission
from outbox.admin.display import badge, path_column, state_cell, time_column
from outbox.admin.filters import ChoiceFilter
from outbox.admin.forms import RescheduleForm
from outbox.admin.logs import attempts_of
from outbox.core.decoding import readable
from outbox.core.times import moment
from outbox.engine import reasons
from outbox.messages import actions
from outbox.models import Message

_TONES = {"pending": "warn", "delivered": "good", "parked": "bad", "discarded": "quiet", "expired": "quiet"}
MAX_SHOWN = 100_000


def formatted(body: bytes) -> str:
    """The payload for reading. It is indented only where that changes no number and drops no member."""
    text = readable(body)
    if len(text) > MAX_SHOWN:
        return text[:MAX_SHOWN] + "…"
    with contextlib.suppress(ValueError, RecursionError):
        page = io.StringIO()
        for piece in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(json.loads(text)):
            page.write(piece)
            # Indenting multiplies the size by the depth.
            if page.tell() > 10 * MAX_SHOWN:
                return text
        indented = page.getvalue()
        if "".join(indented.split()) == "".join(text.split()):
            return indented
    return text


class StateFilter(ChoiceFilter):
    title = gettext_lazy("state")
    parameter_name = "state__exact"
    labels = {"owed": gettext_lazy("Owed"), "in_flight": gettext_lazy("In flight"), **dict(Message.State.choices)}

    def narrow(self, rows: Any, choice: str) -> Any:
        if choice in {"delivered", "discarded", "expired"}:
            return rows.filter(state=choice)
        owed = Message.objects.owed()
        chosen = {"owed": owed, "in_flight": owed.in_flight()}.get(choice, owed.filter(state=choice))
        # Use a subquery, so that the planner cannot scan finished rows through another filter's index.
        return rows.filter(pk__in=chosen.values("pk"))


class MessageAdmin(WholeValueSearch):
    list_display = ["key", "state_cell", "attempts", "remote", "created", "public_path"]
    list_filter = [StateFilter, "remote", "created_at"]
    list_select_related = ["remote"]
    search_fields = ["key", "correlation_id"]
    search_help_text = gettext_lazy("A whole key, webhook id or correlation id, or the stream of an owed message.")
    empty_text = gettext_lazy("No messages yet. Emit one from your code, or send a test message from a remote's page.")
    ordering = ["-created_at", "-pk"]
    actions = ["retry", "reschedule", "replay", "discard"]
    csv_fields = [
        *("key", "webhook_id", "remote", "public_path", "stream", "priority"),
        *("state", "attempts", "last_error", "created_at", "finished_at"),
        *("method", "content_type", "expires_at"),
    ]
    csv_payload_fields = ["body", "headers"]
    fields = [
        "state_badge",
        "remote",
        "method",
        "public_path",
        "content_type",
        "key",
        "webhook",
        "stream",
        "priority",
        "attempts",
        "created",
        "expires",
        "finished",
    ]

    created = time_column("created_at", gettext_lazy("created"))
    expires = time_column("expires_at", gettext_lazy("expires"))
    finished = time_column("finished_at", gettext_lazy("finished"))
    public_path = path_column()

    def get_queryset(self, request: HttpRequest) -> QuerySet[Message]:
        return Message.objects.defer("body", "headers")

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        # Whoever may edit remotes may also see the query of a path.
        return ["path" if name == "public_path" and may(request, "change_remote") else name for name in self.fields]

    def prepare(self, rows: Iterable[Any]) -> None:
        behind = [row for row in rows if row.line == Message.Queue.BEHIND]
        pks = actions.heads_of(behind)
        heads = Message.objects.only("key").in_bulk(pks.values())
        for row in behind:
            row.stream_head = heads.get(pks.get(row.pk))

    def matches(self, term: str) -> list[QuerySet[Any]]:
        ways = [Q(stream=term, finished_at__isnull=True)]
        with contextlib.suppress(ValueError):
            ways.append(Q(uid=uuid.UUID(term.removeprefix("msg_"))))
        return [*super().matches(term), *map(self.keys, ways)]

    @admin.display(description=gettext_lazy("state"))
    def state_badge(self, message: Message) -> str:
        if message.is_in_flight:
            return badge("busy", _("In flight"))
        return badge(_TONES[message.state], message.get_state_display())

    @admin.display(description=gettext_lazy("state"))
    def state_cell(self, message: Message) -> str:
        return state_cell(self.state_badge(message), self.because(*reasons.of_row(message)))

    @admin.display(description=gettext_lazy("webhook id"))
    def webhook(self, message: Message) -> str:
        return message.webhook_id

    def row_context(self, request: HttpRequest, row: Message) -> dict[str, Any]:
        buttons = {}
        if row.finished_at is None and not row.is_in_flight:
            buttons = {} if row.is_scheduled else {"retry": _("Retry now")}
            buttons |= {} if row.namespace else {"reschedule": _("Reschedule"), "discard": _("Discard")}
        elif Message.objects.filter(pk=row.pk).replayable().exists():
            buttons = {"replay": _("Replay")}
        self.prepare([row])
        notice = self.because(*reasons.of_row(row))
        if row.state == Message.State.EXPIRED:
            notice = _("It was not known to be delivered by %(time)s, so it was given up.") % {
                "time": moment(row.expires_at)
            }
        return {
            "notice": notice,
            "buttons": buttons,
            "payload": formatted(bytes(row.body or b"")) if may(request, "view_payload") else "",
            "headers": "\n".join(map(": ".join, (row.headers or {}).items())) if may(request, "view_payload") else "",
            "attempts": attempts_of(request, row),
        }

    has_retry_permission = permission("retry_message")
    has_reschedule_permission = permission("reschedule_message")
    has_replay_permission = permission("replay_message")
    has_discard_permission = permission("discard_message")

    @admin.action(description=gettext_lazy("Retry now"), permissions=["retry"])
    def retry(self, request: HttpRequest, rows: Any) -> HttpResponse:
        return self.confirm_change(
            request,
            rows.retryable().not_in_flight(),
            actions.retry,
            question=ngettext_lazy("Retry %(count)s message?", "Retry %(count)s messages?", "count"),
            effect=_(
                "Backoffs end, and parked messages get all of their attempts again. "
                "Messages that are finished, in flight or scheduled for later are left alone."
            ),
            done=ngettext_lazy("%(count)s message is due now.", "%(count)s messages are due now.", "count"),
        )

    @admin.action(description=gettext_lazy("Reschedule"), permissions=["reschedule"])
    def reschedule(self, request: HttpRequest, rows: Any) -> HttpResponse:
        rows = rows.reschedulable().not_in_flight()
        return self.confirm_change(
            request,
            rows,
            reschedule,
            question=ngettext_lazy("Reschedule %(count)s message?", "Reschedule %(count)s messages?", "count"),
            effect=_(
                "Each message waits until this time, and so do the later messages of its stream. "
                "Parked messages get all of their attempts again. Verdicts and any in flight are skipped."
            ),
            done=ngettext_lazy("%(count)s message was rescheduled.", "%(count)s messages were rescheduled.", "count"),
            form_class=RescheduleForm,
            check=partial(actions.check_reschedule, rows),
        )

    @admin.action(description=gettext_lazy("Replay"), permissions=["replay"])
    def replay(self, request: HttpRequest, rows: Any) -> HttpResponse:
        asked_at = self.asked_at(request)
        return self.confirm_change(
            request,
            rows.replayable().filter(finished_at__lte=asked_at),
            replay,
            question=ngettext_lazy("Replay %(count)s message?", "Replay %(count)s messages?", "count"),
            effect=_(
                "Each delivered message is sent again with the same id, so a receiver that has it can tell. "
                "An expired message is sent in spite of its expiry. "
                "Verdicts, and any whose payload retention has removed, are skipped."
            ),
            done=ngettext_lazy("%(count)s message is owed again.", "%(count)s messages are owed again.", "count"),
            arguments={"asked_at": asked_at},
        )

    @admin.action(description=gettext_lazy("Discard"), permissions=["discard"])
    def discard(self, request: HttpRequest, rows: Any) -> HttpResponse:
        return self.confirm_change(
            request,
            rows.discardable().not_in_flight(),
            actions.discard,
            question=ngettext_lazy("Discard %(count)s message?", "Discard %(count)s messages?", "count"),
            effect=_(
                "A discarded message is never sent, and its stream goes on. Verdicts and any in flight are skipped."
            ),
            done=ngettext_lazy("%(count)s message was discarded.", "%(count)s messages were discarded.", "count"),
            needs_reason=True,
        )


def reschedule(rows: QuerySet[Message], not_before: str, **who: Any) -> int:
    return actions.reschedule(rows, datetime.fromisoformat(not_before), **who)


def replay(rows: QuerySet[Message], asked_at: str, **who: Any) -> int:
    """A message that has finished since staff were asked was replayed by someone else."""
    return actions.replay(rows.filter(finished_at__lte=asked_at), **who)
