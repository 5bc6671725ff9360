"""What every sender does alike: keep a backlog, and drain a fresh copy of it against the clock."""

import time
from dataclasses import dataclass

from tests.benchmarks import usage

# Waybill sends a backlog from two workers, so a peer that is compared at equal processes has two.
PROCESSES = 2
# The most requests that any sender may have open when it is compared with another.
IN_FLIGHT = 64


@dataclass(frozen=True)
class Run:
    rate: float
    # As the receiver saw it, which means something only if it is slow to answer.
    in_flight: int
    mebibytes: float
    seconds_to_first: float

    def __str__(self):
        in_flight = f", up to {self.in_flight} in flight" if self.in_flight > 1 else ""
        return f"{self.rate:,.0f}/s{in_flight}, {self.mebibytes:.0f} MiB, the first after {self.seconds_to_first:.1f} s"


class Sender:
    # By the receiver's delay: a backlog that lasts a few seconds, and the setting that is compared.
    COUNTS = {}
    BEST = {}
    # By the receiver's delay: the settings that `tune` tries.
    CANDIDATES = {}

    def __init__(self, rig, delay, ports=1):
        self.rig, self.receiver = rig, rig.receiver(delay, ports)
        # Its database, if it has one.
        self.url = None

    def enqueue(self, count):
        """Owe the messages numbered from 0, with no worker running."""
        raise NotImplementedError

    def start(self):
        """Start the workers, and return them as children."""
        raise NotImplementedError

    def trickle(self):
        """Start a process that runs `pacing.commit_on_cue`, and return it."""
        raise NotImplementedError

    def wait(self, workers):
        """Returns how many arrivals are to be timed."""
        return self.receiver.wait_for(self.count, workers)

    def finish(self, count):
        """Take what has arrived, and check it. The workers are still running."""
        arrivals = self.receiver.take()
        assert sorted(arrivals.numbers) == list(range(count)), "what arrived is not what was owed"
        return arrivals

    def owe(self, count):
        self.count = count
        self.enqueue(count)
        if self.url:
            self.rig.database.settle(self.url)
            self.backlog = self.rig.new_database()
            self.rig.database.copy(self.url, self.backlog)
        return self

    def drain(self):
        if self.url:
            self.rig.database.copy(self.backlog, self.url)
        return self.time_workers()

    def time_workers(self):
        started, workers = time.time(), self.start()
        try:
            timed = self.wait(workers)
            arrivals = self.finish(self.count)
            # Not the first process of a cluster, which only supervises, and whose size would hide a worker's growth.
            memory = usage.peak_mebibytes(pid for each in workers for pid in each.descendants() or [each.process.pid])
        finally:
            for worker in workers:
                worker.kill()
        return Run(arrivals.rate(timed), arrivals.peak_in_flight, memory, arrivals.times[0] - started)
