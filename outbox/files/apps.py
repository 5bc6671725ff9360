from typing import Any

from django.db import DEFAULT_DB_ALIAS
from django.db.models.signals import post_migrate
from django.utils.translation import gettext_lazy as _

from outbox import loading


class FilesConfig(loading.App):
    name = "outbox.files"
    label = "outbox_files"
    verbose_name = _("Files")
    outbox_groups = {"operator": ["retry_pendingop", "release_pendingop", "settle_conflict"]}

    def ready(self) -> None:
        from outbox.files.trial import check_drive
        from outbox.remotes.actions import remote_tests

        super().ready()
        remote_tests.append(check_drive)
        post_migrate.connect(_remember_staging_folder, sender=self)


def _remember_staging_folder(using: str, **kwargs: Any) -> None:
    from outbox.apps import is_migrated
    from outbox.files import staging

    if using == DEFAULT_DB_ALIAS and is_migrated(FilesConfig.label):
        staging.remember_folder()
