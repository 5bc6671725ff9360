"""The overview's charts, as shapes for admin/outbox/board/charts.html.

A period is one unit wide and a chart 100 high. The drawing is stretched to fit, so it contains no text.
"""

from collections.abc import Sequence
from datetime import datetime
from itertools import count
from typing import Any

from django.utils import formats
from django.utils.translation import gettext as _

from outbox.admin.display import grouped, linked
from outbox.admin.viewer import Viewer
from outbox.core.times import local
from outbox.models import Attempt, Remote
from outbox.monitoring import tallies
from outbox.monitoring.tallies import Period

# The minimum height of a bar, so that one failure among thousands is still visible.
THINNEST = 2.0


def charts(viewer: Viewer, remote: Remote | None) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "title": title,
            **_chart(viewer, remote, tallies.series(minutes=minutes, count=n, remote=remote)),
        }
        for name, title, minutes, n in (("hour", _("Last hour"), 1, 60), ("day", _("Last day"), 60, 24))
    ]


def _chart(viewer: Viewer, remote: Remote | None, periods: Sequence[Period]) -> dict[str, Any]:
    def attempts(start: datetime, end: datetime | None = None, outcome: str | None = None) -> str:
        times = {"at__gte": start.isoformat(), "at__lt": end and end.isoformat()}
        return viewer.list_url(Attempt, **times, outcome__exact=outcome, remote__id__exact=remote and remote.pk)

    sums = {name: sum(getattr(each, name) for each in periods) for name in tallies.SUMS}
    whole = Period(start=periods[0].start, end=periods[-1].end, **sums)
    most = _round_up(max(each.delivered + each.failed for each in periods))
    slowest = _round_up(max(each.latency or 0 for each in periods))
    bars = [
        {"x": x, "url": attempts(each.start, each.end), "label": _label(each), **_stack(each, most)}
        for x, each in enumerate(periods)
        if each.delivered or each.failed
    ]
    return {
        "width": len(periods),
        "delivered": linked(grouped(whole.delivered), attempts(whole.start, outcome="done")),
        "failed": linked(grouped(whole.failed), attempts(whole.start, outcome="failed")),
        "latency": linked(_duration(whole.latency), attempts(whole.start)),
        "summary": _label(whole),
        "most": grouped(most),
        "slowest": _duration(slowest),
        "bars": bars,
        "line": _line(periods, slowest),
        "times": [*(_clock(each.start) for each in periods[:: len(periods) // 4]), _clock(whole.end)],
    }


def _round_up(value: float) -> int:
    return next(top for power in count() for step in (1, 2, 3, 5) if (top := step * 10**power) >= value)  # type: ignore[no-any-return]


def _stack(period: Period, most: int) -> dict[str, str]:
    failed, delivered = (n and max(100 * n / most, THINNEST) for n in (period.failed, period.delivered))
    delivered = min(delivered, 100 - failed)
    shape = {"failed": failed, "failed_y": 100 - failed, "delivered": delivered, "y": 100 - failed - delivered}
    return {name: f"{value:.1f}" for name, value in shape.items()}


def _line(periods: Sequence[Period], slowest: int) -> str:
    """An SVG path with gaps where there was no request. A single point is a zero-length stroke, drawn as a dot."""
    steps, joined = [], False
    for x, each in enumerate(periods):
        if each.latency is not None:
            steps.append(f"{'L' if joined else 'M'}{x + 0.5} {100 - 100 * each.latency / slowest:.1f}h0")
        joined = each.latency is not None
    return "".join(steps)


def _clock(at: datetime) -> str:
    return formats.time_format(local(at), "H:i")


def _duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return "-"
    if milliseconds < 999.5:
        return _("%(count)d ms") % {"count": round(milliseconds)}
    return _("%(seconds)s s") % {"seconds": formats.number_format(round(milliseconds / 1000, 1))}


def _label(period: Period) -> str:
    return _("%(start)s to %(end)s: %(delivered)s delivered, %(failed)s failed, mean latency %(latency)s") % {
        "start": _clock(period.start),
        "end": _clock(period.end),
        "delivered": grouped(period.delivered),
        "failed": grouped(period.failed),
        "latency": _duration(period.latency),
    }
