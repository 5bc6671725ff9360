"""CSV export of lists, escaped so that a spreadsheet does not run a cell as a formula."""

import csv
import html
import io
import json
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from decimal import Decimal
from itertools import islice
from typing import Any

from django.contrib.admin.utils import label_for_field, lookup_field
from django.core.serializers.json import DjangoJSONEncoder
from django.db.models import QuerySet
from django.http import StreamingHttpResponse
from django.utils import timezone, translation
from django.utils.html import strip_tags
from django.utils.safestring import SafeData

from outbox.core.times import local

# How many rows are in memory at once. Each may have a payload.
CHUNK = 100
# Matches where a formula would start: at the start of the text, or after a character that a spreadsheet may treat as a
# separator.
_FORMULA = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[^\S\t\r\n]*+"*+[=+\-@\uff1d\uff0b\uff0d\uff20])')


def cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, int | float | Decimal):
        return str(value)
    if isinstance(value, datetime):
        return local(value).isoformat(" ", "seconds")
    if isinstance(value, bytes | memoryview):
        text = bytes(value).decode(errors="backslashreplace")
    elif isinstance(value, dict | list):
        text = json.dumps(value, cls=DjangoJSONEncoder, ensure_ascii=False)
    else:
        text = html.unescape(strip_tags(str(value))) if isinstance(value, SafeData) else str(value)
    # Pages show an empty value as a dash.
    return "" if text == "-" else _FORMULA.sub("'", text.replace("\0", "\ufffd"))


def as_csv(page: Any, rows: QuerySet[Any], columns: list[Any]) -> StreamingHttpResponse:
    """`columns` are named as in `list_display`."""
    # The rows are streamed after the view has returned, when the user's time zone and language may be inactive.
    zone, language = timezone.get_current_timezone(), translation.get_language()

    def lines(table: Iterable[Iterable[object]]) -> bytes:
        text = io.StringIO()
        with timezone.override(zone), translation.override(language):
            csv.writer(text, quoting=csv.QUOTE_ALL).writerows(map(cell, values) for values in table)
        return text.getvalue().encode(errors="backslashreplace")

    def content() -> Iterator[bytes]:
        # Excel reads the file as UTF-8 only if it starts with a byte order mark.
        yield "\ufeff".encode() + lines([[_heading(page, name) for name in columns]])
        remaining = rows.iterator(CHUNK)
        while chunk := list(islice(remaining, CHUNK)):
            page.prepare(chunk)
            yield lines((_value(page, row, name) for name in columns) for row in chunk)

    name = f"{page.opts.app_label}-{page.opts.model_name}.csv"
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingHttpResponse(content(), content_type="text/csv; charset=utf-8", headers=headers)


def _heading(page: Any, name: Any) -> str:
    if name not in {*page.csv_fields, *page.csv_payload_fields}:
        return str(label_for_field(name, page.model, page))
    # The heading of `public_path`, which omits the path's secret part, is just `path`.
    return str(name).removeprefix("public_")


def _value(page: Any, row: Any, name: Any) -> object:
    return lookup_field(name, row, page)[2]
