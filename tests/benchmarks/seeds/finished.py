"""A history of finished rows in every app, for the console.

To add an app, add a function to KINDS. It leaves some work owed, and returns the rows to copy.
"""

import itertools
from datetime import timedelta

from django.db import connection, transaction
from django.utils import timezone

from escrow import api as escrow
from escrow.fakes import ORDERS_CLAIM_PATH, ORDERS_PENDING_PATH
from escrow.models import Account, Crossing, Entry, Order, Transfer
from escrow.testing import practising
from outbox import api
from outbox.documents.api import propose, publish
from outbox.documents.models import Delivery, Envelope, Session
from outbox.documents.testing import peering
from outbox.files.api import drive
from outbox.files.models import Conflict, PendingOp
from outbox.files.testing import drain as drain_files
from outbox.files.testing import local_drive
from outbox.models import Attempt, AuditEntry, Tally
from outbox.testing import Receiver, drain
from tests.benchmarks.seeds.copies import ID, TEXT, Copy, insert


def messages():
    with Receiver() as receiver:
        api.save_remote("crm", actor="ada", url=receiver.url)
        delivered = api.emit("crm", "/hook", {"pad": "x" * 480})
        api.flush()
        receiver.default = 410
        api.emit_many("crm", [{"path": "/hook", "payload": {}}] * 50)
        api.flush()
    api.set_mode("crm", "paused", actor="ada")
    api.emit_many("crm", [{"path": "/hook", "payload": {}}] * 200)
    return [
        Copy(delivered, {"key": TEXT}, searched=True),
        Copy(Attempt.objects.about(delivered).get(), {"subject_id": ID, "correlation_id": TEXT}, searched=True),
        Copy(AuditEntry.objects.first(), {"subject_id": ID, "subject_label": TEXT}, searched=True),
    ]


def money():
    @escrow.order_handler("casino", pending_path=ORDERS_PENDING_PATH, claim_path=ORDERS_CLAIM_PATH, accepts=["done"])
    def handle(ticket):
        return escrow.Verdict("done")

    with practising("casino", REVIEW_ABOVE=100) as casino:
        casino.offer("cashout", "@ada:example.com", 5, guid="settled")
        casino.offer("cashout", "@ada:example.com", 500)
        casino.order()
        drain()
    api.set_mode(Order.objects.get().remote, "paused", actor="ada")
    crossing = Crossing.objects.get(guid="settled")
    return [
        Copy(Account.objects.get(system=False), {"name": TEXT}, searched=True),
        Copy(Transfer.objects.get(), {"external_id": TEXT}, searched=True),
        Copy(Entry.objects.get(account__system=False), {"transfer_id": ID}),
        Copy(crossing, {"guid": TEXT, "transfer_id": ID, "message_id": ID}, searched=True),
        Copy(Order.objects.get(state="answered"), {"guid": TEXT}, searched=True),
    ]


def files():
    with local_drive("cloud"):
        drive("cloud").write("done.txt", b"done")
        drain_files()
        drive("cloud").write("held.tmp", b"held")
    done = PendingOp.objects.get(finished_at__isnull=False)
    settled = {"settled_at": timezone.now(), "kept": Conflict.Keep.values[0]}
    conflict = Conflict.objects.create(remote=done.remote, cause=Conflict.Cause.values[0], path="done.txt", **settled)
    return [
        Copy(done.node, {"name": TEXT, "remote_name": TEXT}),
        Copy(done, {"path": TEXT, "node_id": ID}, searched=True),
        Copy(conflict, {"path": TEXT}, searched=True),
    ]


def documents():
    with peering("paris"):
        document = propose("paris", title="Minutes")
        publish(document, b"answered")
        drain()
        answered = Envelope.objects.get()
        publish(document, b"owed")
    api.set_mode(document.peer, "paused", actor="ada")
    return [
        Copy(document, {"title": TEXT, "folded_title": TEXT, "due_at": "NULL", "state": "'closed'"}, searched=True),
        Copy(answered, {"hash": TEXT, "previous": TEXT, "position": ID}, searched=True),
        Copy(Session.objects.first()),
        Copy(Delivery.objects.get(envelope=answered), {"envelope_id": ID, "session_id": ID}),
    ]


# Module decisions have one row for each module, so they have no history to copy.
KINDS = [messages, money, files, documents]


class History:
    def __init__(self):
        self.copies = [copy for kind in KINDS for copy in kind()]
        self.searches = [(type(copy.row), "copy-5") for copy in self.copies if copy.searched]
        self.size = 0

    def grow_to(self, size):
        with transaction.atomic():
            for copy in self.copies:
                insert(copy, self.size + 1, size)
            # As the drain would have counted them.
            attempt = next(copy.row for copy in self.copies if isinstance(copy.row, Attempt))
            for minute in range(60):
                at = timezone.now() - timedelta(minutes=minute)
                Tally.add(itertools.repeat(vars(attempt), (size - self.size) // 60), at)
        with connection.cursor() as cursor:
            # What each database does by itself in time. SQLite gathers no statistics unless it is told to.
            cursor.execute("VACUUM ANALYZE" if connection.vendor == "postgresql" else "PRAGMA wal_checkpoint(TRUNCATE)")
        self.size = size
