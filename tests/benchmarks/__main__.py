"""Waybill beside its peers, on Linux. It prints a Markdown table; docs/performance.md has the method."""

import argparse
import compileall
import contextlib
import importlib.util
import signal
import sys
import tempfile
import time
import traceback

from tests.benchmarks import report
from tests.benchmarks.databases import PostgreSQL, SQLite
from tests.benchmarks.measures import buy_in, console, drain, emit, files, idle, large, latency, remotes, tune, webhooks
from tests.benchmarks.rig import Rig
from tests.benchmarks.senders import PEERS
from tests.support import postgres
from tests.support.processes import ROOT

USUAL = {
    "drain-0": drain.at_once,
    "drain-50": drain.after_50_ms,
    "emit": emit.measure,
    "latency": latency.measure,
    "remotes-healthy": remotes.healthy,
    "remotes-failing": remotes.failing,
    "remotes-idle": remotes.idle,
    "streams": large.streams,
    "payloads": large.payloads,
    "large": large.measure,
    "idle": idle.measure,
    "buy-in": buy_in.measure,
    "webhooks": webhooks.measure,
}
ON_REQUEST = {
    "files-memory": files.memory,
    "files-upload": files.slow_upload,
    "files-queue": files.long_queue,
    "files-small": files.small_files,
    "console": console.measure,
    "tune-0": tune.at_once,
    "tune-50": tune.after_50_ms,
}
MEASURES = USUAL | ON_REQUEST


def _listed(measures):
    return "".join(f"  {name:<17}{measure.__doc__}\n" for name, measure in measures.items())


def _measures(word):
    if names := [name for name in MEASURES if word == name or name.startswith(f"{word}-")]:
        return names
    raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(MEASURES)}")


def _peers(text):
    names = [] if text == "none" else text.replace(",", " ").split()
    if unknown := set(names) - set(PEERS):
        raise argparse.ArgumentTypeError(f"{unknown.pop()!r} is not one of {', '.join(PEERS)}")
    return names


def _positive(kind):
    def number(text):
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError("must be more than 0")
        return kind(text)

    return number


def parse():
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog=f"measures that run by default:\n{_listed(USUAL)}\nmeasures that run when named:\n{_listed(ON_REQUEST)}"
        "\nA quick trial: drain-0 --database sqlite --peers none --runs 1 --scale 0.3"
        "\nIt exits 1 if a measure fails, as when a message is lost. A missed goal is only reported.",
    )
    add = parser.add_argument
    add("measures", nargs="*", type=_measures, metavar="MEASURE", help="see below; `drain` means both, and so on")
    add("--database", choices=["sqlite", "postgres"], help="only this one")
    add("--peers", type=_peers, default=list(PEERS), help=f"`none`, or some of {','.join(PEERS)} (default: all)")
    add("--runs", type=_positive(int), default=3, help="runs of each side, taken in turns (default: 3)")
    add("--scale", type=_positive(float), default=1.0, help="multiplies rows, messages and waits (default: 1)")
    add("--verbose", action="store_true", help="report each run, and the time that each measure took, on stderr")
    options = parser.parse_args()
    options.measures = list(dict.fromkeys(name for names in options.measures for name in names) or USUAL)
    if options.database != "sqlite":
        if not postgres.find_programs():
            parser.error(f"{postgres.MISSING}. Install them, or pass --database sqlite.")
        if missing := [name for name in options.peers if not importlib.util.find_spec(PEERS[name].package)]:
            parser.error(f"{missing[0]} is not installed. Use `make bench`, or leave it out with --peers.")
    return options


def take(name, database, options):
    """Returns whether it could be taken. One measure's failure costs no other."""
    started, rig = time.monotonic(), Rig(database, options)
    try:
        with rig:
            MEASURES[name](rig)
    except Exception:
        traceback.print_exc()
        report.failure(database.name, name)
        return False
    rig.say(f"{name} on {database.name} took {time.monotonic() - started:.0f} s")
    return True


def main():
    options, started = parse(), time.monotonic()
    # So that the servers and clusters are ended too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Hundreds of processes will start, and they may not keep their bytecode.
    for package in ("outbox", "escrow", "capabilities"):
        compileall.compile_dir(ROOT / package, quiet=2)
    with contextlib.ExitStack() as running:
        databases = []
        if options.database != "postgres":
            databases.append(SQLite(running.enter_context(tempfile.TemporaryDirectory(prefix="waybill-bench-"))))
        if options.database != "sqlite":
            databases.append(PostgreSQL(running.enter_context(postgres.Postgres(fsync=True))))
        report.heading(databases, options)
        taken = [take(name, database, options) for name in options.measures for database in databases]
    print(f"\nThis took {(time.monotonic() - started) / 60:.1f} minutes.")
    return 0 if all(taken) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
