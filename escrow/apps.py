from django.utils.translation import gettext_lazy as _

from outbox import loading


class EscrowConfig(loading.App):
    name = "escrow"
    verbose_name = _("Escrow")
    outbox_groups = {
        "operator": ["retry_order"],
        "treasurer": ["review_crossing", "correct_account", "retry_order", "outbox.view_payload"],
    }
