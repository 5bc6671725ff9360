"""Asking for a document to be healed, or for all of a peer's to be compared."""

from datetime import timedelta

from django.db.models import Exists, OuterRef, Q

from outbox.core import clock
from outbox.core.budget import Budget
from outbox.core.db import write_transaction
from outbox.core.jobs import Counts
from outbox.documents.models import Document, Repair
from outbox.documents.options import read
from outbox.documents.queue import DELIVER
from outbox.engine.clock_steps import since
from outbox.engine.cluster import wake
from outbox.models import Remote
from outbox.models.heartbeat import Cluster
from outbox.remotes import lookup

# The refusals which show that one side has lost something.
SIGNS_OF_LOSS = {"gap", "fork", "unknown_envelope", "contradiction"}
COMPARE_EVERY = timedelta(minutes=5)


def request(peer: Remote, document: Document | None = None) -> None:
    """One that is already owed keeps its place and its backoff."""
    times = dict.fromkeys(("requested_at", "due_at"), clock.now())
    with write_transaction():
        row, is_new = Repair.objects.get_or_create(remote=peer, document=document, defaults=times)
        if is_new or Repair.objects.filter(pk=row.pk, due_at=None).update(**times):
            wake(DELIVER)


def compare_peers(budget: Budget) -> Counts:
    """Request a comparison with each peer that has had none lately."""
    options = read()[0]
    if not options.node:
        return {}
    # A restore is usually followed by a restart, so a comparison from before a cluster started does not count.
    earliest = max([clock.now() - COMPARE_EVERY, *Cluster.objects.values_list("started_at", flat=True)])
    tried = Q(tried_at=earliest) | since("tried_at", earliest)
    recent = Repair.objects.filter(tried | Q(due_at__isnull=False), document=None)
    names = options.peers
    if names is None:
        sharing = Remote.objects.filter(Exists(Document.objects.filter(peer=OuterRef("pk"))))
        names = tuple(sharing.values_list("name", flat=True))
    for name in set(names) - set(recent.values_list("remote__name", flat=True)):
        if peer := lookup.find_remote(name):
            request(peer)
    return {}
