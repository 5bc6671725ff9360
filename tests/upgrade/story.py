"""An installation that is stopped with every kind of work owed. record.py runs this on the old commit's code.

It prints the fixture as JSON lines: the settings and what the remotes hold, and then each table's columns and raw rows.
A server's address is written as `{name}`, and the version of a file on the drive as `{version of path}`.
"""

import base64
import json
import os
import sqlite3
import threading
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import django
import requests
import time_machine
from django.conf import settings

settings.DATABASES["default"]["NAME"] = "db.sqlite3"
django.setup()

# ruff: noqa: E402, I001
from django.core.management import call_command
from django.test import override_settings
from django.utils import timezone
from outbox.engine.budget import Budget

from capabilities import api as modules
from capabilities.practice import Registry
from escrow import api as escrow
from escrow.models import Crossing
from escrow.practice import Casino
from outbox import api
from outbox.documents import api as documents
from outbox.documents.practice import Peer
from outbox.engine import jobs
from outbox.files import api as files
from outbox.testing import Receiver, Response
from tests.files.servers import PASSWORD, USERNAME, WsgiDAV

ADA, BOB = "@ada:example.org", "@bob:example.org"
TABLES = ("outbox_", "escrow_", "capabilities_", "django_q_schedule")
PATHS = {
    "crm": "/v1/crm-key",
    "hooks": "/services/T0/hook-key",
    "partner": "/in/tenant-key/",
    "casino": "/casino-key",
    "registry": "",
    "paris": "/paris-key/documents/",
}
# Some are shorter than a new signing secret may be.
SECRETS = {
    name: ["whsec_" + base64.b64encode(key.encode()).decode() for key in keys]
    for name, keys in {
        "crm": ["short key"],
        "hooks": ["the newer of two keys that sign", "the older"],
        "partner": ["the key that the partner was given"],
        "casino": ["the key that the casino was given"],
        "paris": ["shared with paris"],
    }.items()
}
POLLS = {"capability": "polls", "version": "1.0", "specs": ["polls/*"]}


def run(*names):
    for name in names:
        jobs.registry[name].run(Budget(30))


class Story:
    def __init__(self, stack):
        self.clock = stack.enter_context(time_machine.travel(datetime(2030, 1, 1, tzinfo=UTC)))
        self.casino, self.registry, self.paris = Casino(), Registry(token="registry-token"), Peer("paris", "berlin")
        self.paris.secret = SECRETS["paris"][0]
        self.servers = {name: stack.enter_context(Receiver()) for name in PATHS}
        self.store = stack.enter_context(WsgiDAV())
        # The workers that the stop cuts off wait for this.
        self.stopped = threading.Event()
        stack.callback(self.stopped.set)
        urls = {name: self.servers[name].url + path for name, path in PATHS.items()}
        self.settings = {
            "SECRET_KEY": "the key of the old installation",
            "OUTBOX": {
                "NODE": "berlin",
                "ALLOWED_NETWORKS": ["127.0.0.0/8"],
                "STAGING_DIR": "staging",
                "REMOTES": {
                    "crm": {"URL": urls["crm"], "TOKEN": "crm-token", "SIGNING_SECRETS": SECRETS["crm"]},
                    "registry": {"URL": urls["registry"], "TOKEN": "registry-token"},
                },
            },
            "ESCROW": {"REMOTES": ["casino"], "REVIEW_ABOVE": 500},
            "CAPABILITIES": {
                "SIGNING_KEY": "z3u2VVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVVV",
                "REGISTRY": "registry",
                "REGISTRY_DID": self.registry.did,
            },
        }
        staging = {"OUTBOX": self.settings["OUTBOX"] | {"STAGING_DIR": Path("staging").resolve()}}
        stack.enter_context(override_settings(**self.settings | staging))
        call_command("migrate", verbosity=0)

        def save(name, **values):
            api.save_remote(name, actor="ada", **{"url": urls.get(name), "signing_secrets": SECRETS.get(name)} | values)

        newer, older = SECRETS["hooks"]
        save("hooks", url=self.servers["hooks"].url + "/services/T0/former-key", token="hooks-token")
        api.emit("hooks", "", b"to the former path")
        api.flush()
        save("hooks", signing_secrets=[older])
        api.rotate_secret("hooks", newer, actor="ada")
        # As the admin's form saves it.
        save("partner", guarded=True, username="berlin", password="partner password")
        api.check_remote("partner", actor="ada")
        save("casino", token="casino-token")
        save("paris")
        save("cloud", url=self.store.url, username=USERNAME, password=PASSWORD)

    def cut_off(self, job, reached):
        """Run a job until it has reached the point at which it is to die, and until it starts nothing more."""
        budget = Budget(30)
        threading.Thread(target=jobs.registry[job].run, args=[budget], daemon=True).start()
        assert reached.wait(30)
        budget.end()
        threading.Event().wait(1)

    def ledger(self):
        casino, deaf = self.casino, False

        def answer(request):
            path = request.path.removeprefix(PATHS["casino"])
            if deaf and path in {"/api/games/escrow/settled", "/api/mischief/claim"}:
                return Response(500, body={"error": "Failed", "path": request.path})
            return casino(type(request)(**vars(request) | {"path": path}))

        @escrow.order_handler(
            "casino", pending_path="/api/mischief/pending", claim_path="/api/mischief/claim", accepts=["placed"]
        )
        def place(ticket):
            ticket.debit(ADA, ticket.data["price"])
            return escrow.Verdict("placed")

        self.servers["casino"].default = answer
        escrow.credit(ADA, 1000, external_id="opening")
        casino.offer("buyin", ADA, 100, guid="settled-buyin")
        casino.offer("cashout", ADA, 40, guid="settled-cashout")
        casino.offer("buyin", BOB, 10, guid="refused")
        casino.offer("cashout", BOB, 600, guid="in-review")
        casino.offer("cashout", BOB, 700, guid="approved")
        casino.order(guid="answered-order", price=30)
        run("escrow.poll", "escrow.orders", "outbox.drain")
        deaf = True
        casino.offer("cashout", ADA, 25, guid="unheard")
        casino.order(guid="unheard-order", price=5)
        self.clock.shift(60)
        run("escrow.poll", "escrow.orders", "outbox.drain")
        escrow.approve(Crossing.objects.get(guid="approved"), actor="treasurer")
        assert (escrow.balance(ADA), escrow.balance(BOB)) == (930, 0)

    def decisions(self):
        self.servers["registry"].default = self.registry
        modules.register_module(POLLS, config_schema={"properties": {"quorum": {"type": "integer"}}})
        modules.enable("git-trust", "0.1", actor="ada")
        modules.enable("polls", "1.0", actor="ada", config={"quorum": 3})
        run("capabilities.project")
        self.registry.refuse()
        modules.disable("git-trust", actor="ada", reason="Keys leaked")
        run("capabilities.project")
        modules.disable("polls", actor="ada")
        modules.enable("polls", "1.0", actor="ada", config={"quorum": 5})

    def logs(self):
        paris = self.servers["paris"].default = self.paris
        documents.gate(lambda envelope: documents.Admit() if envelope.update == b"theirs 1" else documents.Later())
        ours, theirs = documents.propose("paris", title="Ours"), paris.propose("Theirs")
        documents.publish(ours, b"ours 1")
        run("documents.deliver")
        self.paris_heard = self.servers["paris"].requests
        _, decided, _ = (paris.publish(theirs, b"theirs %d" % number) for number in (1, 2, 3))
        documents.decide(decided, documents.Admit())
        documents.publish(ours, b"ours 2")
        self.servers["paris"].default = 502
        run("documents.deliver")
        documents.publish(ours, bytes(range(256)))
        documents.publish(documents.propose("paris", title="Unsent"), b"unsent 1")

    def drive(self):
        cloud, reached = files.drive("cloud"), threading.Event()
        for path in ("kept", "revised", "shared", "old name", "moving", "trashed", "old folder/inner"):
            cloud.write(f"{path}.txt", f"first {path}")
        run("files.drain")
        self.store.write("shared.txt", b"the stranger's edit")
        cloud.write("shared.txt", b"our edit")
        self.clock.shift(60)
        run("files.drain")
        assert not cloud.pending()

        # The remote has carried this rename out, and the worker dies before it hears so.
        files.access_hook(lambda operation, node: reached.set() or self.stopped.wait())
        cloud.rename("moving.txt", "moved.txt")
        self.cut_off("files.drain", reached)
        (self.store.root / "moving.txt").rename(self.store.root / "moved.txt")

        cloud.write("reports/Übersicht.bin", bytes(range(256)))
        cloud.write("revised.txt", b"second revised")
        cloud.write("draft.part", b"held")
        cloud.rename("old name.txt", "new name.txt")
        cloud.rename("old folder", "new folder")
        cloud.write("new folder/added.txt", b"added")
        cloud.trash("trashed.txt")

    def messages(self):
        reached = threading.Event()

        def answer(request):
            if request.body == b"in flight":
                reached.set()
                self.stopped.wait()
            status = {b"parked": 410, b"failed": 500, b"stream 1": 500}.get(request.body, 200)
            return Response(status, body=b"" if status == 200 else f"Cannot POST {request.path}".encode())

        for name in ("crm", "hooks", "partner"):
            self.servers[name].default = answer
            api.push_snapshot(name, "/stock", {"lanterns": 3})
            api.emit(name, "/events", b"delivered", key="order-7")
            api.emit(name, "/events", b"failed")
        api.emit("crm", "/events", b"delayed", not_before=timezone.now() + timedelta(days=30))
        api.discard(api.emit("crm", "/events", b"discarded"), actor="ada", reason="A mistake")
        for body in (b"parked", b"behind parked"):
            api.emit("crm", "/events", body, stream="held")
        for body in (b"stream 1", b"stream 2", b"stream 3"):
            api.emit("hooks", "/events", body, stream="ordered")
        run("outbox.drain")
        api.emit("crm", "/events", b"in flight")
        self.cut_off("outbox.drain", reached)
        for name in ("crm", "hooks", "partner"):
            api.emit(name, "/events", {"pending": "für " + name})
        api.emit("hooks", "?to=all", b"with a query")

    def fixture(self):
        tree = self.store.tree()
        facts = {
            "stopped_at": timezone.now().isoformat(),
            "settings": self.settings,
            "paths": PATHS,
            "signing_secrets": SECRETS,
            "casino": {"crossings": self.casino.crossings, "orders": self.casino.orders},
            "registry": self.registry.enabled,
            "paris": [
                {"path": each.path, "headers": dict(each.headers), "body": each.body} for each in self.paris_heard
            ],
            "drive": {path: content for path, content in sorted(tree.items()) if content is not None},
            "staging": {path.name: path.read_bytes() for path in sorted(Path("staging").iterdir())},
        }
        lines = [{name: value} for name, value in facts.items()]
        with closing(sqlite3.connect("db.sqlite3")) as database:
            applied = "SELECT app, max(name) FROM django_migrations WHERE app = 'django_q' OR app IN ({}) GROUP BY app"
            ours = "'outbox', 'outbox_files', 'outbox_documents', 'escrow', 'capabilities'"
            lines.append({"migrations": database.execute(applied.format(ours)).fetchall()})
            for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY name"):
                if table.startswith(TABLES):
                    rows = database.execute(f"SELECT * FROM {table}")
                    lines += [{"table": table, "columns": [each[0] for each in rows.description]}, *rows]
        text = "\n".join(json.dumps(line, default=lambda data: {"bytes": data.decode("latin-1")}) for line in lines)
        for path in facts["drive"]:
            version = requests.head(self.store.url + path, auth=(USERNAME, PASSWORD)).headers["ETag"].strip('"')
            text = text.replace(version, f"{{version of {path}}}")
        ports = {name: server.url.rpartition(":")[2] for name, server in self.servers.items()}
        for name, port in (ports | {"cloud": self.store.port}).items():
            text = text.replace(f"127.0.0.1:{port}", f"{{{name}}}")
        return text


if __name__ == "__main__":
    assert Path(api.__file__).is_relative_to(Path.cwd()), "This is not the old commit's code."
    with ExitStack() as stack:
        story = Story(stack)
        for part in (story.ledger, story.decisions, story.logs, story.drive, story.messages):
            part()
        print(story.fixture(), flush=True)
    # The workers that were cut off must not be waited for.
    os._exit(0)
