from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import groupby
from typing import Any

from django import forms
from django.conf import settings
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from outbox.transport import urls
from outbox.webhooks import catalogue
from outbox.webhooks.models import MAX_DESCRIPTION_LENGTH


class EndpointForm(forms.Form):
    """The API checks the values."""

    url = forms.CharField(max_length=urls.MAX_LENGTH)
    description = forms.CharField(max_length=MAX_DESCRIPTION_LENGTH, required=False)
    events = forms.Field(widget=forms.SelectMultiple, error_messages={"required": _("Choose at least one event.")})
    # The values with which the form was opened.
    shown = forms.JSONField(required=False, widget=forms.HiddenInput)

    def values(self) -> dict[str, Any]:
        """A field that was not edited keeps its present value, which a colleague may have changed meanwhile."""
        values = dict(self.cleaned_data)
        shown = values.pop("shown")
        for name, value in (values | {"events": sorted(values["events"])}).items():
            if isinstance(shown, dict) and shown.get(name) == value:
                values[name] = self.initial.get(name, value)
        return values

    def choices(self) -> dict[str, Any]:
        """The catalogue in groups, and the chosen patterns that it does not offer."""
        chosen, groups = self["events"].value() or [], grouped(catalogue.event_types())
        offered = {catalogue.EVERYTHING, *catalogue.registry, *(pattern for pattern, _kinds in groups)}
        return {"chosen": chosen, "groups": groups, "others": [each for each in chosen if each not in offered]}


def grouped(kinds: Iterable[catalogue.EventType]) -> list[tuple[str, list[catalogue.EventType]]]:
    """By the pattern for the first part of their names, which is empty for a name of one part."""

    def pattern(kind: catalogue.EventType) -> str:
        return f"{kind.name.partition('.')[0]}.*" if "." in kind.name else ""

    return [(key, list(members)) for key, members in groupby(sorted(kinds, key=pattern), pattern)]


def read_utc(text: str) -> datetime | None:
    """The value of a `datetime-local` input that is labelled as UTC."""
    try:
        value = datetime.fromisoformat(text.strip())
    except ValueError:
        return None
    if not 1970 <= value.year <= 9000:
        return None
    value = value.replace(tzinfo=value.tzinfo or UTC)
    return value if settings.USE_TZ else timezone.make_naive(value, timezone.get_default_timezone())
