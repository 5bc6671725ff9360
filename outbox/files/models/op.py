from datetime import datetime, timedelta
from typing import ClassVar, Self

from django.db import models
from django.db.models import Q
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from outbox.core import clock
from outbox.core.leases import Owed, OwedQuerySet, differing, write
from outbox.files.models.conflict import Conflict
from outbox.files.models.node import Node
from outbox.models import Remote

_OWED = Q(finished_at__isnull=True)
_STARTED = Q(started_at__isnull=False)
# How long a remote may take to carry out a request that it never answered.
LONGEST_REQUEST = timedelta(hours=1)

_LABELS = {
    "create": _("create %(path)s"),
    "mkdir": _("mkdir %(path)s"),
    "revision": _("revision %(path)s"),
    "rename": _("rename %(path)s"),
    "trash": _("trash %(path)s"),
}


class PendingOpQuerySet(OwedQuerySet["PendingOp"]):
    def owed(self) -> Self:
        return self.filter(_OWED)

    def needing_attention(self) -> Self:
        """Those that keep failing, or have waited long because of a denial or a full or throttled drive."""
        return self.filter(alarm_at__lte=clock.now())

    def held(self) -> Self:
        return self.owed().filter(waits_for=PendingOp.WaitsFor.RELEASE)

    def started(self) -> Self:
        """In flight, or of unknown outcome."""
        return self.filter(_STARTED)

    def queued(self) -> Self:
        """Those that have not started, which a newer change may still rewrite or drop."""
        return self.owed().filter(started_at=None)


class PendingOp(Owed):
    """One change that is owed to the remote, to make it agree with a node's local path or content."""

    class Kind(models.TextChoices):
        CREATE = "create", _("Create")
        MKDIR = "mkdir", _("Make folder")
        REVISION = "revision", _("Revision")
        RENAME = "rename", _("Rename")
        TRASH = "trash", _("Trash")

    class State(models.TextChoices):
        PENDING = "pending", _("Pending")
        DONE = "done", _("Done")
        # A later change made it needless.
        DROPPED = "dropped", _("Dropped")

    class WaitsFor(models.TextChoices):
        """Why it has no due time. For all but the first, `blocked_by` is the operation that will unblock it."""

        RELEASE = "release", _("Held until it has a finished name.")
        FOLDER = "folder", _("Waiting for its folder to be made.")
        NAME = "name", _("Waiting for its name to be free.")
        MOVE_OUT = "move_out", _("Waiting for something to be moved out of it.")
        FLIGHT = "flight", _("Waiting for an operation that has started on the same path.")
        ORDER = "order", _("Behind an earlier operation on it or on one of its folders.")

    remote = models.ForeignKey(Remote, models.PROTECT, related_name="+", verbose_name=_("remote"))
    node = models.ForeignKey(Node, models.PROTECT, related_name="ops", verbose_name=_("file"))
    kind = models.CharField(_("kind"), max_length=16, choices=Kind)
    state = models.CharField(_("state"), max_length=16, choices=State, default=State.PENDING)
    # For display: the node's path when this was last requested. Its folder may have been renamed since.
    path = models.TextField(_("path"))
    created_at = models.DateTimeField(_("created"), default=timezone.now, db_index=True)
    finished_at = models.DateTimeField(_("finished"), null=True)

    # The staged bytes of a create or a revision.
    blob = models.CharField(max_length=64, blank=True)
    size = models.BigIntegerField(_("size"), default=0)
    sha256 = models.CharField("SHA-256", max_length=64, blank=True)

    # For a trash, the conflict whose other side was kept.
    settles = models.ForeignKey(Conflict, models.PROTECT, null=True, related_name="+", db_index=False)

    # Its place in the queue, which it gets back after waiting.
    ready_at = models.DateTimeField()
    waits_for = models.CharField(max_length=16, choices=WaitsFor, blank=True)
    blocked_by = models.ForeignKey("self", models.PROTECT, null=True, related_name="+", db_index=False)
    # It has ended or changed, and the drain has yet to unblock the operations that it blocks.
    unblocks = models.BooleanField(default=False)
    # The time from which it needs attention.
    alarm_at = models.DateTimeField(null=True)

    # Set from its claim until its outcome is known. Meanwhile it is only repeated, on the same source and target.
    started_at = models.DateTimeField(null=True)
    # When a request for it last went unanswered, or its worker was found dead.
    unanswered_at = models.DateTimeField(null=True)
    source = models.TextField(_("from"), blank=True)
    target = models.TextField(_("to"), blank=True)
    # The folder that it puts the node in; none for a revision, or for a move into the trash.
    target_folder = models.ForeignKey(Node, models.PROTECT, null=True, related_name="+", db_index=False)

    # `clock_steps` moves these back when the clock is set back. Otherwise a file that is found after the step would
    # seem to have been known before this change was made, and could be replaced by it.
    must_precede_later_events = ("created_at",)

    objects: ClassVar[PendingOpQuerySet] = PendingOpQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("operation")
        verbose_name_plural = _("operations")
        default_permissions = ["view"]
        permissions = [("retry_pendingop", "Can retry operation"), ("release_pendingop", "Can release held operation")]
        indexes = [
            models.Index(name="outbox_op_due", fields=["remote", "due_at", "id"], condition=Q(due_at__isnull=False)),
            models.Index(name="outbox_op_owed", fields=["remote", "waits_for"], condition=_OWED),
            models.Index(name="outbox_op_started", fields=["remote"], condition=_STARTED),
            models.Index(name="outbox_op_blocked", fields=["blocked_by"], condition=Q(blocked_by__isnull=False)),
            models.Index(name="outbox_op_unblocks", fields=["remote"], condition=Q(unblocks=True)),
            models.Index(name="outbox_op_target", fields=["target_folder"], condition=Q(target_folder__isnull=False)),
            models.Index(name="outbox_op_settles", fields=["settles"], condition=Q(settles__isnull=False)),
            models.Index(name="outbox_op_alarm", fields=["alarm_at"], condition=Q(alarm_at__isnull=False)),
            models.Index(name="outbox_op_blob", fields=["blob"], condition=_OWED),
            models.Index(name="outbox_op_finished", fields=["finished_at"], condition=Q(finished_at__isnull=False)),
            models.Index(name="outbox_op_state", fields=["state", "id"]),
            models.Index(name="outbox_op_path", fields=["path"]),
        ]
        constraints = [
            models.UniqueConstraint(name="outbox_op_one_started", fields=["node"], condition=_STARTED),
            models.UniqueConstraint(
                name="outbox_op_one_queued", fields=["node", "kind"], condition=_OWED & Q(started_at__isnull=True)
            ),
            # An owed operation is due some time, or is held, or is blocked by another.
            models.CheckConstraint(
                name="outbox_op_never_forgotten",
                condition=Q(state="pending", finished_at__isnull=True)
                & (
                    Q(due_at__isnull=False, waits_for="", blocked_by__isnull=True)
                    | Q(due_at__isnull=True, started_at__isnull=True)
                    & (Q(waits_for="release") | Q(blocked_by__isnull=False))
                )
                | Q(
                    state__in=["done", "dropped"],
                    finished_at__isnull=False,
                    due_at__isnull=True,
                    started_at__isnull=True,
                    blocked_by__isnull=True,
                    alarm_at__isnull=True,
                ),
            ),
            models.CheckConstraint(
                name="outbox_op_uploads_have_bytes",
                condition=Q(kind__in=["create", "revision"]) & ~Q(blob="")
                | Q(kind__in=["mkdir", "rename", "trash"], blob=""),
            ),
        ]

    def __str__(self) -> str:
        return self.translate_label(f"{self.kind} {self.path}")

    @staticmethod
    def translate_label(label: str) -> str:
        kind, _space, path = label.partition(" ")
        return _LABELS[kind] % {"path": path} if kind in _LABELS else label

    @property
    def is_held(self) -> bool:
        return self.waits_for == self.WaitsFor.RELEASE

    @property
    def may_still_apply(self) -> bool:
        """Whether a request that got no answer may still take effect."""
        return self.unanswered_at is not None and clock.now() < self.unanswered_at + LONGEST_REQUEST

    @property
    def target_name(self) -> str:
        return self.target.rpartition("/")[2]

    @classmethod
    def ending(cls, state: str, now: datetime) -> dict[str, object]:
        """The changes that make one done or dropped."""
        cleared = ("due_at", "lease", "started_at", "blocked_by_id", "alarm_at", "target_folder_id", "settles_id")
        return dict.fromkeys(cleared) | {"state": state, "finished_at": now, "waits_for": ""}

    def write(self, **changes: object) -> None:
        """Change this row, with its node locked."""
        write(self, **differing(self, changes))
