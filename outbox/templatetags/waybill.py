"""The filters of our admin templates."""

from datetime import datetime

from django import template

from outbox.core import english, times

register = template.Library()
register.filter("translated", english.translated)


@register.filter
def moment(value: datetime | None) -> str:
    return times.moment(value) if value else ""
