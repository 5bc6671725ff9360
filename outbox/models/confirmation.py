import uuid
from datetime import timedelta

from django.db import models
from django.utils import timezone

LIFETIME = timedelta(days=1)


class Confirmation(models.Model):
    """A confirmation page that was shown. Confirming deletes the row, so each page can be confirmed only once."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    asked_at = models.DateTimeField(default=timezone.now)
    # The model's label and the action's name.
    action = models.CharField(max_length=255)
    # The primary keys of the rows that were counted.
    keys = models.JSONField(default=list)
    # A keyed hash of whatever else the page showed.
    shown = models.CharField(max_length=64)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.action
