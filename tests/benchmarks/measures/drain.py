"""How fast a backlog is sent, beside each peer."""

from tests.benchmarks import senders
from tests.benchmarks.report import Goal
from tests.benchmarks.senders.base import IN_FLIGHT
from tests.benchmarks.senders.waybill import Waybill


def at_once(rig):
    """The drain rate beside each peer, to a receiver that answers at once"""
    _compare(rig, 0, {"django-q2": 2.5, "procrastinate": 2.5, "pgqueuer": 1.2, "requests": 1})


def after_50_ms(rig):
    """The same, to a receiver that answers in 50 ms"""
    # No sender can pass the limit that the requests in flight set, so the goal is a share of that.
    _compare(rig, 0.05, {})


def _compare(rig, delay, goals):
    sides = {"Waybill": Waybill(rig, delay, CONCURRENCY=IN_FLIGHT)}
    goal_of = {}
    for name, kind in senders.peers(rig).items():
        peer = kind(rig, delay, **kind.BEST[delay])
        sides[peer.label], goal_of[peer.label] = peer, Goal("≥", goals[name]) if goals else None
    runs = rig.in_turns({label: side.owe(rig.scaled(side.COUNTS[delay])).drain for label, side in sides.items()})

    def in_flight(label):
        return f", up to {max(run.in_flight for run in runs[label])} in flight" if delay else ""

    rates = {label: [run.rate for run in each] for label, each in runs.items()}
    measure = f"Drain at {1000 * delay:g} ms{in_flight('Waybill') or f', concurrency {IN_FLIGHT}'}"
    if delay:
        limit = [IN_FLIGHT / delay] * len(rates["Waybill"])
        rig.row(measure, rates["Waybill"], "/s", against="the limit", theirs=limit, goal=Goal("≥", 0.95))
    elif not goal_of:
        rig.row(measure, rates["Waybill"], "/s")
    for label, goal in goal_of.items():
        rig.row(measure, rates["Waybill"], "/s", against=label + in_flight(label), theirs=rates[label], goal=goal)
