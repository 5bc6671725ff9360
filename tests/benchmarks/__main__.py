"""Waybill beside django-q2 with one task a message, both under `qcluster`. docs/performance.md has the method."""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
import time
from urllib.request import ProxyHandler, build_opener

from outbox.transport.signing import new_secret
from tests.benchmarks import escrow
from tests.support import postgres
from tests.support.processes import ROOT, Child, clean_environment, free_port, until
from tests.support.project import Project

KEEP_CONNECTIONS = "DATABASES['default']['CONN_MAX_AGE'] = 600\n"
# No results are stored, nothing is logged, workers are never recycled, and tasks are fetched in bulk.
PEER_CLUSTER = """
Q_CLUSTER = dict(orm="default", timeout=60, retry=600, save_limit=-1, recycle=10**9, log_level="WARNING",
                 scheduler=False, workers={workers}, bulk={bulk}, queue_limit=200)
"""
PEER_TUNINGS = [(2, 50), (4, 50), (4, 10), (8, 50)]
PAYLOAD = "{'n': n, 'pad': 'x' * 480}"
OURS = f"emit('sink', '/hook', {PAYLOAD})"
PEER = f"async_task('tests.benchmarks.peer.post', URL, {PAYLOAD})"
PRELUDE = "import random, time\nfrom django_q.tasks import async_task\nURL = {url!r}\n"
BACKLOG = """
with transaction.atomic():
    for n in range({count}):
        {send}
"""
# The clock is read just before the commit, so its cost counts for both.
TRICKLE = """
random.seed(1)
commits = []
for n in range({count}):
    time.sleep(random.uniform({gap}, {gap} + 0.2))
    with transaction.atomic():
        {send}
        commits.append(time.time())
print(json.dumps(commits))
"""


class Bench:
    def __init__(self, sink_url, server):
        self.sink_url, self.server = sink_url, server

    def ask(self, path):
        with build_opener(ProxyHandler({})).open(self.sink_url + path) as reply:
            return json.load(reply)

    @contextlib.contextmanager
    def project(self, tuning):
        cluster = PEER_CLUSTER.format(workers=tuning[0], bulk=tuning[1]) if tuning else ""
        database = self.server and self.server.new_database()
        with tempfile.TemporaryDirectory() as folder, Project(folder, database) as project:
            remote = {"URL": self.sink_url, "TOKEN": "a-token", "SIGNING_SECRETS": [new_secret()]}
            project.configure({"sink": remote}, KEEP_CONNECTIONS + cluster)
            yield project

    def send(self, project, script, tuning, **values):
        code = script.format(send=PEER if tuning else OURS, **values)
        return project.run(PRELUDE.format(url=self.sink_url + "/hook") + code)

    def arrivals(self, count):
        until(lambda: self.ask("/count") >= count, 300)
        arrivals = self.ask("/arrivals")
        assert sorted(n for _, n in arrivals) == list(range(count)), "each message must arrive once"
        return arrivals

    def drain_rate(self, tuning, count):
        with self.project(tuning) as project:
            self.send(project, BACKLOG, tuning, count=count)
            project.cluster()
            arrivals = self.arrivals(count)
        return (count - 1) / (arrivals[-1][0] - arrivals[0][0])

    def median_latencies(self, tuning, trickles):
        medians = []
        with self.project(tuning) as project:
            project.cluster()
            self.send(project, BACKLOG, tuning, count=1)
            self.arrivals(1)
            time.sleep(2)
            for count, gap in trickles:
                commits = self.send(project, TRICKLE, tuning, count=count, gap=gap)
                medians.append(1000 * statistics.median(at - commits[n] for at, n in self.arrivals(count)))
        return medians

    def report(self, name, messages, runs):
        tried = {tuning: self.drain_rate(tuning, messages // 2) for tuning in PEER_TUNINGS}
        best = max(tried, key=tried.get)
        print(f"{name}: django-q2 by (workers, bulk):", {tuning: round(rate) for tuning, rate in tried.items()})
        rates = [(self.drain_rate(None, messages), self.drain_rate(best, messages)) for _ in range(runs)]
        ours, peer = (statistics.median(column) for column in zip(*rates, strict=True))
        print(f"{name}: drain rate {ours:.0f}/s against {peer:.0f}/s: {ours / peer:.2f}x")
        print(f"{name}: each run:", [(round(ours), round(peer)) for ours, peer in rates])
        trickles = [(100, 0.05), (25, 1.3)]
        latencies = self.median_latencies(None, trickles), self.median_latencies(best, trickles)
        for label, ours, peer in zip(("steady", "from idle"), *latencies, strict=True):
            print(f"{name}: commit to arrival, {label}: {ours:.1f} ms against {peer:.1f} ms: {ours / peer:.2f}x")
        escrow.report(name, self.server)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=6000)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        sink = Child(
            [sys.executable, ROOT / "tests/benchmarks/sink.py", str(port)], cwd=folder, env=clean_environment()
        )
        running.callback(sink.kill)
        until(lambda: "listening" in sink.output)
        url = f"http://127.0.0.1:{port}"
        Bench(url, None).report("SQLite", arguments.messages, arguments.runs)
        if postgres.find_programs():
            server = running.enter_context(postgres.Postgres(fsync=True))
            Bench(url, server).report("PostgreSQL", arguments.messages, arguments.runs)
        else:
            print(postgres.MISSING)


if __name__ == "__main__":
    main()
