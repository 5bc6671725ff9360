"""A page of the admin, which says why and leads back, in place of Django's bare 403 and 404."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.contrib.admin import AdminSite
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest
from django.template.response import TemplateResponse
from django.utils.translation import gettext as _

from outbox.admin.rendering import for_its_viewer
from outbox.core.english import gettext_noop, translated
from outbox.core.languages import in_one_language


def explained(site: AdminSite, view: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a view of this site, which then answers in one language. The status stays 403 or 404."""

    @wraps(view)
    def wrapper(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        try:
            return view(request, *args, **kwargs)
        except PermissionDenied:
            status, title = 403, _("You may not do this")
            text = _("Your permissions do not allow it. Nothing was changed.")
        except Http404 as error:
            status, title = 404, _("Not found")
            text = translated(error) or _("It may have been renamed or deleted. Nothing was changed.")
        request.current_app = site.name
        context = site.each_context(request) | {"title": title, "text": text}
        return TemplateResponse(request, "admin/outbox/refused.html", context, status=status)

    # Translators: The admin pages stay in English until this is translated.
    return in_one_language(wrapper, gettext_noop("All is well"))


def staff_view(site: AdminSite, view: Callable[..., Any]) -> Callable[..., Any]:
    """`site.admin_view`, with its refusals explained and its page made fit for its viewer."""
    return explained(site, for_its_viewer(site, site.admin_view(view)))
