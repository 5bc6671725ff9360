"""Keeping work moving when the clock is set back, or when summer time ends with USE_TZ = False.

Every stored wait would grow by the step. So the latest time that anyone has seen is stored too, and whoever finds
it in the future moves the waits back by the difference. That also works across a restart.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from django.apps import apps
from django.db import connection
from django.db.models import F, Model, Q, QuerySet

from outbox.core import clock, db, log, sql
from outbox.core.leases import Leased
from outbox.models import Alert, Heartbeat, Message, Remote
from outbox.models.heartbeat import LatestTime
from outbox.remotes.health import breakers_of

# A smaller step only makes waits that much longer.
SMALLEST_STEP = timedelta(seconds=10)
# A transaction that spans the step still writes times by the old clock. For this long after a step, times that are
# this close to where the old clock stood are moved too.
LATE = timedelta(seconds=90)
# The columns that say when a wait ends, in any app that has leased rows.
_WAITS = {"due_at", "ready_at", "alarm_at", "rest_until", "held_until", "paced_until", "probe_at", "closing_until"}
_WAITS |= {"looked_at", "heard_at", "woken_at"}
# Other models have columns of these names that are only history.
_OWN_WAITS: dict[type[Model], set[str]] = {Heartbeat: {"beat_at"}, Alert: {"seen_at", "quiet_since"}}


def since(column: str, moment: datetime) -> Q:
    """The rows in which something has happened since a moment. A time far ahead is from before a step, and older."""
    return _between(column, moment, clock.now() + LATE)


def catch_up() -> None:
    """Note the time, and move the waits if it has gone back. Call it every few seconds."""
    try:
        _catch_up()
    except db.UNAVAILABLE as error:
        # Most likely a row is locked. Nothing has changed, and the next call tries again.
        log.warning("database.unavailable", error=str(error))
        db.reconnect()


def _catch_up() -> None:
    with db.write_transaction():
        # Whoever has the lock is doing the same.
        for latest in sql.take(LatestTime, "", []) or _first_use():
            now = clock.now()
            if latest.at - now > SMALLEST_STEP:
                _move_waits(now, latest.at - now, now, None)
                log.warning("clock.set_back", seconds=round((latest.at - now).total_seconds()))
                latest.stepped_from, latest.stepped_to = latest.at, now
            elif (old := latest.stepped_from) and (new := latest.stepped_to) and now < new + LATE < old - 3 * LATE:
                # After a smaller step, there is no telling old times from new ones.
                _move_waits(now, old - new, old - LATE, old + LATE)
            latest.at = now
            latest.save()


def _first_use() -> list[LatestTime]:
    if not LatestTime.objects.exists():
        LatestTime.objects.bulk_create([LatestTime(pk=1, at=clock.now())], ignore_conflicts=True)
    return []


def _move_waits(now: datetime, step: timedelta, after: datetime, before: datetime | None) -> None:
    if connection.vendor == "postgresql":
        # This gives way before PostgreSQL would look for a deadlock.
        sql.do("SET LOCAL lock_timeout = '500ms'")
    remotes = list(Remote.objects.select_for_update(no_key=True).order_by("pk"))
    # A lease that ends sooner than this may have been taken since the step, and must not be cut short.
    longest_lease = timedelta(seconds=2 * max((remote.config.timeout for remote in remotes), default=0) + 30)
    for rows, name in _waits():
        rows = rows.filter(_between(name, after, before))
        if name == "due_at" and issubclass(rows.model, Leased):
            rows = rows.exclude(lease__isnull=False, due_at__lte=now + longest_lease)
        rows.filter(**{f"{name}__lte": now + step}).update(**{name: now})
        rows.filter(**{f"{name}__gt": now + step}).update(**{name: F(name) - step})
    # A time that is only just ahead may have been stored since the step, so it is left alone.
    surely_old = max(after, clock.now() + SMALLEST_STEP)
    for rows, name, margin in _past_times():
        rows.filter(_between(name, surely_old, before)).update(**{name: F(name) - (step + margin)})
    for remote in remotes:
        moved = {kind: dict(values) for kind, values in remote.breakers.items()}
        for kind, breaker in breakers_of(remote.breakers).items():
            for name, at in vars(breaker).items():
                if isinstance(at, datetime) and at > after and not (before and at >= before):
                    moved[kind][name] = max(at - step, now).timestamp()
        remote.write(breakers=moved)


def _between(column: str, after: datetime, before: datetime | None) -> Q:
    return Q(**{f"{column}__gt": after}, **({f"{column}__lt": before} if before else {}))


def _waits() -> Iterator[tuple[QuerySet[Any], str]]:
    for model, names, rows in _models():
        if model is Message:
            # `not_before` is a time that the application has named, and not a wait.
            rows = rows.exclude(owed_from__isnull=False, owed_from=F("due_at"))
        yield from ((rows, name) for name in sorted(names & (_WAITS | _OWN_WAITS.get(model, set()))))
        if {"tried_at", "due_at"} <= names:
            # Last attempts are compared with each other and with the breakers' times. Like those, they become the
            # present, which never reverses their order.
            yield model.objects.owed(), "tried_at"


def _past_times() -> Iterator[tuple[QuerySet[Any], str, timedelta]]:
    """The times that must stay as far in the past as they were, each with how much further it is safe to move it."""
    for model, names, rows in _models():
        if "unanswered_at" in names:
            yield rows, "unanswered_at", timedelta()
        # A step is measured too short, by the time between two calls of `catch_up`.
        yield from ((rows, name, LATE) for name in getattr(model, "must_precede_later_events", ()))


def _models() -> Iterator[tuple[Any, set[str], QuerySet[Any]]]:
    """Each model, with the names of its fields and its unfinished rows."""
    labels = {model._meta.app_label for model in apps.get_models() if issubclass(model, Leased)}
    for model in apps.get_models():
        if model._meta.app_label in labels and not model._meta.proxy:
            names, rows = {field.name for field in model._meta.fields}, model._base_manager.all()
            yield model, names, rows.filter(finished_at=None) if "finished_at" in names else rows
