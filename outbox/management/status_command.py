"""`outbox status` and `outbox alive`."""

import socket
from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from django.core.management.base import CommandError

from outbox.core import times
from outbox.core.english import in_english
from outbox.engine.cluster import cluster_name
from outbox.management import arguments
from outbox.management.subcommands import Group, Subcommands
from outbox.models.heartbeat import Cluster
from outbox.monitoring import status

_FIGURES = ["waiting", "in_flight", "attention", "oldest", "last_success"]


def add_to(group: Group) -> None:
    arguments.add_json(group.add("status", show))
    group.add("alive", alive)


@in_english()
def alive(command: Subcommands, **options: Any) -> None:
    """Exit 0 if a cluster on this machine has a fresh heartbeat, otherwise 1. It suits a liveness probe."""
    running = [each for each in Cluster.on_this_machine().filter(name=cluster_name()) if each.has_process]
    if not running:
        raise CommandError(f"No cluster is running on {socket.gethostname()}.")
    newest = max(running, key=lambda each: each.beat_at)
    said = f"The last heartbeat of the cluster on {newest} was {_age(newest.beat_at)}."
    if newest.is_stale:
        raise CommandError(said)
    command.stdout.write(said)


@in_english()
def show(command: Subcommands, *, as_json: bool, **options: Any) -> None:
    """Show heartbeats, alerts and backlogs. Exits 1 if a heartbeat is stale or missing."""
    report = status.report()
    if as_json:
        command.print_json(report)
    else:
        _print(command, report)
    if not report["healthy"]:
        raise CommandError("A heartbeat is stale or missing. Is qcluster running?")


def _print(command: Subcommands, report: dict[str, Any]) -> None:
    command.table(["job", "state", "heartbeat", "last_error"], map(_job, report["jobs"]))
    for columns, rows in (
        (["cluster", "machine", "process", "state", "heartbeat"], [_cluster(row) for row in report["clusters"]]),
        (["problem", "detail"], [[row["text"], row["note"]] for row in report["problems"]]),
        (["alert", "started"], [[row["title"], _age(row["started_at"])] for row in report["alerts"]]),
        (["work", *_FIGURES, ""], [_kind(row) for row in report["work"]]),
        (["remote", "state", *_FIGURES, "last_error"], [_remote(row) for row in report["remotes"]]),
    ):
        if rows:
            command.stdout.write("")
            command.table(columns, rows)
    if more := report["remotes_not_listed"]:
        command.stdout.write(f"Remotes that are not listed: {more:,}. Their work is in the totals.")


def _job(row: dict[str, Any]) -> list[object]:
    state = "stale" if row["stale"] else "failing" if row["last_error"] else "ok"
    return [row["name"], state, _age(row["beat_at"]), row["last_error"]]


def _cluster(row: dict[str, Any]) -> list[object]:
    return [row["name"], row["host"], row["pid"], "stale" if row["stale"] else "ok", _age(row["beat_at"])]


def _kind(row: dict[str, Any]) -> list[object]:
    return [row["name"], *_figures(row), listed(+Counter(row["troubles"] | row["figures"]))]


def _remote(row: dict[str, Any]) -> list[object]:
    return [row["name"], row["state"], *_figures(row), row["last_error"]]


def _figures(row: dict[str, Any]) -> list[object]:
    counts = [row["waiting"], row["in_flight"], row["needing_attention"]]
    return [*counts, _age(row["oldest_at"]), _age(row["last_success_at"])]


def _age(moment: datetime | None) -> str | None:
    return None if moment is None else f"{times.since(moment)} ago"


def listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name}: {count}" for name, count in counts.items())
