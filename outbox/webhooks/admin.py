"""Admin pages. They register on Django's default site; call `register` for a site of your own."""

from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import ImproperlyConfigured
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.html import format_html
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext_lazy

from outbox.admin.actions import MAX_AT_ONCE, MAX_ONE_BY_ONE
from outbox.admin.base import WholeValueSearch, may, permission, register_pages
from outbox.admin.display import badge, grouped, time_column
from outbox.admin.filters import ChoiceFilter
from outbox.admin.messages import formatted
from outbox.core.english import gettext_noop, translated
from outbox.core.times import moment
from outbox.models import AuditEntry, Message, Remote
from outbox.webhooks import actions, api
from outbox.webhooks.models import Endpoint, Event
from outbox.webhooks.portal import wording

__all__ = ["register"]


class StateFilter(ChoiceFilter):
    title = gettext_lazy("state")
    parameter_name = "state__exact"
    labels = {**dict(Endpoint.State.choices), "failing": gettext_lazy("Failing")}

    def narrow(self, rows: Any, choice: str) -> Any:
        return rows.in_state(choice)


class EndpointAdmin(WholeValueSearch):
    list_display = ["name", "condition", "tenant", "address", "subscription", "last_success"]
    list_filter = [StateFilter]
    list_select_related = ["remote"]
    search_fields = ["tenant", "remote__name"]
    search_help_text = gettext_lazy("A whole tenant, or an endpoint's id.")
    empty_text = gettext_lazy("No endpoints yet. Customers add them in the portal.")
    ordering = ["-pk"]
    audited = "remote"
    actions = ["pause", "enable", "recover", "send_test", "open_portal", "remove"]
    csv_fields = ["public_id", "tenant", "address", "description", "subscription", "state", "created_at"]
    fields = ["condition", "tenant", "address", "description", "subscription", "sent", "last_success", "created"]

    created = time_column("created_at", gettext_lazy("created"))
    has_operate_permission = permission("operate_endpoint")
    has_manage_permission = permission("manage_endpoint")

    @admin.display(description=gettext_lazy("id"))
    def name(self, endpoint: Endpoint) -> str:
        return endpoint.public_id

    @admin.display(description=gettext_lazy("state"))
    def condition(self, endpoint: Endpoint) -> str:
        return badge(*wording.endpoint_badge(endpoint))

    @admin.display(description=gettext_lazy("URL"))
    def address(self, endpoint: Endpoint) -> str:
        return endpoint.remote.public_url

    @admin.display(description=gettext_lazy("events"))
    def subscription(self, endpoint: Endpoint) -> str:
        return ", ".join(endpoint.events)

    @admin.display(description=gettext_lazy("last success"))
    def last_success(self, endpoint: Endpoint) -> str:
        return moment(endpoint.remote.last_success_at)

    @admin.display(description=gettext_lazy("deliveries"))
    def sent(self, endpoint: Endpoint) -> str:
        owed = _("%(count)s owed") % {"count": grouped(endpoint.deliveries.owed().count())}
        return self.link(owed, Message, query=f"?remote__id__exact={endpoint.remote_id}")

    def row_context(self, request: HttpRequest, row: Endpoint) -> dict[str, Any]:
        names = {"active": ["pause", "send_test", "recover"], "paused": ["enable", "recover"], "disabled": ["enable"]}
        buttons = {name: getattr(self, name).short_description for name in (*names[row.state], "open_portal", "remove")}
        notice = ""
        if row.state == Endpoint.State.DISABLED:
            notice = row.get_disabled_reason_display()
        elif wording.is_failing(row):
            said = {"since": moment(row.failing_since), "error": translated(row.remote.last_error.rstrip("."))}
            notice = _("Failing since %(since)s: %(error)s.") % said
        return {"notice": notice, "buttons": buttons, "audited": row.remote}

    def _for_each(self, request: HttpRequest, rows: QuerySet[Endpoint], name: str, **asking: Any) -> HttpResponse:
        return self.confirm_change(request, rows, change_endpoint, arguments={"name": name}, batch=1, **asking)

    @admin.action(description=gettext_lazy("Pause"), permissions=["operate"])
    def pause(self, request: HttpRequest, rows: Any) -> HttpResponse:
        question = ngettext_lazy("Pause %(count)s endpoint?", "Pause %(count)s endpoints?", "count")
        effect = _("Events are still queued, but none is sent. The customer can resume it in the portal.")
        done = ngettext_lazy("%(count)s endpoint was paused.", "%(count)s endpoints were paused.", "count")
        return self._for_each(request, rows.in_state("active"), "pause", question=question, effect=effect, done=done)

    @admin.action(description=gettext_lazy("Enable"), permissions=["operate"])
    def enable(self, request: HttpRequest, rows: Any) -> HttpResponse:
        rows = rows.exclude(remote__mode="active")
        question = ngettext_lazy("Enable %(count)s endpoint?", "Enable %(count)s endpoints?", "count")
        effect = _("Queued events are sent at once. Those that it missed while it was disabled wait for Recover.")
        done = ngettext_lazy("%(count)s endpoint was enabled.", "%(count)s endpoints were enabled.", "count")
        return self._for_each(request, rows, "enable", question=question, effect=effect, done=done)

    @admin.action(description=gettext_lazy("Recover"), permissions=["operate"])
    def recover(self, request: HttpRequest, rows: Any) -> HttpResponse:
        rows = rows.exclude(remote__mode="off")
        missed = sum(actions.missed(each)[: MAX_AT_ONCE + 1].count() for each in rows[:MAX_ONE_BY_ONE])
        return self._for_each(
            request,
            rows,
            "recover",
            question=ngettext_lazy("Recover %(count)s endpoint?", "Recover %(count)s endpoints?", "count"),
            effect=_(
                "Every delivery that failed or was missed is owed again, unless retention has removed its payload."
            ),
            done=ngettext_lazy(
                "What %(count)s endpoint missed is owed again.",
                "What %(count)s endpoints missed is owed again.",
                "count",
            ),
            is_atomic=False,
            is_slow=missed > MAX_AT_ONCE,
        )

    @admin.action(description=gettext_lazy("Send a test event"), permissions=["operate"])
    def send_test(self, request: HttpRequest, rows: Any) -> HttpResponse:
        rows = rows.exclude(remote__mode="off")
        question = ngettext_lazy("Test %(count)s endpoint?", "Test %(count)s endpoints?", "count")
        effect = _('A signed event of the type "webhook.test" goes ahead of the backlog. The customer sees it.')
        done = ngettext_lazy(
            "A test event is queued for %(count)s endpoint.", "A test event is queued for %(count)s endpoints.", "count"
        )
        return self._for_each(request, rows, "send_test", question=question, effect=effect, done=done)

    @admin.action(description=gettext_lazy("Delete"), permissions=["manage"])
    def remove(self, request: HttpRequest, rows: Any) -> HttpResponse:
        question = ngettext_lazy("Delete %(count)s endpoint?", "Delete %(count)s endpoints?", "count")
        effect = _("What is still owed is never sent, and the secrets and the history of deliveries are deleted.")
        done = ngettext_lazy("%(count)s endpoint was deleted.", "%(count)s endpoints were deleted.", "count")
        return self._for_each(request, rows, "remove", question=question, effect=effect, done=done, deletes=True)

    @admin.action(description=gettext_lazy("Open the portal"), permissions=["manage"])
    def open_portal(self, request: HttpRequest, rows: QuerySet[Endpoint]) -> HttpResponse | None:
        if not (endpoint := self.only_one(request, rows)):
            return None
        try:
            url = api.portal_url(endpoint.tenant, actor=request.user, back_url=self.url(Endpoint))
        except ImproperlyConfigured as error:
            self.message_user(request, translated(error), messages.ERROR)
            return None
        AuditEntry.of(endpoint.remote, "opened the portal", actor=request.user).save()
        return HttpResponseRedirect(url)


def change_endpoint(rows: QuerySet[Endpoint], name: str, **who: Any) -> bool | dict[int, str]:
    """Take an action on a batch of one endpoint."""
    if not (endpoint := rows.first()):
        return False
    match name:
        case "pause":
            return actions.pause_endpoint(endpoint, **who)
        case "enable":
            with actions.locked(endpoint) as remote:
                if remote.mode == Remote.Mode.ACTIVE:
                    return False
                actions.enable_endpoint(endpoint, **who)
        case "recover":
            if not actions.recover(endpoint, endpoint.created_at, **who):
                return {endpoint.pk: gettext_noop("Nothing that was missed can be sent again.")}
        case "send_test":
            actions.send_test(endpoint, **who)
        case "remove":
            actions.delete_endpoint(endpoint, **who)
    return True


class EventAdmin(WholeValueSearch):
    list_display = ["public_id", "type", "tenant", "is_test", "created"]
    list_filter = ["created_at"]
    search_fields = ["public_id", "key", "tenant"]
    search_help_text = gettext_lazy("A whole id, key or tenant.")
    empty_text = gettext_lazy("Nothing has been published yet.")
    ordering = ["-created_at", "-pk"]
    csv_fields = ["public_id", "type", "tenant", "key", "stream", "is_test", "created_at"]
    csv_payload_fields = ["body"]

    created = time_column("created_at", gettext_lazy("created"))

    def get_queryset(self, request: HttpRequest) -> QuerySet[Event]:
        return Event.objects.defer("body")

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[Any]:
        private = ["payload"] if may(request, "view_payload") else []
        return ["type", "tenant", "key", "stream", "is_test", "created", "sent", *private]

    @admin.display(description=gettext_lazy("deliveries"))
    def sent(self, event: Event) -> str:
        return self.link(grouped(event.deliveries.count()), Message, query=f"?q={event.public_id}")

    @admin.display(description=gettext_lazy("payload"))
    def payload(self, event: Event) -> str:
        if event.body is None:
            return _("Retention has removed it.")
        return format_html("<pre>{}</pre>", formatted(bytes(event.body)))


def register(site: admin.AdminSite) -> None:
    register_pages(site, {Endpoint: EndpointAdmin, Event: EventAdmin})


register(admin.site)
