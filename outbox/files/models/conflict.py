from typing import ClassVar, Self

from django.db import models
from django.db.models import Q
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from outbox.files.models.node import Node
from outbox.models import Remote


class ConflictQuerySet(models.QuerySet["Conflict"]):
    def needing_attention(self) -> Self:
        return self.filter(settled_at=None)


class Conflict(models.Model):
    """Someone else has written to an operation's target. Both sides have been kept, and a person may choose."""

    class Cause(models.TextChoices):
        CHANGED = "changed", _("Someone changed it on the remote before our revision arrived.")
        LOST = "lost", _("Someone removed it from the remote before our revision arrived.")
        TAKEN = "taken", _("The name was taken on the remote.")
        SPARED = "spared", _("We were to trash it, but someone had changed or added it. It was left.")

    class Keep(models.TextChoices):
        BOTH = "both", _("Both")
        OURS = "ours", _("Ours")
        THEIRS = "theirs", _("Theirs")

    remote = models.ForeignKey(Remote, models.PROTECT, related_name="+", verbose_name=_("remote"))
    cause = models.CharField(_("cause"), max_length=16, choices=Cause)
    path = models.TextField(_("path"))
    # Our copy, under its conflict name. The conflict of a trash has none.
    ours = models.ForeignKey(Node, models.PROTECT, null=True, related_name="+", verbose_name=_("ours"))
    theirs = models.ForeignKey(Node, models.PROTECT, null=True, related_name="+", verbose_name=_("theirs"))
    # The folder that `path` was in, which may have been renamed since.
    folder = models.ForeignKey(Node, models.PROTECT, null=True, related_name="+")
    # The content of each side as it was found or last shown (a `Side`), or None for no file.
    ours_shown = models.JSONField(null=True)
    theirs_shown = models.JSONField(null=True)
    # What was last seen to have changed since it was found.
    change = models.TextField(blank=True)
    created_at = models.DateTimeField(_("created"), default=timezone.now, db_index=True)
    settled_at = models.DateTimeField(_("settled"), null=True)
    kept = models.CharField(_("kept"), max_length=16, choices=Keep, blank=True)

    objects: ClassVar[ConflictQuerySet] = ConflictQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("conflict")
        verbose_name_plural = _("conflicts")
        default_permissions = ["view"]
        permissions = [("settle_conflict", "Can settle conflict")]
        indexes = [
            models.Index(name="outbox_conflict_open", fields=["remote"], condition=Q(settled_at__isnull=True)),
            models.Index(name="outbox_conflict_path", fields=["path"]),
        ]
        constraints = [
            models.CheckConstraint(
                name="outbox_conflict_settled_whole",
                condition=Q(settled_at__isnull=True, kept="") | Q(settled_at__isnull=False) & ~Q(kept=""),
            ),
        ]

    def __str__(self) -> str:
        return self.path

    @property
    def kept_id(self) -> int | None:
        """The node that was kept, if only one side was."""
        return self.ours_id if self.kept == self.Keep.OURS else self.theirs_id

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]
