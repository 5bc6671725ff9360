"""The heartbeats of jobs and clusters."""

import os
import socket
from datetime import timedelta
from typing import ClassVar

from django.db import models
from django.utils.translation import gettext_lazy as _

from outbox.core import clock, jobs, sql
from outbox.core.leases import Leased, LeasedQuerySet

# Seconds that a tick, or a cluster's heartbeat, may be late.
GRACE = 60
# How long a cluster that was killed stays listed, unless another starts on its machine.
FORGET_AFTER = timedelta(days=1)


class Heartbeat(Leased):
    """One row for each job: who is running it, and when a worker last did."""

    job = models.CharField(_("job"), max_length=100, primary_key=True)
    # A run has been requested and has not started. Asking again changes nothing, so ticks never pile up.
    requested = models.BooleanField(default=False)
    started_at = models.DateTimeField(_("last started"), null=True)
    beat_at = models.DateTimeField(_("last heartbeat"), null=True)
    # The short lease of a run that has handed the job over and is waiting for its last requests.
    closing_until = models.DateTimeField(null=True)
    counts = models.JSONField(_("last counts"), default=dict)
    last_error = models.TextField(_("last error"), blank=True)

    objects: ClassVar[LeasedQuerySet["Heartbeat"]] = LeasedQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("job")
        verbose_name_plural = _("jobs")
        default_permissions = ["view"]

    def __str__(self) -> str:
        return self.job

    @classmethod
    def of_every_job(cls) -> list["Heartbeat"]:
        """A heartbeat for each registered job; an unsaved one where it has none."""
        stored = {heartbeat.job: heartbeat for heartbeat in sql.select(cls, "", [])}
        return [stored.get(name) or cls(job=name) for name in jobs.registry]

    @classmethod
    def is_running(cls, job: str) -> bool:
        return any(heartbeat.is_in_flight for heartbeat in sql.select(cls, "WHERE job = %s", [job]))

    @property
    def is_stale(self) -> bool:
        if self.beat_at is None:
            return True
        # A beat in the future was written before the clock was set back.
        return abs(clock.now() - self.beat_at).total_seconds() > jobs.registry[self.job].every + GRACE

    @property
    def is_free(self) -> bool:
        """Whether a run may start: none is in progress, and none has just failed."""
        # We never set a wait as long as GRACE, so such a wait means that the clock has been set back.
        return self.due_at is None or not 0 < (self.due_at - clock.now()).total_seconds() < GRACE


class Cluster(models.Model):
    """One row for each running `qcluster`. Its scheduler writes `beat_at`, and deletes the row when it is stopped."""

    id = models.UUIDField(primary_key=True)
    name = models.CharField(_("name"), max_length=100)
    host = models.CharField(_("machine"), max_length=255)
    pid = models.PositiveIntegerField(_("process"))
    started_at = models.DateTimeField(_("started"))
    beat_at = models.DateTimeField(_("last heartbeat"))

    class Meta:
        verbose_name = _("cluster")
        verbose_name_plural = _("clusters")
        default_permissions = ["view"]

    def __str__(self) -> str:
        return f"{self.host} ({self.pid})"

    @classmethod
    def on_this_machine(cls) -> models.QuerySet["Cluster"]:
        return cls.objects.filter(host=socket.gethostname())

    def beat(self) -> None:
        now = clock.now()
        Cluster.objects.filter(beat_at__lt=now - FORGET_AFTER).exclude(pk=self.pk).delete()
        if not Cluster.objects.filter(pk=self.pk).update(beat_at=now):
            # Forget the clusters that this one replaces. In a container, its predecessor had the same process id.
            gone = [each.pk for each in self.on_this_machine() if each.pid == self.pid or not each.has_process]
            Cluster.objects.filter(pk__in=gone).delete()
            self.started_at, self.beat_at = self.started_at or now, now
            self.save(force_insert=True)

    @property
    def is_stale(self) -> bool:
        return abs(clock.now() - self.beat_at).total_seconds() > GRACE

    @property
    def has_process(self) -> bool:
        """Whether its main process exists. Only its own machine can tell."""
        try:
            os.kill(self.pid, 0)
        except OSError as error:
            return isinstance(error, PermissionError)
        return True


class LatestTime(models.Model):
    """One row, with the time at which the clock was last read. It shows when the clock has been set back."""

    at = models.DateTimeField()
    # Where the clock stood before and after it was last set back.
    stepped_from = models.DateTimeField(null=True)
    stepped_to = models.DateTimeField(null=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.at)
