import json
import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from django.core.management.base import CommandError, CommandParser
from django.core.serializers.json import DjangoJSONEncoder
from django.utils import timezone
from tqdm import tqdm

from outbox import api, remotes
from outbox.console import retention, status
from outbox.console.alerts import watching
from outbox.engine import foreground
from outbox.engine.budget import Budget
from outbox.engine.db import meanwhile
from outbox.management import emit_command, remote_command, replay_command
from outbox.management.subcommands import Subcommands, actor, add_subcommand, positive
from outbox.models import Message


class Command(Subcommands):
    help = "See and steer what is owed to remotes."

    def add_arguments(self, parser: CommandParser) -> None:
        group = parser.add_subparsers(required=True, metavar="subcommand")
        add_subcommand(group, "status", show_status).add_argument(
            "--json", action="store_true", dest="as_json", help="print JSON"
        )
        add_subcommand(group, "watch", watch)
        add_subcommand(group, "drain", drain).add_argument(
            "--timeout", type=positive, default=60.0, metavar="SECONDS", help="when to stop starting work (60)"
        )
        emit_command.add_to(group)
        for name, run in (("retry", retry), ("discard", discard)):
            steer = add_subcommand(group, name, run)
            steer.add_argument("keys", nargs="*", metavar="KEY", help="the keys of owed messages")
            steer.add_argument("--parked", action="store_true", help="every parked message")
            steer.add_argument("--remote", help="only those of this remote")
            steer.add_argument("--reason", default="", required=run is discard, help="for the audit log")
        replay_command.add_to(group)
        remote_command.add_to(group)
        add_subcommand(group, "prune", prune).add_argument(
            "--days", type=positive, help="the age to keep, in place of OUTBOX['RETENTION_DAYS']"
        )


def show_status(command: Subcommands, *, as_json: bool, **options: Any) -> None:
    """Show heartbeats, alerts and backlogs. Exits 1 if a heartbeat is stale or missing."""
    report = status.report()
    if as_json:
        command.stdout.write(json.dumps(report, cls=DjangoJSONEncoder, indent=2))
    else:
        _print_status(command, report)
    if not report["healthy"]:
        raise CommandError("A heartbeat is stale or missing. Is qcluster running?")


def _print_status(command: Subcommands, report: dict[str, Any]) -> None:
    headings = ["WAITING", "IN FLIGHT", "ATTENTION", "OLDEST", "LAST SUCCESS"]

    def figures(row: dict[str, Any]) -> list[object]:
        return [
            row["waiting"],
            row["in_flight"],
            row["attention"],
            _age(row["oldest_at"]),
            _age(row["last_success_at"]),
        ]

    def job(row: dict[str, Any]) -> list[object]:
        state = "stale" if row["stale"] else "failing" if row["last_error"] else "ok"
        return [row["name"], state, _age(row["beat_at"]), row["last_error"]]

    def kind(row: dict[str, Any]) -> list[object]:
        return [row["name"], *figures(row), _listed(+Counter(row["troubles"] | row["figures"]))]

    def remote(row: dict[str, Any]) -> list[object]:
        state = "down" if row["down_since"] and row["mode"] == "active" else row["mode"]
        return [row["name"], state, *figures(row), repr(row["last_error"])[1:-1]]

    command.table(["JOB", "STATE", "HEARTBEAT", "LAST ERROR"], [job(row) for row in report["jobs"]])
    for header, rows in (
        (["ALERT", "STARTED"], [[row["title"], _age(row["started_at"])] for row in report["alerts"]]),
        (["WORK", *headings, ""], [kind(row) for row in report["work"]]),
        (["REMOTE", "STATE", *headings, "LAST ERROR"], [remote(row) for row in report["remotes"]]),
    ):
        if rows:
            command.stdout.write("")
            command.table(header, rows)


def watch(command: Subcommands, **options: Any) -> None:
    """Look for trouble once, and send the alerts. From cron, it tells of a dead cluster."""
    watching.watch_from_outside()


def _age(moment: datetime | None) -> str:
    if moment is None:
        return "-"
    seconds = max((timezone.now() - moment).total_seconds(), 0)
    size, unit = next((each for each in ((86_400, "d"), (3600, "h"), (60, "min")) if seconds >= 2 * each[0]), (1, "s"))
    return f"{seconds // size:.0f} {unit} ago"


def drain(command: Subcommands, *, timeout: float, **options: Any) -> None:
    """Run every job here, with no cluster. Exits 0 once nothing is owed, otherwise 1."""
    budget = Budget(timeout)
    with _ended_by_signals(budget), _progress_bar():
        counts = foreground.work_off(budget)
    command.stdout.write(_listed(counts) or "Nothing was due.")
    if owed := foreground.owed():
        raise CommandError(f"{owed} still owed. `outbox status` says where.")


@contextmanager
def _ended_by_signals(budget: Budget) -> Iterator[None]:
    """Ctrl-C and SIGTERM stop new work, and let what is in flight finish."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda *_: budget.end()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _progress_bar() -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    with tqdm(total=foreground.owed(), unit=" rows") as bar:

        def show() -> None:
            owed = foreground.owed()
            bar.total = total = max(bar.total or 0, bar.n + owed)
            bar.update(total - owed - bar.n)

        with meanwhile(show, every=0.5):
            yield
        show()


def retry(command: Subcommands, *, reason: str, **options: Any) -> None:
    """Make owed messages due now. A parked one gets all of its attempts again."""
    command.stdout.write(f"{api.retry(_chosen(**options), actor=actor(), reason=reason)} due now.")


def discard(command: Subcommands, *, reason: str, **options: Any) -> None:
    """Give owed messages up for good."""
    command.stdout.write(f"{api.discard(_chosen(**options), actor=actor(), reason=reason)} discarded.")


def _chosen(*, keys: list[str], parked: bool, remote: str | None, **options: Any) -> Any:
    if bool(keys) == parked:
        raise CommandError("Give either the keys of messages, or --parked.")
    owed = Message.objects.needing_attention() if parked else Message.objects.owed().filter(key__in=keys)
    if remote:
        owed = owed.filter(remote=remotes.get_row(remote))
    if keys and (missing := set(keys) - set(owed.values_list("key", flat=True))):
        raise CommandError(f"No owed message has the key {min(missing)!r}. Nothing was changed.")
    if keys and owed.count() > len(set(keys)) and not remote:
        raise CommandError("More than one remote is owed a message with such a key. Add --remote.")
    return owed


def prune(command: Subcommands, *, days: float | None, **options: Any) -> None:
    """Remove old payloads and attempts, and much older finished messages."""
    command.stdout.write(_listed(retention.prune(days=days)) or "Nothing was old enough.")


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name}: {count}" for name, count in counts.items())
