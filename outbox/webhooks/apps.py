from django.utils.translation import gettext_lazy as _

from outbox import loading, signals


class WebhooksConfig(loading.App):
    name = "outbox.webhooks"
    label = "outbox_webhooks"
    verbose_name = _("Webhooks")
    outbox_groups = {"operator": ["operate_endpoint"]}

    def ready(self) -> None:
        from outbox.webhooks import upkeep

        super().ready()
        signals.message_parked.connect(upkeep.disable_if_gone)
