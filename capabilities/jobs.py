"""This app's jobs."""

from capabilities import drift, projector
from capabilities.models import ModuleDecision
from capabilities.registry import DRIFT, PROJECT
from outbox.engine.jobs import Job

JOBS = (
    Job(
        name=PROJECT,
        run=projector.project,
        every=5,
        next_due=projector.next_due,
        owed=lambda: ModuleDecision.objects.owed().count(),
    ),
    # The check's own row says when it is due. These ticks are for a stock broker, which never asks.
    Job(name=DRIFT, run=drift.compare, every=30, next_due=drift.next_due),
)
