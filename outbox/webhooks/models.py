import json
from typing import Any, ClassVar, Self

from django.db import models
from django.db.models import Q
from django.utils import timezone
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from outbox.models import Message, Remote
from outbox.models.message import MAX_KEY_LENGTH, MessageQuerySet

__all__ = ["Endpoint", "Event"]

MAX_TENANT_LENGTH = 255
MAX_TYPE_LENGTH = 100
MAX_DESCRIPTION_LENGTH = 200


class EndpointQuerySet(models.QuerySet["Endpoint"]):
    def failing(self) -> Self:
        """Active, and with no success since a request failed."""
        return self.filter(failing_since__isnull=False, remote__mode=Remote.Mode.ACTIVE)

    def disabled(self) -> Self:
        return self.in_state("disabled")

    def in_state(self, state: str) -> Self:
        """One of `Endpoint.State`, or "failing"."""
        return self.failing() if state == "failing" else self.filter(remote__mode={"disabled": "off"}.get(state, state))


class Endpoint(models.Model):
    """A customer's URL, and the events that it wants.

    Its remote has the URL, the secrets, the mode and the messages. Lock the remote before changing either row.
    """

    class State(models.TextChoices):
        ACTIVE = "active", _("Active")
        PAUSED = "paused", _("Paused")
        DISABLED = "disabled", _("Disabled")

    class Reason(models.TextChoices):
        GONE = "gone", _("It answered 410 Gone.")
        FAILING = "failing", _("No delivery succeeded for five days.")
        PAUSED = "paused", _("It was paused for longer than events are kept.")

    remote = models.OneToOneField(Remote, models.PROTECT, related_name="webhook_endpoint", verbose_name=_("remote"))
    tenant = models.CharField(_("tenant"), max_length=MAX_TENANT_LENGTH)
    description = models.CharField(_("description"), max_length=MAX_DESCRIPTION_LENGTH, blank=True)
    # Names and patterns.
    events = models.JSONField(_("events"))
    created_at = models.DateTimeField(_("created"), default=timezone.now)

    # When it was last enabled or given a URL. Earlier failures do not count against it.
    judged_from = models.DateTimeField(default=timezone.now)
    failing_since = models.DateTimeField(_("failing since"), null=True)
    # Set while so many endpoints are failing at once that the fault is probably ours.
    alarming_since = models.DateTimeField(null=True)
    disabled_at = models.DateTimeField(_("disabled"), null=True)
    disabled_reason = models.CharField(_("disabled because"), max_length=16, choices=Reason, blank=True)
    old_secrets_until = models.DateTimeField(_("old secrets sign until"), null=True)

    objects: ClassVar[EndpointQuerySet] = EndpointQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("endpoint")
        verbose_name_plural = _("endpoints")
        default_permissions = ["view"]
        permissions = [
            ("operate_endpoint", "Can pause, enable, test and recover endpoint"),
            ("manage_endpoint", "Can delete endpoint, and open its tenant's portal"),
        ]
        indexes = [
            models.Index(name="webhooks_endpoint_tenant", fields=["tenant"]),
            *(
                models.Index(name=f"webhooks_endpoint_{name}", fields=[field], condition=Q((f"{field}__isnull", False)))
                for name, field in (
                    ("failing", "failing_since"),
                    ("alarming", "alarming_since"),
                    ("rotating", "old_secrets_until"),
                )
            ),
        ]

    def __str__(self) -> str:
        return self.translate_label(f"{self.public_id} of {self.tenant}")

    @staticmethod
    def translate_label(label: str) -> str:
        endpoint, _of, tenant = label.partition(" of ")
        return gettext("%(endpoint)s of %(tenant)s") % {"endpoint": endpoint, "tenant": tenant} if tenant else label

    @property
    def public_id(self) -> str:
        """Such as `ep_3f9c…`. It is also the name of its remote."""
        return self.remote.name

    @property
    def url(self) -> str:
        return self.remote.whole_url()

    @property
    def secret(self) -> str:
        """The newest signing secret."""
        return self.remote.get_endpoint().signing_secrets[0]

    @property
    def state(self) -> State:
        return self.State.DISABLED if self.remote.mode == Remote.Mode.OFF else self.State(self.remote.mode)

    @property
    def deliveries(self) -> MessageQuerySet:
        """Its messages. The key of each is the `public_id` of its event."""
        return Message.objects.filter(remote=self.remote_id)


class Event(models.Model):
    """Something that was published for a tenant. Each endpoint that wanted it has a message with the same body."""

    public_id = models.CharField(_("id"), max_length=36)
    tenant = models.CharField(_("tenant"), max_length=MAX_TENANT_LENGTH)
    type = models.CharField(_("type"), max_length=MAX_TYPE_LENGTH)
    # The caller's key, or else its `public_id`.
    key = models.CharField(_("key"), max_length=MAX_KEY_LENGTH)
    stream = models.CharField(_("stream"), max_length=MAX_KEY_LENGTH, null=True, blank=True)  # noqa: DJ001
    # None once retention has trimmed it.
    body = models.BinaryField(_("payload"), null=True)
    is_test = models.BooleanField(_("test"), default=False)
    created_at = models.DateTimeField(_("created"), default=timezone.now)

    class Meta:
        verbose_name = _("event")
        verbose_name_plural = _("events")
        default_permissions = ["view"]
        constraints = [
            models.UniqueConstraint(name="webhooks_event_id", fields=["public_id"]),
            models.UniqueConstraint(name="webhooks_event_key", fields=["key", "tenant"]),
        ]
        indexes = [
            models.Index(name="webhooks_event_created", fields=["created_at", "id"]),
            models.Index(name="webhooks_event_tenant", fields=["tenant", "created_at"]),
            models.Index(name="webhooks_event_untrimmed", fields=["created_at"], condition=Q(body__isnull=False)),
        ]

    def __str__(self) -> str:
        return self.public_id

    @property
    def data(self) -> Any:
        """As a receiver reads it. None once retention has trimmed it."""
        return None if self.body is None else json.loads(bytes(self.body))["data"]

    @property
    def deliveries(self) -> MessageQuerySet:
        return Message.objects.filter(key=self.public_id, remote__source=Remote.Source.CUSTOMER)


class Tenant(models.Model):
    """The row that is locked to count a tenant's endpoints, or its actions in the portal. It may be deleted."""

    name = models.CharField(max_length=MAX_TENANT_LENGTH, primary_key=True)
    counted_from = models.DateTimeField(default=timezone.now)
    actions = models.PositiveIntegerField(default=0)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name

    @classmethod
    def lock(cls, name: str) -> "Tenant":
        return cls.objects.select_for_update().get_or_create(name=name)[0]
