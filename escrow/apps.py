from django.apps import AppConfig
from django.utils.translation import gettext_lazy as _

from outbox.apps import register


class EscrowConfig(AppConfig):
    name = "escrow"
    verbose_name = _("Escrow")
    default_auto_field = "django.db.models.BigAutoField"
    outbox_groups = {
        "operator": ["retry_order"],
        "treasurer": ["review_crossing", "correct_account", "retry_order", "outbox.view_payload"],
    }

    def ready(self) -> None:
        register(self)
