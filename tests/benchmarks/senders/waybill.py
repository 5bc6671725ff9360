"""Waybill under `qcluster`, with `outbox.conf.Q_CLUSTER`, a token, signing and the attempt log."""

from outbox.transport.signing import new_secret
from tests.benchmarks.senders.base import Sender
from tests.support.processes import until

PRELUDE = "from tests.benchmarks import bodies\nfrom tests.benchmarks.senders import pacing\n"


def remote(receiver, **settings):
    return {"URL": receiver.url, "TOKEN": "a-token", "SIGNING_SECRETS": [new_secret()], **settings}


class Waybill(Sender):
    COUNTS = {0: 10_000, 0.05: 6_500}

    def __init__(self, rig, delay, *, others=None, **settings):
        """`settings` are those of the remote "sink", and `others` are more remotes."""
        super().__init__(rig, delay)
        self.project = rig.project(self.remotes(settings) | (others or {}))
        self.url = self.project.url

    def remotes(self, settings):
        return {"sink": remote(self.receiver, **settings)}

    def enqueue(self, count):
        messages = f"({{'path': '/hook', 'payload': bodies.payload(n)}} for n in range({count}))"
        self.project.run(f"{PRELUDE}emit_many('sink', {messages})")

    def start(self):
        return [self.project.cluster()]

    def trickle(self):
        send = "lambda n: emit('sink', '/hook', bodies.payload(n))"
        return self.project.spawn(f"{PRELUDE}pacing.commit_on_cue(transaction.atomic, {send})")

    def recorded(self):
        """How many messages are delivered, and how many successes are in the attempt log."""
        tables = "outbox_message WHERE finished_at IS NOT NULL", "outbox_attempt WHERE outcome = 'done'"
        return tuple(map(self.project.count, tables))

    def finish(self):
        until(lambda: self.recorded() == (self.count, self.count))
        arrivals = super().finish()
        assert all(arrivals.signed), "a message was not signed"
        return arrivals
