"""Remotes that are up but mostly fail, such as one that answers with HTTP 500. No breaker opens for those."""

from dataclasses import dataclass
from typing import Any

from django.db.models import Count, Min, Q, QuerySet, Sum

from outbox.core import clock
from outbox.core.english import gettext_noop, in_english
from outbox.models import Remote
from outbox.monitoring import panels, tallies

# The minutes in which failures are compared with successes, and the fewest failures that count.
MINUTES = 5
MIN_FAILURES = 3


@dataclass(frozen=True, kw_only=True)
class Failures:
    """One kind of work for one remote."""

    panel: panels.Panel
    # The rows that wait for another attempt after a failure, and the attempts that have succeeded lately.
    rows: int
    successes: int

    def describe(self, remote: Remote) -> str:
        """In English, since an alert stores it."""
        with in_english():
            said = [
                gettext_noop("{work} to be tried again: {count}.", work=self.panel.title, count=f"{self.rows:,}"),
                gettext_noop(
                    "Successes in the last {minutes} minutes: {count}.", minutes=MINUTES, count=f"{self.successes:,}"
                ),
            ]
        if remote.last_error:
            said.append(gettext_noop("Last error: {error}.", error=remote.last_error.rstrip(".")))
        return " ".join(said)


def among(remotes: QuerySet[Remote]) -> dict[int, Failures]:
    """Those that are failing, by primary key. A remote that is down, paused or off is not."""
    running = remotes.filter(mode=Remote.Mode.ACTIVE, down_since=None).values("pk")
    found: dict[int, Failures] = {}
    for panel in panels.registry.values():
        # Use count(): for exists(), PostgreSQL expects an early match and scans the finished rows.
        if panel.retrying and (retrying := panel.retrying()).count():
            found = _of_kind(panel, retrying, running) | found
    return found


def _of_kind(panel: panels.Panel, retrying: QuerySet[Any], running: QuerySet[Any, Any]) -> dict[int, Failures]:
    """A remote is failing while rows wait for another attempt, and they or recent failures outnumber recent successes.

    The rows keep it failing through a long backoff, when there are no recent attempts to judge by.
    """
    lately = tallies.recent(panel.subject_types(), minutes=MINUTES, remotes=running)
    counted = (
        panel.with_remote(retrying)
        .filter(remote_pk__in=running)
        .values_list("remote_pk")
        .annotate(
            Count("pk"), Sum("attempts"), later=Count("pk", filter=Q(due_at__gt=clock.now())), oldest=Min(panel.since)
        )
    )
    found, few = {}, {}
    for pk, count, attempts, backing_off, oldest in counted:
        successes, failures = lately.get(pk, (0, 0))
        # Once work succeeds again, rows that are due only wait their turn.
        is_mostly = max(backing_off if successes else count, failures) > successes
        # Work that has only one remote is not grouped, so it gives a line even if no row is left.
        if count and is_mostly and max(count, failures, attempts) >= MIN_FAILURES:
            found[pk] = Failures(panel=panel, rows=count, successes=successes)
            if max(count, failures) < MIN_FAILURES:
                few[pk] = oldest
    # If later work has arrived, one or two rows that keep failing are at fault themselves.
    for pk, done_at in tallies.last_done(panel.subject_types(), few):
        if done_at > few[pk]:
            del found[pk]
    return found
