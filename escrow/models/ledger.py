from decimal import Decimal

from django.db import models
from django.db.models import F, Q
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from escrow.values import MAX_NAME_LENGTH, to_units
from outbox.core.append_only import AppendOnly
from outbox.models import Remote


class Account(models.Model):
    class Purpose(models.TextChoices):
        CHIPS = "chips", _("Chips")
        ORDERS = "orders", _("Orders")

    name = models.CharField(_("name"), max_length=MAX_NAME_LENGTH)
    # System accounts have a separate namespace, so no name from a caller or a remote can refer to one.
    system = models.BooleanField(_("system account"), default=False, editable=False)
    cents = models.BigIntegerField(default=0, editable=False)
    created_at = models.DateTimeField(_("opened"), default=timezone.now, editable=False)
    # A remote's system accounts are found by these two. Their names stay as they are when it is renamed.
    remote = models.ForeignKey(
        Remote, models.PROTECT, null=True, related_name="+", verbose_name=_("remote"), db_index=False, editable=False
    )
    purpose = models.CharField(max_length=16, choices=Purpose, blank=True, editable=False)

    class Meta:
        verbose_name = _("account")
        verbose_name_plural = _("accounts")
        default_permissions = ["view"]
        permissions = [("correct_account", "Can post a correction")]
        indexes = [models.Index(name="escrow_account_listed", fields=["-system", "name"])]
        constraints = [
            models.UniqueConstraint(name="escrow_account_name", fields=["name", "system"]),
            models.UniqueConstraint(
                name="escrow_account_of_remote", fields=["remote", "purpose"], condition=Q(remote__isnull=False)
            ),
        ]

    def __str__(self) -> str:
        return f"[{self.name}]" if self.system else self.name

    @property
    def balance(self) -> Decimal:
        return to_units(self.cents)


class Transfer(AppendOnly):
    """Money moved from one account to another, once for its scope and id."""

    # Empty for an application's ids; else "correction", or as in "crossing:casino" for the account "chips:casino".
    scope = models.CharField(_("scope"), max_length=80, blank=True)
    external_id = models.CharField(_("external id"), max_length=MAX_NAME_LENGTH + 20)
    payer = models.ForeignKey(Account, models.PROTECT, related_name="+", verbose_name=_("from"), db_index=False)
    payee = models.ForeignKey(Account, models.PROTECT, related_name="+", verbose_name=_("to"), db_index=False)
    cents = models.BigIntegerField()
    reason = models.TextField(_("reason"), blank=True)
    order = models.ForeignKey("Order", models.PROTECT, null=True, related_name="transfers", verbose_name=_("order"))
    created_at = models.DateTimeField(_("posted"), default=timezone.now)

    class Meta:
        verbose_name = _("transfer")
        verbose_name_plural = _("transfers")
        default_permissions = ["view"]
        indexes = [models.Index(name="escrow_transfer_posted", fields=["created_at", "id"])]
        constraints = [
            models.UniqueConstraint(name="escrow_transfer_once", fields=["external_id", "scope"]),
            models.CheckConstraint(name="escrow_transfer_moves", condition=Q(cents__gt=0) & ~Q(payer=F("payee"))),
        ]

    def __str__(self) -> str:
        return f"{self.scope} {self.external_id}".lstrip()

    @property
    def amount(self) -> Decimal:
        return to_units(self.cents)

    @property
    def balance_after(self) -> Decimal:
        """The balance of the ordinary account after this transfer."""
        return to_units(self.entries.get(account__system=False).cents_after)


class Entry(AppendOnly):
    """One side of a transfer."""

    transfer = models.ForeignKey(Transfer, models.PROTECT, related_name="entries", db_index=False)
    account = models.ForeignKey(Account, models.PROTECT, related_name="entries", db_index=False)
    cents = models.BigIntegerField()
    cents_after = models.BigIntegerField()

    class Meta:
        verbose_name = _("entry")
        verbose_name_plural = _("entries")
        default_permissions = ()
        indexes = [models.Index(name="escrow_entry_statement", fields=["account", "id"])]
        constraints = [models.UniqueConstraint(name="escrow_entry_one_a_side", fields=["transfer", "account"])]

    def __str__(self) -> str:
        return f"{self.account} {self.amount:+}"

    @property
    def amount(self) -> Decimal:
        return to_units(self.cents)

    @property
    def balance_after(self) -> Decimal:
        return to_units(self.cents_after)
