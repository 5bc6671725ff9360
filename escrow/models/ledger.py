from decimal import Decimal
from typing import ClassVar, Self

from django.db import models
from django.db.models import F, Q, Sum
from django.db.models.functions import Lower
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from escrow.values import MAX_BALANCE_CENTS, MAX_NAME_LENGTH, to_units
from outbox.core import clock
from outbox.core.append_only import AppendOnly
from outbox.models import Remote


class Account(models.Model):
    class Purpose(models.TextChoices):
        CHIPS = "chips", _("Chips")
        ORDERS = "orders", _("Orders")

    name = models.CharField(_("name"), max_length=MAX_NAME_LENGTH)
    # System accounts have a separate namespace, so no name from a caller or a remote can refer to one.
    system = models.BooleanField(_("system account"), default=False, editable=False)
    # The sum of its entries. That is its balance, unless the application has a wallet or the account has parts.
    cents = models.BigIntegerField(default=0, editable=False)
    created_at = models.DateTimeField(_("opened"), default=timezone.now, editable=False)
    # A remote's system accounts are found by these two. Their names stay as they are when it is renamed.
    remote = models.ForeignKey(
        Remote, models.PROTECT, null=True, related_name="+", verbose_name=_("remote"), db_index=False, editable=False
    )
    purpose = models.CharField(max_length=16, choices=Purpose, blank=True, editable=False)
    # This row has a share of a system account's balance, and no entries. See escrow/accounts.py.
    part_of = models.ForeignKey("self", models.PROTECT, null=True, related_name="+", db_index=False, editable=False)

    class Meta:
        verbose_name = _("account")
        verbose_name_plural = _("accounts")
        default_permissions = ["view"]
        permissions = [("correct_account", "Can post a correction")]
        indexes = [
            models.Index(name="escrow_account_listed", fields=["-system", "name"]),
            models.Index(name="escrow_account_parts", fields=["part_of"], condition=Q(part_of__isnull=False)),
        ]
        constraints = [
            models.UniqueConstraint(name="escrow_account_name", fields=["name", "system"]),
            models.UniqueConstraint(
                name="escrow_account_of_remote", fields=["remote", "purpose"], condition=Q(remote__isnull=False)
            ),
            models.CheckConstraint(
                name="escrow_account_system_only", condition=Q(system=True) | Q(part_of=None, remote=None)
            ),
            models.CheckConstraint(
                name="escrow_account_bounded", condition=Q(cents__range=(-2 * MAX_BALANCE_CENTS, 2 * MAX_BALANCE_CENTS))
            ),
        ]

    def __str__(self) -> str:
        return f"[{self.name}]" if self.system else self.name

    @property
    def balance(self) -> Decimal:
        """The sum of its entries. A part has none."""
        if not self.system:
            return to_units(self.cents)
        parts = Account.objects.filter(Q(pk=self.pk, part_of=None) | Q(part_of=self.pk))
        return to_units(parts.aggregate(total=Sum("cents", default=0))["total"])


class Transfer(AppendOnly):
    """Money moved from one account to another, once for its scope and id."""

    # Empty for an application's ids; else "correction", "hold", or as in "crossing:casino" for "chips:casino".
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
        indexes = [
            models.Index(name="escrow_transfer_posted", fields=["created_at", "id"]),
            models.Index(Lower("external_id"), name="escrow_transfer_any_case"),
        ]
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
        """The wallet's balance of the ordinary account after this transfer. Of two, it is the payer's."""
        entry = self.entries.filter(cents_after__isnull=False, account__system=False).earliest("cents")
        return to_units(entry.balance_cents or 0)


class Entry(AppendOnly):
    """One side of a transfer."""

    transfer = models.ForeignKey(Transfer, models.PROTECT, related_name="entries", db_index=False)
    account = models.ForeignKey(Account, models.PROTECT, related_name="entries", db_index=False)
    cents = models.BigIntegerField()
    # The sum of the account's entries so far. It is None for a system account, whose entries are concurrent.
    cents_after = models.BigIntegerField(null=True)
    # The balance that the wallet returned, if it differs from that sum.
    wallet_cents = models.BigIntegerField(null=True)

    class Meta:
        verbose_name = _("entry")
        verbose_name_plural = _("entries")
        default_permissions = ()
        indexes = [models.Index(name="escrow_entry_statement", fields=["account", "id"])]
        constraints = [
            models.UniqueConstraint(name="escrow_entry_one_a_side", fields=["transfer", "account"]),
            models.CheckConstraint(name="escrow_entry_moves", condition=~Q(cents=0)),
        ]

    def __str__(self) -> str:
        return f"{self.account} {self.amount:+}"

    @property
    def amount(self) -> Decimal:
        return to_units(self.cents)

    @property
    def balance_cents(self) -> int | None:
        return self.cents_after if self.wallet_cents is None else self.wallet_cents


class HoldQuerySet(models.QuerySet["Hold"]):
    def pending(self) -> Self:
        """Those that still reserve their money."""
        return self.filter(state="pending", expires_at__gt=clock.now())


class Hold(models.Model):
    """Money that is reserved until it is captured or released, or the hold expires."""

    # The scope of the transfers that capture holds.
    SCOPE = "hold"

    class State(models.TextChoices):
        # Expiry needs no worker: an expired hold keeps this state until its account next spends or reserves.
        PENDING = "pending", _("Pending")
        CAPTURED = "captured", _("Captured")
        RELEASED = "released", _("Released")

    external_id = models.CharField(_("external id"), max_length=MAX_NAME_LENGTH)
    account = models.ForeignKey(
        Account, models.PROTECT, related_name="holds", verbose_name=_("account"), db_index=False
    )
    # Whom a capture pays. If it is empty, the money leaves as in a debit.
    payee_name = models.CharField(_("payee"), max_length=MAX_NAME_LENGTH, blank=True)
    cents = models.BigIntegerField()
    # The floor of its capture, which matters only if the application has spent the money without asking the ledger.
    floor_cents = models.BigIntegerField()
    reason = models.TextField(_("reason"), blank=True)
    state = models.CharField(_("state"), max_length=16, choices=State, default=State.PENDING)
    transfer = models.OneToOneField(Transfer, models.PROTECT, null=True, verbose_name=_("transfer"))
    created_at = models.DateTimeField(_("reserved"), default=timezone.now)
    expires_at = models.DateTimeField(_("expires"))
    closed_at = models.DateTimeField(_("closed"), null=True)

    objects: ClassVar[HoldQuerySet] = HoldQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("hold")
        verbose_name_plural = _("holds")
        default_permissions = ()
        indexes = [models.Index(name="escrow_hold_pending", fields=["account", "state", "expires_at"])]
        constraints = [
            models.UniqueConstraint(name="escrow_hold_once", fields=["external_id"]),
            models.CheckConstraint(name="escrow_hold_reserves", condition=Q(cents__gt=0)),
            models.CheckConstraint(
                name="escrow_hold_closed_whole",
                condition=Q(state="pending", transfer__isnull=True, closed_at__isnull=True)
                | Q(state="captured", transfer__isnull=False, closed_at__isnull=False)
                | Q(state="released", transfer__isnull=True, closed_at__isnull=False),
            ),
        ]

    def __str__(self) -> str:
        return self.external_id

    @property
    def amount(self) -> Decimal:
        return to_units(self.cents)

    @property
    def is_expired(self) -> bool:
        return self.state != self.State.CAPTURED and self.expires_at <= (self.closed_at or clock.now())
