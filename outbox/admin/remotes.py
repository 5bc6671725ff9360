import contextlib
from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import Count, IntegerField, OuterRef, QuerySet, Subquery
from django.http import HttpRequest, HttpResponse
from django.utils.decorators import method_decorator
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext
from django.views.decorators.debug import sensitive_post_parameters

from outbox import api
from outbox.admin.base import Page, badge, may, moment, time_column
from outbox.admin.remote_form import RemoteForm
from outbox.engine.db import write_transaction
from outbox.errors import UnusableRemote
from outbox.models import Message, Remote
from outbox.remote_config import PLAIN_FIELDS, SECRET_FIELDS, RemoteConfig
from outbox.transport.urls import origin


def retry_summary(config: RemoteConfig) -> str:
    attempts = config.retry_attempts
    if attempts == 1:
        return _("1 attempt")
    seconds = sum(config.backoff.floor(failures) for failures in range(1, attempts))
    for unit, text in (
        (86_400, _("%(attempts)d attempts over about %(span)d days")),
        (3600, _("%(attempts)d attempts over about %(span)d hours")),
        (60, _("%(attempts)d attempts over about %(span)d minutes")),
    ):
        if seconds >= 2 * unit:
            return text % {"attempts": attempts, "span": round(seconds / unit)}
    return _("%(attempts)d attempts over about %(span)d s") % {"attempts": attempts, "span": round(seconds)}


def _condition(remote: Remote) -> tuple[str, str, str]:
    """A tone, a word and a sentence."""
    if remote.mode == Remote.Mode.OFF:
        return "quiet", _("Off"), _("Nothing is queued or sent. What was already queued stays.")
    if remote.mode == Remote.Mode.PAUSED:
        return "warn", _("Paused"), _("Work is queued and held until it is resumed.")
    if remote.is_withdrawn:
        return "bad", _("Withdrawn"), _("It is no longer in OUTBOX['REMOTES']. What it is owed stays.")
    if remote.is_held:
        return "warn", _("Held"), _("It asked for nothing more until %s.") % moment(remote.held_until)
    if remote.is_down:
        text = _("Down since %(since)s: %(error)s. No attempts are being spent. The next probe goes by %(probe)s.")
        times = {"since": moment(remote.down_since), "probe": moment(remote.probe_at)}
        return "bad", _("Down"), text % (times | {"error": remote.last_error.rstrip(".")})
    return "good", _("Active"), _("Work goes out as it falls due.")


def _count(rows: QuerySet[Message]) -> Subquery:
    counted = rows.filter(remote=OuterRef("pk")).values("remote").annotate(count=Count("pk"))
    return Subquery(counted.values("count"), output_field=IntegerField())


class RemoteAdmin(Page):
    form = RemoteForm
    list_display = ["name", "condition", "address", "pending", "parked", "last_success"]
    list_filter = ["mode"]
    ordering = ["name"]
    actions = ["pause", "resume", "switch_off"]

    last_success = time_column("last_success_at", gettext_lazy("last success"))

    def has_add_permission(self, request: HttpRequest) -> bool:
        return may(request, "add_remote")

    def has_change_permission(self, request: HttpRequest, obj: Remote | None = None) -> bool:
        return may(request, "change_remote") and not (obj and obj.is_declared)

    def has_pause_permission(self, request: HttpRequest) -> bool:
        return may(request, "pause_remote")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Remote]:
        owed, parked = _count(Message.objects.owed()), _count(Message.objects.needing_attention())
        return Remote.objects.annotate(owed_count=owed, parked_count=parked)

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Remote | None:
        remote: Remote | None = super().get_object(request, object_id, from_field)
        if remote and remote.is_declared:
            vars(remote).update({name: getattr(remote.config, name) for name in PLAIN_FIELDS}, source="settings")
        return remote

    def get_readonly_fields(self, request: HttpRequest, obj: Remote | None = None) -> list[str]:
        return ["name", "source", "secrets", "policy", *self.list_display[1:]] if obj else []

    def get_fieldsets(self, request: HttpRequest, obj: Remote | None = None) -> Any:
        general = ["name", "url"]
        access = ["token", "username", "password", "signing_secrets"]
        retries = ["retry_base", "retry_cap", "retry_attempts"]
        if obj:
            general = ["condition", "pending", "parked", "last_success", "source", "url"]
            editable = [*access, "remove_token", "remove_signing_secrets"]
            access = ["secrets", *(editable if self.has_change_permission(request, obj) else ["username"])]
            retries = ["policy", *retries]
        return [
            (None, {"fields": general}),
            (_("Credentials"), {"fields": access}),
            (_("Limits"), {"fields": ["timeout", "concurrency", "rate_limit"]}),
            (_("Retries"), {"fields": retries}),
        ]

    @method_decorator(sensitive_post_parameters(*SECRET_FIELDS))
    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        with write_transaction() if request.method == "POST" else contextlib.nullcontext():
            return super().changeform_view(request, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Remote, form: RemoteForm, change: bool) -> None:
        before = Remote.objects.filter(name=obj.name).first()
        saved = api.save_remote(obj.name, actor=request.user, guarded=True, **form.values())
        obj.pk = saved.pk
        if before and before.sealed_secrets and origin(before.url) != origin(saved.url):
            text = _("Its origin changed, so its earlier credentials were dropped. It now has: %s.")
            self.message_user(request, text % self.secrets(saved), messages.WARNING)

    def story(self, request: HttpRequest, row: Remote) -> dict[str, Any]:
        buttons = {"pause": _("Pause")} if row.mode == Remote.Mode.ACTIVE else {"resume": _("Resume")}
        return {"notice": _condition(row)[2], "buttons": buttons}

    @admin.display(description=gettext_lazy("state"))
    def condition(self, remote: Remote) -> str:
        return badge(*_condition(remote)[:2])

    @admin.display(description=gettext_lazy("URL"))
    def address(self, remote: Remote) -> str:
        return remote.config.url

    @admin.display(description=gettext_lazy("pending"))
    def pending(self, remote: Any) -> str:
        return self._messages_link(remote, "pending", (remote.owed_count or 0) - (remote.parked_count or 0))

    @admin.display(description=gettext_lazy("parked"))
    def parked(self, remote: Any) -> str:
        return self._messages_link(remote, "parked", remote.parked_count or 0)

    def _messages_link(self, remote: Remote, state: str, count: int) -> str:
        return self.link(count, Message, query=f"?remote__id__exact={remote.pk}&state__exact={state}")

    @admin.display(description=gettext_lazy("policy"))
    def policy(self, remote: Remote) -> str:
        return retry_summary(remote.config)

    @admin.display(description=gettext_lazy("secrets"))
    def secrets(self, remote: Remote) -> str:
        try:
            endpoint = remote.endpoint()
        except UnusableRemote as error:
            return str(error)
        count = len(endpoint.signing_secrets)
        held = (
            endpoint.token and _("a token"),
            endpoint.password and _("a password"),
            count and ngettext("%d signing secret", "%d signing secrets", count) % count,
        )
        return ", ".join(str(each) for each in held if each) or _("none")

    @admin.action(description=gettext_lazy("Pause"), permissions=["pause"])
    def pause(self, request: HttpRequest, rows: QuerySet[Remote]) -> HttpResponse:
        effect = _("Work is queued and held. Nothing is sent, polled or pushed until it is resumed.")
        return self._set_mode(request, rows, Remote.Mode.PAUSED, _("Pause %s?"), effect)

    @admin.action(description=gettext_lazy("Resume"), permissions=["pause"])
    def resume(self, request: HttpRequest, rows: QuerySet[Remote]) -> HttpResponse:
        return self._set_mode(request, rows, Remote.Mode.ACTIVE, _("Resume %s?"), _("Held work goes out at once."))

    @admin.action(description=gettext_lazy("Switch off"), permissions=["change"])
    def switch_off(self, request: HttpRequest, rows: QuerySet[Remote]) -> HttpResponse:
        effect = _("New messages are not queued, and are never sent. To keep them, pause it.")
        return self._set_mode(request, rows, Remote.Mode.OFF, _("Switch %s off?"), effect, needs_reason=True)

    def _set_mode(
        self,
        request: HttpRequest,
        rows: QuerySet[Remote],
        mode: str,
        question: str,
        effect: str,
        needs_reason: bool = False,
    ) -> HttpResponse:
        # Whoever may not switch a remote off may not switch one back on.
        if not may(request, "change_remote") and rows.filter(mode=Remote.Mode.OFF).exists():
            raise PermissionDenied

        def act(reason: str) -> str:
            count = sum(api.set_mode(remote, mode, actor=request.user, reason=reason) for remote in rows)
            return ngettext("%d remote was changed.", "%d remotes were changed.", count) % count

        question %= ", ".join(remote.name for remote in rows)
        return self.confirmed(request, rows, act, question=question, effect=effect, needs_reason=needs_reason)
