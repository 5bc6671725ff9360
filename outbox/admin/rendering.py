"""The last changes to every admin page, which are made once it is rendered.

A list's columns are not given the request, and Django links to a related row without checking any permission.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse
from django.template.response import SimpleTemplateResponse

from outbox.admin.display import admin_url
from outbox.admin.viewer import Viewer
from outbox.core.text import with_controls_shown

# A link that may lead to a list or to one of its rows.
_LINK = re.compile(r'<a href="(?P<list>[^"?]*?/)(?:[^/"?]+/change/)?(?:\?[^"]*)?"[^>]*>(?P<text>.*?)</a>', re.DOTALL)


def for_its_viewer(site: AdminSite, view: Callable[..., Any]) -> Callable[..., Any]:
    """Have a view's page show misleading characters by number, and link only to what its viewer may open."""

    @functools.wraps(view)
    def wrapper(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        if isinstance(response := view(request, *args, **kwargs), SimpleTemplateResponse):
            response.add_post_render_callback(functools.partial(_finish, Viewer(request, site)))
        return response

    return wrapper


def _finish(viewer: Viewer, response: HttpResponse) -> None:
    models = {admin_url(viewer.site, model): model for model in viewer.site._registry}

    def if_allowed(link: re.Match[str]) -> str:
        model = models.get(link["list"])
        return link["text"] if model and not viewer.list_url(model) else link[0]

    response.content = with_controls_shown(_LINK.sub(if_allowed, response.content.decode(response.charset)))
