import uuid
from typing import ClassVar, Self

from django.db import models
from django.db.models import Q
from django.utils.translation import gettext_lazy as _

from outbox.core.english import translated
from outbox.core.leases import Leased, LeasedQuerySet

_UNCLEARED = Q(cleared_at__isnull=True)


class AlertQuerySet(LeasedQuerySet["Alert"]):
    def open(self) -> Self:
        """Started, and not cleared."""
        return self.filter(_UNCLEARED, started_at__isnull=False)


class Alert(Leased):
    """One occurrence of a problem. It starts if the problem lasts, and clears once it has been gone for a while.

    The lease and the due time are used for sending its mail.
    """

    uid = models.UUIDField(default=uuid.uuid4, editable=False)
    key = models.CharField(_("key"), max_length=255)
    title = models.CharField(_("alert"), max_length=255)
    # The details at the time when it started.
    detail = models.TextField(_("detail"), blank=True)
    # The URL of the affected rows, relative to the root of an admin site.
    path = models.TextField(blank=True)

    # A value that stays the same only while the problem continues. It tells one long problem from several brief ones.
    witness = models.CharField(max_length=255, blank=True)
    seen_at = models.DateTimeField(_("first seen"))
    started_at = models.DateTimeField(_("started"), null=True)
    quiet_since = models.DateTimeField(null=True)
    cleared_at = models.DateTimeField(_("cleared"), null=True)

    mail_owed = models.BooleanField(default=False)
    mail_error = models.TextField(_("mail error"), blank=True)

    objects: ClassVar[AlertQuerySet] = AlertQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("alert")
        verbose_name_plural = _("alerts")
        default_permissions = ["view"]
        constraints = [models.UniqueConstraint(name="outbox_alert_one", fields=["key"], condition=_UNCLEARED)]

    def __str__(self) -> str:
        return translated(self.title)


# An admin site lists only models, so these two stand for pages. They have no rows of their own.
class Overview(Alert):
    class Meta:
        proxy = True
        verbose_name = verbose_name_plural = _("overview")
        default_permissions = ()


class Attention(Alert):
    class Meta:
        proxy = True
        verbose_name = verbose_name_plural = _("needs attention")
        default_permissions = ()
