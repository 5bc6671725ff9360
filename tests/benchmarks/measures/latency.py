"""From a commit to the message's arrival. All senders are up at once, nearly idle, and commit in turns."""

import random
import statistics
import time

from tests.benchmarks import senders
from tests.benchmarks.report import Goal
from tests.benchmarks.senders import pacing
from tests.benchmarks.senders.waybill import Waybill

GOALS = {"django-q2": Goal("≤", 0.2), "procrastinate": Goal("≤", 2)}
LABELS = {"django-q2": "django-q2, at its default poll of 0.2 s", "procrastinate": "procrastinate"}
# A second idle worker would only be woken to find the job gone.
SETTINGS = {"procrastinate": {"processes": 1}}
# Commits in a run, and the least and most seconds between one sender's. At the longer gap the cluster has gone idle.
PACES = [(30, 0.1, 0.3), (12, 1.3, 1.5)]


def measure(rig):
    """The median from commit to arrival, beside django-q2 and procrastinate"""
    sides = {"Waybill": Waybill(rig, 0)}
    for name, kind in senders.peers(rig, GOALS).items():
        sides[name] = kind(rig, 0, **kind.BEST[0] | SETTINGS.get(name, {}))
    children = {name: [*side.start(), side.trickle()] for name, side in sides.items()}
    for name, side in sides.items():
        side.receiver.wait_for(1, children[name])

    moments, runs = _plan(rig, list(sides))
    for name in sides:
        pacing.write(children[name][-1].log.with_name(pacing.MOMENTS), moments[name])
    time.sleep(max(max(each[-1] for each in moments.values()) - time.time(), 0))
    delays = {name: _delays(side, children[name], len(moments[name])) for name, side in sides.items()}

    for (_, least, most), numbers in runs.items():
        medians = {name: [statistics.median(delays[name][n] for n in run) for run in numbers] for name in sides}
        measure, ours = f"Commit to arrival, {least} to {most} s apart", medians.pop("Waybill")
        if not medians:
            rig.row(measure, ours, " ms")
        for name, theirs in medians.items():
            rig.row(measure, ours, " ms", against=LABELS[name], theirs=theirs, goal=GOALS[name])


def _plan(rig, names):
    """Each sender's moments; and for each pace, the numbers of each run's messages."""
    chance, at, number = random.Random(1), time.time() + 1, 1
    moments, runs = {name: [] for name in names}, {pace: [] for pace in PACES}
    for _ in range(rig.options.runs):
        for pace in PACES:
            count = rig.scaled(pace[0], least=2)
            runs[pace].append(range(number, number + count))
            number += count
            for _ in range(count):
                at += chance.uniform(*pace[1:])
                for turn, name in enumerate(names):
                    moments[name].append(at + turn * PACES[0][1] / len(names))
    return moments, runs


def _delays(side, children, count):
    """Milliseconds, by the message's number."""
    side.receiver.wait_for(count + 1, children)
    arrivals = side.finish(count + 1)
    arrived = dict(zip(arrivals.numbers, arrivals.times, strict=True))
    return {n: 1000 * (arrived[n] - at) for n, at in pacing.read(children[-1].log.with_name(pacing.COMMITS))}
