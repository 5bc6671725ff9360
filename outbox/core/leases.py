"""Leased rows: claim, perform, record.

A claim stamps a token and moves the due time to the end of the lease, so the rows of a dead worker
fall due by themselves. Whatever is written afterwards is written only where the token still matches.
"""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any, ClassVar, Self, TypeVar

from django.db import models
from django.utils.translation import gettext_lazy as _

from outbox.core import clock, sql
from outbox.core.outcomes import Outcome, Retry, Wait

# A lease lasts as long as the work may take, and this many seconds more in which to record it.
LEASE_MARGIN = 10
# A row that has failed this often needs a person's attention, even if it is still being tried.
WORRYING_ATTEMPTS = 8

Changes = dict[str, Any]
M = TypeVar("M", bound=models.Model)
L = TypeVar("L", bound="Leased")
W = TypeVar("W", bound="Owed")


def from_now(seconds: float) -> datetime:
    return clock.now() + timedelta(seconds=seconds)


def copy_of_row(row: M) -> M:
    """A shallow copy of a model instance. This is many times faster than copy.copy()."""
    other = type(row).__new__(type(row))
    vars(other).update(vars(row))
    return other


def write(row: models.Model, **changes: Any) -> None:
    """Update a locked row and its instance. The values must not be expressions."""
    if changes:
        sql.update(type(row), [row.pk], changes)
        vars(row).update(changes)


def differing(row: models.Model, changes: Changes) -> Changes:
    return {name: value for name, value in changes.items() if getattr(row, name) != value}


class LeasedQuerySet(models.QuerySet[L]):
    def in_flight(self) -> Self:
        return self.filter(lease__isnull=False, due_at__gt=clock.now())

    def not_in_flight(self) -> Self:
        return self.filter(models.Q(lease__isnull=True) | models.Q(due_at__lte=clock.now()))

    def take(self, limit: int | None = None) -> list[L]:
        """Lock up to `limit` of these rows for the open transaction, skipping locked ones."""
        # Without no_key, a row would be skipped because a foreign key to it is being written.
        return list(self.select_for_update(skip_locked=True, no_key=True, of=["self"])[:limit])

    def claim(self, rows: Sequence[L], *, seconds: float, **changes: Any) -> None:
        """Lease rows that were taken in the open transaction."""
        changes = {"lease": secrets.token_hex(8), "due_at": from_now(seconds), **changes}
        self.write((row, changes | row.claim_changes()) for row in rows)

    def still_leased(self, rows: Sequence[L]) -> list[L]:
        """Lock those of the claimed rows that nobody has claimed or changed since."""
        meta, (listed, pks) = self.model._meta, sql.among([row.pk for row in rows])
        where = f"{meta.pk.column} IN {listed}"
        leases = dict(sql.run(f"SELECT {meta.pk.column}, lease FROM {meta.db_table} WHERE {where}{sql.locking()}", pks))
        return [row for row in rows if leases.get(row.pk) == row.lease]

    def write(self, changed: Iterable[tuple[L, Changes]]) -> None:
        """Update locked rows and their instances, with one UPDATE for all the rows that get the same values."""
        groups = defaultdict(list)
        for row, changes in changed:
            groups[tuple(changes.items())].append(row.pk)
            vars(row).update(changes)
        for items, pks in groups.items():
            sql.update(self.model, pks, dict(items))


class Leased(models.Model):
    """A row that one worker at a time may lease."""

    due_at = models.DateTimeField(_("due"), null=True, editable=False)
    lease = models.CharField(max_length=16, null=True, editable=False)  # noqa: DJ001

    class Meta:
        abstract = True

    @property
    def is_in_flight(self) -> bool:
        return self.lease is not None and self.due_at is not None and self.due_at > clock.now()

    def lease_outlasts(self, seconds: float, *, length: float) -> bool:
        """Whether more than `seconds` of the lease are left, judged from this instance without a query.

        If clearly more than a lease's whole `length` seems to be left, the clock has been set back, and the instance
        is out of date.
        """
        return self.due_at is not None and seconds < (self.due_at - clock.now()).total_seconds() <= length + 1

    def claim_changes(self) -> Changes:
        return {}

    def write_if_leased(self, **changes: Any) -> bool:
        """Change this claimed row, unless its lease has gone to someone else."""
        if self.lease is None:
            return False
        is_leased = bool(type(self)._base_manager.filter(pk=self.pk, lease=self.lease).update(**changes))
        if is_leased:
            vars(self).update(changes)
        return is_leased

    def renew(self, seconds: float) -> bool:
        return self.write_if_leased(due_at=from_now(seconds))


class OwedQuerySet(LeasedQuerySet[W]):
    def owed(self) -> Self:
        """By default, rows that are due at some time or have been given up."""
        return self.filter(models.Q(due_at__isnull=False) | ~models.Q(last_error=""))

    def needing_attention(self) -> Self:
        """By default, rows that keep failing or have been given up."""
        return self.exclude(last_error="").filter(models.Q(due_at=None) | models.Q(attempts__gte=WORRYING_ATTEMPTS))

    def record(self, outcomes: Sequence[tuple[W, Outcome]], now: datetime) -> list[W]:
        """Write the outcomes of rows that are still leased, and return the rows as they then are."""
        # Copies, so that the claims still stand if this transaction fails and is tried again.
        changed = [(copy_of_row(row), row.outcome_changes(outcome, now)) for row, outcome in outcomes]
        self.write(changed)
        return [row for row, _changes in changed]


class Owed(Leased):
    """Work that is owed to a remote. All of its state is in this row."""

    attempts = models.PositiveIntegerField(_("attempts"), default=0, editable=False)
    tried_at = models.DateTimeField(_("last tried"), null=True, editable=False)
    last_error = models.TextField(_("last error"), blank=True, editable=False)

    objects: ClassVar[OwedQuerySet[Any]] = OwedQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        abstract = True

    def claim_changes(self) -> Changes:
        # The attempt is counted now, so that a row that kills its worker runs out of attempts.
        return {"attempts": self.attempts + 1}

    def release_changes(self, now: datetime) -> Changes:
        """The changes that undo the claim of a row that was never started."""
        return {"lease": None, "due_at": now, "attempts": self.attempts - 1}

    def outcome_changes(self, outcome: Outcome, now: datetime) -> Changes:
        """The changes that record an outcome. A kind of work extends this with its own state."""
        again = now + timedelta(seconds=outcome.delay) if isinstance(outcome, Retry | Wait) else None
        changes = {"lease": None, "due_at": again, "tried_at": now, "last_error": outcome.error}
        return changes | ({"attempts": self.attempts - 1} if isinstance(outcome, Wait) else {})
