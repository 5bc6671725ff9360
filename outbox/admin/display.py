"""How values look on a page."""

from datetime import datetime
from decimal import Decimal
from typing import Any

from django.contrib import admin
from django.contrib.admin.utils import quote
from django.db.models import Model
from django.urls import NoReverseMatch, reverse
from django.utils import formats
from django.utils.html import format_html
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from outbox.core.english import translated
from outbox.core.times import moment, since
from outbox.transport.urls import without_query


def badge(tone: str, text: object) -> str:
    """`tone` is good, busy, warn, bad or quiet."""
    return format_html('<span class="outbox-badge outbox-{}">{}</span>', tone, text)


def state_cell(state: str, why: str) -> str:
    """A list cell with a row's badge and, under it, the reason why the row waits."""
    return format_html('{} <div class="quiet outbox-why">{}</div>', state, why) if why else state


def time_column(field: str, title: Any) -> Any:
    @admin.display(description=title, ordering=field)
    def column(self: object, row: Model) -> str:
        return format_html('<span class="outbox-time">{}</span>', moment(getattr(row, field)))

    return column


def text_column(field: str, title: Any) -> Any:
    """For a field that has our own text in English, such as an error."""
    return admin.display(description=title)(lambda page, row: translated(getattr(row, field)) or "-")


def grouped(count: int | Decimal) -> str:
    return formats.number_format(count, use_l10n=True, force_grouping=True)


def admin_url(site: admin.AdminSite, model: type[Model], pk: Any = None) -> str:
    """The model's list, or one row's page; empty where the site has neither."""
    name = f"{site.name}:{model._meta.app_label}_{model._meta.model_name}"
    try:
        return reverse(f"{name}_changelist") if pk is None else reverse(f"{name}_change", args=[quote(pk)])
    except NoReverseMatch:
        return ""


def linked(text: object, url: str, css: str = "") -> str:
    if url:
        return format_html('<a href="{}" class="{}">{}</a>', url, css, text)
    return format_html('<span class="{}">{}</span>', css, text)


def age(at: datetime | None, *, ago: bool = False) -> str:
    """How long since then, with the time itself on hover."""
    if at is None:
        return "-"
    text = _("%(age)s ago") % {"age": since(at)} if ago else since(at)
    return format_html('<time datetime="{}" title="{}">{}</time>', at.isoformat(), moment(at), text)


def path_column() -> Any:
    """A row's path without its query, which may contain a credential."""
    return admin.display(description=gettext_lazy("path"))(lambda page, row: without_query(row.path))
