"""What writing a message costs the caller."""

from tests.benchmarks.report import Goal

# `async_task` gets the stock ORM broker, made once, as its manual advises for many tasks. The commit is not timed.
SCRIPT = """
import time
from django_q.brokers.orm import ORM
from django_q.tasks import async_task
from tests.benchmarks import bodies

broker = ORM()
WAYS = {{
    "emit": lambda payloads: [emit("sink", "/hook", each) for each in payloads],
    "emit_many": lambda payloads: emit_many("sink", [{{"path": "/hook", "payload": each}} for each in payloads]),
    "async_task": lambda payloads: [async_task("tasks.post", "/hook", each, broker=broker) for each in payloads],
}}
payloads, costs = [bodies.payload(n) for n in range({count})], {{name: [] for name in WAYS}}
for _ in range({runs}):
    for name, way in WAYS.items():
        with transaction.atomic():
            way(payloads[:20])
            started = time.perf_counter()
            way(payloads)
            costs[name].append(1e6 * (time.perf_counter() - started) / len(payloads))
print(json.dumps(costs))
"""


def measure(rig):
    """`emit` and `emit_many` in an open transaction, beside `async_task`"""
    count, runs = rig.scaled(1000), rig.options.runs
    project = rig.project({"sink": {"URL": rig.receiver(0).url}})
    costs = project.run(SCRIPT.format(count=count, runs=runs), timeout=900)
    written = runs * (count + 20)
    assert (project.count("outbox_message"), project.count("django_q_ormq")) == (2 * written, written)
    beside = {"against": "`async_task`", "theirs": costs["async_task"]}
    rig.row("`emit` in an open transaction", costs["emit"], " µs", **beside, goal=Goal("≤", 1))
    rig.row(f"`emit_many` of {count:,}, a message", costs["emit_many"], " µs", **beside, goal=Goal("≤", 0.2))
