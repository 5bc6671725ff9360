"""Pages on what the cluster has been doing."""

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from outbox.admin.base import Page, badge, time_column
from outbox.engine import jobs
from outbox.models import Heartbeat


class SnapshotAdmin(Page):
    list_display = ["remote", "path", "landed", "pushed", "size", "last_error"]
    list_display_links = None
    list_filter = ["remote"]
    list_select_related = ["remote"]
    fields = list_display
    pushed = time_column("pushed_at", _("last pushed"))


class HeartbeatAdmin(Page):
    list_display = ["job", "health", "beat", "last_counts", "last_error"]
    list_display_links = None
    fields = list_display
    beat = time_column("beat_at", _("last heartbeat"))

    def get_queryset(self, request: HttpRequest) -> QuerySet[Heartbeat]:
        return Heartbeat.objects.filter(job__in=jobs.registry).order_by("job")

    @admin.display(description=_("state"))
    def health(self, heartbeat: Heartbeat) -> str:
        if heartbeat.is_stale:
            return badge("bad", _("Stale"))
        if heartbeat.last_error:
            return badge("warn", _("Failing"))
        return badge("busy", _("Running")) if heartbeat.is_in_flight else badge("good", _("Idle"))

    @admin.display(description=_("last pass"))
    def last_counts(self, heartbeat: Heartbeat) -> str:
        return ", ".join(f"{count} {name}" for name, count in heartbeat.counts.items()) or "-"
