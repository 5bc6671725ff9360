"""Two real installations, each with its own database (SQLite and PostgreSQL), web server and cluster."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from outbox.transport import signing
from tests.support.processes import PATIENCE, free_port, until
from tests.support.site import Site

pytestmark = pytest.mark.slow

UPDATES = 1000
ENVELOPES = "outbox_documents_envelope"
# Publishes up to each number that arrives in its folder, so that Django starts only once.
PUBLISHER = """
import pathlib, time
from django.conf import settings
from django.db import transaction
from outbox.documents import api
from outbox.documents.models import Document

node, count = settings.OUTBOX["NODE"], 0
if node == "berlin":
    api.propose("paris", title="Shared")
while True:
    wanted = max(int(path.suffix[1:]) for path in pathlib.Path().glob("publish.*"))
    document = Document.objects.first()
    if document is None or count == wanted:
        time.sleep(0.05)
        continue
    with transaction.atomic():
        for count in range(count + 1, min(count + 50, wanted) + 1):
            api.publish(document, f"{node} {count}".encode().ljust(1024 * 1024 if count == 7 else 0))
"""


class Installation(Site):
    def __init__(self, path, name, ports, secret, server):
        (path / name).mkdir()
        (other,) = ports.keys() - {name}
        remote = {"URL": f"http://127.0.0.1:{ports[other]}/documents/", "SIGNING_SECRETS": [secret], "TIMEOUT": 2}
        super().__init__(path / name, WAYBILL_NODE=name, WAYBILL_REMOTES=json.dumps({other: remote}))
        if name == "paris":
            # Berlin needs no list, since it proposes.
            self.env["WAYBILL_PEERS"] = other
        self.name, self.port = name, ports[name]
        if server:
            self.env["DATABASE_URL"] = server.new_database()
        else:
            self.migrated(".")

    def begin(self):
        self.running = self.up("--port", self.port)

    def publish_up_to(self, count):
        (self.path / f"publish.{count}").touch()

    def count(self, condition):
        return self.query(f"SELECT count(*) FROM {ENVELOPES} WHERE {condition}")[0][0]

    def wait_for(self, count):
        until(lambda: self.count("direction = 'in'") >= count, 2 * PATIENCE)


@pytest.mark.only_on("postgres")
def test_two_installations_exchange_a_thousand_updates_each_way_through_stops_and_kills(tmp_path, server):
    ports, secret = {"berlin": free_port(), "paris": free_port()}, signing.new_secret()
    berlin, paris = both = [Installation(tmp_path, name, ports, secret, name == "paris" and server) for name in ports]
    with berlin, paris, ThreadPoolExecutor() as pool:
        list(pool.map(Installation.begin, both))
        for each in both:
            each.publish_up_to(200)
            each.start("shell", "-v", 0, "-c", PUBLISHER)

        # Each is cut off with envelopes in flight both ways, and is published to while it is down.
        # A kill comes first, so that the dead worker's lease runs out during the stop.
        faults = [(paris, "kill"), (paris, "stop"), (berlin, "kill"), (berlin, "stop")]
        for turn, (victim, how) in enumerate(faults, start=1):
            victim.wait_for(200 * turn - 150)
            if how == "kill":
                victim.running.kill()
            else:
                assert (victim.running.stop(), "Traceback" in victim.running.output) == (0, False)
            for each in both:
                each.publish_up_to(200 * turn + 200)
            victim.begin()

        for each in both:
            each.wait_for(UPDATES)
        for each in both:
            until(lambda each=each: not each.count("state != 'admitted'"))
            log = [
                bytes(row[0]).decode().split() for row in each.query(f'SELECT "update" FROM {ENVELOPES} ORDER BY id')
            ]
            for sender in ports:
                assert [int(number) for name, number in log if name == sender] == list(range(1, UPDATES + 1))
            assert each.count('length("update") = 1048576') == 2
            assert "Traceback" not in each.running.output


def test_a_restart_keeps_the_backoff(project, receiver):
    receiver.default = 500
    remote = {"URL": receiver.url, "SIGNING_SECRETS": [signing.new_secret()]}
    project.configure({"paris": remote}, 'INSTALLED_APPS += ["outbox.documents"]\nOUTBOX["NODE"] = "berlin"\n')
    process = """
        import time, time_machine
        from django.test.utils import setup_test_environment
        from outbox.documents import api
        from outbox.documents.models import Document
        from outbox.testing import drain

        setup_test_environment()
        document, waits = Document.objects.first() or api.propose("paris", title="Minutes"), []
        for seconds in {times}:
            with time_machine.travel(2e9 + seconds, tick=False):
                tried = bool(drain())
            document.refresh_from_db()
            waits.append([tried, (document.due_at - document.tried_at).seconds])
        print(json.dumps(waits))
    """
    assert project.run(process.format(times=[0, 1, 3])) == [[True, 1], [True, 2], [True, 4]]
    assert project.run(process.format(times=[6, 7])) == [[False, 4], [True, 8]]
    assert len(receiver.requests) == 4
