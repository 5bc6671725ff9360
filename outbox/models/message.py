import json
import uuid
from datetime import datetime
from typing import Any, ClassVar, Self

from django.db import models
from django.db.models import Q
from django.db.models.functions import Coalesce
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from outbox.core import clock
from outbox.core.leases import Changes, Owed, OwedQuerySet
from outbox.core.outcomes import Done, Outcome, Refused
from outbox.models.remote import Remote
from outbox.transport.urls import MAX_LENGTH

MAX_KEY_LENGTH = 255
JSON = "application/json"

OWED = Q(finished_at__isnull=True)
PARKED = OWED & Q(due_at__isnull=True)
# Written with OR, because SQLite does not use an index on IN for a query of one state.
GIVEN_UP = Q(state="discarded") | Q(state="expired")
EXPIRING = Q(state="pending", expires_at__isnull=False)
# The time from which its age is counted.
OWED_SINCE = Coalesce("owed_from", "requeued_at", "created_at")
UNHANDLED = Q(unhandled_reply__isnull=False)
IN_STREAM = Q(stream__isnull=False, state__in=["pending", "parked"])


class MessageQuerySet(OwedQuerySet["Message"]):
    def owed(self) -> Self:
        """Pending or parked."""
        return self.filter(OWED)

    def needing_attention(self) -> Self:
        """Parked."""
        return self.filter(PARKED)

    def retryable(self) -> Self:
        """Owed, and not waiting for its `not_before`."""
        return self.filter(OWED).exclude(owed_from__gt=clock.now())

    def discardable(self) -> Self:
        return self.filter(OWED, namespace="")

    def reschedulable(self) -> Self:
        return self.filter(OWED, namespace="")

    def replayable(self) -> Self:
        return self.filter(state__in=["delivered", "expired"], namespace="", body__isnull=False)


class Message(Owed):
    """One request that is owed to a remote.

    A pending message is in one of three queues, named by `line`, so that a claim reads only rows that can go:
    *timed* (waiting for `due_at`, or in flight until then), *behind* an earlier message of its stream,
    or *ready*. outbox.messages.queue moves it between them.
    """

    class State(models.TextChoices):
        PENDING = "pending", _("Pending")
        DELIVERED = "delivered", _("Delivered")
        PARKED = "parked", _("Parked")
        DISCARDED = "discarded", _("Discarded")
        EXPIRED = "expired", _("Expired")

    class Queue(models.TextChoices):
        TIMED = "timed"
        BEHIND = "behind"
        READY = "ready"

    remote = models.ForeignKey(
        Remote, models.PROTECT, related_name="messages", verbose_name=_("remote"), db_index=False
    )
    path = models.CharField(_("path"), max_length=MAX_LENGTH, blank=True)
    # The bytes that every attempt sends. None once retention has trimmed them.
    body = models.BinaryField(_("payload"), null=True)
    # These have defaults in the database, so that a plain `emit` need not write them.
    method = models.CharField(_("method"), max_length=16, default="POST", db_default="POST")
    # Empty if the request has no body.
    content_type = models.CharField(_("content type"), max_length=255, blank=True, default=JSON, db_default=JSON)
    # The W3C trace context of the call to `emit`.
    traceparent = models.CharField(max_length=55, blank=True, default="", db_default="", editable=False)
    # None if there are none. They count as payload, so retention trims them with the body.
    headers = models.JSONField(_("headers"), null=True, blank=True)
    # As JSON, from its arrival until the application's reply handler has dealt with it.
    unhandled_reply = models.TextField(null=True, editable=False)  # noqa: DJ001
    # Mostly random bits, so that two installations that share a receiver never use the same id.
    uid = models.UUIDField(default=uuid.uuid4, unique=True, editable=False)
    key = models.CharField(_("key"), max_length=MAX_KEY_LENGTH)
    # Empty for an application's keys. Waybill's other apps use their label.
    namespace = models.CharField(_("namespace"), max_length=32, blank=True)
    stream = models.CharField(_("stream"), max_length=MAX_KEY_LENGTH, null=True, blank=True)  # noqa: DJ001
    priority = models.IntegerField(_("priority"), default=0)

    state = models.CharField(_("state"), max_length=16, choices=State, default=State.PENDING, editable=False)
    # Empty unless it is pending.
    line = models.CharField(max_length=16, choices=Queue, default=Queue.TIMED, blank=True, editable=False)
    created_at = models.DateTimeField(_("created"), default=timezone.now, editable=False)
    # Its `not_before`, if that is later than its creation.
    owed_from = models.DateTimeField(null=True, editable=False)
    # When it was replayed, or sent ahead of its `not_before`. This holds nothing back, even if the clock is set back.
    requeued_at = models.DateTimeField(null=True, editable=False)
    expires_at = models.DateTimeField(_("expires"), null=True, editable=False)
    finished_at = models.DateTimeField(_("finished"), null=True, editable=False)

    objects: ClassVar[MessageQuerySet] = MessageQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("message")
        verbose_name_plural = _("messages")
        default_permissions = ["view"]
        permissions = [
            ("view_payload", "Can view payloads and replies"),
            ("retry_message", "Can retry message"),
            ("discard_message", "Can discard message"),
            ("replay_message", "Can replay message"),
            ("reschedule_message", "Can reschedule message"),
        ]
        # outbox.messages.queue repeats these conditions, because SQLite uses a partial index only for a query that
        # writes its condition the same way. None uses a boolean, since Django versions write those differently.
        indexes = [
            models.Index(name="outbox_message_ready", fields=["remote", "-priority", "id"], condition=Q(line="ready")),
            models.Index(name="outbox_message_timed", fields=["remote", "due_at"], condition=Q(line="timed")),
            models.Index(name="outbox_message_leased", fields=["remote", "due_at"], condition=Q(lease__isnull=False)),
            models.Index(name="outbox_message_stream", fields=["remote", "stream", "id"], condition=IN_STREAM),
            models.Index(name="outbox_message_expiring", fields=["remote", "expires_at"], condition=EXPIRING),
            models.Index(name="outbox_message_unhandled", fields=["created_at"], condition=UNHANDLED),
            # Used both to find owed messages (NULL) and by retention.
            models.Index(name="outbox_message_finished", fields=["finished_at"]),
            models.Index(
                name="outbox_message_untrimmed",
                fields=["finished_at"],
                condition=Q(finished_at__isnull=False, body__isnull=False),
            ),
            # For the admin's list, newest first, under each of its filters.
            models.Index(name="outbox_message_created", fields=["created_at", "id"]),
            models.Index(name="outbox_message_remote", fields=["remote", "created_at", "id"]),
            models.Index(name="outbox_message_given_up", fields=["created_at", "id"], condition=GIVEN_UP),
            models.Index(name="outbox_message_given_up_for", fields=["remote", "created_at", "id"], condition=GIVEN_UP),
        ]
        constraints = [
            models.UniqueConstraint(name="outbox_message_key", fields=["key", "remote", "namespace"]),
            models.CheckConstraint(
                name="outbox_message_state",
                condition=(Q(state="pending", due_at__isnull=False, line__in=["timed", "behind", "ready"]) & OWED)
                | Q(due_at__isnull=True, lease__isnull=True, line="")
                & ((Q(state="parked") & OWED) | (Q(state__in=["delivered", "discarded", "expired"]) & ~OWED)),
            ),
            models.CheckConstraint(name="outbox_message_owed_has_body", condition=~OWED | Q(body__isnull=False)),
        ]

    def __str__(self) -> str:
        return self.key

    @property
    def webhook_id(self) -> str:
        """The value of its `webhook-id` and `Idempotency-Key` headers."""
        return f"msg_{self.uid.hex}"

    @property
    def is_scheduled(self) -> bool:
        """Whether its `not_before` is still to come."""
        return self.owed_from is not None and self.owed_from > clock.now()

    def json(self) -> Any:
        """The payload, parsed."""
        return json.loads(bytes(self.body or b""))

    def claim_changes(self) -> Changes:
        return super().claim_changes() | {"line": self.Queue.TIMED}

    def outcome_changes(self, outcome: Outcome, now: datetime) -> Changes:
        changes = super().outcome_changes(outcome, now)
        if isinstance(outcome, Done):
            return changes | {"state": self.State.DELIVERED, "line": "", "finished_at": now}
        if isinstance(outcome, Refused):
            return changes | {"state": self.State.PARKED, "line": ""}
        return changes | {"line": self.Queue.TIMED}


class StreamLock(models.Model):
    """A row that `emit` locks until it commits, so that a stream's ids are in commit order.

    It stores no data, and may be deleted at any time.
    """

    remote = models.ForeignKey(Remote, models.CASCADE, related_name="+", db_index=False)
    stream = models.CharField(max_length=MAX_KEY_LENGTH)
    locked_at = models.DateTimeField(default=timezone.now)

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(name="outbox_streamlock_one", fields=["remote", "stream"])]

    def __str__(self) -> str:
        return self.stream
