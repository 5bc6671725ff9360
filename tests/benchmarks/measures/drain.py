"""How fast a backlog is sent, beside each peer."""

from tests.benchmarks import senders
from tests.benchmarks.report import Goal
from tests.benchmarks.senders.base import IN_FLIGHT
from tests.benchmarks.senders.waybill import Waybill


def at_once(rig):
    """The drain rate beside each peer, to a receiver that answers at once"""
    _compare(rig, 0, {"django-q2": 2.5, "procrastinate": 2.5, "pgqueuer": 0.5, "requests": 0.8})


def after_50_ms(rig):
    """The same, to a receiver that answers in 50 ms"""
    _compare(rig, 0.05, {"django-q2": 2, "procrastinate": 2, "pgqueuer": 1, "requests": 0.8})


def _compare(rig, delay, goals):
    sides = {"Waybill": Waybill(rig, delay, CONCURRENCY=IN_FLIGHT)}
    goal_of = {}
    for name, kind in senders.peers(rig).items():
        for setting in [kind.BEST[delay], *([kind.STRICT] if delay and name == "pgqueuer" else [])]:
            peer = kind(rig, delay, **setting)
            sides[peer.label], goal_of[peer.label] = peer, Goal("≥", goals[name])
    runs = rig.in_turns({label: side.owe(rig.scaled(side.COUNTS[delay])).drain for label, side in sides.items()})

    def in_flight(label):
        return f", up to {max(run.in_flight for run in runs[label])} in flight" if delay else ""

    rates = {label: [run.rate for run in each] for label, each in runs.items()}
    measure = f"Drain at {1000 * delay:g} ms{in_flight('Waybill') or f', concurrency {IN_FLIGHT}'}"
    if not goal_of:
        rig.row(measure, rates["Waybill"], "/s")
    for label, goal in goal_of.items():
        rig.row(measure, rates["Waybill"], "/s", against=label + in_flight(label), theirs=rates[label], goal=goal)
