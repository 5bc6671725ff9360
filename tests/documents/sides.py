"""Two installations in one process, each with an SQLite database in memory that can be backed up and restored.

Each runs the real jobs and the real endpoints. Only the socket between them is left out.
"""

import json
import sqlite3
from contextlib import contextmanager
from types import SimpleNamespace

from django.db import connections
from django.test import RequestFactory, override_settings

from outbox.core.budget import Budget
from outbox.documents import api, fetching, judging, repairs, views, visits
from outbox.documents.jobs import JOBS
from outbox.documents.models import Document
from outbox.models import AuditEntry, Remote
from outbox.remotes import lookup
from outbox.transport import signing
from outbox.transport.reply import Cause, Reply

NAMES = ("berlin", "paris")
SECRET = signing.new_secret()
REMOTES = {name: {"URL": "http://127.0.0.1:1", "SIGNING_SECRETS": [SECRET]} for name in NAMES}


class Side:
    """`with side:` makes it the installation that the code sees."""

    def __init__(self, name, empty):
        self.name, self.secret_key, self.entered = name, f"the key of {name}", []
        self.peers = [other for other in NAMES if other != name]
        # A function that may change each reply that this side gives, or return None to lose it.
        self.tamper = lambda kind, fields: fields
        self.connection = connections.create_connection("default")
        self.connection.settings_dict = self.connection.settings_dict | {"NAME": ":memory:"}
        self.connection.ensure_connection()
        self.restore(empty)
        with self:
            lookup.copy_declared()

    def __enter__(self):
        outbox = {"NODE": self.name, "PEERS": self.peers, "REMOTES": REMOTES}
        self.entered.append((connections["default"], override_settings(OUTBOX=outbox, SECRET_KEY=self.secret_key)))
        connections["default"] = self.connection
        self.entered[-1][1].enable()

    def __exit__(self, *exc_info):
        connections["default"], settings = self.entered.pop()
        settings.disable()

    def back_up(self):
        self.connection.connection.backup(copy := sqlite3.connect(":memory:"))
        try:
            return copy.serialize()
        finally:
            copy.close()

    def restore(self, backup):
        self.connection.connection.deserialize(backup)

    def propose(self, title="Minutes", **options):
        with self:
            return api.propose(self.other.name, title=title, **options).uid

    def document(self, uid):
        with self:
            return Document.objects.filter(uid=uid).first()

    def publish(self, uid, *updates):
        with self:
            for update in updates:
                api.publish(self.document(uid), update)

    def log(self, uid):
        with self:
            return list(api.updates(self.document(uid)))

    def audit(self):
        with self:
            entries = AuditEntry.objects.filter(subject_type="outbox_documents.document").order_by("pk")
            return list(entries.values_list("action", "detail"))

    def compare(self):
        with self:
            repairs.request(Remote.objects.get(name=self.other.name))

    def run(self):
        with self:
            return JOBS[0].run(Budget(30))

    def answer(self, method, path, *, body, headers, limit):
        request = RequestFactory().post("/", body, content_type=headers.pop("Content-Type"), headers=headers)
        kind = path.rpartition("/")[2]
        with self:
            response = views.endpoint(request, kind)
        if (fields := self.tamper(kind, json.loads(response.content))) is None:
            return Reply(url="", problem="The connection was closed", cause=Cause.UNREACHABLE)
        content = json.dumps(fields).encode()
        assert len(content) <= limit
        signature = signing.webhook_headers(response["webhook-id"], content, [SECRET])
        return Reply(url="", status=response.status_code, headers=signature, body=content)


@contextmanager
def two_sides(monkeypatch):
    # However loaded the machine, none of these steps runs out of time.
    monkeypatch.setattr(judging, "GATE_SECONDS", 600)
    monkeypatch.setattr(fetching, "FETCH_SECONDS", 600)
    monkeypatch.setattr(visits, "SEND_SECONDS", 600)
    connections["default"].ensure_connection()
    connections["default"].connection.backup(copy := sqlite3.connect(":memory:"))
    # An image that says WAL cannot be opened in memory.
    empty = bytearray(copy.serialize())
    empty[18:20] = b"\1\1"
    copy.close()
    sides = {name: Side(name, empty) for name in NAMES}
    berlin, paris = sides.values()
    berlin.other, paris.other = paris, berlin

    def request(*arguments, headers, **options):
        return sides[headers["Waybill-To"]].answer(*arguments, headers=dict(headers), **options)

    monkeypatch.setattr("outbox.documents.http.client_for", lambda endpoint: SimpleNamespace(request=request))
    try:
        yield berlin, paris
    finally:
        for side in sides.values():
            side.connection.connection.close()
