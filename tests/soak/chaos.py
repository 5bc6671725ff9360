"""The faults that are done to processes and to clocks. Nothing here restarts a cluster."""

import signal
import threading
import time
from collections import Counter

import psycopg

from tests.soak.project import LEASE_MARGIN, TIMEOUT
from tests.soak.project.clocks import MACHINES, SETTABLE_CLOCK, Offsets
from tests.soak.project.watching import PUSHER
from tests.support.postgres import Postgres

BUSY, IDLE, PUSHERS = "busy workers killed", "idle workers killed", "pushers killed"
MAIN, CLUSTER = "supervisors killed", "whole clusters killed"
KILLS = BUSY, IDLE, PUSHERS, MAIN, CLUSTER
FROZEN, DATABASE = "workers frozen past their lease", "PostgreSQL restarts"
BACK, FORWARD = "clock set back", "clock set forward"
# How many more of each are in a deck, beside one of every fault. Whatever starts Python anew costs seconds, so is rare.
MORE = {BUSY: 30, IDLE: 8, PUSHERS: 6, "outages": 1, FROZEN: 1}
# The longest lease covers two requests.
FREEZE = 2 * TIMEOUT + LEASE_MARGIN + 1
# Seconds for which a thawed worker is spared, so that it does go on.
GOING_ON = 2
HOUR = 3600
# The least seconds between two steps of the clock that leases are judged by. It is read only every 5 s.
STEP_GAP = 12


class RestartingPostgres(Postgres):
    def __init__(self):
        super().__init__()
        self.options += " -c max_connections=300"

    def new_database(self):
        self.database = super().new_database()
        self.execute(SETTABLE_CLOCK)
        return self.database

    def execute(self, statement):
        with psycopg.connect(self.database) as connection:
            connection.execute(statement)

    def restart(self, mode):
        self._run("pg_ctl", "restart", "-w", "-t", "300", "-m", mode, "-l", self.folder / "log", "-o", self.options)


class Chaos:
    def __init__(self, rng, *, home, peer, postgres, proxies, workers_only=False):
        """`proxies` maps each to the jobs that send through it."""
        self.rng, self.home, self.peer, self.postgres, self.proxies = rng, home, peer, postgres, proxies
        # Each returns whether it could be done now.
        self.faults = {
            BUSY: lambda: self.signal_a_busy_worker(signal.SIGKILL),
            IDLE: lambda: self.signal_a_child(signal.SIGKILL, lambda doing: not doing),
            PUSHERS: lambda: self.signal_a_child(signal.SIGKILL, PUSHER.__eq__),
            MAIN: lambda: self.end_a_cluster(signal.SIGKILL, whole=False),
            CLUSTER: lambda: self.end_a_cluster(signal.SIGKILL, whole=True),
            "groups sent SIGTERM": lambda: self.end_a_cluster(signal.SIGTERM, whole=True),
            FROZEN: self.freeze,
            BACK: lambda: self.step_the_clock(-HOUR),
            FORWARD: lambda: self.step_the_clock(HOUR),
            "outages": self.cause_outage,
            "applications killed": self.kill_application,
            "peers killed": self.kill_peer,
        }
        if postgres:
            self.faults |= {DATABASE: self.restart_database, "machines' clocks set wrong": self.set_a_machine_wrong}
        if workers_only:
            self.faults = {name: self.faults[name] for name in (BUSY, IDLE, PUSHERS)}
        self.counts = Counter(dict.fromkeys(self.faults, 0))
        self.deck = []
        self.offsets, self.stepped_at = Offsets(home.path), 0
        # The latest freeze: its cluster, the timer that ends it, and until when that worker is spared.
        self.freezer, self.thaw, self.spared_until = None, None, 0
        self.ever_frozen, self.thaws = [], []

    @property
    def frozen(self):
        return self.freezer if time.monotonic() < self.spared_until else None

    @property
    def kills(self):
        return sum(self.counts[name] for name in KILLS)

    def strike(self):
        """Do the next fault of a shuffled deck. One that cannot be done now keeps its place until the next deck."""
        for name in self.deck[:3]:
            if self.faults[name]():
                self.counts[name] += 1
                self.deck.remove(name)
                return
        if len(self.deck) > 3:
            self.deck = self.deck[3:] + self.deck[:3]
        else:
            self.deal()

    def deal(self):
        """Faults that have not happened yet come first."""
        missing = [name for name in self.faults if not self.counts[name]]
        self.deck = missing or [name for name in self.faults for _ in range(1 + MORE.get(name, 0))]
        self.rng.shuffle(self.deck)
        # These make the next of their sort wait, and the others can go on meanwhile.
        self.deck.sort(key=lambda name: bool(missing) and name not in {FROZEN, FORWARD})

    def has_a_target(self):
        return any(cluster.children() for cluster in self.home.clusters)

    def close(self):
        if self.thaw:
            self.thaw.cancel()

    def signal_a_child(self, number, wanted):
        """Returns the cluster and the process id of one whose doings are `wanted`, if there is any."""
        spared = self.ever_frozen[-1] if self.frozen else None
        found = [
            (cluster, pid)
            for cluster in self.home.clusters
            for pid, doing in cluster.children().items()
            if wanted(doing) and pid != spared
        ]
        self.rng.shuffle(found)
        return next(((cluster, pid) for cluster, pid in found if cluster.signal(pid, number)), None)

    def signal_a_busy_worker(self, number):
        """Often at the worst moment: the remote has acted, and the answer is on its way."""
        proxy, jobs = self.rng.choice([each for each in self.proxies.items() if each[1]])
        if self.rng.random() < 0.7:
            with proxy.answer_in_hand(0.5) as caught:
                if caught and (hit := self.signal_a_child(number, jobs.__contains__)):
                    self.counts["struck as a remote answered"] += 1
                    return hit
        return self.signal_a_child(number, lambda doing: doing not in {"", PUSHER})

    def end_a_cluster(self, number, *, whole):
        # A frozen worker must live to go on.
        running = [each for each in self.home.clusters if each.children() and each is not self.frozen]
        return running and self.rng.choice(running).end(number, whole=whole)

    def freeze(self):
        if self.frozen or not (hit := self.signal_a_busy_worker(signal.SIGSTOP)):
            return False
        self.freezer, pid = hit
        self.spared_until = time.monotonic() + FREEZE + GOING_ON
        self.ever_frozen.append(pid)
        self.thaws.append(time.time() + FREEZE)
        self.thaw = threading.Timer(FREEZE, self.freezer.signal, [pid, signal.SIGCONT])
        self.thaw.start()
        return True

    def step_the_clock(self, seconds):
        if time.monotonic() < self.stepped_at + STEP_GAP:
            return False
        self.stepped_at = time.monotonic()
        if self.postgres:
            self.postgres.execute(f"UPDATE clock_offset SET seconds = seconds + {seconds}")
        else:
            self.offsets[0] += seconds
        return True

    def set_a_machine_wrong(self):
        self.offsets[self.rng.randrange(MACHINES)] = self.rng.choice([-HOUR, -30, 30, HOUR])
        return True

    def cause_outage(self):
        self.rng.choice(list(self.proxies)).go_down(self.rng.uniform(2, 6))
        return True

    def kill_application(self):
        self.home.restart_application()
        return True

    def kill_peer(self):
        if self.rng.random() < 0.5:
            return self.peer.clusters[0].end(signal.SIGKILL, whole=True)
        self.peer.restart_application()
        return True

    def restart_database(self):
        # "immediate" is a crash, with recovery from the log.
        self.postgres.restart(self.rng.choice(["fast", "immediate"]))
        return True
