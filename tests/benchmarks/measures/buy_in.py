"""How long a buy-in takes under `qcluster`, behind 10,000 messages to a remote that answers each in 50 ms."""

import random
import time

from outbox.transport.fakes import Receiver, Response
from tests.support.processes import until

SETTINGS = 'ESCROW = {"REMOTES": ["casino"], "BUYIN_FLOOR": -1000}\n'


def measure(rig):
    """An escrow buy-in behind 10,000 messages"""
    offers, claimed, settled = {}, {}, {}

    def answer(request):
        if request.path.endswith("pending"):
            return Response(body=[{"guid": guid} for guid in list(offers) if guid not in settled])
        if request.path == "/hook":
            return Response(delay=0.05)
        guid = request.json()["guid"]
        (claimed if request.path.endswith("claim") else settled).setdefault(guid, request.arrived_at)
        return Response(body={"guid": guid, "matrix_user": guid, "kind": "buyin", "amount": 1, "state": "claimed"})

    remote = rig.enter_context(Receiver(answer))
    project = rig.project({"casino": {"URL": remote.url}}, SETTINGS, apps=("escrow",))
    # At 16 in flight these last over 30 s, and the offers come within 20 s, whatever the scale.
    project.run("emit_many('casino', [{'path': '/hook', 'payload': n} for n in range(10_000)])")
    project.cluster()
    remote.wait_for(100)
    chance = random.Random(1)
    for number in range(min(rig.scaled(6, least=2), 10)):
        offers[str(number)] = time.monotonic()
        time.sleep(chance.uniform(1, 2))
    until(lambda: len(settled) == len(offers))
    assert project.count("outbox_message WHERE finished_at IS NULL"), "the backlog must outlast the offers"
    to_claim = [claimed[guid] - at for guid, at in offers.items()]
    to_verdict = [1000 * (settled[guid] - claimed[guid]) for guid in offers]
    rig.row("A buy-in behind 10,000 messages, from offer to claim", to_claim, " s")
    rig.row("A buy-in behind 10,000 messages, from claim to verdict", to_verdict, " ms")
