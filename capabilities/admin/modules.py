from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed, HttpResponseRedirect
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from capabilities import api, catalogue, registry
from capabilities.admin.deciding import Decide, shown
from capabilities.models import DriftCheck, ModuleDecision
from capabilities.options import options
from outbox.admin.base import Page, may, permission
from outbox.admin.display import badge, state_cell, time_column
from outbox.admin.logs import attempts_of
from outbox.admin.refusals import staff_view
from outbox.core.english import gettext_noop, translated
from outbox.core.times import moment
from outbox.errors import OutboxError
from outbox.models import AuditEntry, Remote

_TONES = {"pending": "warn", "applied": "good", "failed": "bad"}
# How many audit entries the catalogue shows for each module. The module's own page shows more.
RECENT = 4
# How many of the modules that drifted are named. The audit log has them all.
NAMED = 10


def _switch_badge(enabled: bool) -> str:
    return badge("good", _("Enabled")) if enabled else badge("quiet", _("Disabled"))


class ModuleAdmin(Page):
    """With no filter, the list shows the catalogue: every module, with or without a decision."""

    list_display = ["slug", "state_cell", "switch", "version", "attempts"]
    list_filter = ["state"]
    ordering = ["slug"]
    actions = ["retry"]
    fields = [
        "slug",
        "version",
        "switch",
        "settings",
        "generation",
        "projection",
        "attempts",
        "applied",
        "last_enabled",
        "enabled_by",
        "last_disabled",
        "disabled_by",
        "reason",
    ]
    change_list_template = "admin/capabilities/catalogue.html"
    change_form_template = "admin/capabilities/module.html"
    applied = time_column("applied_at", gettext_lazy("applied"))
    last_enabled = time_column("enabled_at", gettext_lazy("last enabled"))
    last_disabled = time_column("disabled_at", gettext_lazy("last disabled"))

    class Media:
        css = {"all": ["outbox/admin.css", "capabilities/admin.css"]}

    @admin.display(description=gettext_lazy("decision"))
    def switch(self, decision: ModuleDecision) -> str:
        return _switch_badge(decision.enabled)

    @admin.display(description=gettext_lazy("projection"))
    def projection(self, decision: ModuleDecision) -> str:
        return badge(_TONES[decision.state], decision.get_state_display())

    @admin.display(description=gettext_lazy("projection"))
    def state_cell(self, decision: ModuleDecision) -> str:
        return state_cell(self.projection(decision), self.why(decision))

    @admin.display(description=gettext_lazy("config"))
    def settings(self, decision: ModuleDecision) -> str:
        return format_html('<pre class="capabilities-json">{}</pre>', shown(decision.config))

    def why(self, decision: ModuleDecision) -> str:
        stopped = Remote.objects.filter(name=options().registry).exclude(mode=Remote.Mode.ACTIVE)
        return self.because(decision.why, stopped.first())

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        acts = (may(request, f"capabilities.{codename}") for codename, _name in self.opts.permissions)
        return super().has_view_permission(request, obj) or any(acts)

    has_retry_permission = permission("retry_module")

    def get_urls(self) -> list[URLPattern]:
        views = {
            "enable": ("enable/<slug:slug>/", Decide.as_view(page=self, enabling=True)),
            "disable": ("disable/<slug:slug>/", Decide.as_view(page=self, enabling=False)),
            "check": ("check-drift/", self.check_drift),
        }
        own = [
            path(route, staff_view(self.admin_site, view), name=f"capabilities_moduledecision_{name}")
            for name, (route, view) in views.items()
        ]
        return own + super().get_urls()

    def own_url(self, name: str, *args: str) -> str:
        return reverse(f"{self.admin_site.name}:capabilities_moduledecision_{name}", args=args)

    def switch_link(self, request: HttpRequest, slug: str, *, enabled: bool) -> dict[str, str]:
        """A link to enable or disable the module, or an empty dict if this user cannot do that."""
        name, label = ("disable", _("Disable")) if enabled else ("enable", _("Enable"))
        possible = may(request, f"capabilities.{name}_module") and (enabled or catalogue.served(slug))
        return {"url": self.own_url(name, slug), "label": label} if possible else {}

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        context: dict[str, Any] = {}
        if request.method == "GET" and not request.GET and self.has_view_permission(request):
            may_check = self.has_retry_permission(request) and not registry.why_blocked()
            context = {
                "cards": [self.card(request, listing) for listing in api.list_modules()],
                "registry": _registry_notice(),
                "check_url": may_check and self.own_url("check"),
            }
        return super().changelist_view(request, context | (extra_context or {}))

    def card(self, request: HttpRequest, listing: api.Listing) -> dict[str, Any]:
        card = {"module": listing, "link": self.switch_link(request, listing.slug, enabled=listing.enabled)}
        if (decision := listing.decision) is None:
            return card | {"switch": badge("quiet", _("Not enabled"))}
        history = AuditEntry.objects.about(decision).order_by("-pk")[:RECENT]
        return card | {
            "switch": self.switch(decision),
            "projection": self.projection(decision),
            "why": self.why(decision),
            "url": self.url(ModuleDecision, decision.pk),
            "may_retry": _is_backing_off(decision) and self.has_retry_permission(request),
            "history": history if may(request, "view_auditentry") else (),
        }

    def row_context(self, request: HttpRequest, row: ModuleDecision) -> dict[str, Any]:
        return {
            "notice": self.why(row),
            "buttons": {"retry": _("Retry now")} if _is_backing_off(row) else {},
            "link": self.switch_link(request, row.slug, enabled=row.enabled),
            "attempts": attempts_of(request, row),
        }

    @admin.action(description=gettext_lazy("Retry now"), permissions=["retry"])
    def retry(self, request: HttpRequest, rows: Any) -> HttpResponse:
        owed: QuerySet[ModuleDecision] = rows.owed().not_in_flight()

        def act(reason: str) -> str:
            count = sum(api.retry(row.slug, actor=request.user, reason=reason) for row in owed)
            if not count:
                raise OutboxError(
                    gettext_noop("Nothing was retried: the projections have been applied or sent meanwhile.")
                )
            said = ngettext("%(count)d projection is due now.", "%(count)d projections are due now.", count) % {
                "count": count
            }
            return f"{said} {registry.why_blocked()}".strip()

        def question(count: int) -> str:
            return ngettext("Retry %(count)d projection?", "Retry %(count)d projections?", count) % {"count": count}

        return self.confirmed(request, owed, act, question=question, effect=_("The decision itself does not change."))

    def check_drift(self, request: HttpRequest) -> HttpResponse:
        if not self.has_retry_permission(request):
            raise PermissionDenied
        if request.method != "POST":
            return HttpResponseNotAllowed(["POST"])
        api.check_drift(actor=request.user)
        said, blocked = _("A drift check is due now. Reload this page to see what it finds."), registry.why_blocked()
        self.message_user(request, blocked or said, messages.WARNING if blocked else messages.SUCCESS)
        return HttpResponseRedirect(self.url(ModuleDecision))


def _is_backing_off(decision: ModuleDecision) -> bool:
    return bool(decision.last_error) and not decision.is_in_flight


def _registry_notice() -> str:
    if blocked := registry.why_blocked():
        return " ".join([blocked, _("Decisions take effect here at once, and stay pending for the registry.")])
    ours = {"did": registry.short(options().registry_did), "transport": options().transport_title}
    said = [_("Decisions are copied to %(did)s over %(transport)s.") % ours]
    check = DriftCheck.objects.first()
    if check and check.last_error:
        said.append(_failure_of(check))
    if check and check.checked_at:
        said += [_("It was last checked for drift at %(time)s.") % {"time": moment(check.checked_at)}, _findings(check)]
    return " ".join(said).strip()


def _failure_of(check: DriftCheck) -> str:
    said = {"time": moment(check.tried_at), "error": translated(check.last_error.rstrip("."))}
    return _("Its list could not be read at %(time)s: %(error)s.") % said


def _findings(check: DriftCheck) -> str:
    if not check.found:
        return "" if check.found is None else _("No difference was found.")
    listed = [f"{slug}: {translated(how)}." for slug, how in sorted(check.found.items())[:NAMED]]
    text = ngettext(
        "%(count)d module differed, and its decision was queued again.",
        "%(count)d modules differed, and their decisions were queued again.",
        len(check.found),
    )
    return " ".join([text % {"count": len(check.found)}, *listed, *(["…"] if len(check.found) > NAMED else [])])


class DriftCheckAdmin(Page):
    list_display = ["compared", "health", "findings", "next_check"]
    fields = list_display
    change_form_template = "admin/capabilities/module.html"
    empty_text = gettext_lazy("The first check is scheduled once a decision has been sent to the registry.")
    compared = time_column("checked_at", gettext_lazy("last compared"))
    next_check = time_column("due_at", gettext_lazy("next check"))

    @admin.display(description=gettext_lazy("state"))
    def health(self, check: DriftCheck) -> str:
        if blocked := registry.why_blocked():
            return state_cell(badge("warn", _("Not running")), blocked)
        if check.last_error:
            return state_cell(badge("bad", _("Failing")), _failure_of(check))
        if check.found:
            return badge("warn", _("Found drift"))
        return badge("good", _("Answering")) if check.checked_at else badge("quiet", _("Not run yet"))

    @admin.display(description=gettext_lazy("found"))
    def findings(self, check: DriftCheck) -> str:
        return _findings(check) or self.get_empty_value_display()

    def row_context(self, request: HttpRequest, row: DriftCheck) -> dict[str, Any]:
        return {"attempts": attempts_of(request, row)}
