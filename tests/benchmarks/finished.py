"""Finished rows by the million: one of each is made through the API, and SQL copies it.

To add an app, add a function to KINDS. It leaves some work owed, and returns the rows to copy.
"""

import itertools
import time
from dataclasses import dataclass, field
from datetime import timedelta

from django.db import connection, models, transaction
from django.utils import timezone

from escrow import api as escrow
from escrow.models import Account, Crossing, Entry, Order, Transfer
from escrow.practice import ORDERS_CLAIM_PATH, ORDERS_PENDING_PATH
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

# The n-th copy of a row has the id FIRST + n, so `ID` also points a foreign key at the n-th copy of another.
FIRST = 1_000_000_000
ID = f"{FIRST} + n"
TEXT = "'copy-' || n"


@dataclass
class Copy:
    row: models.Model
    # SQL in terms of `n`, for the columns that must differ. Times and UUIDs need none.
    columns: dict[str, str] = field(default_factory=dict)
    # Whether its list is searched for the text of one copy.
    searched: bool = False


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
        Copy(document, {"title": TEXT, "due_at": "NULL", "state": "'closed'"}, searched=True),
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
        with transaction.atomic(), connection.cursor() as cursor:
            for copy in self.copies:
                cursor.execute(_insert(copy, self.size + 1, size))
            # As the drain would have counted them.
            attempt = next(copy.row for copy in self.copies if isinstance(copy.row, Attempt))
            for minute in range(60):
                at = timezone.now() - timedelta(minutes=minute)
                Tally.add(attempt.remote, itertools.repeat(vars(attempt), (size - self.size) // 60), at)
        with connection.cursor() as cursor:
            # What each database does by itself in time. SQLite gathers no statistics unless it is told to.
            cursor.execute("VACUUM ANALYZE" if connection.vendor == "postgresql" else "PRAGMA wal_checkpoint(TRUNCATE)")
        self.size = size


def _insert(copy, first, last):
    meta, seconds = copy.row._meta, f"{time.time() - 3500:.0f} + 3500 * (n - {first}) / {last - first + 1}"
    if connection.vendor == "postgresql":
        numbers = f"generate_series({first}::bigint, {last}) n"
        moment, uuid = f"to_timestamp({seconds})", "lpad(to_hex(n), 32, '0')::uuid"
    else:
        numbers = (
            f"(WITH RECURSIVE s(n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM s WHERE n < {last}) SELECT n FROM s)"
        )
        moment, uuid = f"datetime({seconds}, 'unixepoch')", "printf('%032x', n)"
    values = {}
    for each in meta.concrete_fields:
        values[each.column] = f't."{each.column}"'
        if isinstance(each, models.DateTimeField):
            values[each.column] = f'CASE WHEN t."{each.column}" IS NOT NULL THEN {moment} END'
        elif isinstance(each, models.UUIDField):
            values[each.column] = uuid
    values |= {meta.pk.column: ID} | copy.columns
    columns = ", ".join(f'"{column}"' for column in values)
    source = f"{meta.db_table} t CROSS JOIN {numbers} WHERE t.{meta.pk.column} = {copy.row.pk}"
    return f"INSERT INTO {meta.db_table} ({columns}) SELECT {', '.join(values.values())} FROM {source}"
