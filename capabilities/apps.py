from django.apps import AppConfig
from django.utils.translation import gettext_lazy as _

from outbox.apps import register


class CapabilitiesConfig(AppConfig):
    name = "capabilities"
    verbose_name = _("Capabilities")
    default_auto_field = "django.db.models.BigAutoField"
    outbox_groups = {
        "operator": ["retry_module"],
        "governor": ["enable_module", "disable_module", "retry_module"],
    }

    def ready(self) -> None:
        from capabilities.catalogue import GIT_TRUST, register_module

        register_module(GIT_TRUST, needs_authority=True)
        register(self)
