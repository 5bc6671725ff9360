"""The pages for snapshots, jobs, clusters and alerts."""

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.urls import reverse
from django.utils.html import format_html
from django.utils.translation import gettext_lazy as _

from outbox.admin.base import Page
from outbox.admin.display import badge, path_column, text_column, time_column
from outbox.core import jobs
from outbox.models import Alert, Heartbeat
from outbox.models.heartbeat import Cluster


def job_badge(heartbeat: Heartbeat) -> str:
    if heartbeat.is_stale:
        return badge("bad", _("Stale"))
    if heartbeat.last_error:
        return badge("warn", _("Failing"))
    return badge("good", _("Alive"))


def alert_badge(alert: Alert) -> str:
    if alert.cleared_at:
        return badge("good", _("Cleared"))
    return badge("warn", _("Clearing")) if alert.quiet_since else badge("bad", _("Open"))


class SnapshotAdmin(Page):
    list_display = ["remote", "public_path", "landed", "pushed", "size", "error"]
    list_display_links = None
    list_filter = ["remote"]
    list_select_related = ["remote"]
    fields = list_display
    pushed = time_column("pushed_at", _("last pushed"))
    public_path = path_column()
    error = text_column("last_error", _("last error"))


class HeartbeatAdmin(Page):
    list_display = ["job", "health", "beat", "last_counts", "error"]
    list_display_links = None
    fields = list_display
    beat = time_column("beat_at", _("last heartbeat"))
    error = text_column("last_error", _("last error"))

    def get_queryset(self, request: HttpRequest) -> QuerySet[Heartbeat]:
        return Heartbeat.objects.filter(job__in=jobs.registry).order_by("job")

    @admin.display(description=_("state"))
    def health(self, heartbeat: Heartbeat) -> str:
        return job_badge(heartbeat)

    @admin.display(description=_("last run"))
    def last_counts(self, heartbeat: Heartbeat) -> str:
        return ", ".join(f"{count} {name}" for name, count in heartbeat.counts.items()) or "-"


class ClusterAdmin(Page):
    list_display = ["host", "pid", "name", "health", "started", "beat"]
    list_display_links = None
    ordering = ["host", "pid"]
    fields = list_display
    started = time_column("started_at", _("started"))
    beat = time_column("beat_at", _("last heartbeat"))

    @admin.display(description=_("state"))
    def health(self, cluster: Cluster) -> str:
        return badge("bad", _("Stale")) if cluster.is_stale else badge("good", _("Alive"))


class AlertAdmin(Page):
    list_display = ["headline", "state", "started", "cleared", "mail_error"]
    ordering = ["-pk"]
    fields = ["state", "rows", "details", "key", "started", "cleared", "mail_error"]
    started = time_column("started_at", _("started"))
    headline = text_column("title", _("alert"))
    details = text_column("detail", _("detail"))
    cleared = time_column("cleared_at", _("cleared"))

    def get_queryset(self, request: HttpRequest) -> QuerySet[Alert]:
        return Alert.objects.filter(started_at__isnull=False)

    @admin.display(description=_("state"))
    def state(self, alert: Alert) -> str:
        return alert_badge(alert)

    @admin.display(description=_("about"))
    def rows(self, alert: Alert) -> str:
        url = reverse(f"{self.admin_site.name}:index") + alert.path
        return format_html('<a href="{}">{}</a>', url, _("See the current state"))
