"""django-q2 on its ORM broker, with a task for each message."""

import functools

from tests.benchmarks.senders.bare import poster
from tests.benchmarks.senders.base import Sender

# It stores no result, logs nothing, runs no scheduler and never recycles a worker. The task is imported before the
# workers fork. `poll` stays at its 0.2 s: a backlog never waits for it, and less buys latency with idle queries.
SETTINGS = """
import {module}
Q_CLUSTER = dict(orm="default", timeout=60, retry=600, save_limit=-1, recycle=10**9, log_level="WARNING",
                 scheduler=False, workers={workers}, bulk={bulk}, queue_limit=200)
"""
PRELUDE = """
from django_q.brokers import get_broker
from django_q.tasks import async_task
from tests.benchmarks import bodies
from tests.benchmarks.senders import pacing
def send(n, broker=get_broker()):
    async_task("{module}.post", "{url}/hook", bodies.text(n), broker=broker)
"""
_poster = functools.cache(poster)


def post(url, text):
    _poster(url)(text)


class Peer(Sender):
    COUNTS = {0: 1_500, 0.05: 1_300}
    # A worker has one request open, so at 50 ms it needs many. Its one pusher locks each task in a commit of
    # its own, whatever `bulk` is, so at 0 ms a few workers keep up with it.
    BEST = {0: {"workers": 4, "bulk": 200}, 0.05: {"workers": 64, "bulk": 50}}
    CANDIDATES = {
        0: [{"workers": workers, "bulk": bulk} for workers, bulk in [(1, 50), (2, 50), (4, 10), (4, 50), (4, 200)]],
        0.05: [{"workers": workers, "bulk": bulk} for workers, bulk in [(32, 50), (48, 50), (64, 50), (64, 200)]],
    }

    def __init__(self, rig, delay, *, workers, bulk):
        super().__init__(rig, delay)
        self.label = f"django-q2, {workers} workers, bulk {bulk}"
        self.project = rig.project({}, SETTINGS.format(module=__name__, workers=workers, bulk=bulk))
        self.url = self.project.url
        self.prelude = PRELUDE.format(module=__name__, url=self.receiver.url)

    def enqueue(self, count):
        self.project.run(f"{self.prelude}with transaction.atomic():\n    for n in range({count}): send(n)")

    def start(self):
        return [self.project.cluster()]

    def trickle(self):
        return self.project.spawn(f"{self.prelude}pacing.commit_on_cue(transaction.atomic, send)")
