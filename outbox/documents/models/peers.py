"""How peers were last seen, and the sessions with them."""

import uuid

from django.db import models
from django.db.models import Q
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from outbox.models import Remote
from outbox.remotes.config import MAX_NAME_LENGTH


class Setback(models.TextChoices):
    """Why a try failed. The first four are found before anything is sent."""

    AWAY = "away", _("The peer is away")
    UNKNOWN = "unknown", _("The peer is unknown")
    LOOKUP_FAILED = "lookup_failed", _("The look-up failed")
    NO_PEER = "no_peer", _("The document has no peer")
    SEND_FAILED = "send_failed", _("A send failed")


class Presence(models.Model):
    """How a peer was last seen. There is a row for each of our node names that has dealt with it."""

    peer = models.ForeignKey(Remote, models.PROTECT, related_name="+", db_index=False)
    node = models.CharField(max_length=MAX_NAME_LENGTH)
    # The last look-up. No setback means that the peer was there.
    looked_at = models.DateTimeField(null=True)
    setback = models.CharField(max_length=16, choices=Setback, blank=True)
    error = models.TextField(blank=True)
    # Its last request to us, to within a few seconds.
    heard_at = models.DateTimeField(null=True)
    # When a request from the peer last ended our backoffs. A future time means that it has scheduled that.
    woken_at = models.DateTimeField(null=True)

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(name="outbox_presence_one", fields=["peer", "node"])]

    def __str__(self) -> str:
        return str(self.peer)


class Session(models.Model):
    """A series of requests from one side to the other. Only its opener seals it."""

    class Opener(models.TextChoices):
        APP = "app", _("The application")
        TRANSPORT = "transport", _("The transport")
        PEER = "peer", _("The peer")

    uid = models.UUIDField(_("id"), default=uuid.uuid4, editable=False)
    peer = models.ForeignKey(Remote, models.PROTECT, related_name="+", db_index=False, verbose_name=_("peer"))
    opener = models.CharField(_("opened by"), max_length=16, choices=Opener)
    opened_at = models.DateTimeField(_("opened"), default=timezone.now, db_index=True)
    sealed_at = models.DateTimeField(_("sealed"), null=True)

    class Meta:
        verbose_name = _("session")
        verbose_name_plural = _("sessions")
        default_permissions = ()
        indexes = [models.Index(name="outbox_session_app", fields=["peer", "sealed_at"], condition=Q(opener="app"))]
        constraints = [models.UniqueConstraint(name="outbox_session_one", fields=["peer", "uid", "opener"])]

    def __str__(self) -> str:
        return str(self.uid)


class Delivery(models.Model):
    """A proposal, an envelope or an answer that reached the other side, in either direction."""

    class Kind(models.TextChoices):
        PROPOSAL = "proposal", _("Proposal")
        ENVELOPE = "envelope", _("Envelope")
        ANSWER = "answer", _("Answer")

    document = models.ForeignKey("Document", models.PROTECT, related_name="deliveries", db_index=False)
    envelope = models.ForeignKey("Envelope", models.PROTECT, related_name="deliveries", null=True)
    kind = models.CharField(max_length=16, choices=Kind)
    session = models.ForeignKey(Session, models.PROTECT, related_name="deliveries")
    # Whether our transport opened the session for it, and did not find one open.
    opened_session = models.BooleanField(default=False)
    at = models.DateTimeField(default=timezone.now, db_index=True)

    class Meta:
        verbose_name_plural = "deliveries"
        default_permissions = ()
        indexes = [models.Index(name="outbox_delivery_document", fields=["document", "id"])]

    def __str__(self) -> str:
        return f"{self.kind} in {self.session}"
