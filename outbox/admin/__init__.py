"""Admin pages. They register on Django's default site; call `register` for a site of your own."""

from django.contrib import admin

from outbox.admin.audit import AuditAdmin
from outbox.admin.base import register_pages
from outbox.admin.bulk_actions import BulkActionAdmin
from outbox.admin.logs import AttemptAdmin
from outbox.admin.messages import MessageAdmin
from outbox.admin.overview import AttentionAdmin, OverviewAdmin
from outbox.admin.remotes import RemoteAdmin
from outbox.admin.running import AlertAdmin, ClusterAdmin, HeartbeatAdmin, SnapshotAdmin
from outbox.models import Alert, Attempt, Attention, AuditEntry, Heartbeat, Message, Overview, Remote, Snapshot
from outbox.models.bulk import BulkAction
from outbox.models.heartbeat import Cluster

__all__ = ["register"]


def register(site: admin.AdminSite) -> None:
    pages = {
        Remote: RemoteAdmin,
        Message: MessageAdmin,
        Snapshot: SnapshotAdmin,
        Attempt: AttemptAdmin,
        AuditEntry: AuditAdmin,
        BulkAction: BulkActionAdmin,
        Heartbeat: HeartbeatAdmin,
        Cluster: ClusterAdmin,
        Alert: AlertAdmin,
        Overview: OverviewAdmin,
        Attention: AttentionAdmin,
    }
    register_pages(site, pages)


register(admin.site)
