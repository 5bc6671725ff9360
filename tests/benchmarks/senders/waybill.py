"""Waybill under `qcluster`, with `outbox.conf.Q_CLUSTER`, a token, signing and the attempt log."""

from outbox.transport.signing import new_secret
from tests.benchmarks.senders.base import Sender
from tests.support.processes import until

PRELUDE = "from tests.benchmarks import bodies\nfrom tests.benchmarks.senders import pacing\n"


def remote(receiver, **settings):
    return {"URL": receiver.url, "TOKEN": "a-token", "SIGNING_SECRETS": [new_secret()], **settings}


class Waybill(Sender):
    # Long enough for the assisting job to join in.
    COUNTS = {0: 60_000, 0.05: 9_000}

    def __init__(self, rig, delay, *, names=("sink",), more="", ports=1, **settings):
        """`settings` are those of the remotes in `names`, which share the receiver. `more` goes into settings.py."""
        super().__init__(rig, delay, ports)
        self.project = rig.project(dict.fromkeys(names, remote(self.receiver, **settings)), more)
        self.url = self.project.url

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

    def finish(self, count):
        until(lambda: self.recorded() == (count, count))
        arrivals = super().finish(count)
        assert all(arrivals.signed), "a message was not signed"
        return arrivals


class Sampled(Waybill):
    """At its default settings, with a backlog that need not be finished: a run pauses the remote after `seconds`."""

    def __init__(self, rig, seconds, **remotes):
        super().__init__(rig, 0, **remotes)
        self.seconds, self.sending = seconds, "sink"

    def seed(self, calls):
        self.project.run(f"from tests.benchmarks.seeds.messages import finish, owe\n{calls}", timeout=1800)

    def enqueue(self, count):
        self.seed(f"owe('sink', 1, {count})")

    def set_mode(self, mode):
        self.rig.database.run(self.url, f"UPDATE outbox_remote SET mode = '{mode}' WHERE name = '{self.sending}'")

    def start(self):
        self.before = self.recorded()
        self.set_mode("active")
        return super().start()

    def wait(self, workers):
        return self.receiver.wait_for(self.count, workers, seconds=self.seconds)

    def finish(self, count):
        self.set_mode("paused")
        its_own = f"remote_id = (SELECT id FROM outbox_remote WHERE name = '{self.sending}')"
        until(lambda: not self.project.count(f"outbox_message WHERE lease IS NOT NULL AND {its_own}"))
        arrivals = self.receiver.take()
        expected = tuple(each + len(arrivals.numbers) for each in self.before)
        assert self.recorded() == expected, "what arrived is not what was recorded"
        return arrivals
