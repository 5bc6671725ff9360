"""Whether a long history, a long backlog or many streams slow the drain, at the default settings."""

import functools

from tests.benchmarks.report import Goal
from tests.benchmarks.senders.waybill import Waybill, remote
from tests.support.processes import until

COUNT = 6_000
SEED = """
from tests.benchmarks.seeds.messages import finish, owe
finish("plain", {finished})
owe("plain", {finished} + 1, {owed})
owe("streamed", {finished} + {owed} + 1, {owed}, streams={streams})
"""


class _Large(Waybill):
    """One database, too large to copy, with two remotes. A run takes `count` messages from one, and pauses it again."""

    def __init__(self, rig, count, *, finished, owed, streams):
        super().__init__(rig, 0)
        self.count, self.streams, self.last_in_stream = count, streams, {}
        # With more for the runs to use up, so that `owed` are still owed in the last.
        owed += rig.options.runs * count
        self.project.run(SEED.format(finished=finished, owed=owed, streams=streams), timeout=1800)
        self.receiver.forget()
        self.pause()
        rig.database.settle(self.url)
        self.before = self.recorded()

    def remotes(self, settings):
        return {"plain": remote(self.receiver), "streamed": remote(self.receiver)}

    def pause(self):
        self.rig.database.run(self.url, "UPDATE outbox_remote SET mode = 'paused'")

    def drain_some(self, name):
        self.in_streams = name == "streamed"
        self.rig.database.run(self.url, f"UPDATE outbox_remote SET mode = 'active' WHERE name = '{name}'")
        return self.time_workers()

    def finish(self):
        self.pause()
        until(lambda: not self.project.count("outbox_message WHERE lease IS NOT NULL"))
        arrivals = self.receiver.take()
        expected, self.before = tuple(each + len(arrivals.numbers) for each in self.before), self.recorded()
        assert self.before == expected, "what arrived is not what was recorded"
        for number in arrivals.numbers if self.in_streams else ():
            last = self.last_in_stream.get(number % self.streams)
            assert last in (None, number - self.streams), "a stream skipped a message, or is out of order"
            self.last_in_stream[number % self.streams] = number
        return arrivals


def measure(rig):
    """The drain rate and memory with 1,000,000 finished rows and 100,000 owed, also in 1,000 streams"""
    count, finished, owed, streams = map(rig.scaled, (COUNT, 1_000_000, 100_000, 1_000))
    large = _Large(rig, count, finished=finished, owed=owed, streams=streams)
    sizes, small = f"{finished:,} finished and {owed:,} owed", f"a table of {count:,}"
    trials = {
        sizes: functools.partial(large.drain_some, "plain"),
        small: Waybill(rig, 0).owe(count).drain,
        f"{sizes} in {streams:,} streams": functools.partial(large.drain_some, "streamed"),
    }
    runs = rig.in_turns(trials)
    baseline = runs.pop(small)
    for title, figure, unit, goal in [
        ("Drain", "rate", "/s", Goal("≥", 0.8)),
        ("Peak memory of a worker", "mebibytes", " MiB", Goal("≤", 1.1)),
    ]:
        for label, each in runs.items():
            ours, theirs = ([getattr(run, figure) for run in side] for side in (each, baseline))
            rig.row(f"{title} with {label}", ours, unit, against=small, theirs=theirs, goal=goal)
