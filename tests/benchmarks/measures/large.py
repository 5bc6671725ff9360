"""Whether a long history, a long backlog or many streams slow the drain, at the default settings."""

import functools

from tests.benchmarks.report import Goal
from tests.benchmarks.senders.waybill import Sampled

# A run ends at whichever comes first.
SECONDS = 7
COUNT = 25_000
SEED = """
finish("plain", {finished})
owe("plain", {finished} + 1, {owed})
owe("streamed", {finished} + {owed} + 1, {owed}, streams={streams})
"""


class _Large(Sampled):
    """One database, too large to copy for each run, with two remotes. One is paused while the other is timed."""

    def __init__(self, rig, count, *, finished, owed, streams):
        super().__init__(rig, SECONDS, names=("plain", "streamed"))
        self.count, self.streams, self.last_in_stream = count, streams, {}
        # With more for the runs to use up, so that `owed` are still owed in the last.
        owed += rig.options.runs * count
        self.seed(SEED.format(finished=finished, owed=owed, streams=streams))
        self.receiver.forget()
        rig.database.run(self.url, "UPDATE outbox_remote SET mode = 'paused'")
        rig.database.settle(self.url)

    def drain_some(self, name):
        self.sending = name
        return self.time_workers()

    def finish(self, count):
        arrivals = super().finish(count)
        for number in arrivals.numbers if self.sending == "streamed" else ():
            last = self.last_in_stream.get(number % self.streams)
            assert last in (None, number - self.streams), "a stream skipped a message, or is out of order"
            self.last_in_stream[number % self.streams] = number
        return arrivals


def measure(rig):
    """The drain rate and memory with 1,000,000 finished rows and 100,000 owed, also in 1,000 streams"""
    count, finished, owed, streams = map(rig.scaled, (COUNT, 1_000_000, 100_000, 1_000))
    large = _Large(rig, count, finished=finished, owed=owed, streams=streams)
    sizes, small = f"{finished:,} finished and over {owed:,} owed", f"a table of {count:,}"
    trials = {
        sizes: functools.partial(large.drain_some, "plain"),
        small: Sampled(rig, SECONDS).owe(count).drain,
        f"{sizes} in {streams:,} streams": functools.partial(large.drain_some, "streamed"),
    }
    runs = rig.in_turns(trials)
    baseline = runs.pop(small)
    for title, figure, unit, goal in [
        ("Drain", "rate", "/s", Goal("≥", 0.8)),
        ("Peak memory of the largest worker", "mebibytes", " MiB", Goal("≤", 1.1)),
    ]:
        for label, each in runs.items():
            ours, theirs = ([getattr(run, figure) for run in side] for side in (each, baseline))
            rig.row(f"{title} with {label}", ours, unit, against=small, theirs=theirs, goal=goal)
