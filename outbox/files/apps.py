from django.apps import AppConfig
from django.utils.translation import gettext_lazy as _

from outbox.apps import register


class FilesConfig(AppConfig):
    name = "outbox.files"
    label = "outbox_files"
    verbose_name = _("Files")
    default_auto_field = "django.db.models.BigAutoField"
    outbox_groups = {"operator": ["retry_pendingop", "release_pendingop", "settle_conflict"]}

    def ready(self) -> None:
        register(self)
