"""This app's job."""

from datetime import datetime

from outbox.documents.kinds import Documents
from outbox.documents.models import Document, Envelope
from outbox.documents.options import read
from outbox.documents.queue import DELIVER
from outbox.engine import executor


def _next_due() -> datetime | None:
    # Without NODE the app is most likely unused, so older documents are looked for only at each tick.
    return executor.next_due([Documents()]) if read()[0].node else None


def _owed() -> int:
    return Envelope.objects.owed().count() + Document.objects.filter(state=Document.State.PROPOSED).count()


JOBS = (executor.job_for(DELIVER, [Documents()], every=5, next_due=_next_due, owed=_owed),)
