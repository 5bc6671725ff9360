"""This app's jobs."""

from capabilities.kinds.drift import DriftChecks
from capabilities.kinds.projections import Projections
from capabilities.registry import DRIFT, PROJECT
from outbox.engine.executor import job_for

JOBS = (
    job_for(PROJECT, [Projections()], every=5),
    # The check's row stores when it is due.
    job_for(DRIFT, [DriftChecks()], every=30, owed=None),
)
