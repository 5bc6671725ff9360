import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.core.management.base import CommandError
from django.db import connection
from tqdm import tqdm

from outbox.core.budget import Budget
from outbox.core.connections import meanwhile
from outbox.core.schema import DAY
from outbox.engine import clock_steps, foreground
from outbox.management import arguments, emit_command, message_commands, remote_command, status_command
from outbox.management.status_command import listed
from outbox.management.subcommands import Group, Subcommands
from outbox.models.heartbeat import Cluster
from outbox.monitoring import retention
from outbox.monitoring.alerts import watcher
from outbox.options import MAX_DAYS


class Command(Subcommands):
    help = "Show and manage what is owed to remotes."

    def prepare(self, **options: Any) -> None:
        # A probe runs every few seconds, so it does without the system checks and the migration graph.
        is_probe = options["run"] is status_command.alive
        if not (is_probe and Cluster._meta.db_table in connection.introspection.table_names()):
            super().prepare(**options)

    def add_subcommands(self, group: Group) -> None:
        for part in (status_command, remote_command, emit_command, message_commands):
            part.add_to(group)
        seconds, days = arguments.number(float, 0.001, 365 * DAY), arguments.number(float, 0.001, MAX_DAYS)
        group.add("drain", drain).add_argument(
            "--timeout", type=seconds, default=60.0, metavar="SECONDS", help="when to stop starting work (60)"
        )
        group.add("watch", watch)
        group.add("prune", prune).add_argument(
            "--days", type=days, metavar="N", help="the age to keep, in place of the setting RETENTION_DAYS"
        )


def watch(command: Subcommands, **options: Any) -> None:
    """Look for trouble once, and send the alerts. From cron, it tells of a dead cluster."""
    clock_steps.catch_up()
    watcher.watch_from_outside()


def drain(command: Subcommands, *, timeout: float, **options: Any) -> None:
    """Run every job here, with no cluster. Exits 0 once nothing is owed, otherwise 1."""
    budget = Budget(timeout)
    with _ended_by_signals(budget), _progress_bar():
        counts = foreground.run_all(budget)
    command.stdout.write(listed(counts) or "Nothing was due.")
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


def prune(command: Subcommands, *, days: float | None, **options: Any) -> None:
    """Remove old payloads and attempts, and much older finished messages."""
    command.stdout.write(listed(retention.prune(days=days)) or "Nothing was old enough.")
