"""A practice remote for every app, and one piece of work for each. This runs inside a project."""

import signal
from pathlib import Path

from capabilities import api as capabilities
from capabilities.fakes import Registry
from escrow.fakes import Casino
from outbox import api
from outbox.documents.api import propose, publish
from outbox.documents.testing import Peer
from outbox.files.api import drive
from outbox.testing import drain
from outbox.transport.fakes import Receiver


def serve(node, did):
    """Do the work, say so, and go on answering until killed."""
    casino, peer = Casino(), Peer("paris", node)
    for name, answer in {"crm": 200, "casino": casino, "registry": Registry(did), "paris": peer}.items():
        api.save_remote(name, actor="ada", url=Receiver(answer, keep=1).start().url, signing_secrets=[peer.secret])
    (folder := Path("cloud").absolute()).mkdir()
    api.save_remote("cloud", actor="ada", url=folder.as_uri())
    api.emit("crm", "/hook", {})
    api.push_snapshot("crm", "/state", {})
    casino.offer("cashout", "@ada:example.com", 5)
    capabilities.enable("git-trust", "0.1", actor="ada")
    drive("cloud").write("done.txt", b"done")
    publish(propose("paris", title="Minutes"), b"agreed")
    drain()
    print("serving", flush=True)
    signal.pause()
