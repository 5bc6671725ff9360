"""The list of remotes, and the page that shows and edits one."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from django.contrib import admin, messages
from django.db.models import Count, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.html import format_html
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from outbox import api
from outbox.admin.base import may
from outbox.admin.display import grouped, time_column
from outbox.admin.forms import OAUTH2_FIELDS, RemoteForm
from outbox.admin.remote_actions import RemoteActions
from outbox.admin.remote_states import HealthFilter, condition_of, remote_badge, retry_summary
from outbox.core.db import write_transaction
from outbox.core.english import gettext_noop, translated
from outbox.errors import InvalidRemote, UnusableRemote
from outbox.models import Attempt, Message, Remote
from outbox.monitoring import naming
from outbox.monitoring.panels import with_remote
from outbox.monitoring.problems import Survey
from outbox.remotes.actions import add_remote
from outbox.remotes.lookup import declared_columns, lock
from outbox.transport.urls import is_http, origin, public


class RemoteAdmin(RemoteActions):
    form = RemoteForm
    list_display = ["name", "condition", "address", "pending", "parked", "last_success"]
    list_filter = ["mode", HealthFilter]
    ordering = ["name"]
    search_fields = ["name"]
    empty_text = gettext_lazy("No remotes yet. Add one here, or declare it in the settings.")

    last_success = time_column("last_success_at", gettext_lazy("last success"))

    def has_add_permission(self, request: HttpRequest) -> bool:
        return may(request, "add_remote")

    def has_change_permission(self, request: HttpRequest, obj: Remote | None = None) -> bool:
        return may(request, "change_remote") and not (obj and (obj.is_declared or obj.source in naming.NOT_OWN))

    def listed(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        """Customers' endpoints have a list of their own."""
        return rows.exclude(source__in=naming.NOT_OWN)

    def prepare(self, rows: Iterable[Any]) -> None:
        counts: dict[int, Counter[str]] = defaultdict(Counter)
        owed = with_remote(Message.objects.owed(), "remote").filter(remote_pk__in=[remote.pk for remote in rows])
        for state, pk, count in owed.values_list("state", "remote_pk").annotate(Count("pk")):
            counts[pk][state] = count
        survey = Survey(Remote.objects.filter(pk__in=[remote.pk for remote in rows]))
        for remote in rows:
            remote.owed_counts, remote.survey = counts[remote.pk], survey

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Remote | None:
        remote: Remote | None = super().get_object(request, object_id, from_field)
        if remote and remote.is_declared:
            vars(remote).update(declared_columns(remote.name))
        self.prepare([remote] if remote else [])
        return remote

    def get_readonly_fields(self, request: HttpRequest, obj: Remote | None = None) -> list[str]:
        return ["name", "source", "handler", "secrets", "policy", *self.list_display[1:]] if obj else []

    def get_fieldsets(self, request: HttpRequest, obj: Remote | None = None) -> Any:
        general = ["name", "url"]
        access = ["token", "username", "password", "signing_secrets"]
        retries = ["retry_base", "retry_cap", "retry_attempts"]
        may_edit = not obj or self.has_change_permission(request, obj)
        # Each section is folded away, and has the boxes that remove what is stored.
        rarer = [
            (_("Headers"), ["headers"], ["remove_headers"]),
            (_("OAuth2"), list(OAUTH2_FIELDS), ["remove_oauth2"]),
            (_("TLS"), ["client_cert", "client_key", "ca_bundle"], ["remove_client_cert", "remove_ca_bundle"]),
        ]
        folded = [(title, {"fields": own + boxes * bool(obj), "classes": ["collapse"]}) for title, own, boxes in rarer]
        if obj:
            general = ["condition", "pending", "parked", "last_success", "source", "url" if may_edit else "address"]
            access = ["secrets", *([*access, "remove_token", "remove_signing_secrets"] if may_edit else ["username"])]
            retries = ["policy", *retries]
        credentials = [(_("Credentials"), {"fields": access}), *(folded if may_edit else [])]
        if obj and obj.config.handler:
            general[-1], credentials = "handler", []
        return [
            (None, {"fields": general}),
            *credentials,
            (_("Limits"), {"fields": ["timeout", "concurrency", "rate_limit"]}),
            (_("Retries"), {"fields": retries}),
            *([(None, {"fields": ["reason"]})] if may_edit else []),
        ]

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        try:
            with write_transaction() if request.method == "POST" else contextlib.nullcontext():
                return super().changeform_view(request, *args, **kwargs)
        except InvalidRemote as error:
            # Someone else has saved since the form was checked.
            self.message_user(
                request, translated(gettext_noop("Nothing was saved: the {error}", error=error)), messages.ERROR
            )
            return HttpResponseRedirect(request.get_full_path())

    def save_model(self, request: HttpRequest, obj: Remote, form: RemoteForm, change: bool) -> None:
        values = form.values() | {"actor": request.user, "reason": form.cleaned_data["reason"], "guarded": True}
        if not change:
            obj.pk = add_remote(obj.name, **values).pk
            return
        before = lock(obj.pk)
        saved = api.save_remote(before.name, **values)
        if before.sealed_secrets != saved.sealed_secrets and origin(before.url) != origin(saved.url):
            text = _(
                "Its origin changed, so any earlier token or password was dropped, "
                "with any headers, OAuth2 client and certificates."
                " It now has: %(secrets)s."
            )
            self.message_user(request, text % {"secrets": self.secrets(saved)}, messages.WARNING)

    def row_context(self, request: HttpRequest, row: Remote) -> dict[str, Any]:
        if row.source in naming.NOT_OWN:
            endpoint = getattr(row, "webhook_endpoint", None)
            gone = row.source == Remote.Source.DELETED or not endpoint
            return {"notice": _("It has been deleted.") if gone else self.because(_("It is managed here:"), endpoint)}
        buttons = {"pause": _("Pause")} if row.mode == Remote.Mode.ACTIVE else {"resume": _("Resume")}
        notice = condition_of(row, vars(row)["survey"])[2]
        if row.mode == Remote.Mode.OFF and not may(request, "change_remote"):
            buttons, notice = {}, f"{notice} " + _("Only someone who may change remotes can switch it back on.")
        elif (row.last_error or row.pk in vars(row)["survey"].failures) and may(request, "view_attempt"):
            query = f"?outcome__exact=failed&remote__id__exact={row.pk}"
            notice = format_html("{} {}", notice, self.link(_("See its failed attempts"), Attempt, query=query))
        if row.config.handler:
            buttons["test"] = _("Test")
        elif is_http(row.config.url) and not row.is_withdrawn:
            buttons |= {"test": _("Test"), "send_test": _("Send a test message")}
            with contextlib.suppress(UnusableRemote):
                if not row.is_declared:
                    buttons["rotate"] = _("Rotate the signing secret")
                    if len(row.get_endpoint().signing_secrets) > 1:
                        buttons["retire"] = _("Retire old secrets")
        if not row.is_declared:
            buttons |= {"rename": _("Rename"), "remove": _("Delete")}
        return {"notice": notice, "buttons": buttons}

    @admin.display(description=gettext_lazy("state"))
    def condition(self, remote: Any) -> str:
        return remote_badge(remote, remote.survey)

    @admin.display(description=gettext_lazy("URL"))
    def address(self, remote: Remote) -> str:
        return remote.public_url

    @admin.display(description=gettext_lazy("handler"))
    def handler(self, remote: Remote) -> str:
        return remote.config.handler

    @admin.display(description=gettext_lazy("pending"))
    def pending(self, remote: Any) -> str:
        return self._messages_link(remote, "pending", remote.owed_counts["pending"])

    @admin.display(description=gettext_lazy("parked"))
    def parked(self, remote: Any) -> str:
        return self._messages_link(remote, "parked", remote.owed_counts["parked"])

    def _messages_link(self, remote: Remote, state: str, count: int) -> str:
        return self.link(grouped(count), Message, query=f"?remote__id__exact={remote.pk}&state__exact={state}")

    @admin.display(description=gettext_lazy("policy"))
    def policy(self, remote: Remote) -> str:
        return retry_summary(remote.config)

    @admin.display(description=gettext_lazy("secrets"))
    def secrets(self, remote: Remote) -> str:
        try:
            endpoint = remote.get_endpoint()
        except UnusableRemote as error:
            return translated(error)
        count = len(endpoint.signing_secrets)
        present = (
            endpoint.token and _("a token"),
            endpoint.password and _("a password"),
            count and ngettext("%(count)d signing secret", "%(count)d signing secrets", count) % {"count": count},
            endpoint.headers
            and _("headers (%(names)s)") % {"names": ", ".join(name for name, _value in endpoint.headers)},
            endpoint.oauth2 and _("an OAuth2 client at %(url)s") % {"url": public(endpoint.oauth2.token_url)},
            endpoint.client_cert and _("a client certificate"),
            endpoint.ca_bundle and _("a CA bundle"),
        )
        return ", ".join(str(each) for each in present if each) or _("none")
