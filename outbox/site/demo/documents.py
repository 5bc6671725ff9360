"""Sample documents, shared with a second real installation. outbox/site/branch.py is what that one runs."""

import itertools
import json
import os
import random
import re
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from django.conf import settings

from outbox import api as remotes
from outbox.core import log
from outbox.documents import api
from outbox.documents.models import Document
from outbox.documents.models.log import SENDS
from outbox.documents.options import our_node
from outbox.models import Remote
from outbox.site import branch, child
from outbox.site.cli import SETTINGS
from outbox.site.environment import VARIABLES
from outbox.site.serving import listen, serving
from outbox.transport import signing

# Short, so that a document stalls while someone is watching.
ACK_TIMEOUT = 2
STOP_TIMEOUT = 60
ITEMS = ("12 lanterns", "40 ropes", "3 maps", "a crate of apples", "7 tents")

_steps = itertools.count()
_linked = threading.Event()
_documents: dict[str, Document] = {}


def install() -> None:
    """The demo admits all that the branch sends."""


@contextmanager
def start(url: str) -> Iterator[None]:
    secret = signing.new_secret()
    # It picks a port of its own. Until `step` has learnt which, what is published waits.
    remotes.save_remote(branch.NODE, actor="demo", url=url, signing_secrets=[secret], timeout=5)
    remotes.set_mode(branch.NODE, Remote.Mode.PAUSED, actor="demo", reason="It is starting")
    for title in (branch.STOCK, branch.CONTRACT):
        known = Document.objects.filter(title=title, state__in=["proposed", "active", "stalled"]).first()
        _documents[title] = known or api.propose(branch.NODE, title=title, ack_timeout=ACK_TIMEOUT)
    # It reaches us on a second port, on loopback, whatever address `up` was given.
    with listen("127.0.0.1", 0) as second, serving(second):
        us = {"URL": f"http://127.0.0.1:{second.getsockname()[1]}/documents", "SIGNING_SECRETS": [secret], "TIMEOUT": 5}
        with _running({our_node(): us}):
            yield


def _output() -> Path:
    return Path(settings.WAYBILL_DATA_DIR, branch.NODE, "output.log")


@contextmanager
def _running(its_remotes: dict[str, Any]) -> Iterator[None]:
    folder = _output().parent
    folder.mkdir(mode=0o700, exist_ok=True)
    # It runs in its own folder and without our variables, so it cannot reach the real database or remotes.
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES} | {
        "DJANGO_SETTINGS_MODULE": SETTINGS,
        "WAYBILL_DATA_DIR": str(folder),
        "WAYBILL_NODE": branch.NODE,
        "WAYBILL_PEERS": ",".join(its_remotes),
        "WAYBILL_PORT": "0",
        "WAYBILL_REMOTES": json.dumps(its_remotes),
    }
    with _output().open("w") as output:
        process = child.start(branch.__name__, environment=environment, cwd=folder, stdout=output, stderr=output)
    try:
        yield
    finally:
        # It stops when its standard input closes, which also happens if we are killed.
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=STOP_TIMEOUT)
        process.kill()
        process.wait()


def step() -> None:
    count = next(_steps)
    _link_to_branch()
    stock, contract = (Document.objects.get(pk=_documents[title].pk) for title in (branch.STOCK, branch.CONTRACT))
    # Staff may have closed either, and the contract stalls.
    with suppress(api.DocumentError):
        if count % 4 == 0:
            api.publish(stock, f"Sent {branch.CONTRABAND if count % 60 == 8 else random.choice(ITEMS)}".encode())
    with suppress(api.DocumentError):
        waiting = contract.envelopes.owed()
        if count % 120 == 0 and not waiting.exists():
            api.publish(contract, f"Clause {contract.envelopes.count() + 1}: the branch pays the postage.".encode())
        elif [envelope.send_limit > SENDS for envelope in waiting] == [True]:
            # Staff have resumed it.
            api.publish(contract, branch.REMINDER)


def _link_to_branch() -> None:
    if not _linked.is_set() and (found := re.search(r"is up at (\S+)/admin/", _output().read_text(errors="replace"))):
        remotes.save_remote(branch.NODE, actor="demo", url=f"{found[1]}/documents")
        remotes.set_mode(branch.NODE, Remote.Mode.ACTIVE, actor="demo", reason="It is up")
        log.info("demo.branch_up", url=f"{found[1]}/admin/", output=str(_output()))
        _linked.set()
