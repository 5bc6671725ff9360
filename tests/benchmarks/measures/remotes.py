"""Many remotes: healthy, failing and idle. The cluster may have 1,024 files open, and remotes have their defaults."""

import time

from tests.benchmarks import usage
from tests.benchmarks.report import Goal
from tests.benchmarks.senders.waybill import PRELUDE, Sampled, Waybill
from tests.support.processes import free_port

FEW_FILES = "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))\n"
SEEDS = "from tests.benchmarks.seeds.remotes import add\n"
SECONDS = 10
# So that a run also sees requests time out, breakers open and probes begin.
TIMEOUT = 4


class _Spread(Waybill):
    """Stored remotes, each with a port of its own, share the messages."""

    def __init__(self, rig, remotes):
        super().__init__(rig, 0, names=(), more=FEW_FILES, ports=remotes)

    def enqueue(self, count):
        urls = self.receiver.urls
        self.project.run(f"{SEEDS}add('r', {urls!r}, {len(urls)}, owed={count // len(urls)})", timeout=900)


def healthy(rig):
    """1,000 remotes with 20 messages each, against one with 20,000"""
    remotes = rig.scaled(1_000)
    runs = rig.in_turns({count: _Spread(rig, count).owe(20 * remotes).drain for count in (remotes, 1)})
    ours, theirs = ([run.rate for run in each] for each in runs.values())
    rig.row(f"Drain to {remotes:,} remotes", ours, "/s", against="to one", theirs=theirs, goal=Goal("≥", 0.5))


def failing(rig):
    """A healthy remote's drain rate beside 5,000 that hang, and beside 5,000 that refuse connections"""
    count, remotes, hanging = rig.scaled(60_000), rig.scaled(5_000), rig.receiver(3600, ports=500)
    sides = {name: Sampled(rig, SECONDS, more=FEW_FILES) for name in ("hanging", "dead", "alone")}
    for name, urls in {"hanging": hanging.urls, "dead": [f"http://127.0.0.1:{free_port()}"]}.items():
        sides[name].seed(f"{SEEDS}add({name!r}, {urls!r}, {remotes}, owed=3, timeout={TIMEOUT})")
    runs = rig.in_turns({name: side.owe(count).drain for name, side in sides.items()})
    assert hanging.forget(), "nothing was sent to the hanging remotes"
    alone = [run.rate for run in runs.pop("alone")]
    for name, each in runs.items():
        measure = f"Drain beside {remotes:,} {name} remotes"
        rig.row(measure, [run.rate for run in each], "/s", against="alone", theirs=alone, goal=Goal("≥", 0.8))


def idle(rig):
    """Processor time, when idle and for one message, with 10,000 idle remotes against 5"""
    sides = {count: Waybill(rig, 0, more=FEW_FILES) for count in (rig.scaled(10_000), 5)}
    for count, side in sides.items():
        side.project.run(f"{SEEDS}add('idle', [{side.receiver.url!r}], {count - 1})", timeout=900)
        rig.database.settle(side.url)
    clusters = {count: side.project.cluster() for count, side in sides.items()}
    for side in sides.values():
        side.project.wait_until_beating()
    time.sleep(3)

    def used(count):
        backends = rig.database.backends(sides[count].url) if rig.on_postgres else []
        return usage.cpu_seconds([*usage.tree(clusters[count]), *backends])

    def during(action):
        """Processor seconds of each side, and the seconds that it took."""
        started, before = time.monotonic(), {count: used(count) for count in sides}
        action()
        return [used(count) - before[count] for count in sides], time.monotonic() - started

    def trickle():
        code = (
            f"{PRELUDE}import time\nfor n in range({messages}): emit('sink', '/', bodies.payload(n)); time.sleep(0.1)"
        )
        for child in [side.project.spawn(code) for side in sides.values()]:
            child.wait()
        assert [side.receiver.forget() for side in sides.values() if side.receiver.wait_for(messages, [])] == [
            messages
        ] * 2

    messages, resting, sending = rig.scaled(150), [], []
    for _ in range(rig.options.runs):
        spent, seconds = during(lambda: time.sleep(rig.scaled(15, least=3)))
        resting.append([100 * each / seconds for each in spent])
        sending.append([1000 * each / messages for each in during(trickle)[0]])
    for measure, unit, figures in [("Idle, of a core", "%", resting), ("Processor time for a message", " ms", sending)]:
        ours, theirs = zip(*figures, strict=True)
        rig.row(
            f"{measure}, with {next(iter(sides)):,} remotes",
            ours,
            unit,
            against="with 5",
            theirs=theirs,
            goal=Goal("≤", 1.5),
        )
