"""Helpers for the tests of an application that uses documents. `outbox.testing.drain()` delivers."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings
from django.test import override_settings

from outbox.documents.fakes import Peer
from outbox.documents.options import options
from outbox.documents.protocol import Refusal
from outbox.testing import receiving

__all__ = ["Peer", "Refusal", "peering"]


class _FakePeers(list[str]):
    """A PEERS that `peering` has made, which a nested call may add to."""


@contextmanager
def peering(remote: str) -> Iterator[Peer]:
    """Serve a Peer on loopback, and declare it as `remote`.

    Where OUTBOX["NODE"] is unset, it is "test". Where OUTBOX["PEERS"] is unset, it lists `remote`.
    """
    peer, current = Peer(remote, options().node or "test"), getattr(settings, "OUTBOX", {})
    listed = current.get("PEERS")
    if options().peers is None or isinstance(listed, _FakePeers):
        listed = _FakePeers([*(options().peers or ()), remote])
    with (
        override_settings(OUTBOX={**current, "NODE": peer.node, "PEERS": listed}),
        receiving(remote, peer, SIGNING_SECRETS=[peer.secret]) as peer.receiver,
    ):
        yield peer
