"""Which remotes are peers, and the node names that they use. A remote's own name can change."""

from django.db.models import Exists, OuterRef, Q

from outbox.documents.models import Document, Envelope
from outbox.documents.options import options
from outbox.models import Remote
from outbox.remotes import lookup

State = Document.State


def is_peer(remote: Remote) -> bool:
    """A signing secret is not enough, since the receiver of a webhook has one too."""
    if (listed := options().peers) is not None:
        return remote.name in listed
    return Document.objects.filter(peer=remote).exclude(proposed_here=False, state=State.DECLINED).exists()


def node_of(peer: Remote) -> str:
    """The name to propose to: that of the newest document which the peer is known to have, or else the remote's."""
    answered = Envelope.objects.filter(document=OuterRef("pk"), answered_at__isnull=False)
    known = ~Q(proposed_here=True, state__in=[State.PROPOSED, State.CLOSED]) | Exists(answered)
    return Document.objects.filter(known, peer=peer).values_list("peer_node", flat=True).last() or peer.name


def remotes_known_as(node: str) -> list[Remote]:
    """The remote of that name, followed by any that had it when one of their documents began."""
    began = Document.objects.filter(peer=OuterRef("pk"), peer_node=node)
    renamed = [each for each in Remote.objects.filter(Exists(began)).exclude(name=node) if not each.is_withdrawn]
    return [named, *renamed] if (named := lookup.find_remote(node)) else renamed
