"""Reaching a peer, and keeping track of how it was last seen."""

from datetime import datetime, timedelta

from django.utils import timezone

from outbox.core.db import write_transaction
from outbox.documents import lines
from outbox.documents.http import HttpTransport
from outbox.documents.models import Document, Presence
from outbox.documents.models.log import DocumentQuerySet
from outbox.documents.models.peers import Setback
from outbox.documents.options import options
from outbox.documents.transport import Receipt, Transport
from outbox.engine.cluster import wake
from outbox.models import Remote
from outbox.remotes import lookup

# Our retry is a request that the peer hears, which makes it retry. Two that both keep failing must not spin.
WAKE_GAP = timedelta(seconds=60)
HEARD_GAP = timedelta(seconds=5)


def transport_to(peer: Remote, node: str, peer_node: str) -> Transport:
    transport: Transport = (options().documents_transport or HttpTransport)(peer, node)
    if peer_node != peer.name:
        transport.peer_node = peer_node
    return transport


def _presence(peer: Remote, node: str) -> Presence:
    return Presence.objects.get_or_create(peer=peer, node=node)[0]


def looked_up(peer: Remote, node: str, receipt: Receipt) -> None:
    """Call it in a transaction. A peer that is found to be back has its whole backlog due."""
    before, now = _presence(peer, node), timezone.now()
    changes = {"woken_at": None} if receipt.setback != before.setback else {}
    Presence.objects.filter(pk=before.pk).update(looked_at=now, setback=receipt.setback, error=receipt.error, **changes)
    if not receipt.error:
        lookup.note_success(peer)
        if before.setback:
            for document in _held_past(now, peer, node).exclude(setback=Setback.SEND_FAILED).take():
                lines.cut_backoff(document, now)


def heard_from(peer: Remote, node: str) -> None:
    """The peer has made a sound request, so its backlog is due."""
    presence, now = _presence(peer, node), timezone.now()
    row, woken_at = Presence.objects.filter(pk=presence.pk), presence.woken_at
    if presence.heard_at is None or now - presence.heard_at > HEARD_GAP:
        row.update(heard_at=now)
    at = now
    if woken_at:
        # A time that is still to come has been promised already.
        at = woken_at if woken_at > now else max(now, woken_at + WAKE_GAP)
    held = _held_past(at, peer, node)
    if held.exists():
        with write_transaction():
            if sum(lines.cut_backoff(document, at) for document in held.take()):
                row.update(woken_at=at)
                wake(lines.DELIVER)


def _held_past(at: datetime, peer: Remote, node: str) -> DocumentQuerySet:
    return Document.objects.filter(peer=peer, node=node, setback__in=Setback.values, due_at__gt=at, lease=None)
