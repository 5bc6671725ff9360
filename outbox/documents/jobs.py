"""This app's jobs."""

from datetime import datetime

from outbox.core.jobs import Job
from outbox.documents import repairs
from outbox.documents.kinds import Documents, Repairs
from outbox.documents.models import Document, Envelope, Repair
from outbox.documents.options import read
from outbox.documents.queue import DELIVER
from outbox.engine import due, executor

KINDS = (Documents(), Repairs())


def _next_due() -> datetime | None:
    # Without NODE the app is most likely unused, so older documents are looked for only at each tick.
    return due.next_due(KINDS) if read()[0].node else None


def _owed() -> int:
    proposals = Document.objects.filter(state=Document.State.PROPOSED)
    healing = Repair.objects.filter(due_at__isnull=False, document__isnull=False)
    return Envelope.objects.owed().count() + proposals.count() + healing.count()


JOBS = (
    executor.job_for(DELIVER, KINDS, every=5, next_due=_next_due, owed=_owed),
    Job(name="documents.compare", run=repairs.compare_peers, every=15, housekeeping=True),
)
