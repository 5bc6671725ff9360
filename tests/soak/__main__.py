"""Run every kind of work under faults, and then compare the remotes with the database. See docs/soak.md."""

import argparse
import os
import random
import signal
import sys
import textwrap
from pathlib import Path

import django

SHOWN = 40


def positive(text):
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def parse(breaks):
    listed = "\n".join(f"  {name:<11}{each.apply.__doc__} ({each.violation})" for name, each in breaks.items())
    parser = argparse.ArgumentParser(
        prog="python -m tests.soak",
        description=f"{__doc__}\nIt exits 1 if it finds a violation.",
        epilog=f"what --break can do, and the violation that must follow:\n{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--database", choices=["sqlite", "postgres"], type=str.lower, help="default: one after the other")
    add("--kills", type=positive, default=200, metavar="N", help="processes and clusters to kill, at least (200)")
    add("--seed", type=int, default=random.randrange(10**6), metavar="S", help="for the traffic and faults (random)")
    add("--break", dest="broken", choices=breaks, metavar="NAME", help="break a safeguard, to see the soak fail")
    add("--patience", type=positive, default=90, metavar="SECONDS", help="to wait while nothing moves (90)")
    add("--keep", type=Path, metavar="FOLDER", help="copy the logs and the records there")
    return parser.parse_args()


def show(counts, violations):
    for heading, counted in counts.items():
        text = ", ".join(f"{count:,} {name}".replace(" ", "\0") for name, count in counted.items())
        print(
            textwrap.fill(text, 118, initial_indent=f"  {heading:<11}", subsequent_indent=" " * 13).replace("\0", " ")
        )
    shown = {}
    for violation in violations:
        shown.setdefault(violation.kind, []).append(violation.detail)
    for kind, details in shown.items():
        print(*(f"VIOLATION {kind}: {detail}" for detail in details[:SHOWN]), sep="\n")
        if details[SHOWN:]:
            print(f"VIOLATION {kind}: and {len(details) - SHOWN:,} more, which --keep writes down")
    print(f"Violations: {len(violations):,}", flush=True)


def main():
    # The practice remotes need Django's settings. This process opens no database.
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    from tests.soak.breaks import BREAKS
    from tests.soak.run import Soak
    from tests.support import postgres

    options = vars(parse(BREAKS))
    databases = [name] if (name := options.pop("database")) else ["sqlite", "postgres"]
    if "postgres" in databases and not postgres.find_programs():
        sys.exit(f"{postgres.MISSING}. Install them, or pass --database sqlite.")
    # Only noted, so that none cuts short the start of a process, or the cleaning up.
    signals = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: signals.append(number))
    failed = False
    for database in databases:
        print(f"Soaking {database} to {options['kills']} kills, with seed {options['seed']}", flush=True)
        counts, violations = Soak(database, signals, **options).run()
        show(counts, violations)
        if broken := options["broken"]:
            is_noticed = any(each.kind == BREAKS[broken].violation for each in violations)
            print(f"The break {broken!r} was {'noticed' if is_noticed else 'NOT noticed'}.", flush=True)
        failed |= bool(violations)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
