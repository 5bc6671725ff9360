from django.apps import AppConfig
from django.utils.translation import gettext_lazy as _

from outbox.apps import register


class DocumentsConfig(AppConfig):
    name = "outbox.documents"
    label = "outbox_documents"
    verbose_name = _("Documents")
    default_auto_field = "django.db.models.BigAutoField"
    outbox_groups = {"operator": ["resume_document", "retry_document", "close_document"]}

    def ready(self) -> None:
        register(self)
