"""A peer that runs the code of commit 656df6f, which knows nothing of healing, in a process of its own."""

import json
import subprocess
import sys

import pytest

from outbox.documents import api, repairs
from outbox.documents.models import Document, Envelope, Repair
from outbox.transport import signing
from tests.documents.support import deliver
from tests.support.helpers import fresh
from tests.support.processes import ROOT, clean_environment
from tests.support.resetting import Snapshot as Backup
from tests.upgrade.record import COMMIT

pytestmark = [pytest.mark.slow, pytest.mark.only_on("sqlite")]

# It prints its port, and then the value of each expression that it reads.
PARIS = """
import json, sys, threading, waitress
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from outbox.documents import api, delivering  # a module that only the old code has
from outbox.documents.models import Document, Envelope
from outbox.testing import drain

call_command("migrate", verbosity=0)
api.gate(lambda envelope: api.Later() if bytes(envelope.update).startswith(b"later") else api.Admit())
server = waitress.create_server(get_wsgi_application(), host="127.0.0.1", port=0)
threading.Thread(target=server.run, daemon=True).start()
named = lambda title: Document.objects.get(title=title)
print("=", server.effective_port, flush=True)
for line in sys.stdin:
    print("=", json.dumps(eval(line), default=repr), flush=True)
"""


@pytest.fixture
def old(tmp_path, live_server, settings):
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"Outside test files are not in this clone, which lacks commit {COMMIT}.")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tmp_path, check=True)
    secrets = [signing.new_secret()]
    remotes = {"berlin": {"URL": f"{live_server.url}/documents/", "SIGNING_SECRETS": secrets, "TIMEOUT": 60}}
    variables = {"WAYBILL_NODE": "paris", "WAYBILL_REMOTES": json.dumps(remotes), "no_proxy": "*"}
    environment = clean_environment(PYTHONPATH=str(tmp_path), **variables)
    command, pipe = [sys.executable, "manage.py", "shell", "-v", "0", "-c", PARIS], subprocess.PIPE

    def read():
        return json.loads(next(line for line in process.stdout if line.startswith("= "))[2:])

    def evaluate(expression):
        print(expression, file=process.stdin, flush=True)
        return read()

    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            remote = {"URL": f"http://127.0.0.1:{read()}/documents/", "SIGNING_SECRETS": secrets, "TIMEOUT": 60}
            settings.OUTBOX = {"NODE": "berlin", "PEERS": ["paris"], "REMOTES": {"paris": remote}}
            yield evaluate
        finally:
            process.kill()


def test_an_old_peer_goes_on_syncing_and_is_not_asked_to_heal_again_and_again(old):
    def sync():
        deliver(), old("drain()"), deliver()

    def logs(title):
        theirs = old(f"sorted(each.decode() for each in api.updates(named({title!r})))")
        return sorted(each.decode() for each in api.updates(Document.objects.get(title=title))), theirs

    api.gate(lambda envelope: api.Later() if bytes(envelope.update).startswith(b"later") else api.Admit())
    ours = api.propose("paris", title="Ours")
    old("api.propose('berlin', title='Theirs')")
    sync()
    for document in Document.objects.all():
        api.publish(document, b"berlin"), api.publish(document, b"later berlin")
        old(f"[api.publish(named({document.title!r}), each) for each in (b'paris', b'later paris')]")
    sync()
    for envelope in Envelope.objects.undecided():
        api.decide(envelope, api.Reject("No"))
    old("[api.decide(each, api.Admit()) for each in Envelope.objects.undecided()]")
    repairs.request(ours.peer)
    sync()
    assert logs("Ours") == logs("Theirs") == (["berlin", "later berlin", "paris"],) * 2
    assert (old("Envelope.objects.owed().count()"), Envelope.objects.owed().count()) == (0, 0)
    assert (Repair.objects.owed().count(), fresh(ours).peer.last_error) == (0, "")

    backup = Backup()
    api.publish(ours, b"lost"), deliver()
    backup.restore()
    api.publish(ours, b"forked"), api.publish(Document.objects.get(title="Theirs"), b"unharmed")
    assert deliver()["delivered"] == 1
    assert (fresh(ours).last_error[:4], Repair.objects.owed().count()) == ("fork", 0)
    assert logs("Theirs") == (["berlin", "later berlin", "paris", "unharmed"],) * 2
