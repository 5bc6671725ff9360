from django.db.models.signals import pre_save
from django.utils.translation import gettext_lazy as _

from outbox import loading


class EscrowConfig(loading.App):
    name = "escrow"
    verbose_name = _("Escrow")
    outbox_groups = {
        "operator": ["retry_order"],
        "treasurer": ["review_crossing", "correct_account", "retry_order", "outbox.view_payload"],
    }

    def ready(self) -> None:
        from escrow import accounts

        super().ready()
        pre_save.connect(accounts.replace_outside, self.get_model("Account"))
