"""Restoring the peer, whose database is always SQLite, from an older copy in mid-run."""

import json
import sqlite3
import time
from contextlib import closing

from tests.soak.installation import Cluster
from tests.support.processes import until

# Each side must have this many more envelopes admitted after the backup, so that the restore loses some of both.
LOST = 3
# Seconds from a restore to the next backup.
REST = 45
ADMITTED = "SELECT direction, count(*) FROM outbox_documents_envelope WHERE state = 'admitted' GROUP BY direction"
TAKEN = """SELECT "update" FROM outbox_documents_envelope WHERE sends > 0 OR answered_at IS NOT NULL"""


class Restorer:
    def __init__(self, peer, topic, label):
        self.peer, self.topic, self.label = peer, topic, label
        self.backup, self.restores, self.look_at = peer.path / "backup.sqlite3", 0, 0

    def stir(self):
        if time.monotonic() < self.look_at or not self.peer.is_up():
            return
        self.look_at = time.monotonic() + 1
        with closing(sqlite3.connect(self.peer.path / "db.sqlite3", timeout=60)) as live:
            now = dict(live.execute(ADMITTED))
            if len(now) < 2:
                return
            is_first = not self.backup.exists()
            with closing(sqlite3.connect(self.backup)) as backup:
                if is_first:
                    live.backup(backup)
                if any(now[direction] < count + LOST for direction, count in backup.execute(ADMITTED)):
                    return
                self.peer.end(self.peer.application)
                self.peer.end(self.peer.clusters[0].loop)
                self.keep_the_journal(live, backup)
                backup.backup(live)
        self.backup.unlink()
        (self.peer.path / "port").unlink()
        self.peer.start_application()
        self.peer.clusters[0] = Cluster(self.peer)
        until(self.peer.is_up, 600)
        self.restores, self.look_at = self.restores + 1, time.monotonic() + REST

    def keep_the_journal(self, live, backup):
        """The checks must still know what was published since. What had not left yet may be lost with the database."""
        taken = {self.label(update) for (update,) in live.execute(TAKEN)}
        [(last,)] = backup.execute("SELECT max(id) FROM journal")
        since = live.execute("SELECT facts FROM journal WHERE topic = ? AND id > ? ORDER BY id", [self.topic, last])
        for facts in (json.loads(text) for (text,) in since):
            facts["may_be_lost"] = facts["update"] not in taken
            backup.execute("INSERT INTO journal (topic, facts) VALUES (?, ?)", [self.topic, json.dumps(facts)])
        backup.commit()
