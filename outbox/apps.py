from typing import Any

from django.apps import AppConfig, apps
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.migrations.executor import MigrationExecutor
from django.db.models.signals import post_migrate
from django.utils.module_loading import import_string
from django.utils.translation import gettext_lazy as _


class OutboxConfig(AppConfig):
    name = "outbox"
    verbose_name = _("Outbox")
    default_auto_field = "django.db.models.BigAutoField"
    outbox_groups = {
        "operator": [
            *("view_payload", "retry_message", "replay_message", "discard_message"),
            *("pause_remote", "test_remote", "rotate_remote"),
        ]
    }

    def ready(self) -> None:
        if not apps.is_installed("django_q"):
            raise ImproperlyConfigured("outbox runs its jobs on django-q2: add 'django_q' to INSTALLED_APPS.")

        register(self)
        post_migrate.connect(_keep_in_step, sender=self)


def register(app: AppConfig) -> None:
    """Register what an app lists in `jobs.JOBS`, `panel.PANELS` and `checks.CHECKS`. Call it in `ready()`."""
    from outbox.console import panels
    from outbox.engine import jobs

    for job in import_string(f"{app.name}.jobs.JOBS"):
        jobs.register(job)
    panels.register(*import_string(f"{app.name}.panel.PANELS"))
    for check in import_string(f"{app.name}.checks.CHECKS"):
        checks.register(check, "outbox")


def _keep_in_step(using: str, **kwargs: Any) -> None:
    """After `migrate`, bring schedules, remotes and groups into step with the code and the settings."""
    from outbox.console.groups import sync_groups
    from outbox.engine.cluster import sync_schedules
    from outbox.steering import sync_remotes

    if using == DEFAULT_DB_ALIAS and is_migrated():
        sync_schedules()
        sync_remotes()
        if apps.is_installed("django.contrib.auth") and is_migrated("auth", "contenttypes"):
            sync_groups()


def is_migrated(*labels: str) -> bool:
    executor = MigrationExecutor(connections[DEFAULT_DB_ALIAS])
    targets = [node for node in executor.loader.graph.leaf_nodes() if node[0] in {"outbox", "django_q", *labels}]
    return not executor.migration_plan(targets)
