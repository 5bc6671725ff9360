"""Waybill and its peers, each behind `base.Sender`. A peer's module is imported only if it takes part."""

import importlib
from dataclasses import dataclass


@dataclass(frozen=True)
class Peer:
    module: str
    package: str
    needs_postgres: bool = False


PEERS = {
    "django-q2": Peer("django_q2", "django_q"),
    "procrastinate": Peer("procrastinate", "procrastinate", needs_postgres=True),
    "pgqueuer": Peer("pgqueuer", "pgqueuer", needs_postgres=True),
    "requests": Peer("bare", "requests"),
}


def peers(rig, among=PEERS):
    """By name, the sender class of each peer that was asked for and runs on the rig's database."""
    return {
        name: importlib.import_module(f"{__name__}.{peer.module}").Peer
        for name, peer in PEERS.items()
        if name in among and name in rig.options.peers and (rig.on_postgres or not peer.needs_postgres)
    }
