"""What every view of the portal does first: check the link, and limit the rate of actions."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode

from django.contrib.auth.decorators import login_not_required
from django.db import transaction
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import render
from django.template.loader import render_to_string
from django.urls import reverse
from django.utils.translation import gettext as _
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.debug import sensitive_post_parameters, sensitive_variables
from django.views.decorators.http import require_http_methods

from outbox.core import clock
from outbox.core.db import write_transaction
from outbox.core.english import gettext_noop
from outbox.core.languages import in_one_language
from outbox.core.text import with_controls_shown
from outbox.errors import OutboxError
from outbox.webhooks.actions import endpoints_of
from outbox.webhooks.errors import InvalidEndpoint
from outbox.webhooks.models import Endpoint, Tenant
from outbox.webhooks.portal import links, wording

# The limit is for each tenant, across all links and processes.
ACTIONS_PER_MINUTE = 30
_HEADERS = {"Referrer-Policy": "no-referrer", "X-Frame-Options": "SAMEORIGIN", "X-Robots-Tag": "noindex"}


@dataclass(frozen=True)
class Visit:
    """A request with a link that we have signed."""

    request: HttpRequest
    token: str
    link: links.Link

    def endpoint(self, public_id: str) -> Endpoint:
        """The only way in which a view gets an endpoint, so that it never gets another tenant's."""
        found: Endpoint | None = endpoints_of(self.link.tenant).filter(remote__name=public_id).first()
        if found is None:
            raise Http404
        return found

    def render(self, template: str, *, status: int = 200, **context: Any) -> HttpResponse:
        shared: dict[str, Any] = {"token": self.token, "tenant": self.link.tenant, "back_url": self.link.back_url}
        shared["done"] = wording.done(self.request.GET.get("done", ""))
        html = render_to_string(f"outbox/portal/{template}.html", shared | context, self.request)
        return HttpResponse(with_controls_shown(html), status=status)

    def redirect(self, name: str, *args: str, done: str = "") -> HttpResponse:
        url = reverse(f"outbox_webhooks:{name}", args=[self.token, *args])
        return HttpResponseRedirect(f"{url}?{urlencode({'done': done})}" if done else url, status=303)

    def refuse(self, status: int, title: str, text: str) -> HttpResponse:
        return self.render("refused", status=status, title=title, text=text)


def portal_view(*methods: str) -> Callable[[Callable[..., HttpResponse]], Callable[..., HttpResponse]]:
    """Makes a view of a function that takes a `Visit`."""

    def decorate(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
        @functools.wraps(view)
        @transaction.non_atomic_requests
        @login_not_required
        # Another site cannot forge a request, because it does not know the token, and no cookie stands in for that.
        @csrf_exempt
        @never_cache
        @sensitive_post_parameters()
        @sensitive_variables()
        @require_http_methods([*methods, *["HEAD"] * ("GET" in methods)])
        def checked(request: HttpRequest, token: str, **arguments: str) -> HttpResponse:
            response = _respond(view, request, token, arguments)
            for name, value in _HEADERS.items():
                response[name] = value
            return response

        # Translators: The customers' portal stays in English until this is translated.
        return in_one_language(checked, gettext_noop("Add endpoint"))

    return decorate


def _respond(view: Callable[..., HttpResponse], request: HttpRequest, token: str, arguments: Any) -> HttpResponse:
    link = links.read(token)
    if link is None or link.has_expired:
        title = _("This link has expired") if link else _("This link is not valid")
        text = _("Open your webhook settings again from your account to get a new one.")
        context = {"title": title, "text": text, "back_url": link and link.back_url}
        return render(request, "outbox/portal/refused.html", context, status=403)
    visit = Visit(request, token, link)
    if request.method == "POST" and (seconds := _must_wait(link.tenant)):
        text = _("Nothing was done. Try again in %(seconds)d s.") % {"seconds": seconds}
        response = visit.refuse(429, _("Too many actions"), text)
        response["Retry-After"] = seconds
        return response
    try:
        return view(visit, **arguments)
    except Http404:
        return visit.refuse(404, _("Not found"), _("It may have been deleted, or be too old to be kept."))
    except InvalidEndpoint as error:
        return visit.refuse(409, _("Nothing was done"), wording.problem(error))
    except OutboxError:
        # Its text is for the operator.
        return visit.refuse(409, _("Nothing was done"), _("There is a fault on our side. Please contact support."))


def _must_wait(tenant: str) -> int:
    """Count an action. Returns 0 if it is within the limit, or else the seconds until the next is."""
    with write_transaction():
        row, now = Tenant.lock(tenant), clock.now()
        left = (row.counted_from + timedelta(minutes=1) - now).total_seconds()
        # It is more than a minute if the clock has been set back.
        if not 0 < left <= 60:
            row.counted_from, row.actions = now, 0
        elif row.actions >= ACTIONS_PER_MINUTE:
            return math.ceil(left)
        row.actions += 1
        row.save()
    return 0
