"""The host's own requests: transactions that overlap, and each save a file, post a credit and emit, in any order.

They touch unrelated names, in one folder and against the one outside account, so none may deadlock.
"""

import threading
import time
import uuid
from decimal import Decimal

from django.db import connection
from django_q.tasks import async_task

from escrow import api as escrow
from outbox import api
from outbox.files.api import drive
from outbox.files.models import PendingOp
from tests.soak.project import journal
from tests.soak.work.base import Violation, Work, differences


def task(seconds):
    time.sleep(seconds)
    journal.note("hosts tasks")


class Hosts(Work):
    name = "hosts"
    callers, pace, backlog = 3, 1.5, 4

    def __init__(self):
        self.arrivals = []

    def ask(self, rng):
        name, refund = (str(uuid.UUID(int=rng.getrandbits(128))) for _ in range(2))
        caller = threading.current_thread().name
        steps = [
            lambda: drive("disk").write(f"receipts/{name}", name.encode()),
            lambda: escrow.credit(caller, Decimal(1), external_id=name),
            lambda: api.emit("shop", "/receipts", {"name": name}, stream=caller),
            lambda: async_task(f"{__name__}.task", rng.random()),
        ]
        for step in rng.sample(steps, len(steps)):
            step()
            # SQLite has one writer, so there a request that stays open only stops everything else.
            time.sleep(rng.uniform(0, 0.4) if connection.vendor == "postgresql" else 0)
        escrow.debit(caller, Decimal(1), external_id=refund)
        journal.note(self.name, name=name, caller=caller)
        # The escrow work checks the whole ledger.
        journal.note("escrow", guid=name, account=caller, cents=100)
        journal.note("escrow", guid=refund, account=caller, cents=-100)

    def owed(self):
        return [PendingOp.objects.owed().filter(remote__name="disk")]

    def stored(self):
        return {"tasks": len(journal.read("hosts tasks"))}

    def serve(self, soak):
        self.disk = soak.folder / "disk"
        (self.disk / "receipts").mkdir(parents=True)
        soak.declare("disk", URL=self.disk.as_uri())
        self.receive(soak, "shop", self.answer)

    def answer(self, request):
        self.arrivals.append(request.json()["name"])
        return 200

    def heard(self):
        files = {file.name: file.read_text() for file in (self.disk / "receipts").iterdir()}
        return {"files": files, "messages": list(dict.fromkeys(self.arrivals))}

    def check(self, asked, stored, heard):
        wanted = {each["name"]: each["name"] for each in asked}
        yield from (Violation("receipt differs", line) for line in differences(wanted, heard["files"]))
        arrived = {name: name for name in heard["messages"]}
        yield from (Violation("receipt differs", f"the message {line}") for line in differences(wanted, arrived))

    def count(self, asked, stored, heard):
        return {"requests": len(asked), "rollbacks": stored["undone"], "tasks run": stored["tasks"]}
