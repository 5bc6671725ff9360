"""The filters of the portal's templates."""

from datetime import datetime

from django import template
from django.template.loader import render_to_string

register = template.Library()


@register.filter
def portal_time(at: datetime) -> str:
    """For a time inside a translated sentence, where a template cannot be included."""
    return render_to_string("outbox/portal/time.html", {"at": at})
