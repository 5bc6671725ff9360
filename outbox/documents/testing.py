"""Helpers for the tests of an application that uses documents. `outbox.testing.drain()` delivers."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings
from django.test import override_settings

from outbox.documents.options import options
from outbox.documents.practice import Peer
from outbox.documents.protocol import Refusal
from outbox.testing import receiving

__all__ = ["Peer", "Refusal", "peering"]


@contextmanager
def peering(remote: str) -> Iterator[Peer]:
    """Serve a Peer on loopback, and declare it as `remote`. Where OUTBOX["NODE"] is unset, it is "test"."""
    peer = Peer(remote, options().node or "test")
    with (
        override_settings(OUTBOX={**getattr(settings, "OUTBOX", {}), "NODE": peer.node}),
        receiving(remote, peer, SIGNING_SECRETS=[peer.secret]) as peer.receiver,
    ):
        yield peer
