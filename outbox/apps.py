from typing import Any

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.signals import connection_created
from django.db.migrations.executor import MigrationExecutor
from django.db.models.signals import post_migrate
from django.utils.translation import gettext_lazy as _

from outbox import loading
from outbox.core.db import close_failed_begins


class OutboxConfig(loading.App):
    name = "outbox"
    verbose_name = _("Outbox")
    outbox_groups = {
        "operator": [
            *("view_payload", "retry_message", "reschedule_message", "replay_message", "discard_message"),
            *("pause_remote", "test_remote", "rotate_remote"),
        ]
    }

    def ready(self) -> None:
        from outbox.dumps import receivers
        from outbox.engine.cluster import take_over_qcluster
        from outbox.remotes.config import hide_from_error_reports

        super().ready()
        take_over_qcluster()
        hide_from_error_reports()
        receivers.connect()
        connection_created.connect(close_failed_begins)
        post_migrate.connect(_sync_after_migrate, sender=self)


def _sync_after_migrate(using: str, **kwargs: Any) -> None:
    """Update the stored schedules, remotes and groups to match the code and the settings."""
    from outbox.engine.cluster import sync_schedules
    from outbox.engine.executor import close_orphaned_breakers
    from outbox.monitoring.groups import sync_groups
    from outbox.remotes.actions import sync_remotes

    if using == DEFAULT_DB_ALIAS and is_migrated():
        sync_schedules()
        sync_remotes()
        close_orphaned_breakers()
        if apps.is_installed("django.contrib.auth") and is_migrated("auth", "contenttypes"):
            sync_groups()


def is_migrated(*labels: str) -> bool:
    executor = MigrationExecutor(connections[DEFAULT_DB_ALIAS])
    targets = [node for node in executor.loader.graph.leaf_nodes() if node[0] in {"outbox", "django_q", *labels}]
    return not executor.migration_plan(targets)
