import uuid
from collections.abc import Sequence

from django.db import models
from django.db.models import Q
from django.db.models.functions import Lower
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from outbox.core.leases import write
from outbox.files import names
from outbox.models import Remote

_CONFIRMED = Q(is_provisional=False)


class Node(models.Model):
    """A file or a folder. It has a local path, which the application sees, and a path on the remote.

    Its owed operations make the two agree. Changing it or them needs its row's lock: see `locks`.
    """

    remote = models.ForeignKey(Remote, models.PROTECT, related_name="+", verbose_name=_("remote"), db_index=False)
    uid = models.UUIDField(default=uuid.uuid4)
    is_folder = models.BooleanField(_("folder"), default=False)
    # When we first knew of it.
    # Reset when the application sees new content, which an earlier write under another spelling must not replace.
    created_at = models.DateTimeField(default=timezone.now)

    # Its place in the local tree. Only the root has no parent.
    parent = models.ForeignKey("self", models.PROTECT, null=True, related_name="+", db_index=False)
    name = models.CharField(_("name"), max_length=255, blank=True)
    # Another spelling that the remote is known to treat as the same name.
    alias = models.CharField(max_length=255, blank=True)
    removed_at = models.DateTimeField(_("removed"), null=True)
    # Its name is a transient one, so it is not to be created on the remote.
    held = models.BooleanField(_("held"), default=False)
    # What a listing shows.
    size = models.BigIntegerField(_("size"), default=0)
    modified_at = models.DateTimeField(_("modified"), null=True)
    # A folder whose content is known: it has been listed, or was empty when we made it.
    listed = models.BooleanField(default=False)
    # Another transaction may have added it too: a new folder, or a file that a read has found inside a transaction.
    # The drain confirms it, or merges the two.
    is_provisional = models.BooleanField(default=False)

    # Its place in the remote tree, if it is on the remote.
    remote_parent = models.ForeignKey("self", models.PROTECT, null=True, related_name="+", db_index=False)
    remote_name = models.CharField(max_length=255, blank=True)
    # `names.key` of that name, to find the rows that may be the same file.
    remote_key = models.CharField(max_length=16, blank=True)
    # The baseline: the remote's content that the application knows, and so may replace. Empty if there is none.
    base_version = models.TextField(blank=True)
    base_size = models.BigIntegerField(default=0)
    base_sha256 = models.CharField(max_length=64, blank=True)
    # The last version that the application saw. A listing shows no content, so it updates this and not the baseline.
    seen_version = models.TextField(blank=True)

    # The other nodes at its path, as `tree.child` found them. There are some only while one is provisional.
    twins: Sequence["Node"] = ()

    class Meta:
        verbose_name = _("file")
        verbose_name_plural = _("drives")
        default_permissions = ["view"]
        indexes = [
            models.Index(name="outbox_node_name", fields=["parent", "name"]),
            models.Index(Lower("name"), name="outbox_node_search"),
            models.Index(name="outbox_node_root", fields=["remote"], condition=Q(parent__isnull=True)),
            models.Index(name="outbox_node_provisional", fields=["remote"], condition=Q(is_provisional=True)),
            models.Index(name="outbox_node_removed", fields=["removed_at"], condition=Q(removed_at__isnull=False)),
            models.Index(name="outbox_node_alias", fields=["parent", "alias"], condition=Q(alias__gt="")),
            models.Index(name="outbox_node_remote_key", fields=["remote_parent", "remote_key"]),
        ]
        constraints = [
            models.UniqueConstraint(
                name="outbox_node_one_root", fields=["remote"], condition=Q(parent__isnull=True) & _CONFIRMED
            ),
            models.UniqueConstraint(
                name="outbox_node_one_name",
                fields=["parent", "name"],
                condition=Q(removed_at__isnull=True) & _CONFIRMED,
            ),
            models.UniqueConstraint(
                name="outbox_node_one_remote_name", fields=["remote_parent", "remote_name"], condition=_CONFIRMED
            ),
        ]

    def __str__(self) -> str:
        return self.name or "/"

    @property
    def path(self) -> str:
        """Its local path, which is empty for the root."""
        return "/".join(filter(None, [self.parent.path, self.name])) if self.parent else ""

    @property
    def is_on_remote(self) -> bool:
        return self.remote_parent_id is not None or self.parent_id is None

    @property
    def is_in_place(self) -> bool:
        """Whether its local and remote places agree."""
        return not self.removed_at and (self.remote_parent_id, self.remote_name) == (self.parent_id, self.name)

    @property
    def public_id(self) -> str:
        """The same through every rename. It is a placeholder, `local~<uuid>`, while the node exists only here."""
        return str(self.uid) if self.is_on_remote else f"local~{self.uid}"

    @property
    def is_owed(self) -> bool:
        return self.ops.filter(finished_at=None).exists()

    def write(self, **changes: object) -> None:
        write(self, **self.completed(changes))

    @staticmethod
    def completed(changes: dict[str, object]) -> dict[str, object]:
        """Add the changes that follow from these."""
        if "remote_name" in changes:
            changes["remote_key"] = names.key(str(changes["remote_name"]))
        if "name" in changes:
            changes.setdefault("alias", "")
        return changes


class PathLock(models.Model):
    """Always empty. `locks.paths` inserts a key and deletes it again, and so locks it until the commit."""

    key = models.CharField(max_length=32, primary_key=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.key
