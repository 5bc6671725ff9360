"""Staff actions on so many rows that a job carries them out."""

from typing import Any

from django.apps import apps
from django.db import models
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from outbox.core.english import translated


class BulkAction(models.Model):
    """A confirmed action on many rows, and its progress."""

    class State(models.TextChoices):
        RUNNING = "running", _("Not finished")
        DONE = "done", _("Finished")
        STOPPED = "stopped", _("Stopped")
        FAILED = "failed", _("Failed")

    name = models.CharField(_("action"), max_length=255)
    subject_type = models.CharField(max_length=100)
    # The field whose value is the subject of a row's audit entries.
    audited = models.CharField(max_length=100, default="pk")
    # The dotted path of the function that changes one batch, and its keyword arguments.
    function = models.CharField(max_length=255)
    arguments = models.JSONField(default=dict)
    # False if the function waits for a remote or makes its own transactions. It must then be safe to repeat.
    is_atomic = models.BooleanField(default=True)

    actor = models.CharField(_("who"), max_length=255)
    actor_id = models.CharField(max_length=255, db_index=True)
    # The action stops if the user loses this permission, or staff status.
    permission = models.CharField(max_length=255, blank=True)
    is_staff = models.BooleanField(default=False)
    language = models.CharField(max_length=35, blank=True)
    reason = models.TextField(_("why"), blank=True)
    asked_at = models.DateTimeField(default=timezone.now)
    created_at = models.DateTimeField(_("confirmed"), default=timezone.now)

    state = models.CharField(_("state"), max_length=16, choices=State, default=State.RUNNING)
    finished_at = models.DateTimeField(_("finished"), null=True, db_index=True)
    # Why it ended before its last row.
    ending = models.TextField(blank=True)
    total = models.PositiveIntegerField()
    reached = models.PositiveIntegerField(default=0)
    changed = models.PositiveIntegerField(default=0)
    # For each reason why rows were left alone: their number, and the names of the first few.
    left = models.JSONField(default=dict)
    # The `first_entries` of `audit_together`, kept from one batch to the next.
    first_entries = models.JSONField(default=dict)

    class Meta:
        verbose_name = _("bulk action")
        verbose_name_plural = _("bulk actions")
        default_permissions = ["view"]

    def __str__(self) -> str:
        return self.translate_label(f"#{self.pk} ({self.name})")

    @staticmethod
    def translate_label(label: str) -> str:
        number, _space, name = label.partition(" ")
        return f"{number} ({translated(name[1:-1])})" if name else label

    @property
    def subject_model(self) -> Any:
        return apps.get_model(self.subject_type)


class BulkBatch(models.Model):
    """Rows that a bulk action has yet to reach. The transaction that changes them deletes this."""

    action = models.ForeignKey(BulkAction, models.CASCADE, related_name="batches", db_index=False)
    # A pair for each row: its primary key, and what staff were shown of it.
    rows = models.JSONField()

    class Meta:
        default_permissions = ()
        indexes = [models.Index(name="outbox_bulkbatch_next", fields=["action", "id"])]

    def __str__(self) -> str:
        return f"{len(self.rows)} rows"
