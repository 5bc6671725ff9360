"""Restoring the peer, whose database is always SQLite, from an older copy in mid-run."""

import json
import sqlite3
import time
from contextlib import closing

from tests.soak.installation import Cluster
from tests.support.processes import until

# Each side must have this many envelopes admitted that the backup lacks, so that the restore loses some of both.
LOST = 3
# Seconds from a restore to the next backup.
REST = 45
NEWEST = "SELECT max(id) FROM outbox_documents_envelope"
DIRECTIONS = """SELECT direction FROM outbox_documents_envelope WHERE state = 'admitted' AND id > ?
    GROUP BY direction HAVING count(*) >= ?"""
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
            if not both_have_admitted(live, 1, after=0):
                return
            is_first = not self.backup.exists()
            with closing(sqlite3.connect(self.backup)) as backup:
                if is_first:
                    live.backup(backup)
                if not both_have_admitted(live, LOST, after=backup.execute(NEWEST).fetchone()[0]):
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


def both_have_admitted(database, count, *, after):
    return len(database.execute(DIRECTIONS, [after, count]).fetchall()) == 2
