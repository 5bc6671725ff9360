"""Each peer at each of its candidate settings, to check on this machine that the drains use its best."""

from tests.benchmarks import senders


def at_once(rig):
    """Each peer's drain rate at other settings than the chosen one"""
    _sweep(rig, 0)


def after_50_ms(rig):
    """The same, to a receiver that answers in 50 ms"""
    _sweep(rig, 0.05)


def _sweep(rig, delay):
    for name, kind in senders.peers(rig).items():
        trials = {}
        for setting in kind.CANDIDATES.get(delay, []):
            label = ", ".join(f"{key} {value}" for key, value in setting.items())
            label += " (chosen)" if setting == kind.BEST[delay] else ""
            trials[label] = kind(rig, delay, **setting).owe(rig.scaled(kind.COUNTS[delay])).drain
        for label, runs in rig.in_turns(trials).items():
            rates = [run.rate for run in runs]
            rig.row(f"Tuning {name} at {1000 * delay:g} ms", None, "/s", against=label, theirs=rates)
