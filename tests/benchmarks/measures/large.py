"""Whether a long history, a long backlog, many streams or large payloads cost time or memory. Settings are default."""

import functools

from tests.benchmarks.report import Goal
from tests.benchmarks.senders.waybill import PRELUDE, Sampled, Waybill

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


def streams(rig):
    """The drain rate with 1,000 streams, against none"""
    count, streams = rig.scaled(COUNT), rig.scaled(1_000)
    side = _Large(rig, count, finished=1, owed=count, streams=streams)
    runs = rig.in_turns({name: functools.partial(side.drain_some, name) for name in ("streamed", "plain")})
    ours, theirs = ([run.rate for run in each] for each in runs.values())
    rig.row(f"Drain in {streams:,} streams", ours, "/s", against="in none", theirs=theirs, goal=Goal("≥", 0.8))


class _Padded(Waybill):
    def enqueue(self, count):
        padded = f"bodies.text(n).encode().ljust({2**20})"
        self.project.run(f"{PRELUDE}for n in range({count}): emit('sink', '/hook', {padded})", timeout=900)


def payloads(rig):
    """Memory with a backlog of 1,000 payloads of 1 MiB, against one of 100"""
    counts = rig.scaled(1_000), rig.scaled(100)
    runs = rig.in_turns({count: _Padded(rig, 0).owe(count).drain for count in counts})
    ours, theirs = ([run.mebibytes for run in each] for each in runs.values())
    measure = f"Peak memory of the largest worker with {counts[0]:,} payloads of 1 MiB"
    rig.row(measure, ours, " MiB", against=f"with {counts[1]:,}", theirs=theirs, goal=Goal("≤", 1.1))
