"""Which remotes are peers, and the node names that they use. A remote's own name can change."""

from django.db.models import Exists, OuterRef, Q, QuerySet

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


def known_to(peer: Remote) -> QuerySet[Document]:
    """The documents that the peer is known to have had."""
    answered = Envelope.objects.filter(document=OuterRef("pk"), answered_at__isnull=False)
    known = ~Q(proposed_here=True, state__in=[State.PROPOSED, State.CLOSED], proof="") | Exists(answered)
    return Document.objects.filter(known, peer=peer)


def names_for(peer: Remote) -> tuple[str, str]:
    """Our name and the peer's in the newest document that it has, or else our NODE and the remote's name."""
    return known_to(peer).values_list("node", "peer_node").last() or (options().node or "", peer.name)


def node_of(peer: Remote) -> str:
    """The peer's node name, for a new proposal."""
    return names_for(peer)[1]


def remotes_known_as(node: str) -> list[Remote]:
    """The remote of that name, followed by any that had it when one of their documents began."""
    began = Document.objects.filter(peer=OuterRef("pk"), peer_node=node)
    renamed = [each for each in Remote.objects.filter(Exists(began)).exclude(name=node) if not each.is_withdrawn]
    return [named, *renamed] if (named := lookup.find_remote(node)) else renamed
