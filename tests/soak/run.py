"""One soak: set everything up, do faults, let it settle, and judge."""

import json
import math
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from tests.soak.breaks import BREAKS
from tests.soak.chaos import Chaos, RestartingPostgres
from tests.soak.installation import RECOVERY, Cluster, Installation
from tests.soak.project import HOME, PEER, TIMEOUT
from tests.soak.proxy import FAULTS, Proxy
from tests.soak.work import KINDS
from tests.soak.work.base import Violation
from tests.support.processes import until

# Seconds between faults, at the least and at the most.
GAP = (0.1, 0.5)
# A slow machine gets longer, until so many requests have gone through.
REQUESTS_IN_A_GAP, LONGEST_GAP = 8, 1
# Settling ends after this many times the patience, even while things still move.
LONGEST_SETTLING = 10
# With a break: the seconds for which its violation must last, and the patience with rows that it may leave stuck.
CONFIRMING, BROKEN_PATIENCE = 4, 20
# A break shows only when a request fails, so more do.
BROKEN_FAULT_RATE = 0.3
PROGRESS_EVERY = 15


class Soak:
    def __init__(self, database, signals, *, kills, seed, broken, patience, keep):
        """It stops, and cleans up, once a number joins `signals`."""
        self.database, self.kills, self.seed, self.broken = database, kills, seed, broken
        self.signals, self.patience, self.keep = signals, patience, keep
        self.rng = random.Random(seed)
        self.works = [kind() for kind in KINDS if not broken or kind.name == BREAKS[broken].work]
        self.stack = ExitStack()
        self.proxies, self.records, self.violations = {}, {}, []
        self.remotes = {HOME: {}, PEER: {}}
        self.started = self.told_at = time.monotonic()

    def run(self):
        """Returns the counts, by heading, and the violations."""
        with self.stack:
            self.set_up()
            self.started = started = time.monotonic()
            self.storm()
            calmed = time.monotonic()
            found = [*self.settle(), *self.exceptions(), *self.mishaps()]
            self.violations += found if self.broken else [*found, *never_happened(self.counts())]
            seconds = {"s of faults": round(calmed - started), "s to settle": round(time.monotonic() - calmed)}
            return self.counts() | {"time": seconds}, self.violations

    def add_remote(self, name, upstream, work, *, path="", of=HOME, **settings):
        """Declare a remote to an installation, behind a proxy of its own."""
        rate = max(work.fault_rate, BROKEN_FAULT_RATE if self.broken else 0)
        proxy = Proxy(upstream, random.Random(f"{self.seed} {name}"), rate=rate, lateness=work.lateness)
        self.proxies[self.stack.enter_context(proxy)] = work.jobs if of == HOME else ()
        self.declare(name, of=of, **settings | {"URL": proxy.url + path})

    def declare(self, name, *, of=HOME, **settings):
        self.remotes[of][name] = settings | {"TIMEOUT": TIMEOUT, "RETRY": {"BASE": 0.2, "CAP": 2, "ATTEMPTS": 100}}

    def set_up(self):
        enter = self.stack.enter_context
        self.folder = Path(enter(tempfile.TemporaryDirectory(prefix="waybill-soak-")))
        self.postgres = enter(RestartingPostgres()) if self.database == "postgres" else None
        if self.keep:
            self.stack.callback(self.copy_out)
        self.home, self.peer = both = Installation(self.folder / HOME), Installation(self.folder / PEER)
        for work in self.works:
            work.serve(self)
        url = self.postgres and self.postgres.new_database()
        shared = {"seed": self.seed, "works": [work.name for work in self.works]}
        self.home.configure(node=HOME, remotes=self.remotes[HOME], database=url, broken=self.broken, **shared)
        self.peer.configure(node=PEER, remotes=self.remotes[PEER], database=None, broken=None, **shared)
        for each in both:
            enter(each).start_application(migrate=True)
        until(lambda: self.signals or self.is_up(), 600)
        # The application is on machine 0.
        self.home.clusters = [Cluster(self.home, machine) for machine in ((1, 2, 3) if self.postgres else (0,))]
        self.peer.clusters = [Cluster(self.peer)] if self.remotes[PEER] else []
        parts = {"home": self.home, "peer": self.peer, "postgres": self.postgres, "proxies": self.proxies}
        self.chaos = Chaos(random.Random(f"{self.seed} chaos"), **parts, workers_only=bool(self.broken))
        self.stack.callback(self.chaos.close)

    def wait(self, condition, seconds, *, stirring):
        """Watch the clusters, and perhaps keep the remotes busy, until that is so. Returns whether it is."""
        deadline = time.monotonic() + seconds
        while not (met := condition()) and time.monotonic() < deadline:
            if self.signals:
                sys.exit(128 + self.signals[0])
            time.sleep(0.1)
            self.watch()
            for work in self.works if stirring else ():
                work.stir(self.rng)
        return met

    def watch(self):
        for each in (self.home, self.peer):
            for pid in (pid for cluster in each.clusters for pid in cluster.orphans()):
                self.violations.append(Violation("process left", f"{pid} outlived its cluster by {RECOVERY} s"))
            hung = Violation("cluster hung", f"{each.path.name} started no run for {RECOVERY} s")
            if each.silent_for() > RECOVERY and hung not in self.violations:
                self.violations.append(hung)
                # The application may be holding a lock. It writes the stacks of its threads to its log.
                each.application.process.send_signal(signal.SIGUSR1)
        if (now := time.monotonic()) > self.told_at + PROGRESS_EVERY:
            self.told_at, seconds, kills = now, now - self.started, self.chaos.kills
            left = f"about {seconds * (self.kills / kills - 1):.0f} s to go" if 0 < kills < self.kills else "finishing"
            trouble = len(self.violations) + len(self.exceptions())
            line = (
                f"  {seconds:.0f} s: {kills} kills, {self.requests():,} requests, {trouble} violations so far, {left}"
            )
            print(line, file=sys.stderr, flush=True)

    def requests(self):
        return sum(proxy.counts["passed"] for proxy in self.proxies)

    def is_up(self):
        return self.home.is_up() and self.peer.is_up()

    def storm(self):
        chaos = self.chaos
        while chaos.kills < self.kills or not all(chaos.counts[name] for name in chaos.faults):
            self.let_work_be_done()
            if not self.wait(lambda: self.is_up() and chaos.has_a_target(), self.patience, stirring=True):
                break
            chaos.strike()
        self.wait(lambda: self.is_up() and not chaos.frozen, self.patience, stirring=True)
        # A short soak goes on until it has seen everything.
        deadline = time.monotonic() + (BROKEN_PATIENCE if self.broken else 2 * self.patience)
        while self.read() and any(never_happened(self.counts())) and time.monotonic() < deadline:
            self.wait(bool, 2, stirring=True)

    def let_work_be_done(self):
        enough = self.requests() + REQUESTS_IN_A_GAP
        self.wait(bool, self.rng.uniform(*GAP), stirring=True)
        self.wait(lambda: self.requests() >= enough, LONGEST_GAP, stirring=True)

    def settle(self):
        """The violations that are left when the faults have stopped, and nothing gets better any more."""
        for proxy in self.proxies:
            proxy.calm()
        self.home.quieten()
        self.peer.quieten()
        self.wait(lambda: not any(proxy.spoiling for proxy in self.proxies), self.patience, stirring=False)
        best, best_at = (math.inf,), time.monotonic()
        patience = BROKEN_PATIENCE if self.broken else self.patience
        end = best_at + LONGEST_SETTLING * patience
        while True:
            owed = [f"{each.path.name}: {row}" for each in (self.home, self.peer) for row in each.get("owed")]
            is_over = time.monotonic() > min(best_at + patience, end)
            found = self.judge() if is_over or not owed else []
            if is_over or not (owed or found):
                return found + [Violation("row stuck", row) for row in owed]
            if (len(owed), len(found)) < best:
                best, best_at = (len(owed), len(found)), time.monotonic()
            elif self.is_expected(found) and time.monotonic() > best_at + CONFIRMING:
                return found
            self.wait(bool, 1, stirring=False)

    def is_expected(self, violations):
        return self.broken and any(each.kind == BREAKS[self.broken].violation for each in violations)

    def read(self):
        ours = self.home.get("records")
        self.records = {work.name: ours[work.name] | {"heard": work.heard()} for work in self.works}
        return self.records

    def judge(self):
        records = self.read()
        return [violation for work in self.works for violation in work.check(**records[work.name])]

    def exceptions(self):
        logged = Counter(f"{each.path.name}: {line}" for each in (self.home, self.peer) for line in each.exceptions())
        return [Violation("exception", f"{line} ({count} times)") for line, count in logged.items()]

    def mishaps(self):
        if self.chaos.kills < self.kills:
            yield Violation("never happened", f"only {self.chaos.kills} kills found a cluster at work")
        for cluster in [*self.home.clusters, *self.peer.clusters]:
            for status, count in cluster.unasked_exits().items():
                yield Violation("cluster exited", f"{count} times with status {status}, in {cluster.loop.log.name}")
            for line in re.findall(r"process\.lost .*(?:status [1-9]|hung|timeout).*", cluster.loop.output):
                yield Violation("process failed", line)
        if deadlocks := self.postgres and (self.postgres.folder / "log").read_text().count("deadlock detected"):
            yield Violation("deadlock", f"{deadlocks} in PostgreSQL's log")

    def counts(self):
        network = Counter(dict.fromkeys(FAULTS, 0))
        for proxy in self.proxies:
            with proxy.lock:
                network.update(proxy.counts)
        faults = {"processes": self.chaos.counts, "requests": network}
        return faults | {work.name: work.count(**self.records[work.name]) for work in self.works}

    def copy_out(self):
        target = self.keep / f"{self.database}-{self.seed}"
        shutil.copytree(self.folder, target, dirs_exist_ok=True)
        (target / "records.json").write_text(json.dumps(self.records | {"violations": self.violations}, indent=1))
        if self.postgres:
            shutil.copy(self.postgres.folder / "log", target / "postgres.log")


def never_happened(counts):
    for heading, counted in counts.items():
        yield from (Violation("never happened", f"{heading}: {name}") for name, count in counted.items() if not count)
