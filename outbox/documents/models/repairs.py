"""What is still to be fetched from a peer."""

from django.db import models
from django.db.models import Q
from django.utils.translation import gettext_lazy as _

from outbox.core.leases import Owed
from outbox.documents.models.log import DUE, Document, Envelope
from outbox.models import Remote


class Repair(Owed):
    """The healing of one document or, with no document, the comparison of all that are shared with a peer.

    A finished row has no due time, and is used again for the next.
    """

    remote = models.ForeignKey(Remote, models.PROTECT, related_name="+")
    document = models.OneToOneField(Document, models.PROTECT, related_name="repair", null=True)
    requested_at = models.DateTimeField()
    # Whose envelopes are being fetched, and after which position. A comparison keeps the peer's cursor in `after`.
    direction = models.CharField(max_length=16, choices=Envelope.Direction, default=Envelope.Direction.OUT)
    after = models.PositiveBigIntegerField(null=True)

    class Meta:
        verbose_name = _("repair")
        verbose_name_plural = _("repairs")
        default_permissions = ()
        indexes = [models.Index(name="outbox_repair_due", fields=["remote", "due_at"], condition=DUE)]
        constraints = [
            models.UniqueConstraint(name="outbox_repair_comparison", fields=["remote"], condition=Q(document=None))
        ]

    def __str__(self) -> str:
        return str(self.document or self.remote)
