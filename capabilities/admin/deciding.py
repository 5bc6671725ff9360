"""The page that enables or disables a module. It shows the plan, asks for the password, and commits."""

import hashlib
import json
from typing import Any

from django.contrib import messages
from django.contrib.auth import logout
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.decorators import method_decorator
from django.utils.translation import gettext as _
from django.views import View
from django.views.decorators.debug import sensitive_post_parameters

from capabilities import actions, api, catalogue, reading, registry
from capabilities.admin.forms import ConfirmForm, TermsForm
from capabilities.models import ModuleDecision
from capabilities.options import options
from outbox.admin.base import Page
from outbox.core.english import translated
from outbox.core.times import moment


def shown(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, sort_keys=True)


def _digest(plan: api.Plan) -> str:
    """Identifies the decision that a page shows, and the one that it would replace."""
    return hashlib.sha256(shown([plan.slug, plan.version, plan.config, plan.generation]).encode()).hexdigest()


def _last_decision(slug: str) -> str:
    """Who decided last, for a user whose own decision was refused."""
    if (last := reading.find_decision(slug)) is None:
        return ""
    if last.enabled:
        return _("%(actor)s enabled it at %(time)s.") % {"actor": last.enabled_by, "time": moment(last.enabled_at)}
    return _("%(actor)s disabled it at %(time)s.") % {"actor": last.disabled_by, "time": moment(last.disabled_at)}


@method_decorator(sensitive_post_parameters(), name="dispatch")
class Decide(View):
    page: Page = None  # type: ignore[assignment]
    enabling = True

    def get(self, request: HttpRequest, slug: str) -> HttpResponse:
        if not request.user.has_perm("capabilities.enable_module" if self.enabling else "capabilities.disable_module"):
            raise PermissionDenied
        back = HttpResponseRedirect(self.page.url(ModuleDecision))
        form = ConfirmForm(request, slug, enabling=self.enabling)
        try:
            terms, plan = self.plan_enable(slug) if self.enabling else (None, api.plan_disable(slug))
            if plan and form.is_bound and request.POST.get("plan") != _digest(plan):
                form.add_error(None, _("The plan has changed since it was shown. Check it, and confirm again."))
            if plan and form.is_valid():
                self.commit(plan, form.cleaned_data["reason"])
                return back
        except api.UnknownModule as error:
            raise Http404(str(error)) from None
        except api.CapabilityError as error:
            self.page.message_user(request, f"{translated(error)} {_last_decision(slug)}".strip(), messages.ERROR)
            return back
        if form.guessed_too_often:
            logout(request)
            self.page.message_user(request, _("Too many wrong passwords. Log in again."), messages.ERROR)
            return redirect_to_login(request.path, reverse(f"{self.page.admin_site.name}:login"))
        return self.render(slug, terms, plan, form)

    post = get

    def plan_enable(self, slug: str) -> tuple[TermsForm, api.Plan | None]:
        """The plan is None while the user is still choosing the terms, or if the terms are invalid."""
        modules, before, posted = catalogue.served(slug), reading.find_decision(slug), self.request.POST
        if not modules:
            raise catalogue.unknown(slug)
        actions.check_can_enable(before)
        newest = modules[-1]
        config = dict(before.config) if before and newest.config_schema else {}
        if newest.needs_authority:
            # Omit the authority, so that it defaults to our current DID.
            config.pop("authority", None)
        offered = {"version": newest.version, "config": shown(config)}
        if not posted and (len(modules) > 1 or newest.config_schema):
            return TermsForm(modules, initial=offered), None
        terms = TermsForm(modules, data=posted or offered)
        try:
            if terms.is_valid() and "change" not in posted:
                return terms, api.plan_enable(slug, **terms.cleaned_data)
        except api.InvalidConfig as error:
            terms.add_error(None, translated(error))
        return terms, None

    def commit(self, plan: api.Plan, reason: str) -> None:
        user = self.request.user
        if plan.enabled:
            api.enable(
                plan.slug, plan.version, actor=user, config=plan.config, reason=reason, generation=plan.generation
            )
        else:
            api.disable(plan.slug, actor=user, reason=reason, generation=plan.generation)
        done = _("The module %(slug)s is enabled.") if plan.enabled else _("The module %(slug)s is disabled.")
        said = " ".join([done % {"slug": plan.slug}, plan.hold or _("The decision is being sent to the registry.")])
        self.page.message_user(self.request, said, messages.WARNING if plan.hold else messages.SUCCESS)

    def render(self, slug: str, terms: TermsForm | None, plan: api.Plan | None, form: ConfirmForm) -> HttpResponse:
        modules, site = catalogue.served(slug), self.page.admin_site
        version = plan.version if plan else terms and terms["version"].value()
        module = catalogue.modules.get((slug, str(version)))
        question = _("Enable %(title)s?") if self.enabling else _("Disable %(title)s?")
        context: dict[str, Any] = site.each_context(self.request) | {
            "title": question % {"title": translated(module.title) if module else slug},
            "button": _("Enable") if self.enabling else _("Disable"),
            "opts": self.page.opts,
            "media": self.page.media,
            "back": self.page.url(ModuleDecision),
            "terms": terms,
            "has_choices": len(modules) > 1 or any(each.config_schema for each in modules),
            "schema": module and module.config_schema and shown(module.config_schema),
            "manifest": module and module.manifest,
            "plan": plan,
            "digest": plan and _digest(plan),
            "config": plan and plan.config and shown(plan.config),
            "registry": registry.short(options().registry_did),
            "form": form,
        }
        self.request.current_app = site.name
        return TemplateResponse(self.request, "admin/capabilities/decide.html", context)
