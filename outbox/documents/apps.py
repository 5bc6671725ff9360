from django.apps import AppConfig
from django.utils.translation import gettext_lazy as _


class DocumentsConfig(AppConfig):
    name = "outbox.documents"
    label = "outbox_documents"
    verbose_name = _("Documents")
    default_auto_field = "django.db.models.BigAutoField"
