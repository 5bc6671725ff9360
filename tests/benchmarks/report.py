"""The output: the machine, and a Markdown table that is printed a row at a time."""

import contextlib
import os
import platform
import re
import statistics
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

PACKAGES = ["Django", "django-q2", "requests", "urllib3", "psycopg", "procrastinate", "pgqueuer", "asyncpg", "aiohttp"]
COLUMNS = ["Measure", "Database", "Waybill", "Against", "Its figure", "Ratio", "Goal", "Result"]


@dataclass(frozen=True)
class Goal:
    """A bound on the ratio of the medians; in a row with nothing to compare with, on our own median."""

    sign: str
    bound: float

    def is_met_by(self, value):
        return {"≥": value >= self.bound, "≤": value <= self.bound, "<": value < self.bound}[self.sign]


def _cells(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def _number(value):
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.{1 if value >= 10 else 2}f}"


def _figure(samples, unit):
    spread = f" ({_number(min(samples))} to {_number(max(samples))})" if min(samples) < max(samples) else ""
    return f"{_number(statistics.median(samples))}{unit}{spread}"


def row(database, measure, ours, unit, *, against="", theirs=None, goal=None):
    """`ours` and `theirs` hold a figure for each run. `ours` is None in a row about a peer alone."""
    if ours is None:
        _cells(measure, database, "", against, _figure(theirs, unit), "", "", "")
        return
    judged, comparison = statistics.median(ours), ["", "", ""]
    if theirs:
        judged /= statistics.median(theirs)
        comparison = [against, _figure(theirs, unit), f"{judged:.2f}x"]
    verdict = ["", ""]
    if goal:
        verdict = [
            f"{goal.sign} {goal.bound:g}{'x' if theirs else unit}",
            "met" if goal.is_met_by(judged) else "missed",
        ]
    _cells(measure, database, _figure(ours, unit), *comparison, *verdict)


def failure(database, measure):
    _cells(measure, database, *[""] * 5, "failed")


def heading(databases, options):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    versions = [f"Python {platform.python_version()}", *(f"{each.name} {each.version}" for each in databases)]
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    print(f"{cores}, {memory:.0f} GiB, Linux {platform.release()}. Load at the start: {os.getloadavg()[0]:.1f}.")
    print(f"{', '.join(versions)}.")
    print(f"Runs: {options.runs}. Scale: {options.scale:g}. Each figure is the median (least to most).\n")
    _cells(*COLUMNS)
    _cells(*["---"] * len(COLUMNS))
