from typing import ClassVar

from django.db import models
from django.utils.translation import gettext_lazy as _

from outbox.core.leases import Leased, LeasedQuerySet
from outbox.models.remote import Remote
from outbox.transport.urls import MAX_LENGTH, without_query


class SnapshotQuerySet(LeasedQuerySet["Snapshot"]):
    """Without a class of its own, django-stubs cannot always resolve `Remote.snapshots`."""


class Snapshot(Leased):
    """The last push to one path of a remote. The body may be private, and is never stored."""

    remote = models.ForeignKey(Remote, models.PROTECT, related_name="snapshots", verbose_name=_("remote"))
    path = models.CharField(_("path"), max_length=MAX_LENGTH, blank=True)
    pushed_at = models.DateTimeField(_("last pushed"), null=True)
    landed = models.BooleanField(_("landed"), null=True)
    size = models.PositiveIntegerField(_("size in bytes"), null=True)
    last_error = models.TextField(_("last error"), blank=True)

    objects: ClassVar[SnapshotQuerySet] = SnapshotQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("snapshot")
        verbose_name_plural = _("snapshots")
        default_permissions = ["view"]
        constraints = [models.UniqueConstraint(name="outbox_snapshot_one", fields=["remote", "path"])]

    def __str__(self) -> str:
        return f"{self.remote} {without_query(self.path)}"
