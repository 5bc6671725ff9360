"""This app's job."""

from outbox.core.jobs import Job
from outbox.documents import delivering
from outbox.documents.lines import DELIVER
from outbox.documents.models import Document, Envelope


def _owed() -> int:
    return Envelope.objects.owed().count() + Document.objects.filter(state=Document.State.PROPOSED).count()


JOBS = (Job(name=DELIVER, run=delivering.deliver, every=5, next_due=delivering.next_due, owed=_owed),)
