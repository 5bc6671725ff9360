from django.utils.translation import gettext_lazy as _

from outbox import loading


class CapabilitiesConfig(loading.App):
    name = "capabilities"
    verbose_name = _("Capabilities")
    outbox_groups = {
        "operator": ["retry_module"],
        "governor": ["enable_module", "disable_module", "retry_module"],
    }

    def ready(self) -> None:
        from capabilities.actions import check_registry
        from capabilities.catalogue import GIT_TRUST, register_module
        from outbox.remotes.actions import remote_tests

        remote_tests.insert(0, check_registry)
        register_module(GIT_TRUST, needs_authority=True)
        super().ready()
