"""How values look on a page."""

from typing import Any

from django.contrib import admin
from django.db.models import Model
from django.utils import formats
from django.utils.html import format_html

from outbox.times import moment


def badge(tone: str, text: object) -> str:
    """`tone` is good, busy, warn, bad or quiet."""
    return format_html('<span class="outbox-badge outbox-{}">{}</span>', tone, text)


def standing(state: str, why: str) -> str:
    """For a list: a row's badge, and under it why it waits."""
    return format_html('{} <div class="quiet outbox-why">{}</div>', state, why) if why else state


def time_column(field: str, title: Any) -> Any:
    @admin.display(description=title, ordering=field)
    def column(self: object, row: Model) -> str:
        return format_html('<span class="outbox-time">{}</span>', moment(getattr(row, field)))

    return column


def grouped(count: int) -> str:
    return formats.number_format(count, force_grouping=True)
