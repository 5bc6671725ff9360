"""Whether a remote that never answers slows another. Both have their default settings, but for the timeout."""

from tests.benchmarks.report import Goal
from tests.benchmarks.senders.waybill import Sampled, remote

# Long enough for a pass to hand over while it still waits for the hanging remote.
SECONDS = 7
COUNT = 25_000
# So that a run also sees its requests time out, its breaker open and its probes begin.
TIMEOUT = 4


def measure(rig):
    """A healthy remote's drain rate beside a hanging one with 100,000 owed"""
    count, owed, hanging = rig.scaled(COUNT), rig.scaled(100_000), rig.receiver(3600)
    alone, beside = Sampled(rig, SECONDS), Sampled(rig, SECONDS, others={"hanging": remote(hanging, TIMEOUT=TIMEOUT)})
    beside.seed(f"owe('hanging', {count} + 1, {owed})")

    def drain_beside():
        run = beside.drain()
        assert hanging.forget(), "nothing was sent to the hanging remote"
        return run

    beside.owe(count)
    runs = rig.in_turns({"beside": drain_beside, "alone": alone.owe(count).drain})
    ours, theirs = ([run.rate for run in each] for each in runs.values())
    measure = f"Drain beside a hanging remote with {owed:,} owed"
    rig.row(measure, ours, "/s", against="alone, at the default concurrency", theirs=theirs, goal=Goal("≥", 0.8))
