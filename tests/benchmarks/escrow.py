"""How long a buy-in takes under `qcluster`, behind 10,000 messages to a remote that answers each in 50 ms."""

import random
import statistics
import tempfile
import time

from outbox.practice import Receiver, Response
from tests.support.project import Project

SETTINGS = 'INSTALLED_APPS += ["escrow"]\nESCROW = {"REMOTES": ["casino"], "BUYIN_FLOOR": -1000}\n'
OFFERS = 10


def report(name, server):
    offers, claimed, settled = {}, {}, {}

    def answer(request):
        if request.path.endswith("pending"):
            return Response(body=[{"guid": guid} for guid in list(offers) if guid not in settled])
        if request.path == "/hook":
            return Response(delay=0.05)
        guid = request.json()["guid"]
        (claimed if request.path.endswith("claim") else settled).setdefault(guid, request.arrived_at)
        return Response(body={"guid": guid, "matrix_user": guid, "kind": "buyin", "amount": 1, "state": "claimed"})

    with (
        tempfile.TemporaryDirectory() as folder,
        Project(folder, server and server.new_database()) as project,
        Receiver(answer) as remote,
    ):
        project.configure({"casino": {"URL": remote.url}}, SETTINGS)
        project.run("emit_many('casino', [{'path': '/hook', 'payload': n} for n in range(10_000)])")
        project.cluster()
        remote.wait_for(100)
        chance = random.Random(1)
        for number in range(OFFERS):
            offers[str(number)] = time.monotonic()
            time.sleep(chance.uniform(1, 3))
        time.sleep(4)
        assert project.count("outbox_message WHERE finished_at IS NULL"), "the backlog must outlast the offers"
    to_claim = max(claimed[guid] - at for guid, at in offers.items())
    to_verdict = statistics.median(settled[guid] - claimed[guid] for guid in offers)
    print(f"{name}: offer to claim at most {to_claim:.2f} s; claim to verdict {1000 * to_verdict:.0f} ms")
