"""This app's job. The messages themselves are sent by `outbox.drain`."""

from outbox.core.jobs import Job
from outbox.webhooks import upkeep

JOBS = (Job(name=upkeep.UPKEEP, run=upkeep.run, every=15),)
