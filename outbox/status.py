"""How things stand: heartbeats, and what each remote is owed. It needs no cluster."""

from datetime import datetime
from typing import Any

from django.db.models import Count, Min, Q
from django.utils import timezone

from outbox.models import Heartbeat, Message, Remote
from outbox.models.message import PARKED


def is_healthy() -> bool:
    return not any(heartbeat.is_stale for heartbeat in Heartbeat.objects.of_every_job())


def backlogs() -> dict[int, dict[str, Any]]:
    """By remote: its messages that are waiting, in flight and parked, and when the oldest was emitted."""
    in_flight = Q(lease__isnull=False, due_at__gt=timezone.now())
    rows = (
        Message.objects.owed()
        .values("remote_id")
        .annotate(
            waiting=Count("pk") - Count("pk", filter=in_flight | PARKED),
            in_flight=Count("pk", filter=in_flight),
            parked=Count("pk", filter=PARKED),
            oldest_at=Min("created_at"),
        )
    )
    return {row["remote_id"]: {name: row[name] for name in NO_BACKLOG} for row in rows}  # type: ignore[literal-required]


NO_BACKLOG: dict[str, int | datetime | None] = {"waiting": 0, "in_flight": 0, "parked": 0, "oldest_at": None}


def report() -> dict[str, Any]:
    heartbeats, owed = Heartbeat.objects.of_every_job(), backlogs()
    return {
        "healthy": not any(heartbeat.is_stale for heartbeat in heartbeats),
        "jobs": [
            {"name": beat.job, "stale": beat.is_stale, "beat_at": beat.beat_at, "last_error": beat.last_error}
            for beat in heartbeats
        ],
        "remotes": [
            {
                "name": remote.name,
                "mode": remote.mode,
                "down_since": remote.down_since,
                "last_success_at": remote.last_success_at,
                "last_error": remote.last_error,
                **owed.get(remote.pk, NO_BACKLOG),
            }
            for remote in Remote.objects.order_by("name")
        ],
    }
