"""Showing the characters with which a name or a payload could mislead its reader."""

import functools
import re
from collections.abc import Callable
from typing import Any

from django.http import HttpResponse
from django.template.response import SimpleTemplateResponse

from outbox.core.text import MISLEADING

# Tags and text areas hold values that a form sends back, so they stay as they are. Users' own "<" and ">" are escaped.
_OUTSIDE_FORMS = re.compile(rf"(<textarea\b.*?</textarea>|<[^>]*>)|{MISLEADING.pattern}", re.DOTALL)


def showing_controls(view: Callable[..., Any]) -> Callable[..., Any]:
    """Have a view's page show each such character by its number, as in "[U+202E]"."""

    @functools.wraps(view)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if isinstance(response := view(*args, **kwargs), SimpleTemplateResponse):
            response.add_post_render_callback(_show)
        return response

    return wrapper


def _show(response: HttpResponse) -> None:
    if MISLEADING.search(page := response.content.decode(response.charset)):
        response.content = _OUTSIDE_FORMS.sub(lambda found: found[1] or f"[U+{ord(found[0]):04X}]", page)
