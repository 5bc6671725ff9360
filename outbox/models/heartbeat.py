"""One row for each job: who is running it, and when a worker last did."""

from typing import ClassVar

from django.db import models
from django.utils.translation import gettext_lazy as _

from outbox.core import clock, jobs, sql
from outbox.core.leases import Leased, LeasedQuerySet

# Seconds that a tick may be late. A stock broker's scheduler runs only every 30.
GRACE = 60


class Heartbeat(Leased):
    """Only workers write `beat_at`, so it stops when a cluster hangs while looking alive."""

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
        return (clock.now() - self.beat_at).total_seconds() > jobs.registry[self.job].every + GRACE

    @property
    def is_free(self) -> bool:
        """Whether a run may start: none is in progress, and none has just failed."""
        # We never set a wait as long as GRACE, so such a wait means that the clock has been set back.
        return self.due_at is None or not 0 < (self.due_at - clock.now()).total_seconds() < GRACE
