"""Keeping a page in one language.

Waybill ships no catalogue, and Django translates only its own words. So until the host has translated our pages into
the active language, the whole of each is in English.
"""

import functools
from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.conf.urls.i18n import is_language_prefix_patterns_used
from django.http import HttpRequest
from django.template.response import SimpleTemplateResponse
from django.utils import translation

from outbox.core.english import catalogue


def _english_for(request: HttpRequest, sample: str) -> str:
    """The code of the English to show instead of the active language; empty to keep that."""
    messages = catalogue()
    if messages is None or messages.get(sample) or str(translation.get_language()).startswith("en"):
        return ""
    if not is_language_prefix_patterns_used(getattr(request, "urlconf", settings.ROOT_URLCONF))[0]:
        return "en"
    # Links name their language, so they would lead nowhere unless the site has English.
    try:
        return translation.get_supported_language_variant("en")
    except LookupError:
        return ""


def in_one_language(view: Callable[..., Any], sample: str) -> Callable[..., Any]:
    """Have a view answer in English unless the active language has a translation of the message `sample`."""

    @functools.wraps(view)
    def wrapper(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        if not (english := _english_for(request, sample)):
            return view(request, *args, **kwargs)
        with translation.override(english):
            response = view(request, *args, **kwargs)
        response.setdefault("Content-Language", english)
        if isinstance(response, SimpleTemplateResponse):
            # It is rendered later, so that the host's middleware can still change its context.
            vars(response)["render"] = translation.override(english)(response.render)
        return response

    return wrapper
