"""Reaching a peer, and keeping track of how it was last seen."""

from datetime import datetime, timedelta

from outbox.core import clock
from outbox.core.db import write_transaction
from outbox.documents import queue, states
from outbox.documents.http import HttpTransport
from outbox.documents.models import Document, Presence
from outbox.documents.models.log import DocumentQuerySet
from outbox.documents.models.peers import Setback
from outbox.documents.options import options
from outbox.documents.transport import Transport
from outbox.engine.actions import probe_now
from outbox.engine.cluster import wake
from outbox.models import Remote

# A peer's requests end our backoffs at most this often. Our retry is itself a request that makes the peer
# retry, so without this two sides that both keep failing would retry in a tight loop.
WAKE_GAP = timedelta(seconds=60)
# `Presence.heard_at` is updated at most this often, which saves a write for each request.
HEARD_GAP = timedelta(seconds=5)


def transport_to(peer: Remote, node: str, peer_node: str) -> Transport:
    transport: Transport = (options().documents_transport or HttpTransport)(peer, node)
    if peer_node != peer.name:
        transport.peer_node = peer_node
    return transport


def _presence(peer: Remote, node: str) -> Presence:
    return Presence.objects.get_or_create(peer=peer, node=node)[0]


def looked_up(peer: Remote, node: str, setback: Setback | None, error: str, at: datetime) -> None:
    """Record a look-up in the open transaction, unless a later one has been recorded."""
    before = _presence(peer, node)
    if before.looked_at and before.looked_at > at:
        return
    changes = {"woken_at": None} if (setback or "") != before.setback else {}
    Presence.objects.filter(pk=before.pk).update(looked_at=at, setback=setback or "", error=error, **changes)
    if before.setback and not setback:
        end_backoffs(peer)


def end_backoffs(peer: Remote) -> None:
    """The peer is back, so make due each document that is waiting after a failed look-up."""
    now = clock.now()
    _make_due(_backing_off(peer, now).exclude(setback=Setback.SEND_FAILED), now)


def heard_from(peer: Remote, node: str) -> None:
    """The peer has made a valid request, so end its documents' backoffs, and probe it if it was down."""
    presence, now = _presence(peer, node), clock.now()
    row, woken_at = Presence.objects.filter(pk=presence.pk), presence.woken_at
    if presence.heard_at is None or now - presence.heard_at > HEARD_GAP:
        row.update(heard_at=now)
    at = now
    if woken_at:
        # If it is in the future, an earlier request has already scheduled the next try for then.
        at = woken_at if woken_at > now else max(now, woken_at + WAKE_GAP)
    waiting, should_probe = _backing_off(peer, at).filter(node=node), peer.is_down and at == now != woken_at
    if should_probe or waiting.exists():
        with write_transaction():
            states.limit_lock_waits()
            if should_probe:
                probe_now(peer)
            if _make_due(waiting, at) or should_probe:
                row.update(woken_at=at)
                wake(queue.DELIVER)


def _make_due(documents: DocumentQuerySet, at: datetime) -> bool:
    taken = documents.take()
    documents.write((each, {"due_at": at}) for each in taken)
    return bool(taken)


def _backing_off(peer: Remote, until: datetime) -> DocumentQuerySet:
    return Document.objects.filter(peer=peer, setback__in=Setback.values, due_at__gt=until, lease=None)
