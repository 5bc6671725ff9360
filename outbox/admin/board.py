"""The parts of the overview and of the needs-attention list, for one viewer."""

from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from operator import or_
from typing import Any

from django.conf import settings
from django.db.models import F, Q
from django.db.models.functions import Coalesce
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from outbox.admin.charts import charts
from outbox.admin.display import age, grouped, linked
from outbox.admin.figures import rows_of
from outbox.admin.remote_states import remote_badge
from outbox.admin.running import alert_badge, job_badge
from outbox.admin.viewer import Viewer
from outbox.core import schema
from outbox.core.english import translated
from outbox.models import Alert, Attempt, Attention, Heartbeat, Overview, Remote
from outbox.monitoring import naming, panels, status
from outbox.monitoring.panels import Panel, Trouble
from outbox.monitoring.problems import NAMED, Problem, Survey
from outbox.monitoring.status import WorkStatus
from outbox.options import options
from outbox.remotes.lookup import DRAIN

# The most to show of: remotes, alerts, and the rows of one trouble.
REMOTES = 25
ALERTS = 6
ROWS = 10

Part = dict[str, Any]


def _parts(kinds: Iterable[Panel]) -> int:
    return sum(bool(panel.owed) + len(panel.troubles) for panel in kinds)


class Board:
    """The templates call these methods. With a `remote`, they cover only that remote's work."""

    def __init__(self, viewer: Viewer, *, remote: Remote | None = None, kind: str = "") -> None:
        self.viewer, self.remote = viewer, remote
        self.panels = [panel for panel in viewer.panels() if kind in {"", panel.name}]
        self.kinds = [panel for panel in self.panels if viewer.may_view(panel.model)]
        self.own_count = naming.own().count()
        self.survey = Survey(Remote.objects.filter(pk=remote.pk) if remote else None)
        named = [remote] if remote else self._worth_naming()
        self.statuses = status.by_kind(self.panels, named)
        if remote:
            self.statuses = {
                name: {pk: each for pk, each in found.items() if pk == remote.pk}
                for name, found in self.statuses.items()
            }
        self.heartbeats = Heartbeat.of_every_job()
        self.shown_remotes = named if viewer.may_view(Remote) else []

    def _worth_naming(self) -> list[Remote]:
        """Every remote if they are few. Otherwise the first few of each sort that could be among the most urgent."""
        own = naming.own().order_by("name")
        if self.own_count <= REMOTES:
            return list(own)
        running = own.exclude(mode=Remote.Mode.OFF)
        sorts = [own, running, running.filter(mode=Remote.Mode.PAUSED)]
        sorts += [own.filter(pk__in=self._in_trouble), running.filter(down_since__isnull=False)]
        sorts.append(own.filter(pk__in=sorted(self.survey.failures)[:REMOTES]))
        for panel in self.panels:
            work = [(panel.owed, panel.remote), *((trouble.rows, trouble.remote) for trouble in panel.troubles)]
            for rows, lookup in work:
                if rows and lookup:
                    sorts.append(running.filter(pk__in=panels.with_remote(rows(), lookup).values("remote_pk")))
        return list(own.filter(reduce(or_, (Q(pk__in=sort.values("pk")[:REMOTES]) for sort in sorts))))

    @cached_property
    def _problems(self) -> list[Problem]:
        return list(self.survey.problems())

    @cached_property
    def _in_trouble(self) -> set[int]:
        return {each.remote.pk for each in self._problems if each.remote}

    def _whole(self, panel: Panel) -> WorkStatus:
        return status.combined(self.statuses[panel.name].values())

    def _troubles(self) -> Iterator[tuple[Panel, Trouble, int]]:
        for panel in self.panels:
            counts = self._whole(panel).troubles
            yield from ((panel, trouble, counts[trouble.name]) for trouble in panel.troubles if counts[trouble.name])

    @cached_property
    def dead(self) -> Part | None:
        """A warning that workers have stopped. Everyone who may view any work sees it."""
        stale = [each for each in self.heartbeats if each.is_stale]
        if not stale:
            return None
        last = max((each.beat_at for each in stale if each.beat_at), default=None)
        # Judge by the drain job, because hourly jobs still look fresh long after the cluster has died.
        everything = all(each.is_stale for each in self.heartbeats if each.job == DRAIN)
        names = ", ".join(each.job for each in stale) if self.viewer.may_view(Heartbeat) else ""
        return {"everything": everything, "jobs": names, "last": last and age(last, ago=True)}

    @cached_property
    def outages(self) -> list[Part]:
        """What is wrong with remotes and jobs, the worst first."""
        found = []
        for problem in self._problems if self.viewer.may_view(Remote) else ():
            remote = problem.remote
            url = self.viewer.row_url(remote) if remote else self.viewer.list_url(Remote, health=problem.state)
            since = problem.since and age(problem.since)
            found.append({"text": linked(problem.text, url), "age": since, "note": translated(problem.note)})
        for each in self.heartbeats if self.viewer.may_view(Heartbeat) else ():
            if each.last_error:
                text = linked(_("The job %(job)s is failing") % {"job": each.job}, self.viewer.list_url(Heartbeat))
                found.append({"text": text, "note": translated(each.last_error)})
        return found

    @cached_property
    def paused(self) -> list[str]:
        if not self.viewer.may_view(Remote):
            return []
        rows = self.survey.remotes.filter(mode=Remote.Mode.PAUSED)
        first = list(rows.order_by("name")[:NAMED])
        rest = rows.count() - NAMED if len(first) == NAMED else 0
        more = linked(
            _("%(count)s more") % {"count": grouped(rest)}, self.viewer.list_url(Remote, mode__exact="paused")
        )
        return [*(linked(each, self.viewer.row_url(each)) for each in first), *([more] if rest else [])]

    @cached_property
    def alerting(self) -> Part | None:
        """The alerts that are open. Everyone sees how many. They are named unless the page already has their causes."""
        alerts = Alert.objects.open()
        if not (count := alerts.count()):
            return None
        text = ngettext("%(count)s alert is open", "%(count)s alerts are open", count) % {"count": grouped(count)}
        is_explained = self.dead or self.outages or self.attention["count"]
        shown = alerts.order_by("-pk")[:ALERTS] if self.viewer.may_view(Alert) and not is_explained else ()
        return {
            "link": linked(text, self.viewer.list_url(Alert)),
            "titles": [linked(alert, self.viewer.row_url(alert)) for alert in shown],
        }

    @property
    def has_problems(self) -> bool:
        """Whether the top of the page says that something is wrong."""
        return bool(self.dead or self.outages or self.alerting)

    def is_partial(self) -> bool:
        """Whether something could be wrong that this page would not show."""
        sees_all = self.viewer.may_view(Remote) and self.viewer.may_view(Heartbeat)
        return bool(self.remote) or not sees_all or _parts(self.panels) < _parts(panels.registry.values())

    @property
    def commands(self) -> Part:
        """As they are typed here. Only the standalone site has names for variables."""
        program, start = ("waybill", "up") if schema.variable_names else ("manage.py", "qcluster")
        return {"start": f"{program} {start}", "emit": f"{program} outbox emit"}

    @cached_property
    def attention(self) -> Part:
        troubles = [
            {
                "title": trouble.title,
                "count": grouped(n),
                "url": self.viewer.figure_url(panel, trouble.name, self.remote),
            }
            for panel, trouble, n in self._troubles()
        ]
        count = sum(n for *_each, n in self._troubles())
        text = ngettext("%(count)s thing needs attention", "%(count)s things need attention", count) % {
            "count": grouped(count)
        }
        url = self.viewer.list_url(Attention, remote=self.remote)
        return {"count": count, "text": text, "link": linked(text, url), "troubles": troubles}

    def first_steps(self) -> Part | None:
        """The getting-started steps, which are shown until there has been some work."""
        if self.remote or any(self.statuses.values()) or not self.viewer.may_view(Remote):
            return None
        # There may be work that this viewer may not see.
        if any(status.by_kind().values()):
            return None
        remote, site = next(iter(self.shown_remotes), None), self.viewer.site
        may_add = site.is_registered(Remote) and site.get_model_admin(Remote).has_add_permission(self.viewer.request)
        return {
            "setting": schema.setting_name("OUTBOX", "REMOTES"),
            "remote": remote,
            "remote_url": remote and self.viewer.row_url(remote),
            "add_url": f"{self.viewer.list_url(Remote)}add/" if may_add else "",
        }

    def _figures(self, panel: Panel, work: WorkStatus, remote: Remote | None) -> Part:
        viewer = self.viewer

        def count(value: int, url: str, css: str = "") -> str:
            return linked(grouped(value), url, css if value else "outbox-zero")

        logged = viewer.list_url(Attempt, outcome__exact="done", remote__id__exact=remote and remote.pk)
        figures: Part = {
            "kind": panel.name,
            "title": linked(panel.title, viewer.list_url(panel.model)),
            "attention": count(
                work.needing_attention, viewer.list_url(Attention, kind=panel.name, remote=remote), "outbox-alarm"
            ),
            "success": work.last_success_at and linked(age(work.last_success_at, ago=True), logged),
            "others": [
                linked(f"{each.title}: {grouped(n)}", viewer.figure_url(panel, each.name, remote))
                for each in panel.figures
                if (n := work.figures[each.name])
            ],
        }
        if panel.owed:
            owed = viewer.figure_url(panel, "owed", remote)
            figures |= {
                "waiting": count(work.waiting, viewer.figure_url(panel, "waiting", remote)),
                "in_flight": count(work.in_flight, viewer.figure_url(panel, "in_flight", remote)),
                "oldest": work.oldest_at and linked(age(work.oldest_at), owed),
            }
        return figures

    def work(self) -> list[Part]:
        shown = [panel for panel in self.kinds if self.statuses[panel.name] or not self.remote]
        return [self._figures(panel, self._whole(panel), self.remote) for panel in shown]

    def remotes(self) -> Part:
        def of(remote: Remote) -> list[tuple[Panel, WorkStatus]]:
            return [(panel, found) for panel in self.kinds if (found := self.statuses[panel.name].get(remote.pk))]

        def urgency(remote: Remote) -> tuple[bool, ...]:
            whole = status.combined(found for _panel, found in of(remote))
            is_wrong = remote.is_down or remote.pk in self.survey.failures
            is_off = remote.mode == Remote.Mode.OFF
            return (
                remote.pk not in self._in_trouble,
                is_off,
                not is_wrong,
                not whole.needing_attention,
                not whole.waiting,
            )

        # Sort by urgency only when some remotes must be left out, because rows that move around are hard to read.
        shown = self.shown_remotes
        rows = [
            {
                "remote": remote,
                "name": linked(remote.name, self.viewer.row_url(remote)),
                "state": remote_badge(remote, self.survey),
                "charts_url": self.viewer.list_url(Overview, remote=remote) if self.viewer.may_view(Attempt) else "",
                "success": remote.last_success_at
                and linked(age(remote.last_success_at, ago=True), self.viewer.row_url(remote)),
                "work": [self._figures(panel, found, remote) for panel, found in of(remote)],
            }
            for remote in (sorted(shown, key=urgency)[:REMOTES] if shown[REMOTES:] else shown)
        ]
        more = max(self.own_count - REMOTES, 0) if shown and not self.remote else 0
        return {"rows": rows, "more": more, "url": self.viewer.list_url(Remote)}

    def charts(self) -> list[Part]:
        # Customers' endpoints share their counts, so one has no charts of its own.
        is_counted = not (self.remote and self.remote.is_customers)
        return charts(self.viewer, self.remote) if is_counted and self.viewer.may_view(Attempt) else []

    def jobs(self) -> list[Part]:
        url = self.viewer.list_url(Heartbeat)
        return [
            {"name": linked(each.job, url), "state": job_badge(each), "beat": age(each.beat_at, ago=True)}
            for each in (self.heartbeats if self.viewer.may_view(Heartbeat) else ())
        ]

    def alerts(self) -> Part | None:
        if not self.viewer.may_view(Alert):
            return None
        started = Alert.objects.filter(started_at__isnull=False)
        rows = [
            {
                "pk": alert.pk,
                "title": linked(alert, self.viewer.row_url(alert)),
                "state": alert_badge(alert),
                "when": age(alert.cleared_at or alert.started_at, ago=True),
                "mail_error": alert.mail_error,
            }
            for alert in started.order_by(F("cleared_at").desc(nulls_first=True), "-pk")[:ALERTS]
        ]
        return {
            "rows": rows,
            "url": self.viewer.list_url(Alert),
            "admins_setting": schema.setting_name("ADMINS"),
            "remote_setting": schema.setting_name("OUTBOX", "ALERT_REMOTE"),
            "no_recipients": not (settings.ADMINS or options().alert_remote),
        }

    def troubles(self) -> list[Part]:
        """Each trouble, with the rows that have been in it longest."""
        return [
            {
                "key": f"{panel.name}.{trouble.name}",
                "trouble": trouble,
                "count": grouped(count),
                "url": self.viewer.figure_url(panel, trouble.name, self.remote),
                "rows": self._rows(trouble),
                "more": count > ROWS and grouped(count - ROWS),
            }
            for panel, trouble, count in self._troubles()
        ]

    def _oldest(self, trouble: Trouble) -> Any:
        rows = panels.with_remote(rows_of(trouble, self.remote), trouble.remote)
        # Ordered by an expression, so that the database does not scan the time index of the whole table.
        return rows.annotate(listed_since=Coalesce(trouble.since, trouble.since)).order_by("listed_since", "pk")[:ROWS]

    def _rows(self, trouble: Trouble) -> list[Part]:
        rows = list(self._oldest(trouble))
        remotes = Remote.objects.in_bulk({row.remote_pk for row in rows} - {None})
        return [self._row(trouble, row, remotes.get(row.remote_pk)) for row in rows]

    def _row(self, trouble: Trouble, row: Any, remote: Remote | None) -> Part:
        return {
            "pk": row.pk,
            "name": linked(str(row)[:200], self.viewer.row_url(row)),
            "why": translated(trouble.why(row))[:500],
            "remote": linked(remote.name, self.viewer.row_url(remote)) if remote else "",
            "since": age(row.listed_since, ago=True),
        }
