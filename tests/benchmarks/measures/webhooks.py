"""What `publish` costs the caller, and how long it takes until every endpoint has the event."""

from tests.benchmarks.report import Goal

SETTINGS = "OUTBOX |= {'ENDPOINT_NETWORKS': ['127.0.0.1'], 'MAX_ENDPOINTS': 10_000}\n"
# The time of the call leaves the commit out. The time until all have it is from just before the call.
SCRIPT = """
import time
from django.db import connection
from django.test.utils import CaptureQueriesContext
from outbox.webhooks import api
from tests.benchmarks import bodies

api.register_event("invoice.paid")
figures = {{}}
for count in {counts}:
    with transaction.atomic():
        for _ in range(count):
            api.add_endpoint(count, {url!r}, events=["invoice.*"], actor="bench")
    runs = []
    for number in range({runs} + 1):
        time.sleep(0.5)
        with transaction.atomic(), CaptureQueriesContext(connection) as queries:
            started_at, started = time.time(), time.perf_counter()
            api.publish(count, "invoice.paid", bodies.payload(number), key=number)
            call = time.perf_counter() - started
        while Message.objects.owed().count():
            time.sleep(0.2)
        runs.append([started_at, 1000 * call, len(queries)])
    figures[count] = runs
print(json.dumps(figures))
"""


def measure(rig):
    """`publish` to 1, 10 and 1,000 endpoints, and the time until all have the event"""
    receiver, counts = rig.receiver(0), [1, 10, rig.scaled(1000)]
    project = rig.project({}, SETTINGS, apps=("outbox.webhooks",))
    project.cluster()
    project.wait_until_beating()
    figures = project.run(SCRIPT.format(counts=counts, runs=rig.options.runs, url=receiver.url), timeout=1800)
    arrivals = (at for at, *_ in receiver._ask("/take")["arrivals"])
    for count, runs in zip(counts, figures.values(), strict=True):
        waits = [1000 * (max(next(arrivals) for _ in range(count)) - started_at) for started_at, *_ in runs]
        # The first run of each size warms it up.
        _, calls, queries = zip(*runs[1:], strict=True)
        endpoints = f"{count:,} endpoint{'s' * (count > 1)}"
        rig.row(f"`publish` to {endpoints}", calls, " ms")
        rig.row(f"Queries of `publish` to {endpoints}", queries, "", goal=Goal("≤", figures["1"][-1][2]))
        rig.row(f"From `publish` until {endpoints} {'have' if count > 1 else 'has'} it", waits[1:], " ms")
    assert next(arrivals, None) is None, "an event arrived more than once"
