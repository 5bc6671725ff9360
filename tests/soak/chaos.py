"""The faults that are done to processes, and the operator who restarts a cluster that hangs."""

import signal
import threading
import time
from collections import Counter

from tests.soak.project import LEASE_MARGIN, TIMEOUT
from tests.support.postgres import Postgres

BUSY, IDLE, CLUSTER = KILLS = "busy workers killed", "idle workers killed", "clusters killed"
FROZEN, DATABASE = "workers frozen past their lease", "PostgreSQL restarts"
EXITED = "exited clusters restarted"
# The longest lease covers two requests.
FREEZE = 2 * TIMEOUT + LEASE_MARGIN + 1
# Seconds for which a thawed worker is spared, so that it does go on.
GOING_ON = 2


class RestartingPostgres(Postgres):
    def __init__(self):
        super().__init__()
        self.options += " -c max_connections=300"

    def restart(self, mode):
        self._run("pg_ctl", "restart", "-w", "-t", "300", "-m", mode, "-l", self.folder / "log", "-o", self.options)


class Chaos:
    def __init__(self, rng, *, home, peer, postgres, proxies):
        """`proxies` maps each to the jobs that send through it."""
        self.rng, self.home, self.peer, self.postgres, self.proxies = rng, home, peer, postgres, proxies
        self.faults = {
            BUSY: lambda: self.kill_worker(busy=True),
            IDLE: lambda: self.kill_worker(busy=False),
            CLUSTER: self.kill_cluster,
            FROZEN: self.freeze,
            "outages": self.cause_outage,
            "applications killed": self.kill_application,
            "peers killed": self.kill_peer,
        } | ({DATABASE: self.restart_database} if postgres else {})
        self.counts = Counter(dict.fromkeys(self.faults, 0))
        self.deck = []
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
        """Do the next fault of a shuffled deck; those that have not happened yet come first."""
        if not self.deck:
            missing = [name for name in self.faults if not self.counts[name]]
            self.deck = missing or [*self.faults, *[BUSY] * 7, IDLE, IDLE, CLUSTER]
            self.rng.shuffle(self.deck)
            # It takes the longest, and the others can go on meanwhile.
            self.deck.sort(key=lambda name: name == FROZEN)
        if done := self.faults[self.deck.pop()]():
            self.counts[done] += 1

    def tend(self):
        for cluster in [*self.home.clusters, *self.peer.clusters]:
            if cluster.has_exited or (cluster.hangs and cluster is not self.frozen):
                self.counts[EXITED if cluster.has_exited else "hung clusters restarted"] += 1
                cluster.restart()

    def has_a_target(self):
        return any(cluster.last_pass_at and any(cluster.workers().values()) for cluster in self.home.clusters)

    def close(self):
        if self.thaw:
            self.thaw.cancel()

    def signal_a_worker(self, number, wanted):
        """Returns the cluster and the process id of one whose job is `wanted`, if there is any."""
        spared = self.ever_frozen[-1] if self.frozen else None
        found = [
            (cluster, pid)
            for cluster in self.home.clusters
            for pid, job in cluster.workers().items()
            if wanted(job) and pid != spared
        ]
        self.rng.shuffle(found)
        return next(((cluster, pid) for cluster, pid in found if cluster.signal(pid, number)), None)

    def signal_a_busy_worker(self, number):
        """Mostly at the worst moment: the remote has acted, and the answer is on its way."""
        proxy, jobs = self.rng.choice(list(self.proxies.items()))
        if jobs and self.rng.random() < 0.7:
            with proxy.answer_in_hand(1) as caught:
                if caught and (hit := self.signal_a_worker(number, jobs.__contains__)):
                    self.counts["struck as a remote answered"] += 1
                    return hit
        return self.signal_a_worker(number, bool)

    def kill_worker(self, *, busy):
        number = signal.SIGKILL
        if hit := self.signal_a_busy_worker(number) if busy else self.signal_a_worker(number, lambda job: not job):
            cluster, pid = hit
            return BUSY if cluster.bury(pid) else IDLE
        return None

    def kill_cluster(self):
        if running := [each for each in self.home.clusters if each.last_pass_at and each is not self.frozen]:
            self.rng.choice(running).restart()
            return CLUSTER
        # The only one has a frozen worker, which must live to go on.
        self.deck.insert(0, CLUSTER)
        return None

    def freeze(self):
        if self.frozen or not (hit := self.signal_a_busy_worker(signal.SIGSTOP)):
            return None
        self.freezer, pid = hit
        self.spared_until = time.monotonic() + FREEZE + GOING_ON
        self.ever_frozen.append(pid)
        self.thaws.append(time.time() + FREEZE)
        self.thaw = threading.Timer(FREEZE, self.freezer.signal, [pid, signal.SIGCONT])
        self.thaw.start()
        return FROZEN

    def cause_outage(self):
        self.rng.choice(list(self.proxies)).go_down(self.rng.uniform(2, 6))
        return "outages"

    def kill_application(self):
        self.home.restart_application()
        return "applications killed"

    def kill_peer(self):
        self.peer.restart_application()
        self.peer.clusters[0].restart()
        return "peers killed"

    def restart_database(self):
        # "immediate" is a crash, with recovery from the log.
        self.postgres.restart(self.rng.choice(["fast", "immediate"]))
        return DATABASE
